"""A pass of a target that does not fit: each weight is read once, and meets every token of a large window.

The device holds the window's residual stream, one layer's trunk (all but its routed experts), one widened
expert, and the weights read ahead. The experts of a layer all read the same stream, so their results are
summed beside it, which would double the window's memory. A large window therefore goes through each layer
in parts: only one part needs sums, and the layer's experts wait on the device, as stored, for the last part.
"""

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle3_mla.model.kernels.experts import add_scaled, gather_norm, run_expert, tokens_by_expert
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.rope import Rope
from eagle3_mla.model.layers.sparse_mla import Selection
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.loading import Weights, build_trunk, write_expert
from eagle3_mla.model.target.model import TargetLayer
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.weight_pass import WeightSource

# More parts would save little more memory. They would widen each expert more often, and leave the disk
# idle between the first part, which waits for the experts, and the last, which frees their room.
_PARTS = 3
_FEWEST_TOKENS_IN_PARTS = 3 << 18  # below this, widening three times would cost noticeable time
_EXPERT_ROWS = 2048, 24576  # the limit on the rows of one expert product lies between these
_ROUTING_BYTES = 56  # for each token and active expert, while the pairs are sorted

# Is given a layer, the number of a batch, and that batch's stream entering the layer, as soon as it is
# computed. The stream is not overwritten before the returned future is done.
Tap = Callable[[int, int, Tensor], Future | None]


