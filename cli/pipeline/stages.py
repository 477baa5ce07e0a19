"""The order of the stages: regenerate, prepare, capture and train. Every rank runs this.

`run_to_head` is the pipeline of `eagle3-mla train`. `eagle3-mla run` adds `report.py` at its end.

What each stage left in an earlier launch is compared with the recipe before any stage writes, so that a
refused run changes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from eagle3_mla.cli.pipeline.early_stages import warn_of_outdated_checkpoints
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.cli.pipeline.run_defaults import require_recorded_defaults
from eagle3_mla.cli.pipeline.serving_and_push import before_training, review_head
from eagle3_mla.console import say
from eagle3_mla.data.capture.stage import (
    capture,
    check_unopened_weights,
    require_capturable,
)
from eagle3_mla.data.prepare.stage import stage_tokens
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.data.stores.features import FeatureStore, RunFeatures
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.machine import rank_device
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import ORIGIN, head_in, record_run, require_room_for_record
from eagle3_mla.staleness import Digests, Status, refuse_conflicts
from eagle3_mla.train.checkpoints.best_head import describe_export, export_best, is_exported
from eagle3_mla.train.checkpoints.resuming import EarlierCheckpoints, run_checkpoints
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.device_memory import capture_advice, explain_out_of_memory
from eagle3_mla.train.parallel.first_rank import on_first_rank
from eagle3_mla.train.parallel.launcher_settings import check_launch
from eagle3_mla.train.stage import train

_OTHER_TOKENS: Digests = {}  # stands for tokens that are still to be made, and differs from any stored ones
_PENDING_ANSWERS = (
    "The tokens are taken to differ because this recipe has answers still to write. If those will come out "
    "as before, run `eagle3-mla regenerate` first."
)


def run_to_features(given: Recipe | ResolvedRun, overwrite: bool = False) -> RunFeatures:
    """Run every missing stage up to capture. Checkpoints are neither compared nor changed."""
    run = _resolve(given)
    recipe = run.recipe

    def prepare() -> None:
        warn_of_outdated_checkpoints(recipe, _write_tokens(run, None, overwrite))
        # The record gives the run's store and temperature. That of a trained run must describe its head.
        is_trained = recipe.checkpoints_dir.exists() or recipe.head_dir.exists()
        if not (is_trained and ORIGIN.path(recipe.run_dir).exists()):
            record_run(recipe, temperature=serving_temperature(recipe))

    with _first_rank_prepares(run, prepare) as tokens:
        store = _capture(run, tokens, overwrite)
        return store.view(store.selection_of(recipe.run_dir, tokens))


def run_to_head(
    recipe: Recipe, overwrite: bool = False, then: Callable[[ResolvedRun], object] = lambda _: None
) -> ResolvedRun:
    """Run every missing stage up to `head/`. `then` is called afterwards, while the run is still locked."""
    check_launch(Launch.from_environment())
    run = _resolve(recipe)
    with _first_rank_prepares(run, lambda: _prepare_training(run, overwrite)) as tokens:
        if not Checkpoints(run.recipe.checkpoints_dir).finished():
            features = _capture(run, tokens, overwrite)
            run.record.enter("train")
            run.ran.append("train")
            train(run, run.head_config, tokens, features)
        review_head(run.recipe)
        then(run)
    return run


def _resolve(given: Recipe | ResolvedRun) -> ResolvedRun:
    """Open the target and derive the head's config, so that every rank meets a mistake in them at once."""
    run = given if isinstance(given, ResolvedRun) else ResolvedRun(given)
    run.target.require_weights()
    require_capturable(run.recipe, run.target)
    _ = run.head_config  # deriving it checks the recipe against the target
    return run


@contextmanager
def _first_rank_prepares(run: ResolvedRun, prepare: Callable[[], object]) -> Iterator[TokenStore]:
    """Lock `output_dir` for the block and call `prepare` to write the tokens, both on the first rank.

    The others wait, and stop with the same message if it fails.
    """
    rank_device()  # from here on, "cuda" is this rank's own GPU
    with run.kernels(), ExitStack() as held:

        def lock_and_prepare() -> None:
            held.enter_context(run.record.locked())
            prepare()

        on_first_rank(Launch.from_environment(), lock_and_prepare)
        run.record.begin()
        held.enter_context(run.record.recording_failure())  # on the other ranks too
        require_recorded_defaults(run.recipe)
        yield TokenStore(run.recipe.tokens_dir)


