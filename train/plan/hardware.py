"""The machine that a plan is made for: this one, or one that the user describes."""

import functools
import math
import time
from dataclasses import dataclass

import torch

from eagle3_mla.model.devices import default_device, describe_device
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.machine import Machine, free_disk
from eagle3_mla.recipe import Recipe

_CPU_EFFICIENCY = 0.6  # of the speed of one large matrix product


@dataclass(frozen=True)
class Hardware:
    name: str
    machine: Machine  # for one rank
    ranks: int
    free_disk: float
    disk_speed: float  # bytes a second, for each rank
    flops: float | None  # as the user gave it. Without it a GPU follows the cost model, and a CPU is measured

    @classmethod
    def assumed(
        cls,
        recipe: Recipe,
        gpus: int,
        gpu_gb: float | None,
        host_gb: float | None,
        disk_gb: float | None,
        disk_speed: float,
        tflops: float | None,
    ) -> "Hardware":
        """This machine, except for what is given. A GPU that is given comes with 256 GB of host memory."""
        here = Machine.here(default_device())
        elsewhere = gpu_gb is not None and here.gpu is None
        host = host_gb * 1e9 / gpus if host_gb else 256e9 if elsewhere else here.host / gpus
        machine = Machine(gpu_gb * 1e9 if gpu_gb else here.gpu, host)
        disk = disk_gb * 1e9 if disk_gb else math.inf if elsewhere else free_disk(recipe.features_dir)
        name = "GPU" if gpu_gb else describe_device(default_device())
        return cls(name, machine, gpus, disk, disk_speed * 1e9, tflops and tflops * 1e12)


@functools.cache
def cpu_flops(dtype: torch.dtype, size: int = 1024) -> float:
    matrix, seconds = torch.ones(size, size, dtype=dtype), []
    for _ in range(4):
        start = time.perf_counter()
        linear(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) * _CPU_EFFICIENCY
