"""Continuous batching: requests run through a decoder, and a row that finishes is given the next one."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import NOT_FINITE, PlainDecoder, Request

# Takes the number of busy rows and of cache slots that they need. Returns a function that runs one round.
Rounds = Callable[[int, int], Callable[[], Tensor]]

_MAX_PADDING = 1.25  # prompts share a prefill while the longest is at most this many times the shortest


@dataclass
class Reply:
    index: int  # of its request
    request: Request
    tokens: list[int]  # the stop token included
    gains: list[int] = field(default_factory=list)  # tokens gained in each round, after the prefill's one
    stopped: bool = False  # by a stop token, not by the limit

    @property
    def length(self) -> int:
        """The tokens in the cache: all but the last, which has not been fed yet."""
        return len(self.request.prompt) + len(self.tokens) - 1


@dataclass
class Timings:
    """The wall-clock times of a `generate` call.

    Prefills and rounds end by reading their result, so the device's work is included.
    """

    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    rounds: int = 0
    tokens: int = 0  # gained in rounds
    request_seconds: float = 0.0  # the time of each round, once for every request in it


def generate(
    decoder: PlainDecoder,
    requests: Iterable[Request],
    rounds: Rounds | None = None,
    timings: Timings | None = None,
) -> Iterator[Reply]:
    """Yield the replies as they finish. `requests` is read only as rows come free."""
    rounds = rounds or (lambda rows, context: partial(decoder.round, rows, context))
    timings = timings or Timings()
    batch_size = decoder.settings.batch_size
    waiting = enumerate(requests)
    busy: list[Reply] = []
    decoder.length.zero_()
    decoder.remaining.zero_()
    while True:
        # A large batch waits for a few rows to come free, because one prefill for each would cost more.
        free = batch_size - len(busy)
        admitted = list(itertools.islice(waiting, free)) if free > batch_size // 8 else []
        if admitted:
            _prefill(decoder, admitted, busy, timings)
        elif busy:
            context = max(reply.length for reply in busy) + decoder.lookahead
            _decode(decoder, rounds(len(busy), context), busy, timings)
        else:
            return
        for row, reply in reversed(list(enumerate(busy))):
            reply.stopped = reply.tokens[-1] in decoder.settings.stop_tokens
            if reply.stopped or len(reply.tokens) >= reply.request.max_new_tokens:
                decoder.release(row, len(busy) - 1, busy[-1].length)
                busy[row] = busy[-1]
                busy.pop()
                yield reply


def generate_all(
    decoder: PlainDecoder,
    requests: Iterable[Request],
    rounds: Rounds | None = None,
    timings: Timings | None = None,
) -> list[Reply]:
    """Return the replies in the order of the requests."""
    return sorted(generate(decoder, requests, rounds, timings), key=lambda reply: reply.index)


@torch.no_grad()
def _prefill(
    decoder: PlainDecoder, admitted: list[tuple[int, Request]], busy: list[Reply], timings: Timings
) -> None:
    start = time.perf_counter()
    groups: list[list[tuple[int, Request]]] = []
    for index, request in sorted(admitted, key=lambda item: len(item[1].prompt)):
        _check(index, request, decoder.settings.max_length)
        if not groups or len(request.prompt) > _MAX_PADDING * len(groups[-1][0][1].prompt):
            groups.append([])
        groups[-1].append((index, request))
    for group in groups:
        first_tokens = decoder.start(len(busy), [request for _, request in group])
        busy += [Reply(*item, [token]) for item, token in zip(group, first_tokens, strict=True)]
    timings.prefill_seconds += time.perf_counter() - start


@torch.no_grad()
def _decode(
    decoder: PlainDecoder, run_round: Callable[[], Tensor], busy: list[Reply], timings: Timings
) -> None:
    start = time.perf_counter()
    # A recorded round may cover more rows than are busy.
    for reply, (gained, *tokens) in zip(busy, run_round().tolist(), strict=False):
        if gained == NOT_FINITE:
            decoder.raise_not_finite()
        reply.tokens += tokens[:gained]
        reply.gains.append(gained)
        timings.tokens += gained
    seconds = time.perf_counter() - start
    timings.decode_seconds += seconds
    timings.request_seconds += seconds * len(busy)
    timings.rounds += 1


def _check(index: int, request: Request, max_length: int) -> None:
    if not request.prompt or request.max_new_tokens < 1:
        raise UserError(f"Request {index + 1} needs a prompt and at least one new token.")
    if len(request.prompt) + request.max_new_tokens > max_length:
        raise UserError(
            f"Request {index + 1} has {len(request.prompt)} tokens and asks for {request.max_new_tokens} "
            f"more, but the decoder holds {max_length}."
        )
