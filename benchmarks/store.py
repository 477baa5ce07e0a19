"""How long a large feature store takes to open and to divide.

python -m benchmarks.store [--shards 4000] [--samples 500]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from eagle3_mla.data.capture.claims import Claims
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.shard_file import Shard, shard_name


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def opening(folder: Path, shards: int, samples: int) -> None:
    """Time the opening of a store. Opening reads no shard, so empty files stand in for them."""
    store = FeatureStore.create(folder, FeatureSettings("", {}, "", [1], ""))
    rng = np.random.default_rng(0)
    keys = rng.integers(2**64, size=(shards, samples, 2), dtype=np.uint64)
    listed = [Shard(shard_name(part), 0, samples, part, []) for part in keys]
    store.index.file.replace(listed)
    for shard in listed:
        (folder / shard.file).touch()
    store = FeatureStore(folder)
    wanted = rng.permutation(keys.reshape(-1, 2))
    reading = seconds(lambda: store.index)
    finding = seconds(lambda: StoredFeatures(store, wanted).present.all())
    print(f"Reading the index of {len(wanted):,} samples in {shards:,} shards: {reading:.2f} s")
    print(f"Finding all of them in another order: {finding:.2f} s")


def claiming(folder: Path, shards: int, samples: int = 50) -> None:
    """Time claiming one shard at a time, as the resident back end does.

    Only their index lines are written.
    """
    store = FeatureStore.create(folder, FeatureSettings("", {}, "", [1], ""))
    keys = np.random.default_rng(0).integers(2**64, size=(shards * samples, 2), dtype=np.uint64)
    claims = Claims(
        store,
        keys,
        np.full(len(keys), 100),
        np.zeros(len(keys), int),
        100 * samples,
        np.zeros(len(keys), int),
    )

    def claim_all() -> None:
        for group in claims.groups(0, 1):
            store.index.file.append(Shard(shard_name(keys[part]), 0, 0, keys[part], []) for part in group)

    print(f"Claiming {shards:,} shards: {seconds(claim_all) / shards * 1e3:.1f} ms each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", type=int, default=4000)
    parser.add_argument("--samples", type=int, default=500, help="in each shard")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        opening(Path(scratch, "opening"), options.shards, options.samples)
        for shards in (options.shards // 8, options.shards):
            claiming(Path(scratch, f"claiming-{shards}"), shards)


if __name__ == "__main__":
    main()
