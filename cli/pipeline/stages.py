"""The order of the stages, and the checks that come before any long work. Every rank runs this."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from eagle3_mla.cli.pipeline.answers import write_answers
from eagle3_mla.cli.pipeline.serving_and_push import before_training
from eagle3_mla.console import say
from eagle3_mla.data.capture.stage import capture, check_capture
from eagle3_mla.data.prepare.stage import prepare
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.launch import Launch
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.machine import rank_device
from eagle3_mla.output_lock import output_lock
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.checkpoints.best_head import describe_best, export_best, is_exported
from eagle3_mla.train.checkpoints.resuming import run_checkpoints, settle_checkpoints
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.device_memory import capture_advice, explain_out_of_memory
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.loop import train
from eagle3_mla.train.parallel.first_rank import on_first_rank
from eagle3_mla.train.parallel.launcher_settings import check_launch


def run_to_tokens(recipe: Recipe, overwrite: bool = False) -> TokenStore:
    with _prepared(recipe, overwrite) as tokens:
        return tokens


def run_to_features(recipe: Recipe, overwrite: bool = False) -> FeatureStore:
    config = head_config(recipe, check_capture(recipe))
    with _prepared(recipe, overwrite) as tokens:
        return _capture(recipe, tokens, config, overwrite)


def run_to_head(recipe: Recipe, overwrite: bool = False) -> None:
    check_launch(Launch.from_environment())
    target = check_capture(recipe)
    config = head_config(recipe, target)

    def settle(tokens: TokenStore) -> None:
        checkpoints = run_checkpoints(recipe, tokens, target)
        settle_checkpoints(recipe, checkpoints, overwrite)
        if checkpoints.finished() and is_exported(recipe, checkpoints):
            say(
                f"Nothing to do: this run has finished. {recipe.head_dir} holds {describe_best(checkpoints)}."
            )
        elif checkpoints.finished():
            say("Training has finished, so only the head is written.")
            export_best(recipe, checkpoints, target)

    with _prepared(recipe, overwrite, lambda: before_training(recipe, config), settle) as tokens:
        if not Checkpoints(recipe.checkpoints_dir).finished():
            train(recipe, tokens, _capture(recipe, tokens, config, overwrite))


@contextmanager
def _prepared(
    recipe: Recipe,
    overwrite: bool,
    first: Callable[[], None] = lambda: None,
    then: Callable[[TokenStore], None] = lambda _: None,
) -> Iterator[TokenStore]:
    """The first rank locks `output_dir` for the block, and makes the tokens between `first` and `then`.

    The others wait, and stop with the same message if it fails.
    """
    launch, folder = Launch.from_environment(), recipe.output_dir.expanduser()
    rank_device()  # from here on, "cuda" is this rank's own GPU
    with use_kernels(recipe.kernels, recipe.kernels_dir), ExitStack() as held:

        def first_stages() -> None:
            held.enter_context(output_lock(folder))
            first()
            write_answers(recipe, overwrite)
            then(prepare(recipe))

        on_first_rank(launch, folder, first_stages)
        yield TokenStore(recipe.tokens_dir)


def _capture(recipe: Recipe, tokens: TokenStore, config: HeadConfig, overwrite: bool) -> FeatureStore:
    with explain_out_of_memory(capture_advice(recipe)):
        return capture(recipe, tokens, config.aux_layers, overwrite)
