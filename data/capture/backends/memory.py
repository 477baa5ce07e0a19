"""The memory that capture needs, from the target's config."""

import bisect
import functools
import math

import torch

from eagle3_mla.data.capture.backends.streamed import COPIERS
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.kernels.k3.delta_rule import SEGMENT
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.sparse_mla import SCORES_AT_ONCE
from eagle3_mla.model.machine import Machine, Memory
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.k3_pass import TAPS_IN_FLIGHT
from eagle3_mla.model.target.streaming.layer_pass import WindowLayout
from eagle3_mla.model.target.streaming.prefetch import READERS
from eagle3_mla.recipe import Recipe

_MOST_STREAM_TOKENS = 1 << 22  # a larger window would gain little, and an interruption would lose more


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
        """`longest` is the length of the longest sample, and `tokens` that of all samples together."""
        self.shard_tokens = max(min(recipe.capture.shard_tokens, tokens), longest)
        self.settings, self.config, self.size = recipe.capture, config, TargetSize.of(config)
        self.aux_layers, self.dtype, self.longest, self.tokens = aux_layers, dtype, longest, tokens
        # A token's features on the host. They become FP8 only when written, and any token may be a label.
        features = FeatureSize.of(config.hidden_size, aux_layers, self.settings.dtype, fp8_aux=False)
        self.per_token = features.total(tokens=1, labels=1)

    @property
    def writing(self) -> Memory:
        """A shard's features, and the joined copy of them that is written. Its first prefix is extra."""
        return Memory(host=2 * (self.shard_tokens + self.longest) * self.per_token)

    def resident(self) -> Memory:
        routed = 4 * self.config.experts.active * self.config.hidden_size if self.config.experts else 0
        states = (2 * (self.aux_layers + 1) + self._blocks) * self._state_bytes * self._pass_tokens
        weights = self.size.loaded_bytes(self.dtype, widen=True)
        return Memory(weights + self._activations(routed) + states + self._carried_prefix) + self.writing

    def streamed(self, tokens: int) -> Memory:
        """For a window of this many tokens."""
        config, layout = self.config, WindowLayout.of(self.config, tokens, self.dtype)
        per_token = self._state_bytes + 8 * config.attention.rope_width  # the stream, and RoPE's cos and sin
        per_token += self._blocks * self._state_bytes
        if config.index and "S" in config.index.pattern and self.longest > config.index.top_k:
            per_token += 4 * config.index.top_k  # the selection that the next layer reuses
        layers = layout.total_bytes + self._streamed_weights() + self._streamed_work(layout.expert_rows)
        embedding = min(tokens, config.vocab_size) * self._state_bytes  # freed before the first layer
        # The features of the window, and one aux layer of the next, which starts while they are written.
        overlap = min(tokens, max(self.tokens - tokens, 0)) * config.hidden_size
        features = tokens * self.per_token + overlap * DTYPES[self.settings.dtype].itemsize
        host = features + 2 * self.size.embedding + self._pinned_bytes()
        return Memory(tokens * per_token + max(layers, embedding), host) + self.writing

    def server(self) -> Memory:
        return self.writing + Memory(host=2 * self.settings.concurrency * self.longest * self.per_token)

    def stream_tokens(self, machine: Machine) -> int:
        """The window of the recipe, or else the largest that fits. 0 if not even the longest sample does."""
        sizes = range(1, _MOST_STREAM_TOKENS + 1)
        most = bisect.bisect(sizes, False, key=lambda tokens: not machine.holds(self.streamed(tokens)))
        return self.settings.stream_tokens or (most if most >= self.longest else 0)

    def choose(self, machine: Machine) -> str:
        if self.settings.backend != "auto":
            return self.settings.backend
        return "resident" if self.settings.mode == "online" or machine.holds(self.resident()) else "streamed"

    @property
    def _pass_tokens(self) -> int:
        return max(self.settings.batch_tokens, self.longest)

    @property
    def _carried_prefix(self) -> int:
        """What every layer of a resident target keeps of a sample for the next, which may begin alike."""
        config, cache = self.config, self.config.cache
        width = cache.parts * cache.groups * cache.width
        return (
            (config.hidden_size if config.k3 else width) * config.layers * self.longest * self.dtype.itemsize
        )

    @property
    def _state_bytes(self) -> int:
        return self.config.hidden_size * self.dtype.itemsize

    @property
    def _blocks(self) -> int:
        """The states that attention residuals keep of a token, beside its stream."""
        return self.config.k3.blocks_before(self.config.layers) if self.config.k3 else 0

    @functools.cached_property
    def _stored_trunk(self) -> float:
        return max(map(self.size.trunk_bytes, range(self.config.layers)))

    def _streamed_weights(self) -> float:
        """A trunk and an expert, each widened and as stored, and what has been read ahead."""
        size = self.size
        widened = (max(size.trunks) + size.expert) * self.dtype.itemsize
        return widened + self._stored_trunk + size.expert_bytes + max(size.prefetch_bytes, self._stored_trunk)

    def _streamed_work(self, expert_rows: int) -> float:
        """The temporaries of a trunk's pass, of an expert's, or of widening without a fused kernel."""
        config = self.config
        widening = 4 * config.hidden_size * config.intermediate_size * bool(config.quantization)
        width = config.experts.width if config.experts else 0
        width *= 2 if config.k3 else 1  # the plain SiTU works in float32
        # An expert's input, gate, up and output. The plain scaled add makes two more copies of the output.
        per_row = 3 * self._state_bytes + max(4 * config.hidden_size, 4 * width * self.dtype.itemsize)
        return max(self._activations(), expert_rows * per_row, widening)

    def _pinned_bytes(self) -> float:
        """The buffers that copies to and from a GPU go through. PyTorch rounds them up to a power of two."""
        weights = self._stored_trunk + READERS * self.size.expert_bytes
        return 2 * (weights + COPIERS * self._pass_tokens * self._state_bytes)

    def _activations(self, routed: int = 0) -> float:
        """Of one pass through a layer. `routed` is the numbers for a token if all its experts run at once."""
        config, shape = self.config, self.config.attention
        attention = 6 * shape.heads * (shape.key_width if isinstance(shape, MLAShape) else shape.width)
        widest = max(attention, 3 * config.intermediate_size, routed) + 4 * config.hidden_size
        scores = 0
        if config.k3:  # the plain activation works in float32, as does a segment of the plain delta rule
            widest += (
                12 * config.intermediate_size // self.dtype.itemsize + TAPS_IN_FLIGHT * config.hidden_size
            )
            scores = 80 * SEGMENT * config.k3.delta.heads * config.k3.delta.width
        if config.index and self.longest > config.index.top_k:
            scores = 8 * min(SCORES_AT_ONCE, config.index.heads * self.longest**2)
        return self._pass_tokens * widest * self.dtype.itemsize + scores
