"""How ranks exchange gradients and weights: DDP and FSDP2 here, DeepSpeed in `deepspeed_zero.py`.

No back end updates a weight. Each hands whole gradients to `SharedOptimizer` and takes whole weights
back, so all of them learn the same and write the same checkpoints.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.train.parallel.ranks import Ranks


class Replicated:
    """One process, or DDP: every rank holds all weights and gradients."""

    def __init__(self, learner: nn.Module, ranks: Ranks) -> None:
        self.learner, self.ranks = learner, ranks
        self.model: Any = self._wrap()

    def _wrap(self) -> nn.Module:
        if self.ranks.count == 1:
            return self.learner
        with warnings.catch_warnings():  # accelerate knows the option by its old name only
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
            return self.ranks.accelerator.prepare_model(self.learner)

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
        self.learner.zero_grad(set_to_none=self.ranks.count == 1)  # DDP's gradients are its buckets

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Within this, the head can be run outside the wrapped forward."""
        yield

    def tensors(self) -> list[Tensor]:
        """What is held on the device between two steps."""
        weights = list(self.learner.parameters())
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return [*weights, *gradients, *self.learner.buffers()]


class FullySharded(Replicated):
    """FSDP2. The learner is one unit, since every TTT step of a pack reads all of the head's weights."""

    def _wrap(self) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.count,))
        fully_shard(self.learner, mesh=mesh, reshard_after_forward=False)
        return self.learner

    def describe(self) -> str:
        return f"{self.ranks.count} ranks under FSDP2"

    def accumulate(self, inputs: tuple[Any, ...], last: bool) -> tuple[Tensor, Tensor]:
        self.model.set_requires_gradient_sync(last)
        self.model.set_reshard_after_backward(last)
        return super().accumulate(inputs, last=True)

    def whole_weight(self, weight: Any) -> Tensor:
        return weight.detach().full_tensor()

    def whole_gradient(self, weight: Any) -> Tensor | None:
        return None if weight.grad is None else weight.grad.full_tensor()

    def publish(self, weight: Any, updated: Tensor | None, owner: int) -> None:
        from torch.distributed.tensor import distribute_tensor

        whole = torch.empty(weight.shape, device=self.ranks.device) if updated is None else updated
        weight.detach().copy_(
            distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=owner)
        )

    def end_step(self) -> None:
        self.learner.zero_grad()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self.model.unshard()
        yield
        self.model.reshard()

    def tensors(self) -> list[Tensor]:
        shards: list[Any] = list(self.learner.parameters())
        return [*(shard.detach().to_local() for shard in shards), *self.learner.buffers()]
