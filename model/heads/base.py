"""The parts that all draft heads share. Training and decoding each call them with their own attention.

Row t pairs the target's state at position t with token t + 1, has position t, and predicts token t + 2.
Each further draft step feeds the row its own output and the next token, one position later. Block heads
have the same parts and draft in another way, which `block.py` describes.

`stream` is the residual stream, and `state` is what a draft step starts from. Both are [..., hidden]. `index`
is the number of a layer of the head, whereas `config.index` describes the indexer of sparse attention.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.kernels.linear import compute_dtype
from eagle3_mla.model.layers.attention_scope import CacheScope
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLA
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.rope import Rope
from eagle3_mla.model.layers.sparse_mla import SparseMLA

_INITIAL_DEVIATION = 0.02


class HeadLayer(nn.Module):
    """A decoder layer. With `reads_token`, attention takes the token's embedding beside the stream."""

    def __init__(self, config: HeadConfig, index: int, reads_token: bool = False) -> None:
        super().__init__()
        hidden = config.hidden_size
        eps = config.rms_norm_eps
        shape = config.attention
        self.input_layernorm = RMSNorm(hidden, eps)
        if reads_token:
            self.hidden_norm = RMSNorm(hidden, eps)
        self.self_attn = (
            SparseMLA(shape, config.index, index, hidden, config.rope, eps)
            if config.index
            else MLA(shape, hidden * (2 if reads_token else 1), hidden, config.rope, eps)
        )
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.mlp = (
            MixtureOfExperts(config.experts, hidden)
            if config.experts and index >= config.experts.first_layer
            else SwiGLU(hidden, config.intermediate_size)
        )


class AuxNorms(nn.ModuleList):
    """A norm for each of the concatenated aux states. Without `fc_norm` it is empty, and changes nothing."""

    def __init__(self, config: HeadConfig) -> None:
        count = len(config.aux_layers) if config.fc_norm else 0
        super().__init__(RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(count))

    def forward(self, aux: Tensor) -> Tensor:
        if not self:
            return aux
        return torch.cat([norm(part) for norm, part in zip(self, aux.chunk(len(self), -1), strict=True)], -1)


class Head(nn.Module):
    """The base of every draft head.

    A head has no `forward`. A draft step calls `enter`, and then for each layer `attention_input`, the
    layer's attention and `finish`. The first step's state comes from `project`, and each later step's from
    the `finish` before it. Build a head with `build_head`.

    `enter` and `attention_input` take token ids, or in their place the result of `with_image_vectors`.
    """

    embedding: Tensor  # [target vocabulary, hidden]: the target's, frozen
    vocabulary: Tensor  # [draft vocabulary]: the target id of each draft id

    def __init__(
        self,
        config: HeadConfig,
        embedding: Tensor,
        vocabulary: Tensor | None,
        fc: Linear,
        layers: Iterable[HeadLayer],
    ) -> None:
        """Register the modules.

        The order of registration below is the order in which a seed fills the weights.
        """
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.rope = Rope(config.rope, config.attention.rope_width, interleaved=True)
        self.fc = fc
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = Linear(hidden, config.draft_vocab_size)
        if vocabulary is None:
            vocabulary = torch.arange(config.draft_vocab_size, device="cpu")
        self.register_buffer("embedding", embedding.detach(), persistent=False)
        self.register_buffer("vocabulary", vocabulary, persistent=False)

    def layer(self, index: int = 0) -> HeadLayer:
        layer = self.layers[index]
        assert isinstance(layer, HeadLayer)
        return layer

    def initialize(self, generator: torch.Generator) -> None:
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_INITIAL_DEVIATION, generator=generator)

    def project(self, aux: Tensor) -> Tensor:
        """Return the state of a first draft step, from the target's concatenated aux states.

        EAGLE and MTP heads read one state and take it as it is. The other kinds override this with `fc`.
        """
        return aux.to(compute_dtype(self.fc.weight))

    def with_image_vectors(self, tokens: Tensor, vectors: Tensor) -> Tensor:
        """Return the embeddings of `tokens`, where the k-th negative one takes the k-th row of `vectors`."""
        dtype = torch.promote_types(self.embedding.dtype, vectors.dtype)
        embedded = F.embedding(tokens.clamp(min=0), self.embedding).to(dtype)
        return embedded.masked_scatter_((tokens < 0)[..., None], vectors.to(dtype))

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the embeddings of token ids. Tokens that are embedded already are returned as they are."""
        return tokens if tokens.is_floating_point() else F.embedding(tokens, self.embedding)

    def enter(self, tokens: Tensor, state: Tensor, positions: Tensor) -> Tensor:
        """Return the residual stream that enters the first layer."""
        return state

    def attention_input(self, index: int, tokens: Tensor, stream: Tensor) -> Tensor:
        """Return what the attention of layer `index` reads."""
        return self.layer(index).input_layernorm(stream)

    def finish(
        self, index: int, stream: Tensor, attended: Tensor, scope: CacheScope | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run the rest of a layer after its attention, and return (output, next state).

        After the last layer the output is what `lm_head` reads, and the state feeds the next draft step.
        Before the last layer both are the residual stream, which has the type of the norms' weights.
        Only decoding passes a `scope`, which selects the feed-forward block's kernels for a few tokens.
        """
        layer = self.layer(index)
        x, stream = layer.post_attention_layernorm.add_and_norm(stream, attended)
        added = layer.mlp.decode(x, scope.graph_safe) if scope else layer.mlp(x)
        if index < len(self.layers) - 1:
            stream = stream + added
            return stream, stream
        output, stream = self.norm.add_and_norm(stream, added)
        next_state = output if self.config.norm_output else stream
        return output, next_state

    def logit_bias(self, previous: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return (codes, table), if the logits gain `codes @ table.T` after the `previous` tokens."""
        return None

    def draft_logits(self, logits: Tensor, outputs: Tensor, previous: Tensor) -> Tensor:
        """Return what a draft is chosen from, given the `outputs`, their `logits` and each previous token."""
        return logits