def _prepare_training(run: ResolvedRun, overwrite: bool) -> None:
    """Write the tokens, leave only valid checkpoints of this run, and export a finished run's head."""
    recipe = run.recipe
    before_training(recipe, run.head_config, run.target.config)
    earlier = EarlierCheckpoints(recipe, run.target)
    tokens = _write_tokens(run, earlier, overwrite)
    has_head = earlier.finished and is_exported(recipe, earlier.store)
    earlier.settle(tokens.digests, has_head)
    if not earlier.store.finished():
        return
    run.record.enter("train")
    checkpoints = run_checkpoints(recipe, tokens, run.target)
    if has_head:
        say(f"Training has already finished. {recipe.head_dir} holds {describe_export(checkpoints)}.")
    else:
        say("Training has finished, so only the head is written.")
        export_best(recipe, checkpoints, run.target)


def _require_inputs_outside_head(recipe: Recipe) -> None:
    """Refuse a run whose head or record would replace the starting head or the target."""
    run_dir = recipe.run_dir.resolve()
    head_dir = recipe.head_dir.resolve()
    for key, name in (("draft.init_from", recipe.draft.init_from), ("target.model", recipe.target.model)):
        if not (name and Path(name).expanduser().is_dir()):
            continue
        folder = Path(head_in(name)).expanduser().resolve()
        is_replaced = any(path.resolve().is_relative_to(head_dir) for path in (folder, *folder.iterdir()))
        if is_replaced or (folder == run_dir and key == "draft.init_from"):
            raise UserError(
                f"{key} is {name}, which a run in {recipe.run_dir} would write over. Set another output_dir."
            )


def _write_tokens(run: ResolvedRun, checkpoints: EarlierCheckpoints | None, overwrite: bool) -> TokenStore:
    """Write the answers and the tokens, unless a stage has a conflict.

    The tokens are known only once they are made. So all else is compared first, and new tokens wait in a
    scratch folder until the later stages have been compared with them too. A command that does not train
    gives no `checkpoints`.
    """
    require_room_for_record(run.recipe)
    _ = run.encoder  # which tries the tokenizer, before a comparison downloads any weight
    check_unopened_weights(run.recipe, run.target)
    answers = run.answers.status()
    refuse_conflicts([answers, *_later_statuses(run, checkpoints, None, overwrite)], overwrite)
    # Answers are written in place, before their tokens can be compared. So if this folder has tokens already,
    # new answers are assumed to change them.
    if run.recipe.tokens_dir.exists() and not answers.is_current:
        later = _later_statuses(run, checkpoints, _OTHER_TOKENS, overwrite)
        if any(status.conflict for status in later):
            damage = run.answers.damage()
            cause = f"{damage.path} {damage.fault}.\n" if damage else ""
            refuse_conflicts([Status(conflict=cause + _PENDING_ANSWERS), *later], overwrite)
    run.write_answers(overwrite)
    run.record.enter("prepare")
    with stage_tokens(run) as staged:
        refuse_conflicts(_later_statuses(run, checkpoints, staged.digests, overwrite), overwrite)
        return run.commit_tokens(staged)


def _later_statuses(
    run: ResolvedRun, checkpoints: EarlierCheckpoints | None, tokens: Digests | None, overwrite: bool
) -> list[Status]:
    """Return the statuses of the stages after `prepare`, and refuse what not even `overwrite` may replace."""
    if checkpoints is None:
        return [run.features_status]
    status = checkpoints.status(tokens)
    if status.conflict or not checkpoints.store.all():  # training starts afresh
        _require_inputs_outside_head(run.recipe)
    if status.conflict and overwrite:
        checkpoints.require_deletable()
    return [status] if status.is_current else [status, run.features_status]  # a finished run reads none


def _capture(run: ResolvedRun, tokens: TokenStore, overwrite: bool) -> FeatureStore:
    run.record.enter("capture")
    with explain_out_of_memory(capture_advice(run.recipe)):
        return capture(
            run.recipe, tokens, run.stored_layers, overwrite, run.target, partial(run.ran.append, "capture")
        )
