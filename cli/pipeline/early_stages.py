"""The order of the stages for a command that stops at the answers or at the tokens.

It stands apart from `stages.py`, which imports torch, because these stages need torch only if the target
answers in this process.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.console import warn
from eagle3_mla.data.prepare.stage import stage_tokens
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.model.storage.config_json import refuse_untrainable
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe


def run_to_answers(run: ResolvedRun, overwrite: bool = False, retry_dropped: bool = False) -> None:
    with _locked(run):
        run.write_answers(overwrite, retry_dropped)


def run_to_tokens(run: ResolvedRun, overwrite: bool = False) -> TokenStore:
    with _locked(run):
        run.write_answers(overwrite)
        run.record.enter("prepare")
        with stage_tokens(run) as staged:
            tokens = run.commit_tokens(staged)
        warn_of_outdated_checkpoints(run.recipe, tokens)
        return tokens


def warn_of_outdated_checkpoints(recipe: Recipe, tokens: TokenStore) -> None:
    """Warn of checkpoints of other tokens, which a command that stops before training leaves alone."""
    if any(digests != tokens.digests for digests in trained_tokens(recipe.checkpoints_dir)):
        warn(f"The tokens have changed, so what is in {recipe.checkpoints_dir} may no longer fit them.")


@contextmanager
def _locked(run: ResolvedRun) -> Iterator[None]:
    """Lock `output_dir`, and choose kernels if the target runs here, for a command that stops at tokens."""
    files = ModelFiles(TargetSpec.of_recipe(run.recipe).source)
    refuse_untrainable(files.optional_json("config.json"), files.name)
    with ExitStack() as stack:
        if run.recipe.data.regenerate.backend == "local":
            stack.enter_context(run.kernels())
        stack.enter_context(run.record.locked())
        yield
