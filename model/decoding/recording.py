"""Plain decoding that keeps the target's hidden states, so that its answers need no capture afterwards."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.layers.attention_scope import Ragged
from eagle3_mla.model.target.model import Target


class RecordingDecoder(PlainDecoder):
    """A plain decoder that keeps the target's states.

    When `generate` yields a reply, `released` holds the states of the prompt and the reply, and
    `released_vectors` the prompt's image vectors.
    The reply's last token is never fed to the target, so it has no state.
    """

    def __init__(
        self, target: Target, settings: DecoderSettings, layers: Sequence[int], dtype: torch.dtype
    ) -> None:
        super().__init__(target, settings)
        self.aux_layers = tuple(layers)
        size = (settings.batch_size, self.capacity, len(layers) * target.config.hidden_size)
        self._states = torch.empty(size, dtype=dtype, device=self.device)
        self.released = self._states[0, :0].cpu()  # [tokens, layers * hidden]
        self.released_vectors: Tensor | None = None
        self._vectors: list[Tensor | None] = [None] * settings.batch_size

    def image_vectors(self, row: int, request: Request) -> Tensor | None:
        self._vectors[row] = super().image_vectors(row, request)
        return self._vectors[row]

    def verify(
        self, tokens: Tensor, positions: Tensor, mask: Tensor, context: int, ragged: Ragged | None = None
    ) -> tuple[Tensor, Tensor]:
        choices, aux = super().verify(tokens, positions, mask, context, ragged)
        self._states[torch.arange(len(tokens), device=self.device)[:, None], positions] = aux.to(self._states)
        return choices, aux

    def after_chunk(
        self,
        rows: slice,
        next_tokens: Tensor,
        aux: Tensor,
        start: Tensor,
        context: int,
        next_vectors: Tensor | None,
    ) -> None:
        self._states[rows, context - aux.shape[1] : context] = aux

    def copy_slots(self, source: int, destination: int, slots: int) -> None:
        super().copy_slots(source, destination, slots)
        self._states[destination, :slots] = self._states[source, :slots]

    def release(self, row: int, last_row: int, slots: int) -> None:
        self.released = self._states[row, : int(self.length[row])].to("cpu", copy=True)
        vectors = self._vectors[row]
        self.released_vectors = None if vectors is None else vectors.to(self._states.dtype)
        self._vectors[row] = self._vectors[last_row]
        self._vectors[last_row] = None
        super().release(row, last_row, slots)
