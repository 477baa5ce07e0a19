"""Attention of a few new tokens over a cache. Scores, softmax and sums are in float32."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton
from eagle3_mla.model.kernels.decoding.products import token_class
from eagle3_mla.model.kernels.norm import rms_norm
from eagle3_mla.model.kernels.rotary import Angles, random_angles, rotate

KEYS_AT_ONCE = 1 << 19  # elements of a 16-bit cache, on a CPU: this many stay in the processor's cache
_SLOT_MULTIPLE = 16  # in bfloat16 PyTorch may build new code for each length


@dataclass(frozen=True)
class VisibleSlots:
    """Which of a cache's first `context` slots each new token attends to: a length, then a tree mask."""

    start: Tensor  # [rows]: every token of the row sees the slots before this one
    mask: Tensor  # [rows, tokens, recent]: which it sees of the slots from `start` on
    context: int
    _bias: list[Tensor] = field(default_factory=list, init=False)

    def bias(self) -> Tensor:
        """Return the mask as a bias [rows, 1, tokens, context] of 0 and -inf, built once for all layers."""
        if not self._bias:
            _, tokens, recent = self.mask.shape
            device = self.start.device
            # Column 0 stands for the slots before `start`, and the last for those after the recent ones.
            table = F.pad(F.pad(self.mask, (1, 0), value=True), (0, 1), value=False)
            column = (torch.arange(self.context, device=device) - self.start[:, None] + 1).clamp(
                0, recent + 1
            )
            seen = table.gather(2, column[:, None].expand(-1, tokens, -1))
            self._bias.append(torch.where(seen, 0.0, -torch.inf)[:, None])
        return self._bias[0]

    def selected_bias(self, selected: Tensor | None) -> Tensor:
        """Return the bias that hides the slots which are not `selected` [rows, tokens, context] too."""
        return self.bias() if selected is None else self.bias().where(selected[:, None], -torch.inf)

    @cached_property
    def by_length(self) -> tuple[Tensor, list[int]]:
        """The rows, longest first, and how many slots each of them may see."""
        ends, rows = (self.start + self.mask.shape[2]).sort(descending=True, stable=True)
        return rows, ends.tolist()

    def to(self, device: torch.device) -> "VisibleSlots":
        return VisibleSlots(self.start.to(device), self.mask.to(device), self.context)


def grouped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: VisibleSlots
) -> Tensor:
    """Attend with `queries` [rows, tokens, heads, width] to a cache [rows, groups, context, width]."""
    rows, tokens, heads, width = queries.shape
    groups = keys.shape[1]
    size = token_class(rows * tokens)
    version = choose(GROUPED_ATTENTION, queries, tokens=size, heads=heads, groups=groups, width=width)
    return version(queries, keys, values, scale, visible)


