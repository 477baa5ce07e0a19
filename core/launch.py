"""What `accelerate launch` or `torchrun` asked for, known before any process group exists."""

import os
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Launch:
    rank: int
    local_rank: int | None  # None unless a launcher started this process as a rank
    ranks: int
    local_ranks: int  # the ranks on this machine
    backend: Literal["ddp", "deepspeed", "fsdp"]
    cpu_only: bool

    @classmethod
    def from_environment(cls) -> "Launch":
        local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
        ranks, local_ranks = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
        backend: Literal["ddp", "deepspeed", "fsdp"] = "ddp"
        if local_rank is not None and is_on("ACCELERATE_USE_DEEPSPEED"):
            backend = "deepspeed"
        elif ranks > 1 and is_on("ACCELERATE_USE_FSDP"):
            backend = "fsdp"
        rank = int(os.environ.get("RANK", 0))
        return cls(rank, local_rank, ranks, local_ranks, backend, is_on("ACCELERATE_USE_CPU"))


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
