"""How ranks exchange gradients and weights: DDP here, and its two subclasses beside this file.

No back end updates a weight. Each hands whole gradients to `ShardedOptimizer` and takes whole weights
back, so all of them learn the same and write the same checkpoints.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from eagle3_mla.train.parallel.ranks import Ranks


class DdpBackend:
    """The back end of one process, or of DDP: every rank holds all weights and gradients."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.module = module
        self.ranks = ranks
        self.model: Any = self._wrap()

    def _wrap(self) -> nn.Module:
        if self.ranks.count == 1:
            return self.module
        with warnings.catch_warnings():  # accelerate knows the option by its old name only
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self.ranks.accelerator.prepare_model(self.module)

    def describe(self) -> str:
        return f"{self.ranks.count} ranks under DDP" if self.ranks.count > 1 else "one process"

    def compute_gradients(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        """Run the step's forward and backward pass, which exchanges the gradients."""
        loss, sums = self.model(*inputs)
        self._backward(loss)
        return loss.detach(), sums

    def _backward(self, loss: Tensor) -> None:
        loss.backward()

    def full_weight(self, weight: Tensor) -> Tensor:
        return weight.detach()

    def full_gradient(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def broadcast_weight(self, weight: Tensor, updated: Tensor | None, owner: int) -> None:
        """Send the weight that the rank `owner` has `updated` to all ranks. The others pass None."""
        self.ranks.broadcast(weight.detach(), owner)

    def end_step(self) -> None:
        if self.ranks.count == 1:  # DDP's gradients are views of its buckets, which the next step uses again
            self.module.zero_grad()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gather the weights during the block, so that the head can be run outside the wrapped forward."""
        yield

    def tensors(self) -> list[Tensor]:
        """Return what is held on the device between two steps, and must be kept."""
        return [*self.module.parameters(), *self.module.buffers()]

    def scratch(self) -> list[Tensor]:
        """Return what is held there too, but is zeroed by the next step."""
        return [weight.grad for weight in self.module.parameters() if weight.grad is not None]
