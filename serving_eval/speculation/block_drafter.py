"""A block head as it is served: one pass over a latent cache, then the drafts from left to right."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.decoding.plain import Phase
from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.block_config import AttentionMask
from eagle3_mla.model.layers.attention_scope import CacheScope, causal
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.linear import prepack
from eagle3_mla.model.layers.rope import Rotation
from eagle3_mla.serving_eval.speculation.drafter import Pick
from eagle3_mla.serving_eval.speculation.tree import Candidates
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


class BlockDrafter:
    """A block head's drafter, with the methods of `Drafter`.

    The cache holds the context of a row's `length` verified tokens.
    `propose` writes its block to the slots past `length`, and `read` overwrites those with context.
    As in the engines, a block has as many rows as `shape.depth` needs, whatever length it was trained with.
    """

    def __init__(self, head: BlockHead, shape: TreeShape, rows: int, slots: int) -> None:
        prepack(head)
        self.head = head
        self.shape = shape
        self.device = head.fc.weight.device
        dtype = head.fc.weight.dtype
        self.cache = Cache.empty(head.config.cache, [(self.device, len(head.layers))], rows, slots, dtype)
        self.anchor = torch.zeros(rows, dtype=torch.long, device=self.device)

    def row_state(self) -> list[Tensor]:
        return [self.anchor]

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
        """Cache the target's `aux` from position `start` on. Next token number `last` is the new anchor."""
        head = self.head
        count = next_tokens.shape[1]
        positions = start[:, None] + torch.arange(count, device=self.device)
        mask = causal(len(start), count, self.device)
        scope = CacheScope.of(head.rope(positions), start, mask, context, graph_safe)
        with phase("draft"):
            states = head.project(aux)
            for index, cache in enumerate(self.cache.rows(rows).layers()):
                head.layer(index).self_attn.store(states, scope, cache)
        if last is not None:
            self.anchor[rows] = next_tokens.gather(1, last[:, None])[:, 0]

    def propose(
        self,
        length: Tensor,
        context: int,
        phase: Phase = nullcontext,
        graph_safe: bool = False,
        pick: Pick | None = None,
    ) -> Candidates:
        """Draft a chain. Where the shape verifies only some drafts, its scores are the head's confidence."""
        head = self.head
        rows = len(length)
        depth = self.shape.depth
        with phase("draft"):
            outputs = self.block_outputs(length, context, graph_safe)
            candidates = head.candidates(head.lm_head(outputs), outputs)
            tokens = [self.anchor[:rows, None]]
            for step in range(depth):
                own = candidates.of_draft(step)
                scores = head.scores(own, tokens[-1])
                if pick:
                    tokens.append(pick(step, own.scatter(scores, head.config.vocab_size)))
                else:
                    best = scores.max(-1, keepdim=True).indices
                    tokens.append((best if own.ids is None else own.ids.gather(-1, best))[..., 0])
            chain = torch.cat(tokens, 1)
            confidence = head.confidence(outputs, chain[:, :-1]) if self.shape.verified else None
        scores = outputs.new_zeros(rows, depth) if confidence is None else F.logsigmoid(confidence).cumsum(1)
        parents = torch.arange(-1, depth - 1, device=self.device).expand(rows, -1)
        return Candidates(chain[:, 1:], scores, parents)

    def block_outputs(self, length: Tensor, context: int, graph_safe: bool = False) -> Tensor:
        """Return what `lm_head` reads for each draft: [rows, depth, hidden]."""
        head = self.head
        rows = len(length)
        attention_masks = self.head.block.attention_masks
        stream = head.embed_blocks(self.anchor[:rows], self.shape.depth)
        added = None
        positions = length[:, None] + torch.arange(stream.shape[1], device=self.device)
        rotation = head.rope(positions)
        views = {
            attention_mask: _layer_scope(attention_mask, rotation, positions, context, graph_safe)
            for attention_mask in set(attention_masks)
        }
        for index, cache in enumerate(self.cache.rows(slice(rows)).layers()):
            layer = head.layer(index)
            scope, in_window = views[attention_masks[index]]
            x, stream, taps = layer.before_attention(stream, added)
            layer.self_attn.store(x, scope, cache)
            attended = layer.self_attn.attend_to_latents(x, scope, cache, selected=in_window)
            stream, added = layer.after_attention(stream, attended, taps, decoding=True)
        assert added is not None
        return head.read_out(stream, added)


def _layer_scope(
    attention_mask: AttentionMask, rotation: Rotation, positions: Tensor, context: int, graph_safe: bool
) -> tuple[CacheScope, Tensor | None]:
    """Return a layer's scope, and the slots [rows, block, context] within its attention window."""
    mask = causal(len(positions), positions.shape[1], positions.device)
    mask = mask if attention_mask.causal else torch.ones_like(mask)
    scope = CacheScope.of(rotation, positions[:, 0].contiguous(), mask, context, graph_safe)
    if attention_mask.window is None or context <= attention_mask.window:
        return scope, None
    slots = torch.arange(context, device=positions.device)
    return scope, slots > positions[..., None] - attention_mask.window