@dataclass(frozen=True)
class WindowLayout:
    """How a window of a given size goes through the routed experts."""

    parts: int
    expert_rows: int  # the most tokens in one product of an expert
    kept_bytes: float  # of a layer's stored experts, which wait on the device from part to part
    total_bytes: float  # with the sums and the routing. It never falls as the window grows

    @classmethod
    def of(cls, config: TargetConfig, tokens: int, dtype: torch.dtype) -> "WindowLayout":
        if not config.experts:
            return cls(1, 0, 0, 0)
        rows = min(max(tokens // 32, _EXPERT_ROWS[0]), _EXPERT_ROWS[1], tokens)
        routing = _ROUTING_BYTES * config.experts.active
        if config.k3:  # its experts' inputs and sums are small beside the blocks, so parts would gain little
            return cls(1, rows, 0, (2 * config.expert_input * dtype.itemsize + routing) * tokens)
        per_token = config.hidden_size * dtype.itemsize + routing
        experts = config.experts.routed * TargetSize.of(config).expert_bytes
        in_parts = max(per_token * tokens / _PARTS + experts, per_token * _FEWEST_TOKENS_IN_PARTS)
        if in_parts < per_token * tokens:
            return cls(_PARTS, rows, experts, in_parts)
        return cls(1, rows, 0, per_token * tokens)


@dataclass
class _Batch:
    """Sequences that go through a trunk together."""

    number: int
    span: slice  # of the window's tokens
    scope: PackedScope
    selection: Selection = ()
    reader: Future | None = None  # what the tap is still doing with the stream


@torch.no_grad()
def stream_layers(
    weights: ModelWeights,
    tokens: Tensor,
    batches: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    tap: Tap = lambda layer, batch, stream: None,
    shared: Sequence[Sequence[int]] | None = None,
    source: WeightSource | None = None,
) -> Generator[Tensor, None, None]:
    """Yields the stream entering each layer, [tokens, hidden], and last the one entering the final norm.

    `batches` holds the lengths of the sequences in `tokens`, in groups of a size that one pass can take.
    `shared` has, for each, the first tokens that are those of the one before, and are left out of both.
    The same tensor is yielded every time, so copy what is to be kept.
    Without a `source`, this rank reads all weights itself and keeps none.
    """
    config, layout = weights.config, WindowLayout.of(weights.config, len(tokens), dtype)
    x = embed(weights, tokens, device, dtype)
    window = window_batches(config, batches, shared, device)
    parts = [
        list(part)
        for _, part in itertools.groupby(window, lambda batch: batch.span.start * layout.parts // len(x))
    ]
    longest = max(part[-1].span.stop - part[0].span.start for part in parts)
    sums = x.new_empty(longest if config.experts else 0, config.hidden_size)
    budget = TargetSize.of(config).prefetch_bytes + layout.kept_bytes

    with (source or WeightSource()).open(weights, budget, device) as queue:
        for batch in window:
            batch.reader = tap(0, batch.number, x[batch.span])
        for index in range(config.layers):
            yield x
            layer = streamed_trunk(config, index, queue.pop(), device, dtype)
            keeps_selection = bool(config.index and config.index.is_reused(index))
            for part in parts:
                if isinstance(layer.mlp, MixtureOfExperts):
                    fetch = (lambda expert: queue.pop()) if part is parts[-1] else queue.peek
                    _run_sparse_layer(layer, part, x, sums, fetch, layout.expert_rows, keeps_selection)
                else:
                    for batch in part:
                        x[batch.span] += layer.mlp(_attend(layer, batch, x, keeps_selection))
                for batch in part:
                    batch.reader = tap(index + 1, batch.number, x[batch.span])
            del layer
    yield x


def embed(weights: ModelWeights, tokens: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Whichever is smaller travels to the device: the table, or the tokens' rows of it."""
    table = weights.shared_tensors().embedding
    if len(tokens) < len(table):
        return table[tokens.long()].to(device, dtype)
    return table.to(device, dtype).index_select(0, tokens.to(device).long())


def window_batches(
    config: TargetConfig,
    batches: Sequence[Sequence[int]],
    shared: Sequence[Sequence[int]] | None,
    device: torch.device,
) -> list[_Batch]:
    rope = Rope(config.rope, config.attention.rope_width, config.rope_interleaved).to(device)
    spans = itertools.pairwise(itertools.accumulate(map(sum, batches), initial=0))
    scopes = PackedScope.of_passes(batches, shared or [[0] * len(lengths) for lengths in batches], rope)
    return [
        _Batch(number, slice(*span), scope)
        for number, (span, scope) in enumerate(zip(spans, scopes, strict=True))
    ]


def streamed_trunk(
    config: TargetConfig, index: int, stored: Weights, device: torch.device, dtype: torch.dtype
) -> TargetLayer:
    layer = build_trunk(config, index, stored, device, dtype)
    if isinstance(layer.mlp, MixtureOfExperts) and stored["mlp.gate.weight"].values.dtype == dtype:
        # This rounds nothing, and lets the router's product use a GPU's tensor cores.
        layer.mlp.gate.weight.data = layer.mlp.gate.weight.to(dtype)
    return layer


def _attend(layer: TargetLayer, batch: _Batch, x: Tensor, keeps_selection: bool) -> Tensor:
    """Adds attention's output to the batch's stream. Returns the feed-forward block's normed input."""
    before = x[None, batch.span]
    normed, after, selection = layer.attend(
        layer.input_layernorm(before), before, batch.scope, None, batch.selection
    )
    batch.selection = selection if keeps_selection else ()
    if batch.reader:
        batch.reader.result()
    before.copy_(after)
    return normed[0]


def _run_sparse_layer(
    layer: TargetLayer,
    part: Sequence[_Batch],
    x: Tensor,
    sums: Tensor,
    fetch: Callable[[int], Weights],
    most_rows: int,
    keeps_selection: bool,
) -> None:
    """`fetch` is called once for each expert, in order."""
    mixture, norm, first = layer.mlp, layer.post_attention_layernorm, part[0].span.start
    assert isinstance(mixture, MixtureOfExperts)
    routes = []
    for batch in part:
        normed = _attend(layer, batch, x, keeps_selection)
        shared = mixture.shared_experts(normed) if mixture.shared_experts else 0
        sums[batch.span.start - first : batch.span.stop - first] = shared
        routes.append(mixture.gate(normed))
    del normed, shared

    stream = x[first : part[-1].span.stop]
    # Normalising the rows again costs nothing beside gathering them, and saves a copy of the part.
    add_experts(
        mixture, routes, lambda rows: gather_norm(stream, rows, norm.weight, norm.eps), sums, fetch, most_rows
    )
    stream += sums[: len(stream)]


def add_experts(
    mixture: MixtureOfExperts,
    routes: Sequence[tuple[Tensor, Tensor]],
    inputs_of: Callable[[Tensor], Tensor],
    sums: Tensor,
    fetch: Callable[[int], Weights],
    most_rows: int,
) -> None:
    """Widen one routed expert after another, and add its results to `sums`. `routes` are the batches'."""
    experts = mixture.experts
    gate_up, down = (sums.new_empty(stack.shape[1:]) for stack in (experts.gate_up_proj, experts.down_proj))
    chosen, all_shares = map(torch.cat, zip(*routes, strict=True))
    for expert, (tokens, shares) in enumerate(tokens_by_expert(chosen, all_shares, len(experts.down_proj))):
        stored = fetch(expert)
        if not len(tokens):
            continue
        write_expert(stored, gate_up, down)
        pieces = math.ceil(len(tokens) / most_rows)
        for rows, share in zip(tokens.tensor_split(pieces), shares.tensor_split(pieces), strict=True):
            add_scaled(sums, rows, run_expert(inputs_of(rows), gate_up, down, mixture.activation), share)
