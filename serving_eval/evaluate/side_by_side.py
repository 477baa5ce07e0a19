"""Running a workload through our decoders: acceptance on all of it, and speed on a part."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch

from eagle3_mla.console import Bar, warn
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import Reply, Timings, generate, generate_all
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.evaluate.workload import Workload
from eagle3_mla.serving_eval.report.results import Example, HeadResult, Speed, question_rounds
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

WARM_UP_TOKENS = 8
_EXAMPLES = 3
_Found = TypeVar("_Found")
_Option = TypeVar("_Option")


@dataclass(frozen=True)
class HeadUnderTest:
    name: str
    head: Head
    shape: TreeShape
    image_input: ImageInput | None = None


@dataclass(frozen=True)
class Runtime:
    """The settings that plain and speculative decoding must share, or the speedup would mean nothing."""

    target: Target
    workload: Workload
    eager: bool = False
    compile: bool = False

    def decoder(self, draft: HeadUnderTest | None, max_length: int, batch_size: int) -> PlainDecoder:
        workload = self.workload
        settings = DecoderSettings(batch_size, max_length, workload.stop_tokens, workload.settings.sampling)
        if draft is None:
            return PlainDecoder(self.target, settings)
        return SpeculativeDecoder(self.target, draft.head, draft.shape, settings, draft.image_input)

    def rounds(
        self, draft: HeadUnderTest | None, requests: Sequence[Request], batch_size: int
    ) -> CudaGraphRounds:
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        return CudaGraphRounds.best(self.decoder(draft, longest, batch_size), self.eager, self.compile)

    def time(
        self, drafts: Sequence[HeadUnderTest], batches: Sequence[Sequence[Request]], bar: Bar | None = None
    ) -> list["Timing"]:
        """Time plain decoding, then each head."""
        requests = [request for batch in batches for request in batch]
        size = len(batches[0])
        sides = [Timing(self.rounds(draft, requests, size)) for draft in (None, *drafts)]
        mode = sides[0].rounds.mode
        time_side_by_side(sides, batches, bar)
        if all(side.rounds.mode == mode for side in sides):
            return sides
        # Some side lost its graphs. Eager rounds against recorded ones would give a false speedup.
        del sides
        return replace(self, eager=True).time(drafts, batches)


@dataclass
class Timing:
    """The replies and the time of one decoder, plain or speculative, in a comparison of speed."""

    rounds: CudaGraphRounds
    timings: Timings = field(default_factory=Timings)
    replies: list[Reply] = field(default_factory=list)
    prefill_seconds: float = 0.0  # without the refills, of which each side has its own number

    @property
    def speed(self) -> Speed:
        timings = self.timings
        return Speed(
            len(self.replies),
            timings.tokens,
            timings.decode_seconds,
            self.prefill_seconds,
            timings.request_seconds,
        )

    def run(self, batch: Sequence[Request]) -> None:
        """Answer a batch under a steady load: until its last reply, a free row gets one of its prompts again.

        With a head, replies end at different rounds. A batch that ran empty would be slower than a server.
        """
        if tower := self.rounds.decoder.target.tower:
            tower.clear()  # or only the first side to see an image would pay for it
        earlier_prefills = self.timings.prefill_seconds
        replies = generate(self.rounds.decoder, itertools.cycle(batch), self.rounds, self.timings)
        first = next(replies)  # no row has been refilled yet
        self.prefill_seconds += self.timings.prefill_seconds - earlier_prefills
        own = (reply for reply in itertools.chain([first], replies) if reply.index < len(batch))
        timed = itertools.islice(own, len(batch))
        self.replies += sorted(timed, key=lambda reply: reply.index)


def time_side_by_side(
    sides: Sequence[Timing], batches: Sequence[Sequence[Request]], bar: Bar | None = None
) -> None:
    """Run each batch on every side in turn, in alternating order, so that drift affects all alike."""
    # A prompt with an image loads the tower, which must not happen on any side's clock.
    with_image = [request for batch in batches for request in batch if request.images][:1]
    warm_up = [
        replace(request, max_new_tokens=min(request.max_new_tokens, WARM_UP_TOKENS))
        for request in (*batches[0], *with_image)
    ]
    for side in sides:
        generate_all(side.rounds.decoder, warm_up, side.rounds)
    for number, batch in enumerate(batches):
        for side in sides[:: -1 if number % 2 else 1]:
            side.run(batch)
            if bar:
                bar.advance(len(batch))


def at_each_size(work: Callable[[int], _Found], batch_sizes: Sequence[int]) -> list[_Found]:
    """Call `work` at each batch size.

    If a batch size after the first runs out of memory, the results of the smaller ones are kept.
    """
    found: list[_Found] = []
    for size in batch_sizes:
        try:
            found.append(work(size))
        except torch.OutOfMemoryError:
            if not found:
                raise
            warn(f"Batch size {size} does not fit in the GPU's memory. The load curve ends before it.")
            break
    return found


def first_that_fits(work: Callable[[_Option], _Found], options: Sequence[_Option]) -> _Found:
    """Return the result for the first of the `options` that does not run out of memory."""
    for option in options[:-1]:
        with suppress(torch.OutOfMemoryError):
            return work(option)
    return work(options[-1])


def answer_all(
    runtime: Runtime, draft: HeadUnderTest, known: Mapping[int, Reply], bar: Bar, batch_size: int
) -> tuple[list[list[Reply]], set[str]]:
    """Return each question's replies, turn by turn, and the modes in which rounds ran, such as eager.

    `known` holds the first turns that the timing has answered already.
    """
    workload = runtime.workload
    replies = [[known[index]] if index in known else [] for index in range(len(workload.questions))]
    modes = set()
    for turn in range(workload.turns):
        requests = workload.next_requests(turn, [[reply.tokens for reply in turns] for turns in replies])
        if requests:
            indices = list(requests)
            rounds = runtime.rounds(draft, list(requests.values()), min(batch_size, len(requests)))
            for reply in generate(rounds.decoder, requests.values(), rounds):
                replies[indices[reply.index]].append(reply)
                bar.advance()
            modes.add(rounds.mode)
    return replies, modes


def head_result(workload: Workload, draft: HeadUnderTest, replies: Sequence[Sequence[Reply]]) -> HeadResult:
    result = HeadResult(draft.name, draft.shape)
    for index, (question, turns) in enumerate(zip(workload.questions, replies, strict=True)):
        for reply in turns:
            contexts = itertools.accumulate(reply.gains, initial=len(reply.request.prompt))
            result.by_question += question_rounds(
                index, question.category, reply.gains, contexts, draft.shape.depth, bool(reply.request.images)
            )
            result.outputs.append(reply.tokens)
    result.image_input = draft.image_input if result.by_images else None
    vocabulary = set(draft.head.vocabulary.tolist())
    outside = [token not in vocabulary for output in result.outputs for token in output[1:]]
    result.outside_vocabulary = sum(outside) / len(outside) if outside else None
    for index in sorted({number * len(replies) // _EXAMPLES for number in range(_EXAMPLES)}):
        pieces = list(_pieces(workload, replies[index][0]))
        marks = ["[image]" for _ in workload.images(index, 0)]  # a picture is private, and is never shown
        result.examples.append(Example(" ".join([*marks, workload.questions[index].turns[0]]), pieces))
    return result


def _pieces(workload: Workload, reply: Reply) -> Iterator[tuple[str, str]]:
    """Yield a reply's text in runs, each with its kind: prefill, accepted or corrected."""
    kinds = ["prefill", *(kind for gain in reply.gains for kind in ["accepted"] * (gain - 1) + ["corrected"])]
    shown = 0
    end = 0
    for kind, run in itertools.groupby(kinds):
        end += len(list(run))
        # A character may be spread over tokens. It is shown with the token that completes it.
        text = workload.template.decode(reply.tokens[:end]).rstrip("" if end == len(kinds) else "\ufffd")
        yield kind, text[shown:]
        shown = max(shown, len(text))
