"""The best checkpoint becomes `head/`, or the starting head if no checkpoint beats it."""

from contextlib import suppress

from eagle3_mla.checksums import file_checksum, verify_files
from eagle3_mla.console import say, warn
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.head_files.folder import file_names, head_kind, load_head, save_head, starting_checksum
from eagle3_mla.model.storage.checksums.checkpoint import recorded_start
from eagle3_mla.model.storage.checksums.head import EXPORT_RECORD
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import Review, find_origin, record_run
from eagle3_mla.train.checkpoints.store import Checkpoints, damage, lost_best, manifest_damage
from eagle3_mla.train.first_weights.head import starting_head
from eagle3_mla.train.step.held_out import HeldOutResult


def export_best(recipe: Recipe, checkpoints: Checkpoints, target: ModelWeights) -> None:
    if fault := damage(best := checkpoints.best()):
        checkpoints.quarantine(best, fault)
        raise lost_best(best, fault)
    checkpoints.prune()
    dtype = DTYPES[recipe.train.export_dtype]
    start = starting_head(recipe.draft) if _unbeaten_start(checkpoints) else None
    if start:
        _require_same_start(start, checkpoints, target)
    head = load_head(start or checkpoints.best(), target, quiet=True, experts_dtype=dtype)
    EXPORT_RECORD.path(checkpoints.folder).unlink(missing_ok=True)  # it describes the head that is replaced
    save_head(head, recipe.head_dir, target, dtype)
    record_run(recipe, bool(start), _failed_capture(recipe), serving_temperature(recipe))
    EXPORT_RECORD.write(checkpoints.folder, {"head": _record(recipe, checkpoints)})
    say(f"Head: {recipe.head_dir} holds {describe_best(checkpoints)}.")
    _warn_of_losses(checkpoints)


def _failed_capture(recipe: Recipe) -> Review | None:
    """Return the run's review if it holds a capture problem, since the features may be gone by now."""
    with suppress(UserError):  # a damaged record is replaced
        origin = find_origin(str(recipe.run_dir))
        if origin and origin.review and origin.review.capture_problem:
            return Review(origin.review.capture_problem)
    return None


def _require_same_start(start: str, checkpoints: Checkpoints, target: ModelWeights) -> None:
    """Refuse to export a starting head that may not be the one whose figure is on record."""
    recorded = recorded_start(checkpoints.folder)
    if recorded == starting_checksum(start, target):
        return
    if recorded is None:
        raise UserError(
            "No checkpoint beat the starting head, and the release that trained this run did not record "
            f"which head that was. If it is still {start}, use that, or copy it with `eagle3-mla export`."
        )
    raise UserError(
        f"No checkpoint beat the starting head, and {start} has been replaced since it was measured. Put "
        "it back, or set draft.init_from to a copy of it, and run the command again."
    )


def is_exported(recipe: Recipe, checkpoints: Checkpoints) -> bool:
    """Return whether `head/` is valid, and holds the best checkpoint or one that has been damaged since."""
    try:
        record = EXPORT_RECORD.read(checkpoints.folder)["head"]
        verify_files(recipe.head_dir, record["checksums"], "It is written again.")
        source = checkpoints.folder / record["checkpoint"]
        is_lost = not source.exists() or bool(manifest_damage(source))
        is_best = is_lost or record["checkpoint"] == checkpoints.best().name
        return is_best and record["dtype"] == recipe.train.export_dtype
    except Damaged as damaged:
        warn(str(damaged))
    except (UserError, KeyError):  # no record
        pass
    return False


def describe_export(checkpoints: Checkpoints) -> str:
    name = EXPORT_RECORD.read(checkpoints.folder)["head"]["checkpoint"]
    return (
        describe_best(checkpoints)
        if (checkpoints.folder / name).exists()
        else f"{name}, whose checkpoint is lost"
    )


def describe_best(checkpoints: Checkpoints) -> str:
    best = checkpoints.progress(checkpoints.best())
    if start := _unbeaten_start(checkpoints):
        return f"the starting head, since no checkpoint beat it: {start.describe()}"
    if best.held_out is None:
        return f"step {best.step}, the last; its acceptance was not measured"
    return f"step {best.step}, the best: {best.held_out.describe()}"


def exported_result(checkpoints: Checkpoints) -> tuple[int, HeldOutResult | None]:
    """Return the step that `head/` holds, which is 0 for the starting head, and its held-out acceptance."""
    if start := _unbeaten_start(checkpoints):
        return 0, start
    name = EXPORT_RECORD.read(checkpoints.folder)["head"]["checkpoint"]
    source = checkpoints.folder / name
    return int(name.removeprefix("step-")), checkpoints.progress(source).held_out if source.exists() else None


def _start_and_best(checkpoints: Checkpoints) -> tuple[HeldOutResult, HeldOutResult] | None:
    """Return the results of the starting head and the best one, if both were measured alike."""
    latest = checkpoints.latest()
    start = checkpoints.progress(latest).start if latest else None
    best = checkpoints.progress(checkpoints.best()).held_out
    return (start, best) if start and best and start.basis == best.basis else None


def _unbeaten_start(checkpoints: Checkpoints) -> HeldOutResult | None:
    both = _start_and_best(checkpoints)
    return both[0] if both and both[0].acceptance_length >= both[1].acceptance_length else None


def _warn_of_losses(checkpoints: Checkpoints) -> None:
    if not (both := _start_and_best(checkpoints)):
        return
    start, best = both
    if _unbeaten_start(checkpoints):
        warn(
            f"Fine-tuning did not improve the head. Its best checkpoint, {checkpoints.best()}, has "
            f"{best.acceptance_length:.3f} where the starting head has {start.acceptance_length:.3f}. Try a "
            "lower train.learning_rate, or more data."
        )
        return
    for name, before in start.by_source.items():
        if best.by_source.get(name, before) < before:
            warn(
                f"On {name} the head fell from {before:.3f} to {best.by_source[name]:.3f}. `eagle3-mla "
                "compare` says whether that is chance; a larger data.replay_share holds on to old traffic."
            )


def _record(recipe: Recipe, checkpoints: Checkpoints) -> dict[str, object]:
    names = file_names(head_kind(checkpoints.best()))
    return {
        "checkpoint": checkpoints.best().name,
        "dtype": recipe.train.export_dtype,
        "checksums": {name: file_checksum(recipe.head_dir / name) for name in names},
    }
