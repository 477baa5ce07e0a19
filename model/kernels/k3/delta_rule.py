"""The gated delta rule of Kimi Delta Attention.

Each head has a matrix S, which is zero at the start of a sequence. For a token with key k, value v, query q,
a log-decay g for each row of S and a rate b, where k and q have been normed to length 1:

    S = exp(g) S;    S += b k (v - S^T k)^T;    result = S^T q / sqrt(width)
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import NotApplicable, Operation, RandomInputs, Trial

# The plain version takes exp of sums of g over half a chunk. With g above -5, that fits into float32.
_CHUNK = 32
SEGMENT = 512  # the tokens that the plain version holds in float32 at a time
_NORM_EPS = 1e-6


@dataclass(frozen=True)
class Decay:
    """What turns a token's gate into its log-decay, which lies between `lowest` and 0."""

    log_slopes: Tensor  # [heads]
    bias: Tensor  # [heads * width]
    lowest: float

    def __call__(self, gates: Tensor) -> Tensor:
        shifted = gates.float() + self.bias.view(gates.shape[-2:])
        return shifted.mul_(self.log_slopes.exp()[:, None]).sigmoid_().mul_(self.lowest)


def delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: Tensor,
    rates: Tensor,
    decay: Decay,
    lengths: Sequence[int],
) -> Tensor:
    """Run the delta rule on packed sequences.

    `rates` are logits [tokens, heads]; the others are [tokens, heads, width].
    """
    version = choose(DELTA_RULE, values, heads=values.shape[1], width=values.shape[2], lowest=decay.lowest)
    return version(queries, keys, values, gates, rates, decay, lengths)


def _plain(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: Tensor,
    rates: Tensor,
    decay: Decay,
    lengths: Sequence[int],
) -> Tensor:
    out = torch.empty_like(values)
    _, heads, width = values.shape
    for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        state = values.new_zeros(heads, width, width, dtype=torch.float32)
        for span in (slice(first, min(first + SEGMENT, end)) for first in range(start, end, SEGMENT)):
            q = _in_chunks(_unit(queries[span]) * width**-0.5)
            k = _in_chunks(_unit(keys[span]))
            v = _in_chunks(values[span].float())
            g = _in_chunks(decay(gates[span]))
            read, state = _by_chunks(q, k, v, g, _in_chunks(rates[span, :, None].float().sigmoid()), state)
            out[span] = read.transpose(1, 2).flatten(0, 1)[: span.stop - span.start]
    return out


def _unit(x: Tensor) -> Tensor:
    return x * (x.float().square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt()


def _in_chunks(x: Tensor) -> Tensor:
    """Reshape [tokens, heads, width] to [chunks, heads, chunk, width]. A padding token changes nothing."""
    return F.pad(x, (0, 0, 0, 0, 0, -len(x) % _CHUNK)).unflatten(0, (-1, _CHUNK)).transpose(1, 2)


def _by_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Run the delta rule chunk by chunk.

    Within a chunk the corrections solve a triangular system, so only the chunks go one after another.
    """
    decayed = g.cumsum(2)
    centred = decayed - decayed[:, :, _CHUNK // 2 - 1, None]
    later = centred.exp()
    earlier = (k * centred.neg().exp()).mT
    key_scores = (((k * later) @ earlier) * b).tril(-1)
    query_scores = ((q * later) @ earlier).tril()
    from_start = decayed.exp()
    wanted = torch.cat([v, k * from_start], -1) * b
    # A token's correction is its `own` part, less its `reads` of the state before the chunk.
    own, reads = torch.linalg.solve_triangular(key_scores, wanted, upper=False, unitriangular=True).chunk(
        2, -1
    )
    q = q * from_start
    to_end = (k * (decayed[:, :, -1:] - decayed).exp()).mT
    results = []
    for chunk in range(len(q)):
        corrections = own[chunk] - reads[chunk] @ state
        results.append(torch.baddbmm(q[chunk] @ state, query_scores[chunk], corrections))
        state = torch.baddbmm(state * from_start[chunk, :, -1, :, None], to_end[chunk], corrections)
    return torch.stack(results), state


def _by_fla() -> Callable[..., Tensor]:
    """Return the kernels of flash-linear-attention, with which Kimi's linear attention was published."""
    try:
        from fla.ops.kda import chunk_kda
    except ImportError as error:
        raise NotApplicable("fla-core is not installed; the extra `kimi` brings it") from error

    def run(
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: Tensor,
        rates: Tensor,
        decay: Decay,
        lengths: Sequence[int],
    ) -> Tensor:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)])
        out, _ = chunk_kda(
            *(x[None] for x in (queries, keys, values, gates, rates.float().sigmoid())),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            A_log=decay.log_slopes,
            dt_bias=decay.bias,
            safe_gate=True,
            lower_bound=decay.lowest,
            cu_seqlens=bounds.to(values.device, non_blocking=True),
            cu_seqlens_cpu=bounds,
        )
        return out[0]

    return run


def _trial(rand: RandomInputs, heads: int, width: int, lowest: float) -> Trial:
    inputs = [*(rand(rand.rows, heads, width) for _ in range(4)), rand(rand.rows, heads)]
    # Some channels forget within a token, and others remember hundreds.
    decay = Decay(rand(heads).float() * 0.3, rand(heads * width).float() * 3 - 3, lowest)
    lengths = [length for length in (rand.rows // 3, rand.rows - rand.rows // 3) if length]
    return lambda version: [version(*inputs, decay, lengths)]


DELTA_RULE: Operation[Callable[..., Tensor]] = Operation("delta rule", _plain, {"fla": _by_fla}, _trial)
