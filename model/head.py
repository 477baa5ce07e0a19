"""The EAGLE-3 head with MLA attention. Its parameters have the names that the engines load.

Row t pairs the target's state at position t with token t + 1, has position t, and predicts token t + 2.
Each further draft step feeds the row its own output and the next token, one position later.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.head_config import HeadConfig
from eagle3_mla.model.layers import RMSNorm, SwiGLU
from eagle3_mla.model.linear import Linear
from eagle3_mla.model.mla import MLA
from eagle3_mla.model.rope import Rope

_INITIAL_DEVIATION = 0.02


class HeadLayer(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(hidden, eps)
        self.hidden_norm = RMSNorm(hidden, eps)
        self.self_attn = MLA(config.attention, 2 * hidden, hidden, config.rope, eps)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.mlp = SwiGLU(hidden, config.intermediate_size)


class Eagle3DeepseekV2ForCausalLM(nn.Module):
    """The parts of a draft step. Training and decoding put different attention between them."""

    embedding: Tensor  # the target's, frozen
    vocabulary: Tensor  # the target id of each draft id

    def __init__(self, config: HeadConfig, embedding: Tensor, vocabulary: Tensor | None = None) -> None:
        super().__init__()
        self.config = config
        hidden, count = config.hidden_size, len(config.aux_layers)
        self.rope = Rope(config.rope, config.attention.rope_width, interleaved=True)
        self.fc_norm = nn.ModuleList(
            RMSNorm(hidden, config.rms_norm_eps) for _ in range(count * config.fc_norm)
        )
        self.fc = Linear(count * hidden, hidden)
        self.layers = nn.ModuleList([HeadLayer(config)])
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = Linear(hidden, config.draft_vocab_size)
        if vocabulary is None:
            vocabulary = torch.arange(config.draft_vocab_size, device="cpu")
        self.register_buffer("embedding", embedding.detach(), persistent=False)
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    @property
    def layer(self) -> HeadLayer:
        layer = self.layers[0]
        assert isinstance(layer, HeadLayer)
        return layer

    def initialize(self, generator: torch.Generator) -> None:
        for module in self.modules():
            if isinstance(module, Linear):
                nn.init.normal_(module.weight, std=_INITIAL_DEVIATION, generator=generator)

    def project(self, aux: Tensor) -> Tensor:
        """The state of a first draft step, from the target's concatenated aux states."""
        if self.fc_norm:
            parts = aux.chunk(len(self.fc_norm), -1)
            aux = torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)
        return self.fc(aux.to(self.fc.weight.dtype))

    def attention_input(self, tokens: Tensor, state: Tensor) -> Tensor:
        embedded = self.layer.input_layernorm(F.embedding(tokens, self.embedding))
        return torch.cat([embedded, self.layer.hidden_norm(state)], -1)

    def finish(self, state: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """What `lm_head` reads, and the state of the next step."""
        layer = self.layer
        # Mixed precision keeps the residual stream in the weights' float32.
        state = state.to(self.norm.weight.dtype) + attended
        state = state + layer.mlp(layer.post_attention_layernorm(state))
        output = self.norm(state)
        return output, output if self.config.norm_output else state


Head = Eagle3DeepseekV2ForCausalLM
