"""The EAGLE-3 head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.heads.base import Head, HeadLayer
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.kernels.linear import compute_dtype
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.norm import RMSNorm


class Eagle3DeepseekV2ForCausalLM(Head):
    """Its parameters have the names that the engines load. The token enters through attention alone."""

    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        fc = Linear(len(config.aux_layers) * config.hidden_size, config.hidden_size)
        super().__init__(config, embedding, vocabulary, fc, [HeadLayer(config, 0, reads_token=True)])
        count = len(config.aux_layers) * config.fc_norm
        self.fc_norm = nn.ModuleList(RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(count))

    def project(self, aux: Tensor) -> Tensor:
        if self.fc_norm:
            parts = aux.chunk(len(self.fc_norm), -1)
            aux = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(aux.to(compute_dtype(self.fc.weight)))

    def attention_input(self, index: int, tokens: Tensor, stream: Tensor) -> Tensor:
        layer = self.layer(index)
        embedded = layer.input_layernorm(F.embedding(tokens, self.embedding))
        return torch.cat([embedded, layer.hidden_norm(stream)], -1)