def _plain_grouped(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: VisibleSlots
) -> Tensor:
    return _attend(queries, keys, values, scale, visible, visible.bias())


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: VisibleSlots, bias: Tensor
) -> Tensor:
    """Attend to the cache. The heads of a group act as more tokens, so that each cached key is read once."""
    rows, tokens, heads, width = queries.shape
    groups, context = keys.shape[1:3]
    if keys.is_cpu and keys.dtype.itemsize == 2 and not torch.compiler.is_compiling():
        folded = queries.transpose(1, 2).reshape(rows, groups, -1, width)
        out = _attend_by_length(folded, keys, values, scale, visible, bias.repeat(1, 1, heads // groups, 1))
        return out.view(rows, heads, tokens, -1).transpose(1, 2)
    folded = queries.transpose(1, 2).reshape(rows * groups, -1, width)
    keys = keys.flatten(0, 1).mT
    if keys.is_cuda and keys.dtype != torch.float32 and not torch.compiler.is_compiling():
        scores = torch.bmm(folded, keys, out_dtype=torch.float32)  # with no float32 copy of the cache
    else:
        scores = folded.float() @ keys.float()
    weights = torch.add(bias, scores.view(rows, heads, tokens, context), alpha=scale).softmax(-1)
    out = weights.to(values.dtype).view(rows, groups, -1, context) @ values
    return out.view(rows, heads, tokens, -1).transpose(1, 2)


def _attend_by_length(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: VisibleSlots, bias: Tensor
) -> Tensor:
    """Attend a few rows of like length at a time. In a busy batch that leaves half of the slots unread."""
    if keys.numel() <= KEYS_AT_ONCE:
        return F.scaled_dot_product_attention(queries, keys, values, bias, scale=scale).contiguous()
    order, ends = visible.by_length
    done = 0
    out = queries.new_empty(*queries.shape[:3], values.shape[-1])
    while done < len(ends):
        slots = ends[done] + -ends[done] % _SLOT_MULTIPLE
        rows = order[done : done + max(KEYS_AT_ONCE // keys[0, :, :slots].numel(), 1)]
        pieces = queries, keys[:, :, :slots], values[:, :, :slots], bias[..., :slots]
        q, k, v, mask = (piece.index_select(0, rows) for piece in pieces)
        out[rows] = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        done += len(rows)
    return out


def _random_visible(rand: RandomInputs, tokens: int) -> VisibleSlots:
    """Return rows of unequal lengths, each with a random tree."""
    rows = max(tokens // 4, 1)
    each = min(tokens, 4)
    context = rand.rows // 4 + 8
    start = (rand(rows, dtype=torch.float32).sigmoid() * (context - each - 2)).long()
    mask = rand(rows, each, each + 2, dtype=torch.float32) > 0
    mask.diagonal(2, 1, 2).fill_(True)
    return VisibleSlots(start, mask, context)


def _grouped_trial(rand: RandomInputs, tokens: int, heads: int, groups: int, width: int) -> Trial:
    visible = _random_visible(rand, tokens)
    rows, each, _ = visible.mask.shape
    queries = rand(rows, each, heads + 1, width)[:, :, 1:]
    keys, values = rand(2, rows, groups, visible.context + 3, width)[..., : visible.context, :]
    return lambda version: [version(queries, keys, values, width**-0.5, visible)]


def latent_attention(
    queries: Tensor,
    angles: Angles,
    latents: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: VisibleSlots,
    selected: Tensor | None = None,
) -> Tensor:
    """Run absorbed MLA: `kv_b` goes into the queries and the outputs, so that the cache is read as it is.

    `queries` are [rows, tokens, heads, nope + rope], and not yet rotated. `latents` are [rows, context,
    latent + rope], and `kv_b` is [heads, nope + value, latent]. Returns [rows, tokens, heads, value].
    """
    rows, tokens, heads, key = queries.shape
    rope = angles[0].shape[-1]
    version = choose(
        LATENT_ATTENTION,
        queries,
        tokens=token_class(rows * tokens),
        heads=heads,
        latent=kv_b.shape[2],
        nope=key - rope,
        rope=rope,
        value=kv_b.shape[1] - (key - rope),
        interleaved=angles[2],
        sparse=selected is not None,
    )
    return version(queries, angles, latents, kv_b, scale, visible, selected)


def per_head_product(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply [rows, tokens, heads, a] by [heads, a, b]."""
    return torch.bmm(x.flatten(0, 1).transpose(0, 1), weights).transpose(0, 1).unflatten(0, x.shape[:2])


def _plain_latent(
    queries: Tensor,
    angles: Angles,
    latents: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: VisibleSlots,
    selected: Tensor | None,
) -> Tensor:
    nope = queries.shape[-1] - angles[0].shape[-1]
    keys = latents[:, None]
    parts = per_head_product(queries[..., :nope], kv_b[:, :nope]), rotate(queries[..., nope:], *angles)
    values = keys[..., : kv_b.shape[2]]
    bias = visible.selected_bias(selected)
    mixed = _attend(torch.cat(parts, -1), keys, values, scale, visible, bias)
    return per_head_product(mixed, kv_b[:, nope:].mT)


def _latent_trial(
    rand: RandomInputs,
    tokens: int,
    heads: int,
    latent: int,
    nope: int,
    rope: int,
    value: int,
    interleaved: bool,
    sparse: bool,
) -> Trial:
    visible = _random_visible(rand, tokens)
    rows, each, _ = visible.mask.shape
    context = visible.context
    queries = rand(rows, each, heads, nope + rope)
    angles = random_angles(rand, rows, each, rope, interleaved)
    latents = rand(rows, context + 3, latent + rope + 16)[:, :context, : latent + rope]
    kv_b = rand(heads, nope + value, latent).mul_(latent**-0.5)
    scale = (nope + rope) ** -0.5
    selected = None
    if sparse:  # half of the slots before `start`, and all the others
        is_recent = torch.arange(context, device=rand.device) >= visible.start[:, None, None]
        selected = (rand(rows, each, context, dtype=torch.float32) > 0) | is_recent
    return lambda version: [version(queries, angles, latents, kv_b, scale, visible, selected)]


def store_latents(
    raw: Tensor, norm: Tensor, eps: float, angles: Angles, cache: Tensor, slots: Tensor
) -> None:
    """Normalise the latent and rotate the key of `raw` [rows, tokens, latent + rope], into the cache.

    `cache` is [rows, all slots, latent + rope], and `slots` [rows, tokens] says where each token goes.
    """
    version = choose(STORE_LATENTS, raw, latent=len(norm), rope=angles[0].shape[-1], interleaved=angles[2])
    version(raw, norm, eps, angles, cache, slots)


def _plain_store(raw: Tensor, norm: Tensor, eps: float, angles: Angles, cache: Tensor, slots: Tensor) -> None:
    latent = rms_norm(raw[..., : len(norm)], norm, eps)
    key = rotate(raw[:, :, None, len(norm) :], *angles)
    cache[torch.arange(len(raw), device=raw.device)[:, None], slots] = torch.cat([latent, key[:, :, 0]], -1)


def _store_trial(rand: RandomInputs, latent: int, rope: int, interleaved: bool) -> Trial:
    raw = rand(2, 3, latent + rope)
    norm = rand(latent)
    angles = random_angles(rand, 2, 3, rope, interleaved)
    before = rand(2, 8, latent + rope + 16)
    slots = rand(2, 8, dtype=torch.float32).argsort()[:, :3]

    def run(version: Callable[..., None]) -> list[Tensor]:
        cache = before.clone()
        version(raw, norm, 0.1, angles, cache[..., : latent + rope], slots)
        return [cache]

    return run


GROUPED_ATTENTION: Operation[Callable[..., Tensor]] = Operation(
    "decoding attention",
    _plain_grouped,
    {TRITON: in_triton("decoding.cached_attention", "grouped_attention")},
    _grouped_trial,
)
LATENT_ATTENTION: Operation[Callable[..., Tensor]] = Operation(
    "decoding MLA",
    _plain_latent,
    {TRITON: in_triton("decoding.cached_attention", "latent_attention")},
    _latent_trial,
)
STORE_LATENTS: Operation[Callable[..., None]] = Operation(
    "caching latents", _plain_store, {TRITON: in_triton("decoding.latents", "store_latents")}, _store_trial
)
