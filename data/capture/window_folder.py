"""The folder in a store where a run keeps its rolling training window."""

from pathlib import Path

from eagle3_mla.manifest import fingerprint
from eagle3_mla.recipe import Recipe


def window_folder(recipe: Recipe) -> Path:
    """Return the folder of the run's rolling window.

    Runs that share a `capture.dir` each get a folder, named after a digest of their `output_dir`.
    """
    return recipe.features_dir / window_name(recipe.run_dir if recipe.capture.dir else None)


def window_name(run: Path | None) -> str:
    """Return the name of a run's folder. None stands for the run whose own store it is."""
    return f"window-{fingerprint(str(run.resolve())) if run else 'current'}"
