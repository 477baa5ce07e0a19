"""Checking what a back end gives, and writing it as shards."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from eagle3_mla.data.capture.backends.interface import Backend, ProgressCallback
from eagle3_mla.data.capture.backends.sharing import LatestStates, shared_prefix_lengths
from eagle3_mla.data.capture.backends.streamed import SHARDS_IN_FLIGHT
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import SPLITS


def capture_shards(
    store: FeatureStore,
    shards: Sequence[SampleSet],
    inspector: Inspector,
    backend: Backend,
    advance: ProgressCallback,
) -> None:
    """Capture and write these shards. After an error, those that had passed their check are finished."""
    writing = deque[Future]()
    with (
        ThreadPoolExecutor(SHARDS_IN_FLIGHT) as writers,
        closing(checked_groups(shards, inspector, backend, advance)) as groups,
    ):
        for shard in shards:
            while writing and (writing[0].done() or len(writing) == SHARDS_IN_FLIGHT):
                writing.popleft().result()
            writing.append(writers.submit(store.write, shard.keys, *next(groups)))
        for write in writing:
            write.result()


def checked_groups(
    groups: Sequence[SampleSet], inspector: Inspector, backend: Backend, advance: ProgressCallback
) -> Generator[tuple[list[Features], list[int]], None, None]:
    """Yield each group's features, and the indices of the samples that failed.

    A group needs no other: the rows that a sample lacks are those of the sample before it in the group.
    """
    samples = [group[index] for group in groups for index in range(len(group))]
    shared = iter(shared_prefix_lengths(inspector.job.target.config, samples))
    latest = LatestStates()

    def take(captured: Iterator[Features], group: SampleSet) -> tuple[list[Features], list[int]]:
        features: list[Features] = []
        for item, common in zip(itertools.islice(captured, len(group)), shared, strict=False):
            if common and not (features and features[-1].is_finite()):  # that one's rows are not kept
                common = min(common, features[-1].first_row if features else 0)
            features.append(latest.take(item, common))
        return features, inspector.inspect(features, SPLITS[group.splits[0]], group.indices.tolist())

    ahead = inspector.begin_call(backend)
    with closing(backend.run([*ahead, *samples], advance)) as captured:
        for _ in ahead:
            inspector.score_reference(latest.take(next(captured), 0))
        for group in groups:
            yield take(captured, group)
