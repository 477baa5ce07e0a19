"""DeepSeek sparse attention: MLA in which a token sees only the `top_k` that an indexer chose for it.

Shapes depend on the scope alone and nothing reads the host, so a pass can be recorded as a graph.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.attention import SCORES_AT_ONCE, attention_after_prefix, sparse_packed_attention
from eagle3_mla.model.kernels.decoding.attention import VisibleSlots
from eagle3_mla.model.layers.attention_scope import CacheScope, PackedScope, Scope
from eagle3_mla.model.layers.cache import CacheShape
from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLA, MLAShape
from eagle3_mla.model.layers.rope import RopeConfig, Rotation


@dataclass(frozen=True)
class IndexConfig:
    heads: int
    width: int
    top_k: int
    interleaved: bool  # the pairing of the indexer's RoPE, which may differ from that of attention
    pattern: str  # for each layer: F runs its indexer, S reuses the selection before it

    @property
    def types(self) -> list[str]:
        """The pattern as transformers' `indexer_types`."""
        return ["full" if letter == "F" else "shared" for letter in self.pattern]

    def is_reused(self, layer: int) -> bool:
        """Return whether the next layer needs this one's selection."""
        return self.pattern[layer + 1 : layer + 2] == "S"


_KEY_NORM_EPS = 1e-6

# The keys that the indexer chose, as tensors [rows, queries, top_k]. A `CacheScope` has one tensor, or none
# while the cache holds `top_k` slots or fewer. A `PackedScope` has one for each sequence, without the
# sequence's first `top_k` queries, which see every earlier key.
Selection = tuple[Tensor, ...]


