"""The speculative decoder.

A round has static shapes, and the host reads no tensor during it, so it can be one CUDA graph. In this folder
a *row* is one request of the batch.
"""

from pathlib import Path

import torch
from torch import Tensor

from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.speculation.drafters import drafter_for
from eagle3_mla.serving_eval.speculation.image_input import image_inputs_for, token_input
from eagle3_mla.serving_eval.speculation.rejection import SampledChain
from eagle3_mla.serving_eval.speculation.tree import accept, build_tree, most_confident
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


def load_head_beside(head: str | Path, weights: ModelWeights, target: Target) -> Head:
    """Load a head for decoding: frozen, on the target's device, in its dtype and with its embedding."""
    model = load_head(head, weights, target.dtype)
    model.embedding = target.embedding.detach()
    if not kind_of(model.config).own_output_head:
        model.lm_head = target.lm_head
    return model.to(target.device).requires_grad_(False)


class SpeculativeDecoder(PlainDecoder):
    """A decoder whose round drafts a tree of tokens, verifies it in one pass, and keeps the accepted path.

    `PlainDecoder` describes each row's `length`, `last` and `remaining`. A chain is a tree with `topk` 1.
    """

    def __init__(
        self,
        target: Target,
        head: Head,
        shape: TreeShape,
        settings: DecoderSettings,
        image_input: ImageInput | None = None,
    ) -> None:
        shape.require_chain_if(settings.sampling.sample_drafts)
        # With `shape.verified`, only the batch's most confident drafts are verified, so a discarded draft has
        # still influenced which others were. Its random number must then not serve a later round again. So
        # each position gets `depth` more numbers, for the drafts of the round that starts there.
        self._own_draws = shape.depth if shape.verified and settings.sampling.sample_drafts else 0
        super().__init__(target, settings, shape.lookahead, self._own_draws)
        self.shape = shape
        (self.image_input,) = image_inputs_for([head.config], image_input)
        self.aux_layers = head.config.aux_layers
        self.drafter = drafter_for(head, shape, settings.batch_size, self.capacity)

    def round(self, rows: int, context: int) -> Tensor:
        """Advance each row by up to depth + 1 tokens. `PlainDecoder.round` describes the result."""
        length = self.length[:rows].clone()  # `commit` changes it in place

        # Draft. Node 0 of the tree is the row's `last` token, at the position `length`.
        chain = self._sampled_chain(length) if self.settings.sampling.sample_drafts else None
        candidates = self.drafter.propose(length, context, self.phase, self.graph_safe, chain)
        tree = build_tree(self.last[:rows], candidates, self.shape)

        # Verify. `choices` [rows, nodes] is the target's token after each node.
        ragged = None  # the nodes that the target computes, if not all
        if self.shape.verified:
            drafts = self.shape.drafts_verified(rows)
            ragged = most_confident(candidates.scores, self.remaining[:rows] > 0, drafts)
        inputs = tree.tokens, length[:, None] + tree.depths, tree.ancestors, context, ragged
        if chain:
            logits, aux, scope = self.target_pass(*inputs)
            choices = chain.choices(scope.in_rows(logits), candidates.tokens)
        else:
            choices, aux = self.verify(*inputs)

        # Accept. `count` includes the root, so a row gains its accepted drafts and one token of the target's.
        path, count = accept(tree, choices, self.shape.depth)
        if ragged:
            count = count.minimum(ragged.computed.sum(1))
        tokens = choices.gather(1, path)  # [rows, depth + 1]
        gained = self.commit(tokens, count)

        # Update both caches. The head pairs each accepted node's state with the token after it.
        if self.shape.topk > 1:  # a chain's accepted tokens are in place already
            in_order = torch.arange(1, self.shape.depth + 1, device=self.device)
            self.cache.rows(slice(rows)).move_slots(length[:, None] + path[:, 1:], length[:, None] + in_order)
        accepted_aux = aux.take_along_dim(path[..., None], 1)
        last_accepted = count - 1  # the next round drafts from there
        self.drafter.read(
            slice(rows), tokens, accepted_aux, length, context, last_accepted, self.phase, self.graph_safe
        )
        return torch.cat([gained[:, None], tokens], 1)

    def _sampled_chain(self, length: Tensor) -> SampledChain:
        """Return the sampler of this round's drafts, with the random numbers of each node's position."""
        sampling = self.settings.sampling
        positions = length[:, None] + torch.arange(self.shape.tokens, device=self.device)
        numbers = self.noise[: len(length)].take_along_dim(positions[..., None], 1)
        noise, own_draws = numbers.tensor_split([sampling.draws], -1)
        if self._own_draws:
            noise[:, :-1, 1] = own_draws[:, 0]  # `SampledChain.for_draft` takes those of the root's position
        return SampledChain(sampling, self.drafter.head.vocabulary, noise)

    def after_chunk(
        self,
        rows: slice,
        next_tokens: Tensor,
        aux: Tensor,
        start: Tensor,
        context: int,
        next_vectors: Tensor | None,
    ) -> None:
        # Images lie only in prompts, so a round never meets one.
        given = token_input(
            self.drafter.head, self.target.config, self.image_input, next_tokens, next_vectors
        )
        self.drafter.read(rows, given, aux, start, context)

    def after_prefill(self, rows: slice, aux: Tensor, context: int) -> None:
        # The prompt's last state pairs with the reply's first token, which was sampled after the last chunk.
        start = self.length[rows] - 1
        self.drafter.read(rows, self.last[rows, None], aux[:, None], start, context, torch.zeros_like(start))

    def row_state(self) -> list[Tensor]:
        return [*super().row_state(), *self.drafter.row_state()]

    def caches(self) -> list[Cache]:
        return [self.cache, self.drafter.cache]
