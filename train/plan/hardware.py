"""The machine that a plan is made for: this one, or one that the user describes."""

import functools
import math
import os
import time
from dataclasses import dataclass

import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import H100, Gpu, gpu_named, parse_hardware
from eagle3_mla.model.devices import default_device, describe_device
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.machine import Machine, free_disk
from eagle3_mla.recipe import Recipe

_CPU_EFFICIENCY = 0.6  # of the speed of one large matrix product
NODE_GPUS = 8
_CORES_FOR_A_GPU = 16  # of a machine that the user describes


@dataclass(frozen=True)
class Hardware:
    name: str
    machine: Machine  # for one rank
    ranks: int
    free_disk: float
    disk_speed: float  # bytes a second, for each node
    flops: float | None  # as the user gave it. Without it a GPU follows the cost model, and a CPU is measured
    cores: int  # of each node
    is_here: bool  # whether the host is this machine
    gpu: Gpu = H100  # the GPU whose rates the cost model takes
    server: tuple[Gpu, int | None] | None = None  # the GPUs that serve the target, if the user named them

    @property
    def nodes(self) -> int:
        return math.ceil(self.ranks / self.machine.ranks)

    @classmethod
    def of_run(cls, machine: Machine, ranks: int) -> "Hardware":
        """Return the hardware of a run that is starting, which asks about memory and not about time."""
        return cls("", machine, ranks, math.inf, math.inf, None, os.cpu_count() or 1, True)

    @classmethod
    def assumed(
        cls,
        recipe: Recipe,
        gpus: int | None,
        gpu_gb: float | None,
        host_gb: float | None,
        disk_gb: float | None,
        disk_speed: float,
        tflops: float | None,
        cores: int | None = None,
        named: str | None = None,
    ) -> "Hardware":
        """Return this machine, except for what is given. `named` is a value of `--hardware`.

        On a machine without a GPU, each one that is given comes with 256 GB and 16 cores.
        """
        here = Machine.here(default_device())
        name = "GPU" if gpu_gb else describe_device(default_device())
        gpu = gpu_named(name) or H100
        if named is not None:
            gpu, count = parse_hardware(named)
            if count and gpus and count != gpus:
                raise UserError(f"--hardware names {count} GPUs, and --gpus {gpus}. Give the number once.")
            name = gpu.name
            gpus = count or gpus
            gpu_gb = gpu_gb or gpu.memory / 1e9
        gpus = gpus or 1
        elsewhere = gpu_gb is not None and here.gpu is None
        host = host_gb * 1e9 / gpus if host_gb else 256e9 if elsewhere else here.host / gpus
        node_gpus = math.ceil(gpus / math.ceil(gpus / NODE_GPUS))
        machine = Machine(gpu_gb * 1e9 if gpu_gb else here.gpu, host, node_gpus)
        disk = disk_gb * 1e9 if disk_gb else math.inf if elsewhere else free_disk(recipe.features_dir)
        cores = cores or (_CORES_FOR_A_GPU * node_gpus if elsewhere else os.cpu_count() or 1)
        flops = tflops and tflops * 1e12
        return cls(name, machine, gpus, disk, disk_speed * 1e9, flops, cores, not elsewhere, gpu)


@functools.cache
def cpu_flops(dtype: torch.dtype, size: int = 1024) -> float:
    matrix = torch.ones(size, size, dtype=dtype)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        linear(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) * _CPU_EFFICIENCY
