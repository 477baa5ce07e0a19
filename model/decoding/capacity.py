"""Whether our own decoder can run a target on this machine, known before any weight is read."""

from collections.abc import Sequence

import torch

from eagle3_mla.console import human_bytes
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.machine import USABLE, Machine
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize


def decoding_obstacle(
    config: TargetConfig, dtype: str = "auto", devices: Sequence[torch.device] | None = None
) -> str | None:
    """Why the target cannot decode here, as words that follow a colon."""
    if config.unsupported:
        return f"our runtime does not support it ({config.unsupported})"
    width, free = _width_and_free_bytes(dtype, devices)
    need = TargetSize.of(config).parameters * width
    if need > USABLE * free:
        return f"its weights take {human_bytes(need)}, and {human_bytes(free)} are free"
    return None


def cache_rows_that_fit(config: TargetConfig, dtype: str, tokens: int, more_per_token: int = 0) -> int:
    """Rows of `tokens` tokens that the default device has room for, beside weights not yet loaded.

    `more_per_token` is in bytes, and comes on top of the cache.
    """
    width, free = _width_and_free_bytes(dtype, None)
    row = config.layers * config.cache.parts * config.cache.groups * config.cache.width * tokens * width
    row += tokens * more_per_token
    return max(int((USABLE * free - TargetSize.of(config).parameters * width) // row), 0)


def _width_and_free_bytes(dtype: str, devices: Sequence[torch.device] | None) -> tuple[int, float]:
    distinct = list(dict.fromkeys(devices or [default_device()]))
    free = sum(machine.gpu or machine.host for machine in map(Machine.here, distinct))
    return inference_dtype(dtype, distinct[0]).itemsize, free
