"""The best checkpoint becomes `head/`."""

from contextlib import suppress

from eagle3_mla.console import say
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.head_files.folder import file_names, head_kind, load_head, save_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.checkpoints.store import Checkpoints, checksum, damage

# Kept beside the checkpoints, since `head/` holds only what an engine loads.
_EXPORT = StoredFormat("eagle3-mla export record", 1)


def export_best(recipe: Recipe, checkpoints: Checkpoints, target: ModelWeights) -> None:
    while fault := damage(checkpoints.best()):
        checkpoints.set_aside(checkpoints.best(), fault)
    checkpoints.prune()
    dtype = DTYPES[recipe.train.export_dtype]
    save_head(load_head(checkpoints.best(), target, experts_dtype=dtype), recipe.head_dir, target, dtype)
    _EXPORT.write(checkpoints.folder, {"head": _record(recipe, checkpoints)})
    say(f"Head: {recipe.head_dir} holds {describe_best(checkpoints)}.")


def is_exported(recipe: Recipe, checkpoints: Checkpoints) -> bool:
    with suppress(UserError):  # no record, or no head
        recorded = _EXPORT.read(checkpoints.folder).get("head")
        return recorded == _record(recipe, checkpoints)
    return False


def describe_best(checkpoints: Checkpoints) -> str:
    best = checkpoints.progress(checkpoints.best())
    if best.held_out is None:
        return f"step {best.step}, the last; its acceptance was not measured"
    return f"step {best.step}, the best: {best.held_out.describe()}"


def _record(recipe: Recipe, checkpoints: Checkpoints) -> dict[str, object]:
    names = file_names(head_kind(checkpoints.best()))
    return {
        "checkpoint": checkpoints.best().name,
        "dtype": recipe.train.export_dtype,
        "checksums": {name: checksum(recipe.head_dir / name) for name in names},
    }
