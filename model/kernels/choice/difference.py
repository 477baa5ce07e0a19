"""How far a candidate's results are from the plain version's: as whole tensors, by rows, and by tiles."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_ROW_ALLOWANCE = 10  # a single row may be this many times further off than a whole tensor
_TILE = 16  # neighbouring numbers of a row: no kernel has a narrower tile
# Rounding stays far below this, and a tile of normal numbers that is left at zero scores about 0.7.
_TILE_TOLERANCE = 1 / 3
NUMBERS_AT_ONCE = 1 << 24  # a trial runs beside a target that may nearly fill the device


def describe_difference(found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> str | None:
    """Return what is wrong with the first of `found` that differs from its `wanted`, or None if all agree."""
    for number, (one, other) in enumerate(zip(found, wanted, strict=True), 1):
        if fault := _difference(one, other, tolerance):
            return f"result {number} of {len(wanted)} {fault}"
    return None


def _difference(found: Tensor, wanted: Tensor, tolerance: float) -> str | None:
    if found.shape != wanted.shape:
        return f"has the shape {list(found.shape)}, not {list(wanted.shape)}"
    if not found.numel():
        return None
    if (~found.isfinite()).any():
        return "holds numbers that were never written, or are not finite"
    pairs = list(zip(_in_chunks(found), _in_chunks(wanted), strict=True))
    errors = torch.cat([(one.float() - other.float()).norm(dim=1) for one, other in pairs])
    sizes = torch.cat([other.float().norm(dim=1) for _, other in pairs])
    whole = float(errors.norm() / sizes.norm().clamp(min=1e-20))
    if not whole <= tolerance:
        return f"has a relative error of {whole:.1e}"
    worst_row = float((errors / sizes.clamp(min=sizes.mean() + 1e-20)).max())
    if worst_row > _ROW_ALLOWANCE * tolerance:
        return f"has a row with a relative error of {worst_row:.1e}"
    typical = sum(float(other.float().abs().sum()) for _, other in pairs) / wanted.numel()
    worst_tile = max(_worst_tile(one.float(), other.float(), typical) for one, other in pairs)
    if worst_tile > _TILE_TOLERANCE:
        return f"has {_TILE} neighbouring numbers that are {worst_tile:.0%} off"
    return None


def _in_chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    rows = torch.atleast_2d(tensor).flatten(0, -2)
    return rows.split(max(NUMBERS_AT_ONCE // rows.shape[1], 1))


def _worst_tile(found: Tensor, wanted: Tensor, typical: float) -> float:
    """Return the largest mean relative error of a tile, which would vanish in a row of thousands.

    No number counts for more than 1: rounding can put a single one on the other side of a threshold.
    """
    errors = (found - wanted).abs_().div_(wanted.abs().clamp_(min=typical + 1e-20)).clamp_(max=1)
    tiles = F.pad(errors, (0, -errors.shape[1] % _TILE)).unflatten(1, (-1, _TILE))
    return float(tiles.mean(2).max())
