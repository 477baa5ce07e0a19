"""The optimizer, sharded among the ranks by whole tensors.

Each trained tensor has one owner, which holds its state and updates it. So Muon sees whole matrices under
every back end, no matrix is orthogonalised twice, and the state can be read by any number of ranks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from eagle3_mla.train.parallel.ddp import DdpBackend
from eagle3_mla.train.parallel.ranks import Ranks

OptimizerState = dict[str, dict[str, Any]]  # by the weight's name


def assign_owners(sizes: dict[str, int], ranks: int) -> dict[str, int]:
    """Give each tensor an owner: the largest tensor first, each to the rank that has least so far."""
    loads = [0] * ranks
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners


class ShardedOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, head: nn.Module, ranks: Ranks) -> None:
        """Assign the owners. `optimizer` was built on `head`, which no back end has wrapped yet."""
        self.optimizer = optimizer
        self.head = head
        self.ranks = ranks
        names = {weight: name for name, weight in head.named_parameters()}
        self._groups = [[names[weight] for weight in group["params"]] for group in optimizer.param_groups]
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        sizes = {name: head.get_parameter(name).numel() for group in self._groups for name in group}
        self.owners = assign_owners(sizes, ranks.count)
        self.owned: dict[str, Tensor] = {}  # in the order of the optimizer's groups

    def take_weights(self, backend: DdpBackend) -> None:
        for group, names in zip(self.optimizer.param_groups, self._groups, strict=True):
            for name in names:
                whole = backend.full_weight(self.head.get_parameter(name))
                if self.owners[name] == self.ranks.rank:
                    self.owned[name] = whole
            group["params"] = [self.owned[name] for name in names if name in self.owned]

    def take_gradients(self, backend: DdpBackend) -> Tensor:
        """Give the owned weights their gradients, and return this rank's part of the squared norm."""
        for name in self.owners:
            gradient = backend.full_gradient(self.head.get_parameter(name))
            if name in self.owned:
                self.owned[name].grad = gradient
        gradients = [weight.grad for weight in self.owned.values() if weight.grad is not None]
        return nn.utils.get_total_norm(gradients).square().to(self.ranks.device)

    def set_learning_rate(self, factor: float) -> float:
        """Set the rates to this multiple of their peaks, and return that of the first group."""
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        return self._peaks[0] * factor

    def step(self, backend: DdpBackend, norm: Tensor, max_norm: float) -> None:
        nn.utils.clip_grads_with_norm_(self.owned.values(), max_norm, norm)
        self.optimizer.step()
        for name, owner in self.owners.items():
            backend.broadcast_weight(self.head.get_parameter(name), self.owned.get(name), owner)

    def drop_gradients(self) -> None:
        self.optimizer.zero_grad()

    def tensors(self) -> list[Tensor]:
        values = (value for state in self.optimizer.state.values() for value in state.values())
        return [*self.owned.values(), *(value for value in values if isinstance(value, Tensor))]

    def gather_state(self) -> OptimizerState:
        """Return the state of all ranks, on the CPU of the first. All ranks must call this."""
        local = {name: self.optimizer.state.get(weight, {}) for name, weight in self.owned.items()}
        outline = {
            name: {
                key: value.to("meta") if isinstance(value, Tensor) else value for key, value in state.items()
            }
            for name, state in local.items()
        }
        whole: OptimizerState = {}
        device = self.ranks.device
        for owner, states in enumerate(self.ranks.gather(outline)):
            for name, state in states.items():
                for key, value in state.items():
                    if isinstance(value, Tensor):  # one at a time, so that no device has to hold them all
                        value = local[name][key] if name in local else torch.empty_like(value, device=device)
                        value = self.ranks.broadcast(value.to(device).contiguous(), owner)
                    if self.ranks.rank == 0:
                        whole.setdefault(name, {})[key] = value.cpu() if isinstance(value, Tensor) else value
        return whole

    def load_state(self, whole: OptimizerState) -> None:
        """Copy this rank's part of the state, so `whole` may be mapped from a file that is later deleted."""
        state = {
            index: {
                key: value.clone() if isinstance(value, Tensor) else value
                for key, value in whole[name].items()
            }
            for index, name in enumerate(self.owned)
            if name in whole
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
