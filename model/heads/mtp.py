"""The target's multi-token prediction (MTP) layer as a head."""

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head, HeadLayer
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.norm import RMSNorm


class MtpHead(Head):
    """The multi-token prediction layer of DeepSeek and GLM."""

    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        fc = Linear(2 * config.hidden_size, config.hidden_size)  # reads the token's embedding and the state
        layers = [HeadLayer(config, index) for index in range(config.layers)]
        super().__init__(config, embedding, vocabulary, fc, layers)
        self.enorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.hnorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def enter(self, tokens: Tensor, state: Tensor, positions: Tensor) -> Tensor:
        # vLLM zeroes the embedding at position 0.
        embedded = self.embed(tokens) * (positions > 0)[..., None]
        return self.fc(torch.cat([self.enorm(embedded), self.hnorm(state)], -1))
