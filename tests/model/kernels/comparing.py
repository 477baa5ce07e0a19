"""A candidate against the plain version: natively where there is a GPU, else in Triton's interpreter."""

import importlib.util

import pytest
import torch

from eagle3_mla.model.devices import default_device
from eagle3_mla.model.kernels.choice.comparison import relative_error
from eagle3_mla.model.kernels.choice.operation import TRITON, Case

DEVICE = default_device()
DTYPES = [torch.float32, torch.bfloat16]
# `make gpu-check` runs the tests with this mark too.
kernel_test = [
    pytest.mark.kernels,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
]


def assert_agrees(operation, dtype, rows, candidate=TRITON, within=None, device=DEVICE, **widths):
    """On the operation's own trial, which holds the gradients too."""
    run = Case(operation, device, dtype, tuple(widths.items())).trial(rows)
    error = relative_error(run(operation.version(candidate)), run(operation.plain))
    assert error < (within or (1e-5 if dtype == torch.float32 else 2e-2))
