"""Finding the draft shape that is fastest on this device.

A reply does not depend on how it is drafted. So the target answers once, and every shape's acceptance
comes from replaying those answers through the head alone.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from eagle3_mla.console import progress, warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.scheduler import Reply, generate_all
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.model import Target
from eagle3_mla.serving_eval.evaluate.round_time import time_rounds
from eagle3_mla.serving_eval.evaluate.side_by_side import HeadUnderTest, Runtime
from eagle3_mla.serving_eval.evaluate.workload import Workload
from eagle3_mla.serving_eval.report.results import Trial
from eagle3_mla.serving_eval.speculation.drafter import Drafter
from eagle3_mla.serving_eval.speculation.tree import accept, build_tree
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_TREES = [(1, 3, 4), (2, 2, 4), (2, 3, 6), (2, 4, 8), (3, 2, 6), (3, 3, 8), (4, 3, 8), (3, 4, 12), (4, 4, 12)]
_TREES += [(3, 4, 16), (4, 4, 16), (5, 4, 16), (4, 6, 24), (5, 6, 32), (6, 8, 48), (7, 8, 64)]
SHAPES = [TreeShape.of(depth) for depth in range(1, 8)] + [TreeShape(*tree) for tree in _TREES]
_MOST_TUNING_QUESTIONS = 16
_PREFILL_TOKENS = 512


def split_workload(workload: Workload) -> tuple[Workload, Workload]:
    """The questions that choose the shape (a third, spread over the file), and the rest for the report."""
    total = len(workload.questions)
    if total < 2:
        raise UserError("--tune chooses on some questions and reports on others, so it needs at least two.")
    count = min(-(-total // 3), _MOST_TUNING_QUESTIONS)
    chosen = {index * total // count for index in range(count)}
    choose_on = [workload.questions[index] for index in sorted(chosen)]
    report_on = [question for index, question in enumerate(workload.questions) if index not in chosen]
    return replace(workload, questions=choose_on), replace(workload, questions=report_on)


def tune(runtime: Runtime, choose_on: Workload, drafts: Sequence[HeadUnderTest]) -> list[list[Trial]]:
    """Each head's trials, best first. Rounds are timed at the batch size asked for, uncompiled."""
    requests = list(choose_on.next_requests(0, [[] for _ in choose_on.questions]).values())
    together = replace(choose_on, settings=replace(choose_on.settings, batch_size=len(requests)))
    rounds = replace(runtime, workload=together, compile=False).rounds(None, requests)
    replies = [reply for reply in generate_all(rounds.decoder, requests, rounds) if len(reply.tokens) > 1]
    if not replies:
        raise UserError("--tune needs replies of more than one token. Raise --max-new-tokens.")
    context = sum(len(reply.request.prompt) + len(reply.tokens) // 2 for reply in replies) // len(replies)

    def trial(draft: HeadUnderTest, replay: "ReplyReplay") -> Trial:
        gains = [gain for reply in replay.gains(draft.shape) for gain in reply]
        decoders = [
            runtime.decoder(side, context, runtime.workload.settings.batch_size) for side in (None, draft)
        ]
        plain, seconds = (found.total for found in time_rounds(decoders, context, runtime.eager))
        length = sum(gains) / len(gains)
        return Trial(draft.shape, length, seconds, length * plain / seconds)

    results = []
    with progress("Tuning", len(drafts) * len(SHAPES), "shapes") as bar:
        for draft in drafts:
            replay, trials = ReplyReplay(runtime.target, draft.head, replies), []
            for shape in SHAPES:
                try:
                    if shape.topk <= draft.head.config.draft_vocab_size:
                        trials.append(trial(replace(draft, shape=shape), replay))
                except torch.OutOfMemoryError:
                    if not trials:
                        raise
                    warn(f"A {shape} does not fit in memory and is left out.")
                bar.advance()
            results.append(sorted(trials, key=lambda trial: -trial.speedup))
    return results


class ReplyReplay:
    """Finished replies with the target's aux states: all that a head needs to draft them again."""

    @torch.no_grad()
    def __init__(self, target: Target, head: Head, replies: Sequence[Reply]) -> None:
        texts = [
            torch.tensor([*reply.request.prompt, *reply.tokens], device=target.device) for reply in replies
        ]
        layers = head.config.aux_layers
        aux = [
            target(text[None], PackedScope.of([len(text)], target.rope), aux_layers=layers).aux[0]
            for text in texts
        ]
        self.head = head
        self.tokens, self.aux = pad_sequence(texts, batch_first=True), pad_sequence(aux, batch_first=True)
        self.starts = torch.tensor([len(reply.request.prompt) for reply in replies], device=target.device)
        self.ends = torch.tensor([reply.length for reply in replies], device=target.device)

    @torch.no_grad()
    def gains(self, shape: TreeShape) -> list[list[int]]:
        """For each reply, the tokens that each round would gain with this shape."""
        rows, width = self.tokens.shape
        slots, device = width + shape.lookahead, self.tokens.device
        drafter = Drafter(self.head, shape, rows, slots)

        def read(start: Tensor, count: int, last: Tensor | None) -> None:
            positions = start[:, None] + torch.arange(count, device=device)
            aux = self.aux.take_along_dim(positions.clamp(max=width - 1)[..., None], 1)
            drafter.read(slice(rows), self._token_at(positions + 1), aux, start, slots, last)

        length, longest = self.starts, int(self.starts.max())
        for begin in range(0, longest, _PREFILL_TOKENS):
            read(torch.full_like(length, begin), min(_PREFILL_TOKENS, longest - begin), None)
        read(length - 1, 1, torch.zeros_like(length))
        gains = []
        while (length < self.ends).any():
            tree = build_tree(self._token_at(length[:, None])[:, 0], drafter.propose(length, slots), shape)
            # The reply's token at each depth is the target's choice on the accepted path. Off that path
            # it is not, but `accept` ignores those nodes.
            _, count = accept(tree, self._token_at(length[:, None] + tree.depths + 1), shape.depth)
            read(length, shape.depth + 1, count - 1)
            gains.append(count.minimum(self.ends - length))
            length = length + gains[-1]
        return [[gain for gain in row if gain] for row in torch.stack(gains, 1).tolist()]

    def _token_at(self, positions: Tensor) -> Tensor:
        return self.tokens.gather(1, positions.clamp(max=self.tokens.shape[1] - 1))
