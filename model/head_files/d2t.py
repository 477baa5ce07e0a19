"""Reading a head's vocabulary from `d2t`."""

from typing import Literal

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import HeadConfig

MapKind = Literal["auto", "offsets", "ids"]
# Two neighbouring tokens that are both kept have the same offset. So a map of at least this length with no
# repeated value is taken to hold ids.
_LONG_ENOUGH_TO_TELL = 16


class MapHoldsIds(UserError):
    """`d2t` holds target ids, to which the engines would add the draft id."""


def read_vocabulary(
    d2t: Tensor | None, t2d: Tensor | None, config: HeadConfig, kind: MapKind = "auto"
) -> Tensor:
    """Return the target id of each draft id.

    `auto` takes offsets, and refuses a map that seems to hold ids.
    """
    size = config.draft_vocab_size
    if size > config.vocab_size:
        raise UserError(f"draft_vocab_size is {size}, more than vocab_size.")
    if d2t is None and not config.pruned:
        return torch.arange(size)
    if d2t is None:
        raise UserError(f"d2t is missing, so nothing says which {size} tokens the head drafts.")
    if d2t.shape != (size,) or d2t.dtype not in (torch.int32, torch.int64):
        raise UserError(f"d2t must hold {size} integers, but it is {list(d2t.shape)} of {d2t.dtype}.")
    as_ids = d2t.long()
    as_offsets = as_ids + torch.arange(size)
    if kind == "auto" and _holds_ids(as_ids, as_offsets, t2d, config.vocab_size):
        raise MapHoldsIds("d2t holds target ids, but engines read it as offsets and add the draft id.")
    ids = as_ids if kind == "ids" else as_offsets
    if not _is_vocabulary(ids, config.vocab_size):
        raise UserError(f"d2t does not lead to distinct target ids below {config.vocab_size}.")
    return ids


def _holds_ids(as_ids: Tensor, as_offsets: Tensor, t2d: Tensor | None, vocab_size: int) -> bool:
    if not _is_vocabulary(as_ids, vocab_size):
        return False
    if not _is_vocabulary(as_offsets, vocab_size):
        return True
    if t2d is not None and t2d.shape == (vocab_size,):
        for reading in (as_offsets, as_ids):
            if torch.equal(t2d.nonzero()[:, 0], reading.sort().values):
                return reading is as_ids
    return len(as_ids) >= _LONG_ENOUGH_TO_TELL


def _is_vocabulary(ids: Tensor, vocab_size: int) -> bool:
    return bool(ids.min() >= 0 and ids.max() < vocab_size) and len(ids.unique()) == len(ids)
