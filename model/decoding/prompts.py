"""The prompts of one prefill, padded to a batch, with their images' vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Prompts:
    """A batch of prompts.

    Padding lands in the slots past a row's length, which no real token sees. Each prompt ends in an extra 0.
    It stands in for the token after its last one, which a drafter reads again once that token is known.
    """

    tokens: Tensor  # [rows, the longest + 1], on the device
    # For each row that has images: the positions of their vectors, and those vectors on the host.
    images: dict[int, tuple[NDArray[np.int64], Tensor]]

    @classmethod
    def of(
        cls, prompts: Sequence[Sequence[int]], vectors: Sequence[Tensor | None], device: torch.device
    ) -> Self:
        tokens = pad_sequence([torch.tensor([*prompt, 0]) for prompt in prompts], batch_first=True)
        images = {
            row: (np.flatnonzero(tokens[row].numpy() < 0), own)
            for row, own in enumerate(vectors)
            if own is not None
        }
        return cls(tokens.to(device), images)

    def first(self) -> "Prompts":
        return Prompts(self.tokens[:1], {row: own for row, own in self.images.items() if row == 0})

    def between(self, begin: int, stop: int) -> tuple[Tensor, Tensor | None]:
        """Return these positions' tokens, and a vector for each negative one. The device is not read."""
        parts = [own[slice(*at.searchsorted([begin, stop]))] for at, own in self.images.values()]
        vectors = torch.cat(parts).to(self.tokens.device) if any(map(len, parts)) else None
        return self.tokens[:, begin:stop], vectors
