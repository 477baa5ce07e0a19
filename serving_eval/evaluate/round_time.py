"""What one round costs on this device, and where the time goes."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from eagle3_mla.model.decoding.graphs import CudaGraphRounds, restoring_state
from eagle3_mla.model.decoding.plain import PlainDecoder
from eagle3_mla.model.decoding.scheduler import Reply
from eagle3_mla.serving_eval.report.results import RoundTime


class _Stopwatch:
    """A timer of a round's phases. On a GPU it uses CUDA events, which each graph replay records again."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self.marks: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.marks.append((name, start, self._now()))

    def seconds(self, name: str, marks_in_a_round: int) -> float:
        """Return the time that the latest round spent in the phase `name`."""
        marks = [(start, end) for mark, start, end in self.marks[-marks_in_a_round:] if mark == name]
        return sum(start.elapsed_time(end) / 1000 if self._cuda else end - start for start, end in marks)

    def _now(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True, external=torch.cuda.is_current_stream_capturing())
        event.record()
        return event


def mean_context(replies: Sequence[Reply]) -> int:
    """Return the tokens in the cache halfway through a reply, which is where a round is timed."""
    return sum(len(reply.request.prompt) + len(reply.tokens) // 2 for reply in replies) // len(replies)


def time_round(decoder: PlainDecoder, context: int, eager: bool = False, repeats: int = 7) -> RoundTime:
    return time_rounds([decoder], context, eager, repeats)[0]


@torch.no_grad()
def time_rounds(
    decoders: Sequence[PlainDecoder], context: int, eager: bool = False, repeats: int = 7
) -> list[RoundTime]:
    """Return median times for a full batch of dummy rows at `context` tokens, with the copy to the host.

    The decoders take turns round by round, so that a change in the machine's speed affects all alike.
    """
    with ExitStack() as stack:
        timers = [stack.enter_context(_timer(decoder, context, eager)) for decoder in decoders]
        turns = [[timer() for timer in timers] for _ in range(repeats)]
    by_decoder = zip(*turns, strict=True)
    return [RoundTime(*map(statistics.median, zip(*times, strict=True))) for times in by_decoder]


@contextmanager
def _timer(decoder: PlainDecoder, context: int, eager: bool) -> Iterator[Callable[[], tuple[float, ...]]]:
    """Yield a function that runs one round and returns its seconds in draft, verify and the rest."""
    rows = decoder.settings.batch_size
    needed = context + decoder.lookahead
    stopwatch = _Stopwatch(decoder.device)
    was_graph_safe = decoder.graph_safe
    decoder.phase = stopwatch

    def timed() -> tuple[float, ...]:
        start = time.perf_counter()
        run_round().tolist()
        total = time.perf_counter() - start
        draft = stopwatch.seconds("draft", marks)
        verify = stopwatch.seconds("verify", marks)
        return draft, verify, max(total - draft - verify, 0.0)

    with restoring_state(decoder):
        decoder.length.fill_(context)
        decoder.remaining.zero_()  # idle rows do a round's work, and do not grow out of their cache
        # Each row gets another token, so that the rows are routed to different experts.
        decoder.last.copy_(torch.arange(rows) * 7919 % decoder.target.config.vocab_size)
        decoder.round(rows, needed)
        marks = len(stopwatch.marks)
        run_round = CudaGraphRounds.best(decoder, eager)(rows, needed)
        yield timed
    decoder.graph_safe = was_graph_safe
    decoder.phase = nullcontext
