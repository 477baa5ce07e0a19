"""Which of the files in a folder, or of those that match a glob, hold the data."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.schema import RunFolder, RunPaths

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "manifest.json")
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_EVALUATION = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


def only_data_files(files: Iterable[Path], root: Path) -> list[Path]:
    """Leave out metadata, what `datasets` caches beside a saved data set, and what our own runs write."""
    saved_files = functools.cache(_saved_files)
    is_run_output = functools.cache(_is_run_output)
    # The root itself may be an output_dir, and hold data besides.
    names = [name for name, entry in vars(RunPaths).items() if isinstance(entry, property)]
    own = {getattr(RunFolder(root), name) for name in names} - {root} if is_run_output(root) else set()

    def is_data(file: Path) -> bool:
        folders = [folder for folder in file.parents if root in folder.parents]
        if file.name in _METADATA or any(map(is_run_output, folders)) or own.intersection((file, *folders)):
            return False
        saved = saved_files(file.parent) if file.suffix == ".arrow" else None
        return saved is None or file.name in saved

    return list(filter(is_data, files))


def other_split_files(files: list[Path], root: Path, to_evaluate: bool) -> list[Path]:
    """Return the files of the unwanted kind, if the paths name both training and evaluation files."""
    names = {file: file.relative_to(root).as_posix().lower() for file in files}
    training = [file for file, name in names.items() if _TRAINING.search(name)]
    evaluation = [
        file for file, name in names.items() if _EVALUATION.search(name) and not _TRAINING.search(name)
    ]
    return [] if not (training and evaluation) else training if to_evaluate else evaluation


def _saved_files(folder: Path) -> list[str] | None:
    """Return the files of a data set that `save_to_disk` wrote here, or None if there is none."""
    listed = _optional_json(folder / "state.json").get("_data_files")
    if not isinstance(listed, list):
        return None
    names = [str(entry.get("filename")) for entry in listed if isinstance(entry, dict)]
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise UserError(
            f"{folder / 'state.json'} lists {missing[0]}, which is missing. Copy the whole folder."
        )
    return names


def _is_run_output(folder: Path) -> bool:
    """Return whether the folder is a run's output_dir, or a store of one."""
    run = RunFolder(folder)
    folders = (folder, run.answers_file.parent, run.kernels_dir)
    formats = (_optional_json(each / "manifest.json").get("format") for each in folders)
    return run.dropped_rows_file.is_file() or any(str(name).startswith("eagle3-mla ") for name in formats)


def _optional_json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path)
    except UserError:  # absent, or some other program's file of that name
        return {}
