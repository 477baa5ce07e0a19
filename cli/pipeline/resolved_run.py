"""What the stages of one launch share. `stages.py` has their order."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from eagle3_mla.cli.pipeline.run_defaults import record_defaults, with_run_defaults
from eagle3_mla.cli.status.launch_record import LaunchRecord
from eagle3_mla.data.prepare.stage import StagedTokens
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe import Recipe
from eagle3_mla.staleness import Status, refuse_conflicts

if TYPE_CHECKING:
    from eagle3_mla.model.heads.config import HeadConfig


class ResolvedRun(RunInputs):
    """A recipe with its run's recorded defaults, and what follows from it, such as the head's config.

    Whatever needs torch is imported at its first use, so that `prepare` starts without it.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(with_run_defaults(recipe))
        self.ran: list[str] = []  # the stages that had work to do in this launch
        self.record = LaunchRecord(self.recipe)

    @cached_property
    def head_config(self) -> "HeadConfig":
        from eagle3_mla.data.batches.long_contexts import context_limit
        from eagle3_mla.train.first_weights.head import head_config

        context_limit(self.recipe, self.target.config)  # training would refuse it only after the capture
        return head_config(self.recipe, self.target)

    @cached_property
    def stored_layers(self) -> tuple[int, ...]:
        from eagle3_mla.data.capture.stage import layers_to_store

        return layers_to_store(self.recipe, self.target, self.head_config.aux_layers)

    @cached_property
    def features_status(self) -> Status:
        """The store's status when it is first asked for. Capture asks again under the store's lock."""
        from eagle3_mla.data.capture.store_status import features_status

        return features_status(self.recipe, self.target, self.stored_layers)

    @cached_property
    def answers(self) -> Answers:
        return Answers(self)

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Apply the recipe's choice of kernels. Use it around whatever runs a model."""
        from eagle3_mla.model.kernels.choice.chooser import use_kernels

        with use_kernels(self.recipe.kernels, self.recipe.kernels_dir):
            yield

    def record_start(self) -> None:
        """Record what later launches keep to: the target's commit, and the defaults."""
        self.record.begin()
        self.pin_commit()
        record_defaults(self.recipe)

    def write_answers(self, overwrite: bool = False, retry_dropped: bool = False) -> None:
        recorded = self.stored_layers if self.recipe.data.regenerate.record_features else ()
        if self.answers.enabled:
            self.record.enter("regenerate")
        # The start is recorded before long work, unless a refusal could still follow.
        is_new = not self.recipe.tokens_dir.exists()
        status = self.answers.status()
        refuse_conflicts([status], overwrite)
        if is_new or not status.is_current:
            self.record_start()
        if not status.is_current:
            self.ran.append("regenerate")
        self.answers.write(overwrite, retry_dropped, recorded)

    def commit_tokens(self, staged: StagedTokens) -> TokenStore:
        tokens = staged.commit()
        if staged.is_new:
            self.ran.append("prepare")
        self.record_start()
        return tokens
