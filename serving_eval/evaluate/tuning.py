"""Finding the draft shape that is fastest on this device, at each batch size.

A shape's speedup is predicted from its acceptance and the time of one round. The likeliest shapes then
decode beside plain decoding, and that measurement decides.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

import torch

from eagle3_mla.console import Bar, progress, warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.scheduler import Reply, generate
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.serving_eval.evaluate.reply_replay import ReplyReplay
from eagle3_mla.serving_eval.evaluate.round_time import mean_context, time_rounds
from eagle3_mla.serving_eval.evaluate.side_by_side import (
    HeadUnderTest,
    Runtime,
    Timing,
    at_each_size,
    first_that_fits,
)
from eagle3_mla.serving_eval.evaluate.workload import Workload
from eagle3_mla.serving_eval.report.results import LoadPoint, Trial, speedup
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_TREES = [(1, 3, 4), (2, 2, 4), (2, 3, 6), (2, 4, 8), (3, 2, 6), (3, 3, 8), (4, 3, 8), (3, 4, 12), (4, 4, 12)]
_TREES += [(3, 4, 16), (4, 4, 16), (5, 4, 16), (4, 6, 24), (5, 6, 32), (6, 8, 48), (7, 8, 64)]
CHAINS = [TreeShape.of(depth) for depth in range(1, 8)]
SHAPES = CHAINS + [TreeShape(*tree) for tree in _TREES]
_VERIFIED = (0.5, 1, 1.5, 2, 3, 4)  # drafts for each request, of a head with confidence
_MAX_TUNING_QUESTIONS = 16  # unless a batch takes more
_MEASURED_SHAPES = 3  # shapes at each batch size, besides the best chain
MIN_SHARE_OF_BEST = 0.85  # of the best predicted speedup. A shape that is further behind is not measured
_Item = TypeVar("_Item")


class NothingToTune(UserError):
    """Every reply ended with its first token, so no shape has a round."""


def chains_for(head: HeadConfig) -> list[TreeShape]:
    """Return the chains to try. A block head's go up to its trained depth, if that is longer."""
    return [TreeShape.of(depth) for depth in range(1, max(len(CHAINS), method_of(head).depth or 0) + 1)]


def _shapes_for(head: HeadConfig, batch_size: int, sample_drafts: bool) -> list[TreeShape]:
    """Return the shapes to try, beginning with those that verify the fewest tokens."""
    method = method_of(head)
    if (depth := method.depth) is None:
        shapes = [shape for shape in SHAPES if shape.topk <= (1 if sample_drafts else head.draft_vocab_size)]
    else:
        shapes = chains_for(head)
        if method.has_confidence and batch_size > 1:
            shapes += [TreeShape.of(depth, verified=count) for count in _VERIFIED if count < depth]
    return sorted(shapes, key=lambda shape: shape.mean_verified)


