"""What one forward pass trains on."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowRange:
    """Consecutive trained rows, as indices into the pack's tokens. Runs follow one another in the queries."""

    sample_start: int
    start: int
    count: int


@dataclass(frozen=True)
class Pack:
    """Samples side by side, with no padding.

    Label i is the target's distribution one position after row i. So at step k, row i - k is fed the
    token that row i has at step 0, and is trained on label i, provided that both lie in one run.
    """

    next_tokens: Tensor  # [tokens]: at t, token t + 1
    aux: Tensor  # [tokens, aux layers * hidden]
    positions: Tensor  # [tokens], counted from each sample's start
    rows: Tensor  # [rows]: the tokens that are trained
    final: Tensor  # [rows, hidden]: the target's final state at each label
    weights: Tensor  # [steps, rows]: of each label at each step; 0 where it has no row
    runs: tuple[RowRange, ...]

    @property
    def samples(self) -> tuple[RowRange, ...]:
        """All tokens, as one run for each sample."""
        ends = {run.sample_start: run.start + run.count for run in self.runs}
        return tuple(RowRange(start, start, end - start) for start, end in ends.items())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Pack":
        tensors = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "runs"}
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in tensors.items()}
        return replace(self, **changed)

    def to(self, device: torch.device) -> "Pack":
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))
