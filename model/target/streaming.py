"""A pass of a target that does not fit: each weight is read once, and meets every token of a large window.

The device holds the window's residual stream, one layer's trunk, one expert, and the weights read ahead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.model.kernels.experts import run_expert, tokens_by_expert
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.rope import Rope
from eagle3_mla.model.layers.sparse_mla import Selection
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import Weights, build_trunk, read_expert, read_trunk, write_expert
from eagle3_mla.model.target.model import TargetLayer
from eagle3_mla.model.target.prefetch import prefetched
from eagle3_mla.model.target.sizes import TargetSize


@dataclass
class _Batch:
    """The sequences that attend together, and their place in the window."""

    span: slice
    scope: PackedScope
    selection: Selection = ()


@torch.no_grad()
def stream_layers(
    checkpoint: ModelWeights,
    tokens: Tensor,
    batches: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[Tensor]:
    """The stream entering each layer, [tokens, hidden], and last the one that enters the final norm.

    `batches` holds the lengths of the sequences in `tokens`, in groups of a size that one pass can take.
    It is one tensor throughout, so copy what is to be kept.
    """
    config = checkpoint.config
    rope = Rope(config.rope, config.attention.rope_width, config.rope_interleaved).to(device)
    window, start = [], 0
    for lengths in batches:
        window.append(_Batch(slice(start, start + sum(lengths)), PackedScope.of(lengths, rope)))
        start += sum(lengths)
    x = _embed(checkpoint, tokens, window, torch.empty(start, config.hidden_size, device=device, dtype=dtype))
    mixed = torch.empty_like(x, dtype=torch.float32) if config.experts else x[:0]

    budget = TargetSize.of(config).prefetch_bytes
    with closing(prefetched(_reads(checkpoint), budget, device)) as weights:
        for index in range(config.layers):
            yield x
            layer = build_trunk(config, index, next(weights), device, dtype)
            routes = []
            for batch in window:
                routes += _run_trunk(layer, batch, x, mixed)
                if not (config.index and config.index.is_reused(index)):
                    batch.selection = ()
            if routes:
                _run_experts(layer, weights, routes, x, mixed)
                for batch in window:
                    x[batch.span] += mixed[batch.span].to(dtype)
            del layer
    yield x


def _embed(checkpoint: ModelWeights, tokens: Tensor, window: Sequence[_Batch], x: Tensor) -> Tensor:
    embedding = checkpoint.shared_tensors().embedding
    for batch in window:
        x[batch.span] = embedding[tokens[batch.span].long()].to(x.device)
    return x


def _reads(checkpoint: ModelWeights) -> Iterator[tuple[Callable[[], Weights], float]]:
    size = TargetSize.of(checkpoint.config)
    for index in range(checkpoint.config.layers):
        yield partial(read_trunk, checkpoint, index), size.trunk_bytes(index)
        for expert in range(size.experts_in(index)):
            yield partial(read_expert, checkpoint, index, expert), size.expert_bytes


def _run_trunk(layer: TargetLayer, batch: _Batch, x: Tensor, mixed: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Everything but the routed experts. Returns the router's choice, if the layer has one."""
    if not isinstance(layer.mlp, MixtureOfExperts):
        x[batch.span], batch.selection = layer(x[None, batch.span], batch.scope, None, batch.selection)
        return []
    x[batch.span], batch.selection = layer.attend(x[None, batch.span], batch.scope, None, batch.selection)
    normed = layer.post_attention_layernorm(x[batch.span])
    mixed[batch.span] = layer.mlp.shared_experts(normed) if layer.mlp.shared_experts else 0
    return [layer.mlp.gate(normed)]


def _run_experts(
    layer: TargetLayer,
    weights: Iterator[Weights],
    routes: Sequence[tuple[Tensor, Tensor]],
    x: Tensor,
    mixed: Tensor,
) -> None:
    assert isinstance(layer.mlp, MixtureOfExperts)
    experts, at_once = layer.mlp.experts, max(len(chosen) for chosen, _ in routes)
    gate_up, down = x.new_empty(experts.gate_up_proj.shape[1:]), x.new_empty(experts.down_proj.shape[1:])
    chosen, shares = (torch.cat(part) for part in zip(*routes, strict=True))
    for all_tokens, all_shares in tokens_by_expert(chosen, shares, len(experts.down_proj)):
        stored = next(weights)
        if not len(all_tokens):
            continue
        write_expert(stored, gate_up, down)
        for tokens, share in zip(all_tokens.split(at_once), all_shares.split(at_once), strict=True):
            # Normalising again costs little, and saves a third copy of the window.
            result = run_expert(layer.post_attention_layernorm(x[tokens]), gate_up, down)
            mixed.index_add_(0, tokens, result * share)
