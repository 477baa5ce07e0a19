"""A stand-in for a job's ranks, for code that feeds training without a process group."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class OneOf:
    """A rank whose peers, if it has any, do the same as it does."""

    rank: int = 0
    count: int = 1
    device = torch.device("cpu")

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.count
