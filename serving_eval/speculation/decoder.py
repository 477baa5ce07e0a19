"""The speculative decoder. A round has static shapes and never reads the host, so it can be one graph."""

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
    def __init__(
        self,
        target: Target,
        head: Head,
        shape: TreeShape,
        settings: DecoderSettings,
        image_input: ImageInput | None = None,
    ) -> None:
        shape.require_chain_if(settings.sampling.sample_drafts)
        # When rows compete for verification, a draft that is thrown away has still acted on the others. So
        # a round then draws its drafts with numbers of its own, which no later round uses again.
        self._own_draws = shape.depth if shape.verified and settings.sampling.sample_drafts else 0
        super().__init__(target, settings, shape.lookahead, self._own_draws)
        self.shape = shape
        (self.image_input,) = image_inputs_for([head.config], image_input)
        self.aux_layers = head.config.aux_layers
        self.drafter = drafter_for(head, shape, settings.batch_size, self.capacity)

    def round(self, rows: int, context: int) -> Tensor:
        length = self.length[:rows].clone()
        sampling = self.settings.sampling
        chain = None
        if sampling.sample_drafts:
            places = length[:, None] + torch.arange(self.shape.tokens, device=self.device)
            noise, own = (
                self.noise[:rows].take_along_dim(places[..., None], 1).tensor_split([sampling.draws], -1)
            )
            if self._own_draws:
                noise[:, :-1, 1] = own[:, 0]
            chain = SampledChain(sampling, self.drafter.head.vocabulary, noise)
        candidates = self.drafter.propose(length, context, self.phase, self.graph_safe, chain)
        tree = build_tree(self.last[:rows], candidates, self.shape)
        ragged = None
        if self.shape.verified:
            drafts = self.shape.drafts_verified(rows)
            ragged = most_confident(candidates.scores, self.remaining[:rows] > 0, drafts)
        inputs = tree.tokens, length[:, None] + tree.depths, tree.ancestors, context, ragged
        if chain:
            logits, aux, scope = self.target_pass(*inputs)
            choices = chain.choices(scope.in_rows(logits), candidates.tokens)
        else:
            choices, aux = self.verify(*inputs)
        path, count = accept(tree, choices, self.shape.depth)
        if ragged:
            count = count.minimum(ragged.computed.sum(1))
        tokens = choices.gather(1, path)
        gained = self.commit(tokens, count)

        if self.shape.topk > 1:  # a chain's accepted tokens are in place already
            in_order = torch.arange(1, self.shape.depth + 1, device=self.device)
            self.cache.rows(slice(rows)).move_slots(length[:, None] + path[:, 1:], length[:, None] + in_order)
        accepted_aux = aux.take_along_dim(path[..., None], 1)
        self.drafter.read(
            slice(rows), tokens, accepted_aux, length, context, count - 1, self.phase, self.graph_safe
        )
        return torch.cat([gained[:, None], tokens], 1)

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
