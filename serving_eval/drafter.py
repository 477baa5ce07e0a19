"""The head as it is served: over a latent cache, drafting a tree."""

from contextlib import nullcontext

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.cache import Cache
from eagle3_mla.model.head import Head
from eagle3_mla.model.linear import prepack
from eagle3_mla.model.target.decoder import Phase
from eagle3_mla.model.views import Window, causal
from eagle3_mla.serving_eval.tree import Candidates
from eagle3_mla.serving_eval.tree_shape import TreeShape


class Drafter:
    """A row of `length` verified tokens has as many head rows cached. The last one's result is kept too.

    Drafts are written past those, where `read` then writes over them with the target's true states. So
    this cache needs no moves of its own.
    """

    def __init__(self, head: Head, shape: TreeShape, rows: int, slots: int) -> None:
        if shape.topk > head.config.draft_vocab_size:
            raise UserError(
                f"--topk is {shape.topk}, but the head has {head.config.draft_vocab_size} tokens."
            )
        prepack(head)
        self.head, self.shape = head, shape
        self.device, self.dtype = head.fc.weight.device, head.fc.weight.dtype
        self.cache = Cache.empty(head.config.attention.cache, [(self.device, 1)], rows, slots, self.dtype)
        self.output = head.fc.weight.new_zeros(rows, head.config.hidden_size)
        self.state = torch.zeros_like(self.output)

    def read(
        self,
        rows: slice,
        next_tokens: Tensor,
        aux: Tensor,
        start: Tensor,
        context: int,
        last: Tensor | None = None,
        phase: Phase = nullcontext,
    ) -> None:
        """Cache the target's `aux` [rows, count, width] from position `start` on.

        Drafting goes on from the one at index `last` [rows]. Only that one needs more than its key.
        """
        head, attention = self.head, self.head.layer.self_attn
        count = next_tokens.shape[1]
        positions = start[:, None] + torch.arange(count, device=self.device)
        sees = causal(len(start), count, self.device)
        window = Window.of(head.rope(positions), start, sees, context, self.dtype)
        with phase("draft"):
            state = head.project(aux)
            x = head.attention_input(next_tokens, state)
            latents = attention.latents(x, window.rotation)
            cache = window.store(self.cache.rows(rows).layers()[0], latents[:, :, None, None])
            if last is not None:
                at = window.rows, last[:, None]
                queries = attention.queries(x[at], head.rope(positions[at]))
                attended = attention.attend_to_cache(queries, cache, window.bias[:, 0][at][:, None])
                output, state = head.finish(state[at], attended)
                self.output[rows], self.state[rows] = output[:, 0], state[:, 0]

    def propose(self, length: Tensor, context: int, phase: Phase = nullcontext) -> Candidates:
        """Expand the root, then at each further step the k best candidates of the step before."""
        head, k, rows = self.head, self.shape.topk, len(length)
        cache, each = (
            self.cache.rows(slice(rows)).layers()[0],
            torch.arange(rows, device=self.device)[:, None],
        )
        themselves = torch.eye(k, dtype=torch.bool, device=self.device).expand(rows, -1, -1)
        state, sees = self.state[:rows, None], themselves[:, :1, :0]

        tokens, scores = self._children(self.output[:rows, None], state.new_zeros(rows, 1), phase)
        all_tokens, all_scores, parent_list = [tokens], [scores], [torch.full_like(each, -1)]
        first_id = 0  # the flat number of `tokens[:, 0]`
        for step in range(1, self.shape.depth):
            best_scores, best = scores.topk(k)
            parent_list.append(first_id + best)
            first_id += tokens.shape[1]
            state, sees = state[each, best // k], torch.cat([sees[each, best // k], themselves], -1)
            rotation = head.rope((length[:, None] - 1 + step).expand(-1, k))
            window = Window.of(rotation, length, sees, context, self.dtype)
            with phase("draft"):
                x = head.attention_input(tokens[each, best], state)
                output, state = head.finish(state, head.layer.self_attn(x, window, cache))
            tokens, scores = self._children(output, best_scores, phase)
            all_tokens.append(tokens)
            all_scores.append(scores)
        return Candidates(torch.cat(all_tokens, 1), torch.cat(all_scores, 1), torch.cat(parent_list, 1))

    def _children(self, output: Tensor, scores: Tensor, phase: Phase) -> tuple[Tensor, Tensor]:
        """The k likeliest target ids after each node, and their paths' scores, each [rows, nodes * k]."""
        with phase("draft"):
            logits = self.head.lm_head(output)
        if self.shape.topk == 1:  # a chain keeps every candidate, so its scores decide nothing
            return self.head.vocabulary[logits.max(-1).indices], scores
        best = logits.float().log_softmax(-1).topk(self.shape.topk)
        return self.head.vocabulary[best.indices].flatten(1), (scores[..., None] + best.values).flatten(1)
