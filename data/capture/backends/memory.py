"""The memory that capture needs, from the target's config."""

import math

import torch

from eagle3_mla.data.stores.features import FeatureSize
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.sparse_mla import SCORES_AT_ONCE
from eagle3_mla.model.machine import Machine, Memory
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import Recipe

_MOST_STREAM_TOKENS = 1 << 21  # hides any disk worth using; more would only add to what an interruption loses


class CaptureMemory:
    def __init__(
        self,
        recipe: Recipe,
        config: TargetConfig,
        aux_layers: int,
        dtype: torch.dtype,
        longest: int,
        tokens: float = math.inf,
    ) -> None:
        """`longest` is the length of the longest sample, and `tokens` that of all together."""
        self.shard_tokens = max(min(recipe.capture.shard_tokens, tokens), longest)
        self.settings, self.config, self.size = recipe.capture, config, TargetSize.of(config)
        self.aux_layers, self.width, self.longest = aux_layers, dtype.itemsize, longest
        # In memory the states are 16-bit at least, and every token is counted as a label.
        self.per_token = FeatureSize.of(config.hidden_size, aux_layers, self.settings.dtype, False).total(
            1, 1
        )

    @property
    def shard(self) -> Memory:
        return Memory(host=self.shard_tokens * self.per_token)

    def resident(self) -> Memory:
        routed = 4 * self.config.experts.active * self.config.hidden_size if self.config.experts else 0
        states = 2 * (self.aux_layers + 1) * self.config.hidden_size * self.width * self._pass_tokens
        return Memory(self.size.parameters * self.width + self._activations(routed) + states) + self.shard * 2

    def streamed(self, tokens: int) -> Memory:
        size = self.size
        trunk = max(size.trunks) * self.width + max(map(size.trunk_bytes, range(self.config.layers)))
        expert = size.expert * (self.width + 2)  # and the steps of its widening
        fixed = Memory(trunk + expert + size.prefetch_bytes + self._activations(), size.embedding * 2)
        return fixed + self.shard + self._streamed_token() * tokens

    def server(self) -> Memory:
        return self.shard * 2 + Memory(host=2 * self.settings.concurrency * self.longest * self.per_token)

    def stream_tokens(self, machine: Machine) -> int:
        """The window of the recipe, or else the largest that fits. 0 if none does."""
        most = min(machine.room_for(self._streamed_token(), self.streamed(0)), _MOST_STREAM_TOKENS)
        return self.settings.stream_tokens or (int(most) if most >= self.longest else 0)

    def choose(self, machine: Machine) -> str:
        if self.settings.backend != "auto":
            return self.settings.backend
        return "resident" if self.settings.mode == "online" or machine.holds(self.resident()) else "streamed"

    @property
    def _pass_tokens(self) -> int:
        return max(self.settings.batch_tokens, self.longest)

    def _streamed_token(self) -> Memory:
        config = self.config
        device = config.hidden_size * self.width + 8 * config.attention.rope_width
        if config.experts:  # their float32 sum, and the routing while it is sorted
            device += 4 * config.hidden_size + 56 * config.experts.active
        if config.index and "S" in config.index.pattern and self.longest > config.index.top_k:
            device += 4 * config.index.top_k
        return Memory(device, self.per_token)

    def _activations(self, routed: int = 0) -> float:
        """`routed` is how many numbers a token has in flight if all its experts run at once."""
        config, shape = self.config, self.config.attention
        attention = 6 * shape.heads * (shape.key_width if isinstance(shape, MLAShape) else shape.width)
        widest = max(attention, 3 * config.intermediate_size, routed) + 4 * config.hidden_size
        scores = 0
        if config.index and self.longest > config.index.top_k:
            scores = 8 * min(SCORES_AT_ONCE, config.index.heads * self.longest**2)
        return self._pass_tokens * widest * self.width + scores
