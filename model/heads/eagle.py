"""The EAGLE-1 style head."""

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head, HeadLayer
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.layers.linear import Linear


class EagleHead(Head):
    """An EAGLE-1 style head, as Mistral Large 3 is served with."""

    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        fc = Linear(2 * config.hidden_size, config.hidden_size)  # reads the token's embedding and the state
        layers = [HeadLayer(config, index) for index in range(config.layers)]
        super().__init__(config, embedding, vocabulary, fc, layers)

    def enter(self, tokens: Tensor, state: Tensor, positions: Tensor) -> Tensor:
        return self.fc(torch.cat([self.embed(tokens).to(state.dtype), state], -1))
