"""An operation with several versions, and the random inputs on which they are compared."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from eagle3_mla.model.devices import dtype_name

Version = TypeVar("Version")
Trial = Callable[[Any], Sequence[Tensor]]  # runs a version on fixed inputs; returns its results and gradients

PLAIN = "torch"
TRITON = "triton"
TRIAL_ROWS = 4093  # so that the last tile is partial, as in a real pack


class NotApplicable(Exception):
    """A candidate does not serve this case, or its package is not installed. That is no fault."""


class RandomInputs:
    """Seeded inputs for a trial with `rows` tokens. Calling it gives standard normal numbers."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rows: int, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self.rows = rows
        self.generator = torch.Generator(device).manual_seed(seed)

    def __call__(self, *size: int, dtype: torch.dtype | None = None, grad: bool = False) -> Tensor:
        drawn = torch.randn(size, generator=self.generator, device=self.device)
        return drawn.to(dtype or self.dtype).requires_grad_(grad)


@dataclass(frozen=True, eq=False)
class Operation(Generic[Version]):
    name: str
    plain: Version
    candidates: Mapping[str, Callable[[], Version]]  # each is imported only when it is tried
    # Takes `RandomInputs`, and a case's widths by name. Where a version updates a tensor in place, the update
    # must outweigh the first value in every row, or a skipped tile would look like rounding.
    trial: Callable[..., Trial]
    # The relative error that is allowed, by the bytes of the narrowest type among the case and its results.
    tolerance: Mapping[int, float] = field(default_factory=lambda: {4: 1e-4, 2: 2e-2})
    # The candidates are PyTorch's own kernels, best first. The first that agrees runs, on every device and
    # under every setting, since the plain version is only their reference and the last resort.
    ranked: bool = False

    def version(self, name: str) -> Version:
        return self.plain if name == PLAIN else self.candidates[name]()


@dataclass(frozen=True)
class Case:
    """An operation at one set of widths. The number of tokens is no part of it."""

    operation: Operation[Any]
    device: torch.device
    dtype: torch.dtype
    widths: tuple[tuple[str, Any], ...]

    def trial(self, rows: int = TRIAL_ROWS, seed: int = 0) -> Trial:
        return self.operation.trial(RandomInputs(self.device, self.dtype, rows, seed), **dict(self.widths))

    def __str__(self) -> str:
        """Describe the case, which is also its key in the records. A switch is named if it is on."""
        words = [
            name if value is True else f"{name} {str(value).removeprefix('torch.')}"
            for name, value in self.widths
            if value is not False
        ]
        return f"{self.operation.name} ({', '.join([dtype_name(self.dtype), *words])})"


def in_triton(module: str, name: str) -> Callable[[], Any]:
    """Return the candidate `name` of `kernels/triton/<module>.py`."""
    return lambda: getattr(importlib.import_module(f"eagle3_mla.model.kernels.triton.{module}"), name)


def with_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> list[Tensor]:
    """Return a trial's results: the `outputs`, then the gradients of those `inputs` that require one."""
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(outputs, wanted, grads) if wanted else ()
    return [*(output.detach() for output in outputs), *gradients]
