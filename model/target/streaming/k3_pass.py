"""The streamed pass of Kimi-K3.

For each token of the window the device holds every finished block, the running sum, and the routed experts'
input and output. That is five times what a DeepSeek layer needs, so its windows are smaller.
"""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future

import torch
from torch import Tensor

from eagle3_mla.model.kernels.k3.residual_mixture import residual_mixture
from eagle3_mla.model.layers.k3.feed_forward import LatentExperts
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.k3_model import K3Layer, room_for_blocks
from eagle3_mla.model.target.loading import output_query
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.layer_pass import (
    Tap,
    WindowLayout,
    add_experts,
    embed,
    streamed_trunk,
    window_batches,
)
from eagle3_mla.model.target.streaming.weight_pass import WeightSource

TAPS_IN_FLIGHT = 4  # each holds a batch's state on the device until it has been copied


@torch.no_grad()
def stream_k3_layers(
    weights: ModelWeights,
    tokens: Tensor,
    batches: Sequence[Sequence[int]],
    device: torch.device,
    dtype: torch.dtype,
    tap: Tap = lambda layer, batch, stream: None,
    shared: Sequence[Sequence[int]] | None = None,
    source: WeightSource | None = None,
) -> Generator[Tensor, None, None]:
    """As `stream_layers`, but what is yielded is the running sum. The aux states go to `tap` alone."""
    config, rows = weights.config, WindowLayout.of(weights.config, len(tokens), dtype).expert_rows
    running, window = embed(weights, tokens, device, dtype), window_batches(config, batches, shared, device)
    blocks, query = room_for_blocks(config, running), output_query(weights, device)
    inputs, sums = running.new_empty(2, len(running), config.expert_input)
    copies: deque[Future] = deque()

    def hand_over(layer: int, number: int, state: Tensor) -> None:
        copies.extend(filter(None, [tap(layer, number, state)]))
        if len(copies) > TAPS_IN_FLIGHT:
            copies.popleft().result()

    with (source or WeightSource()).open(weights, TargetSize.of(config).prefetch_bytes, device) as queue:
        for index in range(config.layers):
            yield running
            layer, routes = streamed_trunk(config, index, queue.pop(), device, dtype), []
            assert isinstance(layer, K3Layer)
            mlp = layer.mlp
            for batch in window:
                state, normed = layer.attend_to_blocks(
                    blocks[:, batch.span], running[batch.span], batch.scope
                )
                hand_over(index, batch.number, state)
                if isinstance(mlp, LatentExperts):
                    running[batch.span] += mlp.shared_experts(normed) if mlp.shared_experts else 0
                    inputs[batch.span] = mlp.routed_expert_down_proj(normed)
                    routes.append(mlp.gate(normed))
                else:
                    running[batch.span] += mlp(normed)
            del state, normed
            if isinstance(mlp, LatentExperts):
                add_experts(mlp, routes, inputs.__getitem__, sums.zero_(), lambda _: queue.pop(), rows)
                for batch in window:
                    running[batch.span] += mlp.from_latent(sums[batch.span])
            del layer, mlp
    for batch in window:
        last = residual_mixture(blocks[:, batch.span], running[batch.span], query, config.rms_norm_eps)
        hand_over(config.layers, batch.number, last)
    yield running
