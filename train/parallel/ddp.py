"""How ranks exchange gradients and weights: DDP and FSDP2 here, DeepSpeed in `deepspeed_zero.py`.

No back end updates a weight. Each hands whole gradients to `SharedOptimizer` and takes whole weights
back, so all of them learn the same and write the same checkpoints.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from eagle3_mla.train.parallel.ranks import Ranks


class Replicated:
    """One process, or DDP: every rank holds all weights and gradients."""

    def __init__(self, pack_loss: nn.Module, ranks: Ranks) -> None:
        self.pack_loss, self.ranks = pack_loss, ranks
        self.model: Any = self._wrap()

    def _wrap(self) -> nn.Module:
        if self.ranks.count == 1:
            return self.pack_loss
        with warnings.catch_warnings():  # accelerate knows the option by its old name only
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self.ranks.accelerator.prepare_model(self.pack_loss)

    def describe(self) -> str:
        return f"{self.ranks.count} ranks under DDP" if self.ranks.count > 1 else "one process"

    def accumulate(self, inputs: tuple[Any, ...], last: bool) -> tuple[Tensor, Tensor]:
        """One pack's forward and backward pass. The step's `last` one exchanges the gradients."""
        with nullcontext() if last or self.ranks.count == 1 else self.model.no_sync():
            loss, sums = self.model(*inputs)
            (loss * self.ranks.count).backward()  # every back end averages, and the step's loss is a sum
        return loss.detach(), sums

    def whole_weight(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def whole_gradient(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def publish(self, weight: Tensor, updated: Tensor | None, owner: int) -> None:
        """Give all ranks what `owner` made of its `whole_weight`. The other ranks pass None."""
        self.ranks.broadcast(weight.detach(), owner)

    def end_step(self) -> None:
        self.pack_loss.zero_grad(set_to_none=self.ranks.count == 1)  # DDP's gradients are its buckets

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Within this, the head can be run outside the wrapped forward."""
        yield

    def tensors(self) -> list[Tensor]:
        """What is held on the device between two steps."""
        weights = list(self.pack_loss.parameters())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return [*weights, *gradients, *self.pack_loss.buffers()]
