"""Whether our own decoder can run a target on a machine, known before any weight is read."""

from collections.abc import Sequence

import torch

from eagle3_mla.console import human_bytes
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.kernels.choice.chooser import kernel_setting
from eagle3_mla.model.machine import NO_MEMORY, USABLE, Machine, Memory
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.sizes import TargetSize


def decoding_obstacle(config: TargetConfig, dtype: torch.dtype, machines: Sequence[Machine]) -> str | None:
    """Return why the target cannot decode, as a clause for a message.

    Its layers are spread over `machines`.
    """
    if config.unsupported:
        return f"our runtime does not support it ({config.unsupported})"
    if obstacle := family_of(config).decoding_obstacle:
        return obstacle
    need = TargetSize.of(config).loaded_bytes(dtype)
    free = sum(map(_device_bytes, machines))
    if need > USABLE * free:
        return f"its weights take {human_bytes(need)}, and {human_bytes(free)} are free"
    return None


def decoding_obstacle_here(
    config: TargetConfig, dtype: str = "auto", devices: Sequence[torch.device] | None = None
) -> str | None:
    """Return `decoding_obstacle` for this machine's `devices`, or for its default one."""
    return decoding_obstacle(config, *_here(dtype, devices))


def _here(dtype: str, devices: Sequence[torch.device] | None) -> tuple[torch.dtype, list[Machine]]:
    distinct = list(dict.fromkeys(devices or [default_device()]))
    return inference_dtype(dtype, distinct[0]), list(map(Machine.here, distinct))


def should_dequantize(
    config: TargetConfig, dtype: torch.dtype, machines: Sequence[Machine], compiled: bool = False
) -> bool:
    """Return whether to dequantize the weights as they are loaded.

    With the fused kernels switched off, every pass would dequantize quantised weights again.
    They are then dequantized once, if that leaves half of the memory.
    """
    is_plain = compiled or kernel_setting() == "torch"
    need = TargetSize.of(config).loaded_bytes(dtype, dequantize=True)
    return is_plain and need <= USABLE / 2 * sum(map(_device_bytes, machines))


def should_dequantize_here(
    config: TargetConfig, dtype: str, devices: Sequence[torch.device] | None = None, compiled: bool = False
) -> bool:
    return should_dequantize(config, *_here(dtype, devices), compiled)


def cache_rows_that_fit(
    config: TargetConfig,
    dtype: torch.dtype,
    machine: Machine,
    tokens: int,
    extra_token_bytes: int = 0,
    reserved: Memory = NO_MEMORY,
) -> int:
    """Return how many sequences of `tokens` tokens have room for their cache, once the weights are loaded.

    `reserved` is what else will be taken, such as a vision tower's memory.
    """
    cache_bytes = config.layers * config.cache.numbers * dtype.itemsize
    weights = TargetSize.of(config).loaded_bytes(dtype, should_dequantize(config, dtype, [machine]))
    room = USABLE * _device_bytes(machine) - weights - reserved.device
    if machine.gpu is None:
        room -= reserved.host
    return max(int(room // (tokens * (cache_bytes + extra_token_bytes))), 0)


def _device_bytes(machine: Machine) -> float:
    return machine.host if machine.gpu is None else machine.gpu
