"""Every operation of the package at small widths, and the ways in which a kernel can leave work undone."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import torch

import eagle3_mla.model
from eagle3_mla.model.kernels.choice.operation import Case, Operation
from eagle3_mla.model.kernels.dequantization import QuantizedFormat
from eagle3_mla.model.kernels.routing import Routing

CPU = torch.device("cpu")
TILE = 16
INT4 = QuantizedFormat("INT4", (1, 16), torch.bfloat16)
# A trial's widths, by their names. Any other is 32 if it is a number, on if it is a switch, or bfloat16.
_BY_TYPE = {int: 32, bool: True, torch.dtype: torch.bfloat16}
_BY_NAME = {
    **dict.fromkeys(["heads", "key_heads", "groups", "steps", "taps", "own", "parts", "active"], 2),
    **dict.fromkeys(["stored", "gate_up", "down"], INT4),
    "tokens": 4,
    "experts": 8,
    "rope": 16,
    "rotary": 16,
    "long": 0,
    "lowest": -5.0,
    "loss": "lk_hybrid",
    "vocabulary": 256,
    "pack": "chats",
    "routing": Routing(2, 1, 1, True, True, 1.0),
}


def every_operation():
    found = {}
    for module in pkgutil.walk_packages(eagle3_mla.model.__path__, "eagle3_mla.model."):
        if "Operation(" in Path(module.module_finder.find_spec(module.name).origin).read_text():
            members = vars(importlib.import_module(module.name)).values()
            found |= {one.name: one for one in members if isinstance(one, Operation)}
    return list(found.values())


def small_case(operation, **given):
    """In bfloat16, where the comparison allows most. `given` widths count where the trial has them."""
    _, *parameters = inspect.signature(operation.trial).parameters.values()
    named = _BY_NAME | given
    widths = [(p.name, named[p.name] if p.name in named else _BY_TYPE[p.annotation]) for p in parameters]
    dtype = torch.float32 if operation.name in ("Muon", "routing") else torch.bfloat16  # as in every run
    return Case(operation, CPU, dtype, tuple(widths))


def with_a_tile_of(other, right):
    """Return `right` with one tile of `other`: the one in which `right` is nearest to its average size."""
    rows = torch.atleast_2d(right).flatten(0, -2).clone()
    others = other.reshape(rows.shape)
    width = min(TILE, rows.shape[1])
    sizes = rows.float().abs().unfold(1, width, width).mean(2)
    written = (rows != others).unfold(1, width, width).any(2)
    distance = (sizes - sizes.mean()).abs().where(written, torch.inf)
    row, tile = divmod(int(distance.argmin()), sizes.shape[1])
    rows[row, tile * width : (tile + 1) * width] = others[row, tile * width : (tile + 1) * width]
    return rows.view(right.shape)


# Each takes a right result, and returns what a faulty kernel would have left.
FAULTS = {
    "writes nothing": torch.empty_like,
    "skips a tile": lambda right: with_a_tile_of(right.new_empty(right.shape), right),
    "leaves zeros in a tile": lambda right: with_a_tile_of(torch.zeros_like(right), right),
}
