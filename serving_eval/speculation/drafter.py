"""The head as it is served: over a latent cache, drafting a tree."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Phase
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.layers.attention_scope import CacheScope, causal
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.linear import prepack
from eagle3_mla.serving_eval.speculation.tree import Candidates
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

# From a chain's step (0 first) and the head's logits [rows, 1, draft vocabulary] to target ids [rows, 1].
Pick = Callable[[int, Tensor], Tensor]


class Drafter:
    """An autoregressive head's drafter.

    The head's cache has one entry for each of a row's `length` verified tokens.
    `output` and `state` are the head's results at the last of them, from which the next tree grows.
    `propose` writes its drafted tokens to the slots past `length`. After verification, `read` overwrites
    those slots from the target's true states. So unlike the target's cache, this one is never compacted.
    """

    def __init__(self, head: Head, shape: TreeShape, rows: int, slots: int) -> None:
        if shape.topk > head.config.draft_vocab_size:
            raise UserError(
                f"--topk is {shape.topk}, but the head has {head.config.draft_vocab_size} tokens."
            )
        prepack(head)
        self.head = head
        self.shape = shape
        self.device = head.fc.weight.device
        dtype = head.fc.weight.dtype
        self.cache = Cache.empty(head.config.cache, [(self.device, len(head.layers))], rows, slots, dtype)
        self.output = head.fc.weight.new_zeros(rows, head.config.hidden_size)
        self.state = torch.zeros_like(self.output)

    def row_state(self) -> list[Tensor]:
        return [self.output, self.state]

    def read(
        self,
        rows: slice,
        next_tokens: Tensor,
        aux: Tensor,
        start: Tensor,
        context: int,
        last: Tensor | None = None,
        phase: Phase = nullcontext,
        graph_safe: bool = False,
    ) -> None:
        """Cache the target's `aux` [rows, count, width] from position `start` on.

        `last` [rows] is the index, among these, of the token that drafting goes on from. Only that token
        runs through the whole of the last layer; the others need only their cache entries there.
        """
        head = self.head
        count = next_tokens.shape[1]
        final = len(self.head.layers) - 1
        positions = start[:, None] + torch.arange(count, device=self.device)
        mask = causal(len(start), count, self.device)
        scope = CacheScope.of(head.rope(positions), start, mask, context, graph_safe)
        with phase("draft"):
            stream, x, cache = self._store(rows, next_tokens, head.project(aux), positions, scope)
            if last is not None:
                at = scope.rows, last[:, None]
                narrow = scope.narrowed(last, head.rope(positions[at]))
                output, state = self._attend(final, stream[at], x[at], cache, narrow)
                self.output[rows] = output[:, 0]
                self.state[rows] = state[:, 0]

    def propose(
        self,
        length: Tensor,
        context: int,
        phase: Phase = nullcontext,
        graph_safe: bool = False,
        pick: Pick | None = None,
    ) -> Candidates:
        """Expand the root, then at each further step the k best candidates of the step before.

        A chain's drafts are the head's likeliest tokens, unless there is a `pick`.
        """
        head = self.head
        k = self.shape.topk
        rows = len(length)
        final = len(self.head.layers) - 1
        each = torch.arange(rows, device=self.device)[:, None]
        themselves = torch.eye(k, dtype=torch.bool, device=self.device).expand(rows, -1, -1)
        state = self.state[:rows, None]
        mask = themselves[:, :1, :0]

        def children(step: int, output: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
            with phase("draft"):
                logits = head.lm_head(output)
            return (pick(step, logits), scores) if pick else self._likeliest(logits, scores)

        tokens, scores = children(0, self.output[:rows, None], state.new_zeros(rows, 1))
        all_tokens = [tokens]
        all_scores = [scores]
        parent_list = [torch.full_like(each, -1)]
        first_id = 0  # the index of `tokens[:, 0]` among all candidates so far
        for step in range(1, self.shape.depth):
            best_scores, best = scores.topk(k)
            parent_list.append(first_id + best)
            first_id += tokens.shape[1]
            state = state[each, best // k]
            mask = torch.cat([mask[each, best // k], themselves], -1)
            positions = (length[:, None] - 1 + step).expand(-1, k)
            scope = CacheScope.of(head.rope(positions), length, mask, context, graph_safe)
            with phase("draft"):
                stream, x, cache = self._store(slice(rows), tokens[each, best], state, positions, scope)
                output, state = self._attend(final, stream, x, cache, scope)
            tokens, scores = children(step, output, best_scores)
            all_tokens.append(tokens)
            all_scores.append(scores)
        return Candidates(torch.cat(all_tokens, 1), torch.cat(all_scores, 1), torch.cat(parent_list, 1))

    def _store(
        self, rows: slice, tokens: Tensor, state: Tensor, positions: Tensor, scope: CacheScope
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fill every layer's cache. Returns the last layer's stream, attention input and cache."""
        head = self.head
        caches = self.cache.rows(rows).layers()
        stream = head.enter(tokens, state, positions)
        for index, cache in enumerate(caches):
            x = head.attention_input(index, tokens, stream)
            head.layer(index).self_attn.store(x, scope, cache)
            if index < len(caches) - 1:
                _, stream = self._attend(index, stream, x, cache, scope)
        return stream, x, cache

    def _attend(
        self, index: int, stream: Tensor, x: Tensor, cache: Tensor, scope: CacheScope
    ) -> tuple[Tensor, Tensor]:
        attended = self.head.layer(index).self_attn.attend_to_cache(x, scope, cache)
        return self.head.finish(index, stream, attended, scope)

    def _likeliest(self, logits: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the k likeliest target ids after each node, and their paths' scores.

        Each is [rows, nodes * k].
        """
        if self.shape.topk == 1:  # a chain keeps every candidate, so its scores decide nothing
            return self.head.vocabulary[logits.max(-1).indices], scores
        best = logits.float().log_softmax(-1).topk(self.shape.topk)
        return self.head.vocabulary[best.indices].flatten(1), (scores[..., None] + best.values).flatten(1)
