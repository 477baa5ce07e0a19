"""A candidate against the plain version: natively where there is a GPU, else in Triton's interpreter.

Nothing here comes from the product's comparison, so that the two share no blind spot.
"""

import importlib.util
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from eagle3_mla.model.devices import default_device
from eagle3_mla.model.kernels.choice.operation import TRITON, Case

DEVICE = default_device()
DTYPES = [torch.float32, torch.bfloat16]
# `make gpu-check` runs the tests with this mark too.
kernel_test = [
    pytest.mark.kernels,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
]


@contextmanager
def nan_in_new_tensors():
    def filling(allocate):
        def filled(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 77)

        return filled

    with ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
            stack.enter_context(mock.patch.object(owner, name, filling(getattr(owner, name))))
        yield


def assert_close(found, wanted, within):
    """Each tensor as a whole, and every single number beside its own size and that of its neighbours."""
    for index, (one, other) in enumerate(zip(found, wanted, strict=True)):
        assert one.shape == other.shape, f"result {index}"
        one, other = one.double(), other.double()
        assert (one - other).norm() <= within * other.norm(), f"result {index}"
        squares = other.square()
        size = (squares + squares.mean(-1, keepdim=True) + squares.mean()).sqrt()
        wrong = (one - other).abs() > 4 * within * size
        assert not wrong.any(), f"result {index}, at {wrong.nonzero()[:5].tolist()}"


def assert_agrees(operation, dtype, rows, candidate=TRITON, within=None, device=DEVICE, **widths):
    """On the inputs of the operation's own trial, which gives the gradients too."""
    case = Case(operation, device, dtype, tuple(widths.items()))
    run = case.trial(rows)
    version = operation.version(candidate)
    with nan_in_new_tensors():
        found = run(version)
    wanted = case.trial(rows)(operation.plain)
    assert_close(found, wanted, within or (1e-5 if dtype == torch.float32 else 2e-2))
