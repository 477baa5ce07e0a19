"""The target model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.layers.attention_scope import Scope
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.rope import Rope
from eagle3_mla.model.layers.sparse_mla import Selection
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.families.standard import TargetLayer
from eagle3_mla.model.vision.tower import VisionTower


@dataclass(frozen=True)
class States:
    """The states of a target's pass.

    Aux id s is the residual stream entering layer s. With N layers, id N is the final state.
    """

    aux: Tensor  # [rows, tokens, aux layers * hidden]
    final: Tensor  # [rows, tokens, hidden], after the final norm


def embed(
    table: Tensor,
    tokens: Tensor,
    device: torch.device,
    dtype: torch.dtype,
    image_vectors: Tensor | None = None,
) -> Tensor:
    """Return what enters a target's first layer. Every pass starts here, resident or streamed.

    The negative tokens take the rows of `image_vectors`, in order. For the others, whichever is smaller
    travels to the device: the table, or the tokens' rows of it.
    """
    if image_vectors is not None:
        is_image = tokens.to(device)[..., None] < 0
        embedded = embed(table, tokens.clamp(min=0), device, dtype)
        return embedded.masked_scatter_(is_image, image_vectors.to(device, dtype))
    if tokens.numel() < len(table):
        return F.embedding(tokens.long(), table).to(device, dtype)
    return F.embedding(tokens.to(device).long(), table.to(device, dtype))


class Target(nn.Module):
    """A resident target.

    `stages` lists the devices that hold the layers, in order, each with its number of layers.
    Everything else is on the first of them. Build one with `load_target`.
    """

    def __init__(self, config: TargetConfig, stages: Sequence[tuple[torch.device, int]]) -> None:
        super().__init__()
        self.config = config
        self.stages = tuple(stages)
        self.family = family_of(config)
        self.output_weights: list[Tensor] = []  # those of `Family.output_shapes`
        self.tower: VisionTower | None = None
        self.rope = Rope(config.rope, config.attention.rope_width, config.rope_interleaved)
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(self.family.layer_class(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def new_cache(self, rows: int, slots: int) -> Cache:
        return Cache.empty(self.config.cache, self.stages, rows, slots, self.dtype)

    def forward(
        self,
        tokens: Tensor,
        scope: Scope,
        cache: Cache | None = None,
        aux_layers: Sequence[int] = (),
        image_vectors: Tensor | None = None,
        after_layer: Callable[[int], object] | None = None,
    ) -> States:
        """Run all layers.

        `tokens` is [rows, tokens]. A `CacheScope` needs a cache; a `PackedScope` has none.
        `image_vectors` has a row for each negative token. `after_layer` gets each layer's index in turn.
        """
        residual = self.family.residual_class.start(
            self.config, embed(self.embedding, tokens, self.device, self.dtype, image_vectors)
        )
        caches = cache.layers() if cache else [None] * len(self.layers)
        aux = [residual.stream[..., :0]]
        selection: Selection = ()
        first = 0
        for device, count in self.stages:
            residual.move_to(device)
            scope = scope.to(device)
            selection = tuple(chosen.to(device) for chosen in selection)
            for index in range(first, first + count):
                layer = self.layers[index]
                assert isinstance(layer, TargetLayer)
                x, state = residual.before_attention(layer)
                if index in aux_layers:
                    aux.append(state.to(self.device))
                del state
                x, selection = layer.attend(x, scope, caches[index], selection)
                x = residual.after_attention(layer, x)
                residual.add(layer.feed_forward(x, scope))
                if after_layer:
                    after_layer(index)
            first += count
        residual.move_to(self.device)
        final = residual.final(self.norm, self.output_weights)
        return States(torch.cat([*aux, final] if len(self.layers) in aux_layers else aux, -1), final)
