"""The GPUs that the cost model knows. The command line imports this, so it has no torch."""

import re
from dataclasses import dataclass
from typing import Literal

from eagle3_mla.errors import UserError

# tp splits every matrix over all GPUs. dp gives each GPU a share of the requests, and of the experts.
Parallelism = Literal["tp", "dp"]


@dataclass(frozen=True)
class Gpu:
    """A kind of GPU, with the figures of its data sheet."""

    name: str
    memory: float  # bytes
    memory_speed: float  # bytes a second
    flops: float  # in dense 16-bit products
    link_speed: float  # bytes a second to the other GPUs, one way


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 80e9, 2.04e12, 312e12, 300e9),
        Gpu("H20", 96e9, 4.0e12, 148e12, 450e9),
        Gpu("H100", 80e9, 3.35e12, 989e12, 450e9),
        Gpu("H800", 80e9, 3.35e12, 989e12, 200e9),
        Gpu("H200", 141e9, 4.8e12, 989e12, 450e9),
        Gpu("B200", 180e9, 7.7e12, 2250e12, 900e9),
        Gpu("GB200", 186e9, 8e12, 2500e12, 900e9),
        Gpu("B300", 270e9, 7.7e12, 2250e12, 900e9),
        Gpu("GB300", 279e9, 8e12, 2500e12, 900e9),
    )
}
H100 = GPUS["H100"]
_NAME = re.compile(r"\s*(?:([1-9][0-9]{0,3})\s*[X×*]?\s*)?([A-Z]+[0-9]+)\s*")


def parse_hardware(text: str, option: str = "--hardware") -> tuple[Gpu, int | None]:
    """Return the GPU and the count that an `option` names, as in H200 or 8xH200."""
    found = _NAME.fullmatch(text.upper())
    if not found or found[2] not in GPUS:
        raise UserError(f"{option} is {text}. Write it as in 8xH200, with one of {', '.join(GPUS)}.")
    return GPUS[found[2]], int(found[1]) if found[1] else None


def gpu_named(device_name: str) -> Gpu | None:
    """Return the GPU that a driver's name stands for, such as "NVIDIA A100-SXM4-80GB"."""
    return next((GPUS[word] for word in re.findall(r"\w+", device_name) if word in GPUS), None)
