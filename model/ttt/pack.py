"""A pack is what one forward pass trains on: several samples side by side, with no padding.

A pack has an entry for each of its *tokens*, which the head turns into a key and a value. Only the trained
ones, the *rows*, also make a query and a prediction. Each row has one *label*, so tensors that are [rows]
here are [labels] in the loss.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class RowRange:
    """Consecutive trained rows, as indices into the pack's tokens. A reply gives one range."""

    sample_start: int  # the first token of their sample, from which on they attend
    start: int
    count: int


@dataclass(frozen=True)
class Distractors:
    """Tokens of other conversations, which stand for the text in the gaps of a pack's positions.

    Each counts `copies` times in a softmax, so a few hundred take as much attention as a long context does.
    """

    excerpts: "Pack"  # its ranges cover all its tokens, and its positions rise. It has no labels
    copies: float
    seen_by: np.ndarray  # [the pack's tokens]: whether each attends to them

    @property
    def bias(self) -> float:
        """What is added to their attention scores."""
        return math.log(self.copies)


@dataclass(frozen=True)
class Pack:
    """The inputs and the labels of one forward pass.

    Say that row i is at position t. It reads the target's state at t and token t + 1. Its label, label i, is
    the target's distribution at t + 1, which predicts token t + 2. At TTT step k, row i is k tokens further:
    it is fed the step-0 token of row i + k and is trained on label i + k, if both rows lie in one range.
    """

    next_tokens: Tensor  # [tokens]: at t, token t + 1
    aux: Tensor  # [tokens, aux layers * hidden]
    positions: Tensor  # [tokens], counted from each sample's start, with any gaps
    rows: Tensor  # [rows]: the indices of the tokens that are trained
    final: Tensor  # [rows, hidden]: the target's final state at each label
    label_tokens: Tensor  # [rows]: the token that the text has after each label's position
    weights: Tensor  # [steps, rows]: each label's weight in the loss. At step k, 0 for a range's first k
    ranges: tuple[RowRange, ...]  # `rows` again, known to the host
    anchors: tuple[int, ...]  # the labels whose rows start drafts. Only a block head leaves any out

    # A prefix that samples share is computed only once. The pack's *own tokens* are those that it computes,
    # which include all trained ones, and `aux` has only those. Their cache entries extend a table, in which
    # earlier packs have left `carried` rows: see `shared_entries.py`.
    own: Tensor | None = None  # [own tokens]: their indices among the tokens. None if all are own
    sources: Tensor | None = None  # [tokens]: each one's row in the table
    carried: int = 0
    is_continued: bool = False  # the next pack uses the table too

    # An image position in `next_tokens` has the placeholder's id, unless the head gets its vector. Then the
    # id is negative, and the k-th such own token takes row k of `image_vectors`. No trained row has one.
    image_vectors: Tensor | None = None  # [images' positions, hidden]
    image_places: tuple[int, ...] = ()  # where those tokens are among the own ones, known to the host

    # A pack that simulates long contexts has gaps in its positions, and usually distractors.
    stretched_positions: np.ndarray | None = None  # `positions` again, known to the host
    distractors: Distractors | None = None

    def vectors_between(self, start: int, stop: int) -> Tensor | None:
        """Return the image vectors that these own tokens take, if they take any."""
        first = bisect_left(self.image_places, start)
        last = bisect_left(self.image_places, stop)
        return self.image_vectors[first:last] if self.image_vectors is not None and first < last else None

    def of_own(self, by_token: Tensor) -> Tensor:
        """Return the own tokens' part of a tensor [tokens, ...], which lines up with `aux`."""
        return by_token if self.own is None else by_token[self.own]

    @property
    def own_rows(self) -> Tensor:
        """The trained rows, as indices into the own tokens."""
        return self.rows if self.sources is None else self.sources[self.rows] - self.carried

    @property
    def samples(self) -> tuple[RowRange, ...]:
        """All tokens, as one range for each sample."""
        ends = {part.sample_start: part.start + part.count for part in self.ranges}
        return tuple(RowRange(start, start, end - start) for start, end in ends.items())

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All tensors, with those of the distractors."""
        nested = self.distractors.excerpts.tensors if self.distractors else {}
        return self._tensor_fields() | {f"distractors.{name}": tensor for name, tensor in nested.items()}

    def _tensor_fields(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {name: change(tensor) for name, tensor in self._tensor_fields().items()}
        if self.distractors:
            changed["distractors"] = replace(self.distractors, excerpts=self.distractors.excerpts.map(change))
        return replace(self, **changed)

    def to(self, device: torch.device) -> Self:
        return self.map(lambda tensor: tensor.to(device, non_blocking=True))
