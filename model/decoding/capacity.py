"""Whether our own decoder can run a target on a machine, known before any weight is read."""

from collections.abc import Sequence

import torch

from eagle3_mla.console import human_bytes
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.machine import USABLE, Machine
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize


def decoding_obstacle(config: TargetConfig, dtype: torch.dtype, machines: Sequence[Machine]) -> str | None:
    """Why the target cannot decode, as a clause for a message. Its layers are spread over `machines`."""
    if config.unsupported:
        return f"our runtime does not support it ({config.unsupported})"
    need, free = TargetSize.of(config).loaded_bytes(dtype), sum(map(_device_bytes, machines))
    if need > USABLE * free:
        return f"its weights take {human_bytes(need)}, and {human_bytes(free)} are free"
    return None


def decoding_obstacle_here(
    config: TargetConfig, dtype: str = "auto", devices: Sequence[torch.device] | None = None
) -> str | None:
    """The same for this machine's `devices`, or its default one."""
    distinct = list(dict.fromkeys(devices or [default_device()]))
    return decoding_obstacle(config, inference_dtype(dtype, distinct[0]), list(map(Machine.here, distinct)))


def cache_rows_that_fit(
    config: TargetConfig, dtype: torch.dtype, machine: Machine, tokens: int, extra_token_bytes: int = 0
) -> int:
    """How many sequences of `tokens` tokens have room for their cache, once the weights are loaded."""
    cache_bytes = (
        config.layers * config.cache.parts * config.cache.groups * config.cache.width * dtype.itemsize
    )
    room = USABLE * _device_bytes(machine) - TargetSize.of(config).loaded_bytes(dtype)
    return max(int(room // (tokens * (cache_bytes + extra_token_bytes))), 0)


def _device_bytes(machine: Machine) -> float:
    return machine.host if machine.gpu is None else machine.gpu
