"""CUDA graphs of a decoder's round: one is recorded for each bucket of batch size and context length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.model.decoding.plain import PlainDecoder

RunRound = Callable[[], Tensor]  # runs one round
# Records a round and returns its replay. While recording, it may run the round any number of times.
GraphCapture = Callable[[RunRound], RunRound]

MIN_CONTEXT = 128
_POOLED_STREAMS = 32
_LIVE_CAPTURES: "WeakSet[CudaGraphs]" = WeakSet()


class CudaGraphs:
    """A `GraphCapture` whose graphs share one memory pool. Read a replay's result before the next replay."""

    def __init__(self) -> None:
        # A graph that is deleted frees its stream's cuBLAS workspace, and PyTorch hands out the same few
        # streams in turn. So this one must be no other recorder's whose graphs are still replayed.
        taken = {other._stream for other in _LIVE_CAPTURES}
        streams = (torch.cuda.Stream() for _ in range(_POOLED_STREAMS))
        self._stream: torch.cuda.Stream = next(
            (one for one in streams if one not in taken), torch.cuda.Stream()
        )
        self._pool = torch.cuda.graph_pool_handle()
        _LIVE_CAPTURES.add(self)

    def __call__(self, run_round: RunRound) -> RunRound:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # The outer block also puts the caller's stream back when a capture fails.
        with torch.cuda.stream(self._stream):
            run_round()  # libraries keep a workspace for each stream, which must exist before the capture
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                result = run_round()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class CudaGraphRounds:
    """The `rounds` argument of `generate`. It captures a graph when a bucket is first needed, and replays it.

    With no recorder and no compilation there are no buckets, and each round runs eagerly at its exact size.
    """

    def __init__(self, decoder: PlainDecoder, recorder: GraphCapture | None, compile: bool = False) -> None:
        self.decoder = decoder
        self.recorder = recorder
        self.compile = compile
        self._round = torch.compile(decoder.round, dynamic=False) if compile else decoder.round
        self._rounds: dict[tuple[int, int], RunRound] = {}
        decoder.graph_safe = compile or recorder is not None

    @classmethod
    def best(cls, decoder: PlainDecoder, eager: bool = False, compile: bool = False) -> "CudaGraphRounds":
        """Use CUDA graphs if the whole target is on one GPU."""
        graphs = decoder.device.type == "cuda" and len(decoder.target.stages) == 1 and not eager
        return cls(decoder, CudaGraphs() if graphs else None, compile)

    @property
    def mode(self) -> str:
        return ("CUDA graphs" if self.recorder else "eager") + (", compiled" if self.compile else "")

    def __call__(self, rows: int, context: int) -> RunRound:
        if not self.decoder.graph_safe:
            return partial(self.decoder.round, rows, context)
        rows = min(_round_up(rows), self.decoder.settings.batch_size)
        context = min(_round_up(max(context, MIN_CONTEXT)), self.decoder.capacity)
        if (rows, context) not in self._rounds:
            self._rounds[rows, context] = self._capture(partial(self._round, rows, context))
        return self._rounds[rows, context]

    @torch.no_grad()
    def _capture(self, run_round: RunRound) -> RunRound:
        """Capture a round. If that fails, or its replay gives other tokens, warn and run eagerly."""
        # This first run compiles, and sets up the libraries' handles, neither of which may be recorded.
        with restoring_state(self.decoder), torch._dynamo.config.patch(recompile_limit=256):
            expected = run_round().clone()
        if self.recorder is None:
            return run_round
        try:
            with restoring_state(self.decoder):
                # Make all rows idle, so that repeated runs cannot grow one past this bucket's context.
                self.decoder.remaining.zero_()
                replay = self.recorder(run_round)
            with restoring_state(self.decoder):
                if torch.equal(replay(), expected):
                    return replay
            fault = "gave other tokens than the eager one"
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            fault = f"failed ({' '.join(str(error).split())[:200]})"
        warn(f"A recorded round {fault}. Rounds run eagerly from here on, which is much slower.")
        self.recorder = None
        # The earlier graphs go too: they share a cuBLAS workspace that is freed with the rejected one.
        self._rounds.clear()
        self.decoder.graph_safe = self.compile
        return run_round


@contextmanager
def restoring_state(decoder: PlainDecoder) -> Iterator[None]:
    """Undo the rounds played inside the block. They wrote only to cache slots past each row's length."""
    saved = [tensor.clone() for tensor in decoder.row_state()]
    try:
        yield
    finally:
        for tensor, copy in zip(decoder.row_state(), saved, strict=True):
            tensor.copy_(copy)


def _round_up(size: int) -> int:
    """Round up to the next of 1, 2, 3, 4, 6, 8, 12, 16, ...: never more than half as much again."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
