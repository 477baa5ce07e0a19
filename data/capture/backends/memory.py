"""The memory that capture needs, from the target's config."""

import bisect
import functools
import math
from dataclasses import dataclass, replace

import torch

from eagle3_mla.data.capture.backends.by_server import InFlightLimit
from eagle3_mla.data.capture.backends.streamed import COPIERS, SHARDS_IN_FLIGHT
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.sparse_mla import SCORES_AT_ONCE
from eagle3_mla.model.machine import NO_MEMORY, Machine, Memory
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.layer_pass import WindowLayout
from eagle3_mla.model.target.streaming.prefetch import PIECE_BYTES, READERS
from eagle3_mla.model.target.streaming.weight_pass import experts_per_block
from eagle3_mla.recipe import Recipe

_MAX_STREAM_TOKENS = 1 << 22  # a larger window would gain little, and an interruption would lose more
# A CPU is bound by its matmuls and not by the disk, and the page cache keeps the weights that fit.
_MAX_KEPT_ON_A_CPU = 1e9
# A modelled H100 and one NVMe disk. They serve only to divide host memory between windows and weights.
_FLOPS = 500e12
_MEMORY_SPEED = 2.5e12
_DISK_SPEED = 3e9
_SIZE_MARGIN = 1.005  # a checkpoint's small tensors and their alignment are not in its config's size
_SPEED_TOLERANCE = 1.02  # a choice that reads less is taken if it is at most this much slower by that model


@dataclass(frozen=True)
class StreamingPlan:
    window_tokens: int  # the streaming window: a rank's tokens that share one reading of the weights
    held_tokens: int  # the tokens whose features a rank holds at once: whole windows, unless it was given
    kept_bytes: float  # the host memory for weights, of the whole node. The checkpoint may be smaller


def tower_memory(target: ModelWeights, dtype: torch.dtype, has_images: bool) -> Memory | None:
    """Return what the target's vision tower takes while it is loaded, or None if the data has no images."""
    tower = target.vision_tower(torch.device("meta"), dtype) if has_images else None
    return tower.memory() if tower else None


