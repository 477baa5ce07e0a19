"""FSDP2: each rank holds a slice of every weight and gradient."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.train.parallel.ddp import DdpBackend


class FsdpBackend(DdpBackend):
    """The FSDP2 back end. The module is one unit, since every TTT step reads all of the head's weights."""

    def _wrap(self) -> nn.Module:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.ranks.device.type, (self.ranks.count,))
        fully_shard(self.module, mesh=mesh, reshard_after_forward=False)
        return self.module

    def describe(self) -> str:
        return f"{self.ranks.count} ranks under FSDP2"

    def full_weight(self, weight: Any) -> Tensor:
        return weight.detach().full_tensor()

    def full_gradient(self, weight: Any) -> Tensor | None:
        return None if weight.grad is None else weight.grad.full_tensor()

    def broadcast_weight(self, weight: Any, updated: Tensor | None, owner: int) -> None:
        from torch.distributed.tensor import distribute_tensor

        whole = torch.empty(weight.shape, device=self.ranks.device) if updated is None else updated
        weight.detach().copy_(
            distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=owner)
        )

    def end_step(self) -> None:
        self.module.zero_grad()

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self.model.unshard()
        try:
            yield
        finally:
            self.model.reshard()

    def tensors(self) -> list[Tensor]:
        shards: list[Any] = list(self.module.parameters())
        return [*(shard.detach().to_local() for shard in shards), *self.module.buffers()]

    def scratch(self) -> list[Tensor]:
        return []
