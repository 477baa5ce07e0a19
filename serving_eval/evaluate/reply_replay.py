"""The acceptance of any draft shape on replies that the target has already given.

A reply's distribution does not depend on how it is drafted. So the target answers once, and each shape
replays those answers through the head alone.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle3_mla.model.decoding.plain import prompt_vectors
from eagle3_mla.model.decoding.prompts import Prompts
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import Reply
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.speculation.drafters import drafter_for
from eagle3_mla.serving_eval.speculation.image_input import image_inputs_for, token_input
from eagle3_mla.serving_eval.speculation.tree import accept, build_tree, most_confident
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_PREFILL_TOKENS = 512
_LOGIT_ROWS = 64


class ReplyReplay:
    """Finished replies with the target's aux states: all that a head needs to draft them again."""

    @torch.no_grad()
    def __init__(
        self,
        target: Target,
        head: Head,
        replies: Sequence[Reply],
        sampling: Sampling,
        image_input: ImageInput | None = None,
    ) -> None:
        ids = [[*reply.request.prompt, *reply.tokens] for reply in replies]
        vectors = [prompt_vectors(target, reply.request) for reply in replies]
        self.texts = Prompts.of(ids, vectors, target.device)
        self.tokens = self.texts.tokens[:, :-1]
        (image_input,) = image_inputs_for([head.config], image_input)
        self._token_input = partial(token_input, head, target.config, image_input)
        self.head = head
        self.sampling = sampling
        aux = []
        thresholds = []
        generator = torch.Generator().manual_seed(sampling.seed)
        for padded, own_vectors, reply in zip(self.tokens, vectors, replies, strict=True):
            text = padded[: reply.length + 1]
            scope = PackedScope.of([len(text)], target.rope)
            states = target(text[None], scope, aux_layers=head.config.aux_layers, image_vectors=own_vectors)
            aux.append(states.aux[0])
            thresholds.append(torch.rand(len(text), generator=generator).to(target.device))
            first = len(reply.request.prompt) if sampling.sample_drafts else len(text)
            for begin in range(first, len(text), _LOGIT_ROWS):
                part = slice(begin, begin + _LOGIT_ROWS)
                logits = target.lm_head(states.final[0, begin - 1 :][: len(text[part])])
                thresholds[-1][part] *= sampling.probabilities(logits).gather(1, text[part, None])[:, 0]
        # A token that the target gave with chance p was a sampled draft with the chance min(1, q / p): that
        # is, if the head's q for it reaches its bar, which is p times a uniform number.
        self.thresholds = pad_sequence(thresholds, batch_first=True)
        self.aux = pad_sequence(aux, batch_first=True)
        self.starts = torch.tensor([len(reply.request.prompt) for reply in replies], device=target.device)
        self.ends = torch.tensor([reply.length for reply in replies], device=target.device)

    @torch.no_grad()
    def gains(self, shape: TreeShape) -> list[list[int]]:
        """Return, for each reply, the tokens that each round would gain with this shape."""
        rows, width = self.tokens.shape
        slots = width + shape.lookahead
        device = self.tokens.device
        drafter = drafter_for(self.head, shape, rows, slots)

        def read(start: Tensor, count: int, last: Tensor) -> None:
            positions = start[:, None] + torch.arange(count, device=device)
            aux = self.aux.take_along_dim(positions.clamp(max=width - 1)[..., None], 1)
            drafter.read(slice(rows), self._token_at(positions + 1), aux, start, slots, last)

        length = self.starts
        longest = int(self.starts.max())
        for begin in range(0, longest, _PREFILL_TOKENS):
            stop = min(begin + _PREFILL_TOKENS, longest)
            given = self._token_input(*self.texts.between(begin + 1, stop + 1))
            drafter.read(slice(rows), given, self.aux[:, begin:stop], torch.full_like(length, begin), slots)
        read(length - 1, 1, torch.zeros_like(length))
        gains = []
        while (length < self.ends).any():
            pick = partial(self._sampled_draft, length) if self.sampling.sample_drafts else None
            candidates = drafter.propose(length, slots, pick=pick)
            tree = build_tree(self._token_at(length[:, None])[:, 0], candidates, shape)
            # The reply's token at each depth is the target's choice on the accepted path. Off that path
            # it is not, but `accept` ignores those nodes.
            _, count = accept(tree, self._token_at(length[:, None] + tree.depths + 1), shape.depth)
            if shape.verified:  # the replies compete as one batch
                active = length < self.ends
                kept = most_confident(candidates.scores, active, shape.drafts_verified(int(active.sum())))
                count = count.minimum(kept.computed.sum(1))
            read(length, shape.depth + 1, count - 1)
            gains.append(count.minimum(self.ends - length))
            length = length + gains[-1]
        return [[gain for gain in row if gain] for row in torch.stack(gains, 1).tolist()]

    def _sampled_draft(self, length: Tensor, step: int, logits: Tensor) -> Tensor:
        """Return the reply's own token if the draft was that, and otherwise some other token."""
        position = (length[:, None] + step + 1).clamp(max=self.tokens.shape[1] - 1)
        token = self._token_at(position)
        offered = (self.sampling.tempered(logits) * (self.head.vocabulary == token[..., None])).sum(-1)
        return token.where(offered > self.thresholds.gather(1, position), (token == 0).long())

    def _token_at(self, positions: Tensor) -> Tensor:
        return self.tokens.gather(1, positions.clamp(max=self.tokens.shape[1] - 1))
