"""A few tokens times weights, which may be quantised. The time goes into reading the weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton
from eagle3_mla.model.kernels.dequantization import Matrix, Storage, dequantized, random_matrix, storage_of
from eagle3_mla.model.kernels.experts import frozen_experts
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.kernels.swiglu import swiglu

_TRIAL_NUMBERS = 1 << 27  # a trial's weights must fit beside a target that nearly fills the device


def token_class(tokens: int) -> int:
    """Return the bucket of a token count.

    The fastest kernel depends on the number of tokens. Each class is tried at the size that names it.
    """
    return 1 if tokens == 1 else 4 if tokens <= 8 else 32 if tokens <= 64 else 256


def product(x: Tensor, weight: Matrix, result: torch.dtype | None = None) -> Tensor:
    """Return `x @ weight.T`, computed in the type `result`, or else in that of `x`."""
    return _chosen_product(x, weight, None, result or x.dtype)


def gated_product(x: Tensor, gate: Matrix, up: Matrix) -> Tensor:
    """Return `silu(x @ gate.T) * (x @ up.T)`."""
    if storage_of(gate) != storage_of(up):
        return swiglu(product(x, gate), product(x, up))
    return _chosen_product(x, gate, up, x.dtype)


def _chosen_product(x: Tensor, weight: Matrix, up: Matrix | None, result: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    gated = up is not None
    sizes = {"tokens": token_class(x.numel() // inputs), "outputs": outputs, "inputs": inputs}
    version = choose(PRODUCT, x, forced=None, stored=storage_of(weight), result=result, gated=gated, **sizes)
    return version(x, weight, up, result)


def _plain_product(x: Tensor, weight: Matrix, up: Matrix | None, result: torch.dtype) -> Tensor:
    x = x.to(result)
    out = linear(x, dequantized(weight, result))
    return out if up is None else swiglu(out, linear(x, dequantized(up, result)))


def _product_trial(
    rand: RandomInputs,
    stored: Storage,
    result: torch.dtype,
    gated: bool,
    tokens: int,
    outputs: int,
    inputs: int,
) -> Trial:
    x = rand(tokens, inputs)
    weight = random_matrix(rand, stored, outputs, inputs)
    up = random_matrix(rand, stored, outputs, inputs) if gated else None
    return lambda version: [version(x, weight, up, result)]


def few_token_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    shared: Tensor | None,
    graph_safe: bool,
) -> Tensor:
    """Return the routed experts' sum, plus the output of the `shared` experts. See `frozen_experts`."""
    experts, width, inner = down.shape
    version = choose(
        EXPERTS,
        x,
        tokens=token_class(len(x)),
        experts=experts,
        active=topk_ids.shape[1],
        width=width,
        inner=inner,
        gate_up=storage_of(gate_up),
        down=storage_of(down),
        shared=shared is not None,
        graph_safe=graph_safe,
    )
    return version(x, topk_ids, topk_weights, gate_up, down, shared, graph_safe)


def _plain_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    shared: Tensor | None,
    graph_safe: bool,
) -> Tensor:
    routed = frozen_experts(x, topk_ids, topk_weights, gate_up, down, graph_safe)
    return routed if shared is None else routed + shared


def _experts_trial(
    rand: RandomInputs,
    tokens: int,
    experts: int,
    active: int,
    width: int,
    inner: int,
    gate_up: Storage,
    down: Storage,
    shared: bool,
    graph_safe: bool,
) -> Trial:
    """Build a trial of routed experts.

    Large experts are fewer than in the model. A token then takes fewer, so that each is as busy.
    """
    count = min(max(_TRIAL_NUMBERS // (2 * inner * width), 4), experts)
    active = min(max(active * count // experts, 2), active)
    x = rand(tokens, width)
    added = rand(tokens, width).mul_(0.1) if shared else None
    topk_weights, topk_ids = rand(tokens, count, dtype=torch.float32).sigmoid().topk(active)
    weights = (
        random_matrix(rand, gate_up, count, 2 * inner, width),
        random_matrix(rand, down, count, width, inner),
    )
    return lambda version: [version(x, topk_ids, topk_weights, *weights, added, graph_safe)]


PRODUCT: Operation[Callable[..., Tensor]] = Operation(
    "decoding product", _plain_product, {TRITON: in_triton("decoding.products", "product")}, _product_trial
)
EXPERTS: Operation[Callable[..., Tensor]] = Operation(
    "decoding experts", _plain_experts, {TRITON: in_triton("decoding.products", "experts")}, _experts_trial
)