def choosing_part(total: int, batch_size: int = 1) -> set[int]:
    """Return which of `total` questions choose the shape: a third, evenly spread, up to a limit."""
    count = min(-(-total // 3), max(_MAX_TUNING_QUESTIONS, batch_size))
    return {index * total // count for index in range(count)}


def split_workload(workload: Workload) -> tuple[Workload, Workload]:
    """Split the questions into a third that chooses the shape, and the rest for the report."""
    total = len(workload.questions)
    if total < 2:
        raise UserError("--tune chooses on some questions and reports on others, so it needs at least two.")
    chosen = workload.pick(choosing_part(total, max(workload.batch_sizes)))
    others = [index for index in range(total) if index not in chosen]
    return workload.subset(chosen), workload.subset(others)


def tune(runtime: Runtime, choose_on: Workload, drafts: Sequence[HeadUnderTest]) -> list[list[LoadPoint]]:
    """Return the best shape and its speed on `choose_on`, for each head and each batch size."""
    sizes = runtime.workload.batch_sizes
    sampling = choose_on.settings.sampling
    choose_on = replace(
        choose_on, settings=replace(choose_on.settings, timed=choose_on.settings.timed or None)
    )
    runtime = replace(runtime, workload=choose_on, compile=False)
    requests = list(choose_on.first_turns.values())
    requests = requests[:: -(-len(requests) // _MAX_TUNING_QUESTIONS)]
    replies = [reply for reply in _plain_replies(runtime, requests) if len(reply.tokens) > 1]
    if not replies:
        raise NothingToTune("--tune needs replies of more than one token. Raise --max-new-tokens.")
    context = mean_context(replies)

    def curve(draft: HeadUnderTest, bar: Bar) -> list[LoadPoint]:
        replay = ReplyReplay(runtime.target, draft.head, replies, sampling, draft.image_input)

        @cache
        def length(shape: TreeShape) -> float:
            gains = [gain for reply in replay.gains(shape) for gain in reply]
            return sum(gains) / len(gains)

        def point(size: int) -> LoadPoint:
            shapes = _shapes_for(draft.head.config, size, sampling.sample_drafts)
            with progress(f"Tuning, trying shapes at batch size {size}", len(shapes), "shapes") as tried:
                trials = _predict(runtime, draft, _counted(shapes, tried), length, size, context)
            found = _measure(runtime, draft, trials, size)
            bar.advance()
            return found

        return at_each_size(point, sizes)

    with progress("Tuning", len(drafts) * len(sizes), "batch sizes") as bar:
        return [curve(draft, bar) for draft in drafts]


def _plain_replies(runtime: Runtime, requests: Sequence[Request]) -> list[Reply]:
    """Return the target's replies without a head, in the order of the requests."""
    rounds = runtime.rounds(None, requests, len(requests))
    with progress("Tuning, decoding without the head", len(requests), "replies") as bar:
        replies = _counted(generate(rounds.decoder, requests, rounds), bar)
        return sorted(replies, key=lambda reply: reply.index)


def _counted(items: Iterable[_Item], bar: Bar) -> Iterator[_Item]:
    """Yield the items, and advance the bar when the caller is done with each."""
    for item in items:
        yield item
        bar.advance()


def _predict(
    runtime: Runtime,
    draft: HeadUnderTest,
    shapes: Iterable[TreeShape],
    length: Callable[[TreeShape], float],
    size: int,
    context: int,
) -> list[Trial]:
    """Predict each shape's speedup.

    A shape is skipped if it would be far behind the best even with the round time of a smaller one.
    """
    timed: list[Trial] = []
    for shape in shapes:
        smaller = [
            t for t in timed if t.shape.depth <= shape.depth and t.shape.mean_verified <= shape.mean_verified
        ]
        bounds = [length(shape) * trial.speedup / trial.acceptance_length for trial in smaller]
        if bounds and min(bounds) < MIN_SHARE_OF_BEST * max(1, *(trial.speedup for trial in timed)):
            continue
        try:
            plain, seconds = _round_seconds(runtime, replace(draft, shape=shape), size, context)
        except torch.OutOfMemoryError:
            if not timed:
                raise
            warn(f"A {shape} does not fit in memory at batch size {size}, and is left out.")
            continue
        timed.append(Trial(shape, length(shape), seconds, length(shape) * plain / seconds))
    return timed


def _round_seconds(runtime: Runtime, draft: HeadUnderTest, size: int, context: int) -> list[float]:
    """Return the time of a plain step, and that of a round."""
    decoders = [runtime.decoder(side, context, size) for side in (None, draft)]
    return [found.total for found in time_rounds(decoders, context, runtime.eager)]


def _measure(runtime: Runtime, draft: HeadUnderTest, trials: Sequence[Trial], size: int) -> LoadPoint:
    """Time the likeliest shapes.

    The measured trials come first, best first, and then the others by their prediction.
    """
    trials = sorted(trials, key=lambda trial: -trial.speedup)
    reach = MIN_SHARE_OF_BEST * max(trials[0].speedup, 1)
    likely = [trials[0], *(trial for trial in trials[1:_MEASURED_SHAPES] if trial.speedup >= reach)]
    chain = [trial for trial in trials if trial.shape.is_plain_chain][:1]  # which every engine can draft

    def time(some: list[Trial]) -> tuple[list[Trial], list[Timing]]:
        drafts = [replace(draft, shape=trial.shape) for trial in some]
        batches = runtime.workload.timed_requests(size)
        replies = (len(drafts) + 1) * sum(map(len, batches))
        with progress(f"Tuning, timing the best shapes at batch size {size}", replies, "replies") as bar:
            return some, runtime.time(drafts, batches, bar)

    likely, (plain, *sides) = first_that_fits(
        time, [list(dict.fromkeys(likely + chain)), chain or likely[:1]]
    )
    speeds = {trial.shape: side.speed for trial, side in zip(likely, sides, strict=True)}
    measured = [
        replace(trial, measured_speedup=speedup(speeds[trial.shape], plain.speed)) for trial in likely
    ]
    measured.sort(key=lambda trial: -(trial.measured_speedup or 0))
    best = measured[0].shape
    others = [trial for trial in trials if trial not in likely]
    return LoadPoint(size, best, plain.speed, speeds[best], measured + others)
