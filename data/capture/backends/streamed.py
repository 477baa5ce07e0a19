"""Capture layer by layer, for a target that does not fit.

A *streaming window* is the samples that go through the target in one reading of its weights. It is cut into
batches, and both are a `Pass`. `model/target/streaming/layer_pass.py` runs the layers, and this file brings
the states to the host.

Writing a window's features takes a good part of the time that computing them does. So while the caller
writes one window, a thread computes the next.
"""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback, layer_share
from eagle3_mla.data.capture.backends.sharing import Pass, shared_prefix_lengths
from eagle3_mla.data.features.sample import Features, all_finite
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.host_memory import HostArena
from eagle3_mla.model.target.loading import final_norm
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads, readable_on_host, threads_on
from eagle3_mla.model.target.streaming.layer_pass import stream_layers
from eagle3_mla.model.target.streaming.rendezvous import current_node
from eagle3_mla.model.target.streaming.weight_pass import WeightSource

SHARDS_IN_FLIGHT = 3  # the most shards that the writer holds at once
COPIERS = 4  # threads that bring states to the host
_SHARDS_PER_CALL = 240  # one process claims this many at a time, and holds their tokens in memory


def windows_per_call(shard_tokens: int, window_tokens: int) -> int:
    """Return how many streaming windows one call gets.

    It is as many as possible, because only the last one is written while the device is idle.
    """
    return max(_SHARDS_PER_CALL * shard_tokens // window_tokens, 1)


class _HostBudget:
    """A count of free host bytes, so that a streaming window waits for the one that is being written."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._closed = False
        self._changed = threading.Condition()

    def acquire(self, size: int, wait: bool) -> bool:
        """Take `size` bytes, and return whether they were free. With `wait`, block until they are."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._free >= size or not wait)
            self.raise_if_closed()
            if fits := self._free >= size:
                self._free -= size
            return fits

    def release(self, size: int) -> None:
        with self._changed:
            self._free += size
            self._changed.notify_all()

    def close(self) -> None:
        """Cancel all waiting, because the caller wants no more features."""
        self._closed = True
        self.release(0)

    def raise_if_closed(self) -> None:
        if self._closed:
            raise CancelledError


@dataclass
class _BatchStates:
    """A batch's states on the host, in one piece of memory."""

    batch: Pass
    size: int  # in bytes
    aux: Tensor | None = None  # [tokens, aux layers * hidden]
    final: Tensor = field(init=False)  # [labels, hidden]
    early: Tensor | None = None  # the first aux layer, if it came before `aux` could be allocated
    image_vectors: Tensor | None = None  # apart from that piece, since they come before the first layer
    is_finite: bool = True  # whether the device found all of the batch's states finite
    lock: threading.Lock = field(default_factory=threading.Lock)

    def features(self) -> Iterator[Features]:
        assert self.aux is not None
        for item in self.batch.features(self.aux, self.final, self.image_vectors):
            yield replace(item, known_finite=self.is_finite)


class StreamedBackend:
    """A back end that runs the target one layer at a time over streaming windows.

    Its features are views of memory that it uses again once no view of it is alive.
    It holds nothing of size on the device between calls. `kept_bytes` of the weights, for the whole node,
    stay in host memory even after it is gone.
    """

    def __init__(self, job: Job, window_tokens: int, kept_bytes: float = 0, held_tokens: int = 0) -> None:
        """Set up the back end.

        `held_tokens` is how many tokens' features a caller may hold at once, if more than a window's.
        """
        self.job = job
        self.window_tokens = window_tokens
        self.kept_bytes = kept_bytes
        self.held_tokens = max(held_tokens, window_tokens)
        self.tokens_per_call = (
            windows_per_call(job.recipe.capture.shard_tokens, window_tokens) * window_tokens
        )
        self.norm = final_norm(job.target, job.device, job.dtype)
        self.tower = job.new_tower()
        self._stored = DTYPES[job.settings.dtype]
        self._state_bytes = job.target.config.hidden_size * self._stored.itemsize
        self._token_bytes = (len(job.settings.aux_layers) + 1) * self._state_bytes
        self._arena = HostArena(0)
        self._early_arena = HostArena(0)  # for `_BatchStates.early`

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        if not samples:
            return
        windows = even_windows(
            samples, self.window_tokens, shared_prefix_lengths(self.job.target.config, samples)
        )
        budget = self._budget_for(list(map(_token_count, windows)))
        with threads_on(self.job.device, 1) as thread, closing(budget):
            batches = self._capture(windows[0], budget, advance)
            # If the caller stops, the other ranks must not wait for the rest of the next window's pass.
            with current_node().leaving_on_error():
                for window in windows[1:]:
                    following = thread.submit(self._capture, window, budget, advance)
                    yield from self._yield_features(batches, budget)
                    batches = following.result()
            yield from self._yield_features(batches, budget)

    def _budget_for(self, window_sizes: Sequence[int]) -> _HostBudget:
        """Reserve host memory for windows of this many tokens, and for the shards still being written."""
        capture = self.job.recipe.capture
        tokens = max(window_sizes)
        if self.held_tokens > self.window_tokens:  # the caller holds several windows at once
            tokens = max(tokens, min(sum(window_sizes), self.held_tokens))
        if self._early_arena.capacity < tokens * self._state_bytes:  # both arenas are too small
            # They get room to spare, because the next call's windows may be a little larger.
            max_tokens = max(min(2 * tokens, self.held_tokens), tokens)
            writing = min(SHARDS_IN_FLIGHT * capture.shard_tokens + capture.batch_tokens, 2 * max_tokens)
            self._arena = HostArena((max_tokens + writing) * self._token_bytes)
            self._early_arena = HostArena(max_tokens * self._state_bytes)
        return _HostBudget(tokens * self._token_bytes)

    def _yield_features(self, batches: list[_BatchStates], budget: _HostBudget) -> Iterator[Features]:
        """Empty the list, so that each batch's memory is free once the caller has dropped its features."""
        while batches:
            yield from batches[0].features()
            budget.release(batches.pop(0).size)

    def _states_of(self, batch: Pass) -> _BatchStates:
        states = len(self.job.settings.aux_layers) * _token_count(batch) + len(batch.label_rows)
        return _BatchStates(batch, states * self._state_bytes)

    def _capture(self, window: Pass, budget: _HostBudget, advance: ProgressCallback) -> list[_BatchStates]:
        passes = Pass.over(window.samples, window.shared, self.job.recipe.capture.batch_tokens)
        batches = list(map(self._states_of, passes))
        self._run_target(batches, budget, advance)
        # The next window's tensors have other sizes, and would fragment the blocks that PyTorch has kept.
        torch.cuda.empty_cache()
        return batches

    @torch.no_grad()
    def _run_target(
        self, batches: Sequence[_BatchStates], budget: _HostBudget, advance: ProgressCallback
    ) -> None:
        job = self.job
        layers = job.target.config.layers
        copies = []
        passes = [each.batch for each in batches]
        tokens = torch.cat([one.tokens for one in passes])
        all_tokens = len(tokens) + sum(sum(one.shared) for one in passes)  # progress counts shared ones too

        def hook(layer: int, batch: int, stream: Tensor) -> Future | None:
            """Start copying the stream that enters `layer`, if it is an aux state or the final one."""
            if layer == layers:
                stream.copy_(self.norm(stream))  # in place, since no layer reads it any more
            elif layer not in job.settings.aux_layers:
                return None
            copies.append(copiers.submit(partial(self._copy_to_host, batches[batch], layer, stream, budget)))
            return copies[-1]

        lengths = [one.lengths for one in passes]
        shared = [one.shared for one in passes]
        source = WeightSource(current_node(), self.kept_bytes)
        has_images = any(sample.images for one in passes for sample in one.samples)
        vectors = self._image_vectors(batches, budget) if has_images else None
        with (
            closing(CopyThreads(job.device, COPIERS)) as copiers,
            closing(
                stream_layers(
                    job.target, tokens, lengths, job.device, job.dtype, hook, shared, source, vectors
                )
            ) as streams,
        ):
            for layers_done, _ in enumerate(streams):
                budget.raise_if_closed()
                advance(layer_share(all_tokens, layers, layers_done))
            for copy in copies:
                copy.result()

    def _image_vectors(self, batches: Sequence[_BatchStates], budget: _HostBudget) -> Iterator[Tensor | None]:
        """Yield each batch's image vectors. Then the tower leaves the device to the layers."""
        assert self.tower
        try:
            for each in batches:
                budget.raise_if_closed()
                vectors = each.batch.image_vectors(self.tower)
                if vectors is not None:
                    each.image_vectors = vectors.to(self._stored)
                    each.is_finite = all_finite(each.image_vectors)
                yield vectors
        finally:
            self.tower.unload()
            torch.cuda.empty_cache()

    def _copy_to_host(self, states: _BatchStates, layer: int, stream: Tensor, budget: _HostBudget) -> None:
        """Copy a batch's stream to the host, in the store's type. It runs in a copying thread."""
        # The extremes are NaN if any number is, and a large one may overflow in the store's type.
        is_finite = bool(torch.stack(stream.aminmax()).to(self._stored).isfinite().all())
        on_host = readable_on_host(stream)
        aux_layers = self.job.settings.aux_layers
        is_final = layer == self.job.target.config.layers
        with states.lock:
            states.is_finite &= is_finite
            if states.aux is None:
                # The first aux layer comes while the previous window is still being written. Waiting for that
                # memory would stall the GPU, so this one layer may go to an arena of its own meanwhile.
                may_come_early = not is_final and layer == min(aux_layers)
                if not budget.acquire(states.size, wait=not may_come_early):
                    states.early = self._early_arena.empty(on_host.shape, self._stored).copy_(on_host)
                    return
                self._allocate(states)
            self._write_columns(states, layer, on_host)
            if is_final:
                torch.index_select(on_host.to(self._stored), 0, states.batch.label_rows, out=states.final)

    def _allocate(self, states: _BatchStates) -> None:
        aux_layers = self.job.settings.aux_layers
        tokens = _token_count(states.batch)
        rows = self._arena.take(states.size).view(self._stored).view(-1, self.job.target.config.hidden_size)
        states.aux = rows[: tokens * len(aux_layers)].view(tokens, len(aux_layers) * rows.shape[1])
        states.final = rows[tokens * len(aux_layers) :]
        if states.early is not None:
            self._write_columns(states, min(aux_layers), states.early)
            states.early = None

    def _write_columns(self, states: _BatchStates, layer: int, on_host: Tensor) -> None:
        assert states.aux is not None
        for index, aux_layer in enumerate(self.job.settings.aux_layers):
            if aux_layer == layer:
                states.aux.narrow(1, index * on_host.shape[1], on_host.shape[1]).copy_(on_host)


def even_windows(samples: Sequence[Sample], max_tokens: int, shared: Sequence[int] = ()) -> list[Pass]:
    """Cut the samples into as few streaming windows as possible, of about one size.

    A small last window would mostly wait for the disk.
    """
    shared = shared or [0] * len(samples)

    def cut(limit: int) -> list[Pass]:
        """Cut windows of up to `limit` tokens. A window's first sample shares nothing."""
        firsts = [0]
        tokens = 0
        for index, sample in enumerate(samples):
            tokens += len(sample.tokens) - shared[index]
            if index and tokens > limit:
                firsts.append(index)
                tokens = len(sample.tokens)
        bounds = itertools.pairwise([*firsts, len(samples)])
        return [Pass(samples[first:stop], [0, *shared[first + 1 : stop]]) for first, stop in bounds]

    windows = cut(max_tokens)
    longest = max(len(sample.tokens) for sample in samples)
    even = cut(min(math.ceil(sum(map(_token_count, windows)) / len(windows)) + longest, max_tokens))
    return even if len(even) <= len(windows) else windows


def _token_count(one_pass: Pass) -> int:
    return sum(one_pass.lengths)
