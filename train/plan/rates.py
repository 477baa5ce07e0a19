"""The cost model's rates, which are what an H100 sustains. docs/gpu.md says how they were checked."""

from dataclasses import astuple, dataclass

import torch

PRODUCT_FLOPS = 700e12  # in 16-bit matrix products
ATTENTION_FLOPS = 300e12  # in flash attention, counted at the width that the kernel is given
TRITON_ATTENTION_FLOPS = 290e12  # in ours: what its prototype reached, forward and backward together
FLOAT32_FLOPS = 50e12  # in any of these, without tensor cores: 3/4 of the data sheet's figure
MEMORY_SPEED = 2.6e12  # bytes a second
PINNED_COPY_SPEED, PAGEABLE_COPY_SPEED = 50e9, 6.1e9  # between the host and the GPU
LINK_SPEED = 300e9  # from one GPU to the others of its node: two thirds of NVLink's data sheet

# These two were fitted to decoding on an H200: to a step in a CUDA graph, and to an eager round.
LAUNCH_SECONDS = 3.1e-6  # that an operation takes on the GPU beyond its arithmetic and bytes
HOST_SECONDS = 32e-6  # that Python takes to issue an operation, outside a graph


@dataclass(frozen=True)
class HostCosts:
    """The CPU seconds that one thread takes for a byte of features or weights, with no wait for a disk."""

    read: float  # from a file into memory that is used again
    feed: float  # from shards into packs, verified
    whole: float  # from shards into new memory, verified and scanned, as an evaluation reads them
    copy: float  # from a window in memory into packs
    write: float  # from a back end into shards, scanned and hashed


# As `make bench-host` measured them: see docs/gpu.md.
HOST_COSTS = HostCosts(read=0.1e-9, feed=0.2e-9, whole=0.6e-9, copy=0.1e-9, write=0.6e-9)


@dataclass(frozen=True)
class Work:
    """What a GPU has to do for something, such as one token or one optimizer step."""

    products: float = 0.0  # floating-point operations
    attention: float = 0.0  # floating-point operations, without padding
    bytes: float = 0.0  # read and written by all other operations
    launches: float = 0.0
    copy_seconds: float = 0.0  # for which the GPU waits

    def __add__(self, other: "Work") -> "Work":
        return Work(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, times: float) -> "Work":
        return Work(*(part * times for part in astuple(self)))

    @property
    def flops(self) -> float:
        return self.products + self.attention

    def seconds(self, dtype: torch.dtype, attention_rate: float) -> float:
        """The GPU's time, or the time in which the host issues the work if that is longer."""
        computing = self.products / PRODUCT_FLOPS + self.attention / attention_rate
        if dtype == torch.float32:
            computing = self.flops / FLOAT32_FLOPS
        on_gpu = computing + self.bytes / MEMORY_SPEED + self.launches * LAUNCH_SECONDS
        return max(on_gpu, self.launches * HOST_SECONDS) + self.copy_seconds


def attention_rate(key_width: int, value_width: int, fused: bool) -> float:
    """PyTorch's flash attention needs keys and values padded to one width."""
    if fused:
        return TRITON_ATTENTION_FLOPS
    return ATTENTION_FLOPS * (key_width + value_width) / (2 * max(key_width, value_width))
