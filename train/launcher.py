"""What `accelerate launch` or `torchrun` asked for, known before any process group exists."""

import os
from dataclasses import dataclass
from typing import Literal

from eagle3_mla.errors import UserError

_ALTERNATIVE = "Launch with ddp.yaml, zero1.yaml, zero2.yaml or fsdp2.yaml from recipes/accelerate/."


@dataclass(frozen=True)
class Launch:
    rank: int
    local_rank: int
    ranks: int
    backend: Literal["ddp", "deepspeed", "fsdp"]

    @classmethod
    def from_environment(cls) -> "Launch":
        rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        if "LOCAL_RANK" in os.environ and _is_on("ACCELERATE_USE_DEEPSPEED"):
            return cls(rank, local_rank, ranks, "deepspeed")
        return cls(rank, local_rank, ranks, "fsdp" if ranks > 1 and _is_on("ACCELERATE_USE_FSDP") else "ddp")


def check_launch(launch: Launch) -> None:
    """Refuse what cannot train a head, before any long work."""
    if _is_on("ACCELERATE_USE_MEGATRON_LM") or _is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise unsupported("Tensor, context and pipeline parallelism are", "the head has one layer")
    if launch.backend == "fsdp" and os.environ.get("FSDP_VERSION") != "2":
        raise unsupported("FSDP version 1 is", "it flattens the matrices that Muon needs whole")
    if launch.backend == "fsdp" and _is_on("FSDP_OFFLOAD_PARAMS"):
        raise unsupported("FSDP's offloading is", "every pack reads all of the head's weights")
    if launch.backend == "deepspeed":
        from eagle3_mla.train.deepspeed_zero import zero_plugin

        zero_plugin()


def unsupported(what_is: str, reason: str) -> UserError:
    return UserError(f"{what_is} not supported: {reason}. {_ALTERNATIVE}")


def overruled_settings() -> list[str]:
    """A sentence for each setting of the launcher that the recipe decides instead."""
    decided = (
        ("mixed_precision", "ACCELERATE_MIXED_PRECISION", ("no",), "train.dtype"),
        ("dynamo_backend", "ACCELERATE_DYNAMO_BACKEND", ("no",), "train.compile"),
        ("gradient_clipping", "ACCELERATE_GRADIENT_CLIPPING", ("none", "auto"), "train.max_grad_norm"),
        (
            "gradient_accumulation_steps",
            "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
            ("1", "auto"),
            "train.batch_labels",
        ),
    )
    return [
        f"The launcher's {name}={os.environ[variable]} has no effect: {key} decides that."
        for name, variable, neutral, key in decided
        if os.environ.get(variable, neutral[0]).lower() not in neutral
    ]


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")