class CaptureMemory:
    def __init__(
        self,
        recipe: Recipe,
        config: TargetConfig,
        aux_layers: int,
        dtype: torch.dtype,
        longest: int,
        tokens: float = math.inf,
        in_memory: bool = False,
        reserved: Memory = NO_MEMORY,
        held_tokens: int | None = None,
        tower: Memory | None = None,
    ) -> None:
        """Size one capture.

        `longest` is the length of the longest sample, and `tokens` that of all that the node will capture.
        With `in_memory` the caller holds all features of a call and writes no shards, as online mode does.
        `reserved` is what the caller will yet take on each rank. Its device part counts only beside a
        resident target, since a streamed one has the device to itself while it runs.
        `held_tokens` are those whose features each rank will hold at once, if that is already settled.
        `tower` is what `tower_memory` gives.
        """
        self.family = family_of(config)
        self.in_memory = in_memory
        self.reserved = reserved
        self.held_tokens = held_tokens
        self.shard_tokens = max(min(recipe.capture.shard_tokens, tokens), longest)
        self.settings = recipe.capture
        self.config = config
        self.size = TargetSize.of(config)
        self.aux_layers = aux_layers
        self.dtype = dtype
        self.longest = longest
        self.tokens = tokens
        # A token's features on the host. They become FP8 only when written, and any token may be a label.
        features = FeatureSize.of(config.hidden_size, aux_layers, self.settings.dtype, fp8_aux=False)
        self.per_token = features.total(tokens=1, labels=1)
        self.has_images = tower is not None
        self.tower = tower or NO_MEMORY
        if self.has_images:  # any token may have a vector, which is not in the memory that is kept for labels
            self.per_token += features.per_label

    @property
    def writing(self) -> Memory:
        """The host memory for the check's output head and the shards in flight, with their FP8 copies."""
        tokens = min(SHARDS_IN_FLIGHT * (self.shard_tokens + self.longest), 2 * self.tokens)
        shards = tokens * self.per_token * (1.5 if self.settings.fp8_aux else 1)
        return Memory(host=2 * self.size.embedding + (0 if self.in_memory else shards))

    def resident(self) -> Memory:
        routed = 4 * self.config.experts.active * self.config.hidden_size if self.config.experts else 0
        states = (
            (2 * (self.aux_layers + 1) + self.family.carried_states()) * self._state_bytes * self._pass_tokens
        )
        weights = self.size.loaded_bytes(self.dtype, dequantize=True)
        if self.has_images:
            states += self._state_bytes * self._pass_tokens
        device = weights + self._activations(routed) + states + self._carried_prefix
        return Memory(device) + self.tower + self.writing

    def streamed(self, tokens: int, held_tokens: int = 0) -> Memory:
        """Return the memory for a streaming window of this many tokens, without the cached weights."""
        config = self.config
        layout = WindowLayout.of(self.config, tokens, self.dtype)
        per_token = self._state_bytes + 8 * config.attention.rope_width  # the stream, and RoPE's cos and sin
        per_token += self.family.carried_states() * self._state_bytes
        if config.index and "S" in config.index.pattern and self.longest > config.index.top_k:
            per_token += 4 * config.index.top_k  # the selection that the next layer reuses
        layers = layout.total_bytes + self._streamed_weights() + self._streamed_work(layout.expert_rows)
        embedding: float = min(tokens, config.vocab_size) * self._state_bytes  # freed before the first layer
        host = max(tokens, held_tokens) * self.per_token + 2 * self.size.embedding + self._pinned_bytes()
        if not self.in_memory:
            # One aux layer of the next window, which starts while this one is written.
            overlap = min(tokens, max(self.tokens - tokens, 0))
            early_states = 2 if self.has_images else 1  # its image vectors come first too
            host += early_states * overlap * config.hidden_size * DTYPES[self.settings.dtype].itemsize
            host += self._pass_tokens * self.per_token  # a batch is freed only with the last of its samples
        if self.has_images:  # the tower embeds a batch at a time, and is freed before the first layer
            embedding = self.tower.device + 2 * self._pass_tokens * self._state_bytes
        return Memory(tokens * per_token + max(layers, embedding), host + self.tower.host) + self.writing

    def server(self) -> Memory:
        in_flight = InFlightLimit(self.settings, self.config.hidden_size, self.aux_layers + self.has_images)
        return self.writing + self.tower + Memory(host=in_flight.host_bytes(self.longest))

    def streaming(self, machine: Machine) -> StreamingPlan | None:
        """Divide the memory between the window and kept weights. None if the longest sample does not fit.

        Each pass reads what is not kept, so while the checkpoint is larger than the host's memory, a byte
        saves more reading in the window. Otherwise a smaller window may let all weights stay.
        """
        machine = machine.without(Memory(host=self.reserved.host))
        largest = self._largest_window(machine)
        if self.settings.stream_tokens and (largest or not self.held_tokens):
            largest = min(self.settings.stream_tokens, self.held_tokens or self.settings.stream_tokens)
        if not largest:
            return None
        first = self._beside_window(machine, largest)
        if self.tokens <= largest * machine.ranks:  # one pass, so nothing would be read again
            return replace(first, kept_bytes=0)
        if self.settings.stream_tokens or self.held_tokens:
            return first
        weights = _SIZE_MARGIN * self.size.all_layer_bytes
        if machine.gpu is None:
            weights = min(weights, _MAX_KEPT_ON_A_CPU)
        smaller = self._largest_window(machine.without(Memory(host=weights / machine.ranks)))
        if not smaller:
            return first
        second = self._beside_window(machine, smaller)
        if machine.gpu is None:
            is_as_fast = 2 * smaller >= largest
        else:
            is_as_fast = self._seconds(second, machine.ranks) <= _SPEED_TOLERANCE * self._seconds(
                first, machine.ranks
            )
        return second if is_as_fast else first

    def kept_bytes(self, streaming: StreamingPlan) -> float:
        """Return the bytes of the checkpoint that stay in the node's host memory."""
        return min(streaming.kept_bytes, self.size.all_layer_bytes)

    def choose(self, machine: Machine) -> str:
        if self.settings.backend != "auto":
            return self.settings.backend
        return "resident" if machine.holds(self.resident() + self.reserved) else "streamed"

    def _largest_window(self, machine: Machine) -> int:
        held = self.held_tokens or 0
        limit = min(max(held, self.longest), _MAX_STREAM_TOKENS) if held else _MAX_STREAM_TOKENS
        sizes = range(1, limit + 1)
        largest = bisect.bisect(
            sizes, False, key=lambda tokens: not machine.holds(self.streamed(tokens, held))
        )
        return largest if largest >= self.longest else 0

    def _beside_window(self, machine: Machine, tokens: int) -> StreamingPlan:
        held = self.held_tokens or tokens
        left = max(machine.host_left(self.streamed(tokens, held)), 0) * machine.ranks
        if machine.gpu is None:
            return StreamingPlan(tokens, held, min(left, _MAX_KEPT_ON_A_CPU))
        if not self.in_memory or self.held_tokens or self.settings.stream_tokens:
            return StreamingPlan(tokens, held, left)
        window_bytes = tokens * self.per_token * machine.ranks
        spare = left - _SIZE_MARGIN * self.size.all_layer_bytes  # further windows cost no kept weights
        further = int(max(min(spare / window_bytes, _MAX_STREAM_TOKENS / tokens - 1), 0))
        return StreamingPlan(tokens, (1 + further) * tokens, left - further * window_bytes)

    def _seconds(self, streaming: StreamingPlan, ranks: int) -> float:
        """Estimate the time for one token of each rank. The disk works beside the GPUs."""
        size = self.size
        tokens = streaming.window_tokens
        parts = WindowLayout.of(self.config, tokens, self.dtype).parts
        dequantizing = parts * (size.all_layer_bytes + 2 * size.parameters * self.dtype.itemsize)
        computing = size.flops_per_token(0) / _FLOPS + dequantizing / _MEMORY_SPEED / tokens
        read = (size.all_layer_bytes - self.kept_bytes(streaming)) / tokens
        written = 0 if self.in_memory else ranks * self.per_token
        return max(computing, (read + written) / _DISK_SPEED)

    @property
    def _pass_tokens(self) -> int:
        return max(self.settings.batch_tokens, self.longest)

    @property
    def _carried_prefix(self) -> int:
        """The bytes that a resident target keeps of a sample for the next, which may share its prefix."""
        return self.family.prefix_width() * self.config.layers * self.longest * self.dtype.itemsize

    @property
    def _state_bytes(self) -> int:
        return self.config.hidden_size * self.dtype.itemsize

    @functools.cached_property
    def _stored_trunk(self) -> float:
        return max(map(self.size.trunk_bytes, range(self.config.layers)))

    def _streamed_weights(self) -> float:
        """Return the bytes of a trunk and an expert, dequantized and as stored, and of the prefetch."""
        size = self.size
        dequantized = (max(size.trunks) + size.expert) * self.dtype.itemsize
        block = experts_per_block(size) * size.expert_bytes
        return dequantized + self._stored_trunk + block + max(size.prefetch_bytes, self._stored_trunk)

    def _streamed_work(self, expert_rows: int) -> float:
        """Return the scratch bytes of a trunk's pass, an expert's pass, or unfused dequantization."""
        config = self.config
        dequantizing = 4 * config.hidden_size * config.intermediate_size if config.quantization else 0
        width = config.experts.width if config.experts else 0
        width *= self.family.expert_activation_copies
        # An expert's input, gate, up and output. The plain scaled add makes two more copies of the output.
        per_row = 3 * self._state_bytes + max(4 * config.hidden_size, 4 * width * self.dtype.itemsize)
        return max(self._activations(), expert_rows * per_row, dequantizing)

    def _pinned_bytes(self) -> float:
        """Return the bytes of the buffers that copies to and from a GPU go through.

        PyTorch rounds them up to a power of two.
        """
        weights = min((READERS + 1) * PIECE_BYTES, self.size.all_layer_bytes)
        return weights + 2 * COPIERS * self._pass_tokens * self._state_bytes

    def _activations(self, routed: int = 0) -> float:
        """Return the activation bytes of one pass through a layer.

        `routed` is the numbers for a token if all its experts run at once.
        """
        config = self.config
        shape = self.config.attention
        attention = 6 * shape.heads * (shape.key_width if isinstance(shape, MLAShape) else shape.width)
        widest = max(attention, 3 * config.intermediate_size, routed) + 4 * config.hidden_size
        widest += self.family.extra_activations(self.dtype)
        scores = self.family.scratch_bytes()
        if config.index and self.longest > config.index.top_k:
            scores = 8 * min(SCORES_AT_ONCE, config.index.heads * self.longest**2)
        return self._pass_tokens * widest * self.dtype.itemsize + scores