def index_scores(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """Return the indexer's scores [rows, queries, keys].

    Constant factors change no order, and are left out.
    """
    by_head = (queries.flatten(1, 2).float() @ keys.float().mT).relu_().unflatten(1, queries.shape[1:3])
    return (weights[:, :, None].float() @ by_head)[:, :, 0]


class Indexer(nn.Module):
    def __init__(self, config: IndexConfig, shape: MLAShape, hidden_size: int) -> None:
        super().__init__()
        assert shape.q_lora_rank is not None
        self.config = config
        self.rope_width = shape.rope_width
        self.wq_b = Linear(shape.q_lora_rank, config.heads * config.width)
        self.wk = Linear(hidden_size, config.width)
        self.k_norm = nn.LayerNorm(config.width, _KEY_NORM_EPS)
        self.weights_proj = Linear(hidden_size, config.heads)

    def keys(self, x: Tensor, rotation: Rotation) -> Tensor:
        return self._rotate(self.k_norm(self.wk(x)).unsqueeze(-2), rotation).squeeze(-2)

    def queries(self, x: Tensor, query_latent: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Return each head's query, and its weight in the score."""
        queries = self.wq_b(query_latent).unflatten(-1, (self.config.heads, -1))
        return self._rotate(queries, rotation), self.weights_proj(x)

    def select_cached(
        self, queries: Tensor, weights: Tensor, keys: Tensor, visible: VisibleSlots
    ) -> Selection:
        if keys.shape[1] <= self.config.top_k:
            return ()
        return (self._best(queries, weights, keys, visible.bias()[:, 0]),)

    def select_packed(self, queries: Tensor, weights: Tensor, keys: Tensor, scope: PackedScope) -> Selection:
        top_k = self.config.top_k
        (keys,) = scope.with_prefix(self, keys)
        if prefixes := scope.skipped_prefixes:
            selection = []
            for shared, (new, (seen,)) in zip(prefixes.shared, prefixes.sequences(keys), strict=True):
                late = slice(new.start + max(top_k - shared, 0), new.stop)
                selection.append(self._best(queries[:, late], weights[:, late], seen, None))
            return tuple(selection)
        pieces = (tensor.split(list(scope.lengths), 1) for tensor in (queries, weights, keys))
        return tuple(self._best(q[:, top_k:], w[:, top_k:], k, None) for q, w, k in zip(*pieces, strict=True))

    def _best(self, queries: Tensor, weights: Tensor, keys: Tensor, bias: Tensor | None) -> Tensor:
        """Return each query's `top_k` keys.

        Without a `bias`, the queries are the last tokens of the causal sequence that `keys` covers.
        """
        rows, count, heads, _ = queries.shape
        context = keys.shape[1]
        top_k = self.config.top_k
        device = keys.device
        chosen = torch.empty(rows, count, top_k, dtype=torch.int32, device=device)
        size = max(SCORES_AT_ONCE // (rows * heads * context), 1)
        for start in range(0, count, size):
            stop = min(start + size, count)
            seen = context - count + stop if bias is None else context
            scores = index_scores(queries[:, start:stop], weights[:, start:stop], keys[:, :seen])
            if bias is None:
                scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(seen - (stop - start) + 1)
            else:
                scores += bias[:, start:stop]
            chosen[:, start:stop] = scores.topk(top_k, sorted=False).indices
        return chosen

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        rope = x[..., : self.rope_width]
        rest = x[..., self.rope_width :]
        if rotation.interleaved != self.config.interleaved:
            # Reorder the numbers to the pairing of `rotation`. Queries and keys are reordered alike, so
            # their dot products do not change.
            rope = rope.unflatten(-1, (2, -1) if rotation.interleaved else (-1, 2)).mT.flatten(-2)
        return torch.cat([rotation(rope), rest], -1)


class SparseMLA(MLA):
    """MLA with an indexer.

    A cache entry is the latent, then the indexer's key, so that both move together.
    """

    def __init__(
        self, shape: MLAShape, index: IndexConfig, layer: int, hidden_size: int, rope: RopeConfig, eps: float
    ) -> None:
        super().__init__(shape, hidden_size, hidden_size, rope, eps)
        self.index = index
        self.indexer = Indexer(index, shape, hidden_size) if index.pattern[layer] == "F" else None

    def attend_sparsely(
        self, x: Tensor, scope: Scope, cache: Tensor | None, selection: Selection
    ) -> tuple[Tensor, Selection]:
        """Return attention's output and the selected keys.

        A layer without an indexer uses the `selection` that it is given.
        """
        rotation = scope.rotation
        if isinstance(scope, CacheScope):
            assert cache is not None
            x = scope.in_rows(x)
            whole_rows = replace(scope, ragged=None)  # the indexer selects row by row
            self.store(x, whole_rows, cache)
            attended, selection = self._attend_cached(x, whole_rows, cache, selection)
            return scope.packed(attended), selection
        query_latent = self.query_latent(x)
        if self.indexer:
            index_queries = self.indexer.queries(x, query_latent, rotation)
            selection = self.indexer.select_packed(*index_queries, self.indexer.keys(x, rotation), scope)
        q = self.queries(x, rotation, query_latent)[0]
        chosen = [one[0] for one in selection]
        keys, values = self.expand(*scope.with_prefix(self, self.latents(x, rotation)))
        if prefixes := scope.skipped_prefixes:
            each = zip(prefixes.sequences(keys, values), chosen, strict=True)
            attended = torch.cat(
                [attention_after_prefix(q[new], k[0], v[0], self.scale, own) for (new, (k, v)), own in each]
            )
        else:
            attended = sparse_packed_attention(
                q, keys[0], values[0], self.scale, scope.lengths, scope.ranges, chosen
            )
        return self.output(attended[None]), selection

    def cache_entries(self, x: Tensor, rotation: Rotation) -> Tensor:
        latents = self.latents(x, rotation)
        if not self.indexer:
            return F.pad(latents, (0, self.index.width))
        return torch.cat([latents, self.indexer.keys(x.detach(), rotation).to(latents.dtype)], -1)

    def store(self, x: Tensor, scope: CacheScope, cache: Tensor) -> None:
        super().store(x, scope, cache)
        if self.indexer:
            keys = self.indexer.keys(x, scope.rotation).to(cache.dtype)
            scope.store(cache[..., self.shape.cache.width :], keys[:, :, None, None])

    def attend_to_cache(self, x: Tensor, scope: CacheScope, cache: Tensor) -> Tensor:
        return self._attend_cached(x, scope, cache, ())[0]

    def _attend_cached(
        self, x: Tensor, scope: CacheScope, cache: Tensor, selection: Selection
    ) -> tuple[Tensor, Selection]:
        query_latent = self.query_latent(x)
        context = scope.visible.context
        selected = None
        if self.indexer:
            keys = cache[0, :, 0, :context, self.shape.cache.width :]
            index_queries = self.indexer.queries(x, query_latent, scope.rotation)
            selection = self.indexer.select_cached(*index_queries, keys, scope.visible)
        if selection:
            # A token with fewer than `top_k` slots to see has selected others too, which stay hidden.
            selected = x.new_zeros(*x.shape[:2], context, dtype=torch.bool)
            selected.scatter_(2, selection[0].long(), True)
        return self.attend_to_latents(x, scope, cache, query_latent, selected), selection


def layer_cache(attention: MLAShape | GroupedShape, index: IndexConfig | None) -> CacheShape:
    """Return what a layer caches of a token. Under sparse attention the indexer's key follows the latent."""
    shape = attention.cache
    return replace(shape, width=shape.width + index.width) if index else shape
