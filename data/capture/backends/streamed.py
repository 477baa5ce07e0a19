"""Capture layer by layer, for a target that does not fit.

Writing a window's features takes a good part of the time that computing them does. So while the caller
writes one window, a thread computes the next.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import Advance, Captured, Job
from eagle3_mla.data.capture.backends.sharing import Pass, shared_under
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.target.loading import final_norm
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads, readable_on_host, threads_on
from eagle3_mla.model.target.streaming.k3_pass import stream_k3_layers
from eagle3_mla.model.target.streaming.layer_pass import stream_layers

COPIERS = 4  # threads that bring states to the host
_SHARDS_PER_CALL = 240  # what one process claims at a time, and holds the tokens of in memory


def windows_per_call(shard_tokens: int, window_tokens: int) -> int:
    """As many as possible, because only the last one is written while the device has nothing to do."""
    return max(_SHARDS_PER_CALL * shard_tokens // window_tokens, 1)


class _HostRoom:
    """Counts the states on the host, so that a window that fills waits for the one that is being written."""

    def __init__(self, states: int) -> None:
        self._free, self._closed, self._changed = states, False, threading.Condition()

    def take(self, states: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= states)
            self.raise_if_closed()
            self._free -= states

    def give_back(self, states: int) -> None:
        with self._changed:
            self._free += states
            self._changed.notify_all()

    def close(self) -> None:
        """The caller wants no more features."""
        self._closed = True
        self.give_back(0)

    def raise_if_closed(self) -> None:
        if self._closed:
            raise CancelledError


@dataclass
class _BatchStates:
    """On the host. Each aux layer has a tensor of its own, which takes no memory before it is computed."""

    batch: Pass
    aux: dict[int, Tensor] = field(default_factory=dict)  # by layer, [tokens, hidden]
    final: Tensor = field(init=False)  # [labels, hidden]

    @property
    def count(self) -> int:
        return len(self.final) + sum(map(len, self.aux.values()))

    def features(self, aux_layers: Sequence[int]) -> Iterator[Features]:
        return self.batch.features([self.aux[layer] for layer in aux_layers], self.final)


class Streamed:
    def __init__(self, job: Job, window_tokens: int) -> None:
        self.job, self.window_tokens = job, window_tokens
        self.tokens_per_call = (
            windows_per_call(job.recipe.capture.shard_tokens, window_tokens) * window_tokens
        )
        self.norm = final_norm(job.target, job.device, job.dtype)

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        if not samples:
            return
        windows = even_windows(samples, self.window_tokens, shared_under(self.job.target.config, samples))
        aux_layers = self.job.settings.aux_layers
        # A whole window, and the first aux layer of the next one.
        room = _HostRoom((len(aux_layers) + 2) * max(map(_tokens, windows)))
        with threads_on(self.job.device, 1) as thread, closing(room):
            batches = self._capture(windows[0], room, advance)
            for window in windows[1:]:
                following = thread.submit(self._capture, window, room, advance)
                yield from self._hand_out(batches, room)
                batches = following.result()
            yield from self._hand_out(batches, room)

    def _hand_out(self, batches: list[_BatchStates], room: _HostRoom) -> Iterator[Features]:
        """It empties the list, so that each batch is freed once it has been written."""
        while batches:
            yield from batches[0].features(self.job.settings.aux_layers)
            room.give_back(batches.pop(0).count)

    def _capture(self, window: Pass, room: _HostRoom, advance: Advance) -> list[_BatchStates]:
        batches = list(
            map(_BatchStates, Pass.over(window.samples, window.shared, self.job.recipe.capture.batch_tokens))
        )
        self._run_target(batches, room, advance)
        # The next window's tensors have other sizes, and would fragment the blocks that PyTorch has kept.
        torch.cuda.empty_cache()
        return batches

    @torch.no_grad()
    def _run_target(self, batches: Sequence[_BatchStates], room: _HostRoom, advance: Advance) -> None:
        job, layers, copies = self.job, self.job.target.config.layers, []
        passes = [each.batch for each in batches]
        tokens = torch.cat([one.tokens for one in passes])
        whole = len(tokens) + sum(sum(one.shared) for one in passes)

        def tap(layer: int, number: int, stream: Tensor) -> Future | None:
            if layer == layers:
                stream.copy_(self.norm(stream))  # in place, since no layer reads it any more
            elif layer not in job.settings.aux_layers:
                return None
            copies.append(copiers.submit(partial(self._keep, batches[number], layer, stream, room)))
            return copies[-1]

        lengths, shared = [one.lengths for one in passes], [one.shared for one in passes]
        stream = stream_k3_layers if job.target.config.k3 else stream_layers
        with (
            closing(CopyThreads(job.device, COPIERS)) as copiers,
            closing(stream(job.target, tokens, lengths, job.device, job.dtype, tap, shared)) as streams,
        ):
            for layer, _ in enumerate(streams):
                room.raise_if_closed()
                advance(whole * layer // layers - whole * max(layer - 1, 0) // layers)
            for copy in copies:
                copy.result()

    def _keep(self, batch: _BatchStates, layer: int, stream: Tensor, room: _HostRoom) -> None:
        """Copy a batch's stream to the host, in the store's type. It runs in a copying thread."""
        states, stored = readable_on_host(stream), DTYPES[self.job.settings.dtype]
        if layer in self.job.settings.aux_layers:
            room.take(len(states))
            batch.aux[layer] = states.to(stored, copy=True)
        if layer == self.job.target.config.layers:
            rows = batch.batch.label_rows
            room.take(len(rows))
            batch.final = states.index_select(0, rows).to(stored)


def even_windows(samples: Sequence[Sample], most: int, shared: Sequence[int] = ()) -> list[Pass]:
    """As few as possible, and of about one size: a small last window would mostly wait for the disk."""
    shared = shared or [0] * len(samples)

    def cut(limit: int) -> list[Pass]:
        """A window's first sample shares nothing."""
        firsts, tokens = [0], 0
        for index, sample in enumerate(samples):
            tokens += len(sample.tokens) - shared[index]
            if index and tokens > limit:
                firsts.append(index)
                tokens = len(sample.tokens)
        bounds = itertools.pairwise([*firsts, len(samples)])
        return [Pass(samples[first:stop], [0, *shared[first + 1 : stop]]) for first, stop in bounds]

    windows, longest = cut(most), max(len(sample.tokens) for sample in samples)
    even = cut(min(math.ceil(sum(map(_tokens, windows)) / len(windows)) + longest, most))
    return even if len(even) <= len(windows) else windows


def _tokens(window: Pass) -> int:
    return sum(window.lengths)
