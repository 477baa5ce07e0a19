"""How long a large feature store takes to open, and what its checksums cost.

python -m benchmarks.store [--shards 4000] [--samples 500]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.shard_file import Shard, StoredSample, shard_name


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def opening(folder: Path, shards: int, samples: int) -> None:
    """Opening reads no shard, so empty files stand in for them."""
    store, rng = FeatureStore.create(folder, FeatureSettings("", {}, "", [1], "")), np.random.default_rng(0)
    keys = rng.integers(2**64, size=(shards, samples, 2), dtype=np.uint64)
    listed = [Shard(shard_name(part), 0, samples, part, []) for part in keys]
    store.index.file.replace(listed)
    for shard in listed:
        (folder / shard.file).touch()
    store, wanted = FeatureStore(folder), rng.permutation(keys.reshape(-1, 2))
    reading, finding = seconds(lambda: store.index), seconds(lambda: StoredFeatures(store, wanted).complete())
    print(f"Reading the index of {len(wanted):,} samples in {shards:,} shards: {reading:.2f} s")
    print(f"Finding all of them in another order: {finding:.2f} s")


def checksums(tokens: int = 4096, hidden: int = 7168) -> None:
    """A sample of Kimi's size."""
    tensors = {
        name: torch.randn(tokens, width * hidden).bfloat16() for name, width in (("aux", 3), ("final", 1))
    }
    sample = StoredSample(np.zeros((1, 2), np.uint64), tensors)
    best, size = (
        min(seconds(sample.checksum) for _ in range(5)),
        sum(part.nbytes for part in tensors.values()),
    )
    print(f"Checksums: {size / best / 1e9:.1f} GB/s, or {tokens / best:,.0f} of Kimi's tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", type=int, default=4000)
    parser.add_argument("--samples", type=int, default=500, help="in each shard")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        opening(Path(scratch), options.shards, options.samples)
    checksums()


if __name__ == "__main__":
    main()
