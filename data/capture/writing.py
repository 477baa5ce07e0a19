"""Checking what a back end gives, and writing it as shards."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

from eagle3_mla.data.capture.backends.interface import Backend
from eagle3_mla.data.capture.backends.sharing import LatestStates, shared_under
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
    advance: Callable[[int], None],
) -> None:
    samples = [shard[place] for shard in shards for place in range(len(shard))]
    shared, latest = iter(shared_under(inspector.job.target.config, samples)), LatestStates()
    with closing(backend.run(samples, advance)) as captured:
        for shard in shards:
            features: list[Features] = []
            for item, common in zip(itertools.islice(captured, len(shard)), shared, strict=False):
                if common and not (features and features[-1].is_finite()):  # that one's rows are not stored
                    common = min(common, features[-1].first_row if features else 0)
                features.append(latest.take(item, common))
            skipped = inspector.inspect(features, SPLITS[shard.splits[0]], shard.indices.tolist())
            store.write(shard.keys, features, skipped)
            del features
