"""The EAGLE-3 head: one MLA decoder layer that reads the target's aux states and the next token.

`base.py` has the parts that all heads share, and the convention for rows and positions.
"""

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import AuxNorms, Head, HeadLayer
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.kernels.linear import compute_dtype
from eagle3_mla.model.layers.linear import Linear


class Eagle3DeepseekV2ForCausalLM(Head):
    """The EAGLE-3 head. Its parameters have the names that the engines load.

    `fc` projects the concatenated aux states [..., aux layers * hidden] to the residual stream [..., hidden].
    The token's embedding is not added to that stream. Attention reads the two side by side, as
    [..., 2 * hidden].
    """

    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        fc = Linear(len(config.aux_layers) * config.hidden_size, config.hidden_size)
        super().__init__(config, embedding, vocabulary, fc, [HeadLayer(config, 0, reads_token=True)])
        self.fc_norm = AuxNorms(config)

    def project(self, aux: Tensor) -> Tensor:
        return self.fc(self.fc_norm(aux).to(compute_dtype(self.fc.weight)))

    def attention_input(self, index: int, tokens: Tensor, stream: Tensor) -> Tensor:
        layer = self.layer(index)
        embedded = layer.input_layernorm(self.embed(tokens))
        return torch.cat([embedded, layer.hidden_norm(stream)], -1)
