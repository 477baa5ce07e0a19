"""Running routed experts on their tokens.

Throughout, `topk_ids` and `topk_weights` are [tokens, active]: each token's experts, and their weights.
`gate_up` and `down` are the weights of one expert, or those of all experts stacked.
"""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    NotApplicable,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
    with_gradients,
)
from eagle3_mla.model.kernels.dequantization import Matrix, dequantized
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.kernels.swiglu import swiglu

_GATHERED_WEIGHTS = 1 << 28  # the most numbers that `gathered` copies at one time

Activation = Callable[[Tensor, Tensor], Tensor]  # of the gate's and the up projection's results


def frozen_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    graph_safe: bool = False,
    activation: Activation = swiglu,
) -> Tensor:
    """Run experts that take no gradient.

    `graph_safe` says that the pass may be recorded as a CUDA graph, and so must not read the host.
    """
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor) and has_grouped_kernel(down):
        return grouped(x.to(down.dtype), topk_ids, topk_weights, gate_up, down, activation)
    return (gathered if graph_safe else looped)(x, topk_ids, topk_weights, gate_up, down, activation)


def grouped(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    activation: Activation = swiglu,
) -> Tensor:
    """Sort the (token, expert) pairs by expert, and multiply all experts' rows in one kernel."""
    experts, order = topk_ids.flatten().sort()
    every_expert = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    inner = _gated(F.grouped_mm(x[order // topk_ids.shape[1]], gate_up.mT, offs=ends), activation)
    results = F.grouped_mm(inner, down.mT, offs=ends)
    return _weighted_sum(torch.empty_like(results).index_copy_(0, order, results), topk_weights)


def gathered(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation = swiglu,
) -> Tensor:
    """Copy out the weights of each (token, expert) pair. Shapes are static, as a CUDA graph needs."""
    inputs = x[:, None].expand(-1, topk_ids.shape[1], -1).flatten(0, 1)[:, None]
    size = max(_GATHERED_WEIGHTS // gate_up.shape[1:].numel(), 1)
    results = [
        _gated(rows @ dequantized(gate_up[experts], x.dtype).mT, activation)
        @ dequantized(down[experts], x.dtype).mT
        for rows, experts in zip(inputs.split(size), topk_ids.flatten().split(size), strict=True)
    ]
    return _weighted_sum(torch.cat(results)[:, 0], topk_weights)


def looped(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    activation: Activation = swiglu,
) -> Tensor:
    """Run each expert on its own tokens. The host waits for the device once, to learn their numbers."""
    total = torch.zeros_like(x, dtype=torch.float32)
    # `unbind`, because indexing would give each expert a gradient of the size of all of them.
    experts: Iterable[tuple[Matrix, Matrix]] = zip(gate_up.unbind(), down.unbind(), strict=True)
    for (tokens, topk_weight), weights in zip(
        tokens_by_expert(topk_ids, topk_weights, len(down)), experts, strict=True
    ):
        if len(tokens):
            first, second = (one if isinstance(one, Tensor) else dequantized(one, x.dtype) for one in weights)
            total.index_add_(0, tokens, run_expert(x[tokens], first, second, activation) * topk_weight)
    return total.to(x.dtype)


def trained_experts(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Run experts whose weights take a gradient."""
    version = choose(TRAINED_EXPERTS, down, width=down.shape[1], inner=down.shape[2])
    return version(x.to(down.dtype), topk_ids, topk_weights, gate_up, down)


def _natively_grouped(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    if not has_grouped_kernel(down):
        raise NotApplicable("PyTorch has no grouped product for this GPU and type")
    return grouped(x, topk_ids, topk_weights, gate_up, down)


def _experts_trial(rand: RandomInputs, width: int, inner: int) -> Trial:
    """Build a trial of four experts, of which the second gets no token.

    Each gets about as many as it would among hundreds.
    """
    tokens = 1 + rand.rows // 16
    x = rand(tokens, width, grad=True)
    topk_weights = rand(tokens, 2, dtype=torch.float32, grad=True)
    gate_up, down = (
        rand(4, *size).mul_(size[1] ** -0.5).requires_grad_() for size in ((2 * inner, width), (width, inner))
    )
    choice_scores = rand(tokens, 4, dtype=torch.float32)
    choice_scores[:, 1] = -torch.inf
    topk_ids = choice_scores.topk(2).indices
    grad = rand(tokens, width)
    inputs = [x, topk_weights, gate_up, down]
    return lambda version: with_gradients([version(x, topk_ids, topk_weights, gate_up, down)], inputs, [grad])


def has_grouped_kernel(weight: Tensor) -> bool:
    """Return whether PyTorch has a native grouped product for this weight.

    Anywhere else `grouped_mm` falls back to a loop that reads the host, which would break a graph.
    """
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and torch.version.hip is None
        and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
        and all(size % 8 == 0 for size in weight.shape[1:])
    )


def tokens_by_expert(topk_ids: Tensor, topk_weights: Tensor, experts: int) -> list[tuple[Tensor, Tensor]]:
    """Return each expert's tokens [count] in ascending order, and its weight in each of them [count, 1]."""
    order = topk_ids.flatten().argsort(stable=True)
    counts = count_tokens(topk_ids, experts)
    tokens = order // topk_ids.shape[1]
    topk_weights = topk_weights.flatten()[order, None]
    return list(zip(tokens.split(counts), topk_weights.split(counts), strict=True))


def count_tokens(topk_ids: Tensor, experts: int) -> list[int]:
    """Return how many tokens each expert has. The host waits for the device here."""
    return torch.bincount(topk_ids.flatten(), minlength=experts).tolist()


def run_expert(x: Tensor, gate_up: Tensor, down: Tensor, activation: Activation = swiglu) -> Tensor:
    rows = len(x)
    # oneDNN builds and keeps a kernel for every row count that it meets, so a CPU rounds the count up.
    step = 1 << max(rows.bit_length() - 4, 0)
    if x.is_cpu and rows % step:
        x = F.pad(x, (0, 0, 0, -rows % step))
    return linear(_gated(linear(x, gate_up), activation), down)[:rows]


def _gated(gate_and_up: Tensor, activation: Activation) -> Tensor:
    return activation(*gate_and_up.chunk(2, -1))


def _weighted_sum(results: Tensor, topk_weights: Tensor) -> Tensor:
    return (results.unflatten(0, topk_weights.shape) * topk_weights[..., None]).sum(1).to(results.dtype)


def gather_norm(x: Tensor, tokens: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Return the RMS norm of the rows `tokens` of `x`. It has no gradient."""
    return choose(GATHER_NORM, x, width=x.shape[1])(x, tokens, weight, eps)


def _plain_gather_norm(x: Tensor, tokens: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x[tokens], weight.shape, weight, eps)


def _gather_norm_trial(rand: RandomInputs, width: int) -> Trial:
    x = rand(rand.rows, width)
    tokens = _some_rows(rand)
    weight = rand(width)
    return lambda version: [version(x, tokens, weight, 0.1)]


def add_scaled(total: Tensor, tokens: Tensor, results: Tensor, topk_weights: Tensor) -> Tensor:
    """Compute `total[tokens] += results * topk_weights`, in place and with no gradient.

    No token may occur twice.
    """
    return choose(ADD_SCALED, total, width=total.shape[1])(total, tokens, results, topk_weights)


def _plain_add_scaled(total: Tensor, tokens: Tensor, results: Tensor, topk_weights: Tensor) -> Tensor:
    return total.index_add_(0, tokens, (results * topk_weights).to(total.dtype))


def _add_scaled_trial(rand: RandomInputs, width: int) -> Trial:
    total = rand(rand.rows, width)
    tokens = _some_rows(rand)
    results = rand(len(tokens), width)
    topk_weights = 1 + rand(len(tokens), 1, dtype=torch.float32).abs()
    return lambda version: [version(total.clone(), tokens, results, topk_weights)]


def _some_rows(rand: RandomInputs) -> Tensor:
    """Return three quarters of the trial's rows, in random order."""
    return rand(rand.rows, dtype=torch.float32).argsort()[rand.rows // 4 :]


GATHER_NORM = Operation(
    "gather and norm", _plain_gather_norm, {TRITON: in_triton("experts", "gather_norm")}, _gather_norm_trial
)
ADD_SCALED = Operation(
    "scaled add", _plain_add_scaled, {TRITON: in_triton("experts", "add_scaled")}, _add_scaled_trial
)
TRAINED_EXPERTS: Operation[Callable[..., Tensor]] = Operation(
    "trained experts", looped, {"grouped": lambda: _natively_grouped}, _experts_trial
)
