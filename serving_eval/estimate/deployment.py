"""The hardware that a speedup is estimated for."""

from dataclasses import dataclass
from typing import get_args

from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import GPUS, Gpu, Parallelism, parse_hardware

DEFAULT_GPU = GPUS["H200"]


@dataclass(frozen=True)
class Deployment:
    """How the target will be served, as far as the user has said."""

    gpu: Gpu = DEFAULT_GPU
    count: int | None = None  # None for the fewest, among the powers of two, that hold the target
    parallelism: Parallelism = "tp"
    context: int | None = None  # the tokens in a request's cache; None for the mean of the stored text

    @classmethod
    def parse(
        cls,
        hardware: str | None,
        parallelism: Parallelism | None,
        context: int | None,
        option: str = "--hardware",
    ) -> "Deployment":
        """Read the options. `hardware` is a GPU's name, with or without a count: H200 or 8xH200."""
        gpu, count = (DEFAULT_GPU, None) if hardware is None else parse_hardware(hardware, option)
        if parallelism not in (None, *get_args(Parallelism)):
            raise UserError(f"--parallelism is {parallelism}, which is neither tp nor dp.")
        return cls(gpu, count, parallelism or "tp", context)

    def __str__(self) -> str:
        how = (
            "tensor-parallel" if self.parallelism == "tp" else "data-parallel attention and parallel experts"
        )
        return f"{self.count} x {self.gpu.name}" + (f", {how}" if self.count != 1 else "")
