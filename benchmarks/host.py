"""What the host spends on features at Kimi's width, beside the least that moving their bytes can cost.

    make bench-host
    python -m benchmarks.host [--rounds 7] [--json FILE]

It needs no GPU. The real feed reads a step from a real store, and the real writer checks and stores it. Each
takes turns with bare code that hashes and reads, or hashes and writes, the same bytes. Times are the CPU
seconds of all threads, so no wait for the disk counts. The costs are kept for `eagle3-mla plan`.
"""

import argparse
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from benchmarks.generated_target import SMALL, write_target
from benchmarks.ranks import OneOf
from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import capture_missing
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.providers.choice import provider_type, steps_of
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.tokens import Sample, TokenStore, write_tokens
from eagle3_mla.manifest import write_json
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.storage.safetensors_file import Bytes, bytes_of
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import load_recipe
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.plan.measured_speeds import HostCosts, store_host
from eagle3_mla.train.step.feed import Feed, reader_count

CPU = torch.device("cpu")
BLOCKS = (1 << 18, 1 << 20, 1 << 22, 1 << 26)  # bytes that the bare code moves at once. Its best size counts
# Only the width of the states matters. The small vocabulary leaves out a product that is the GPU's work.
_TARGET = SMALL | {
    "vocab_size": 256, "intermediate_size": 32, "num_hidden_layers": 8, "first_k_dense_replace": 8,
    "num_attention_heads": 1, "num_key_value_heads": 1, "q_lora_rank": 32, "kv_lora_rank": 32,
}  # fmt: skip

Work = Callable[[], object]


@dataclass(frozen=True)
class Step:
    """An optimizer step of the default 16,384 labels, on chats."""

    hidden_size: int = 7168
    samples: int = 52
    length: int = 512
    supervised: float = 0.6


class ReadyStates:
    """A back end whose states are on the host already. It leaves their scan for NaNs to the writer."""

    tokens_per_call = 1 << 30

    def __init__(self, features: Sequence[Features]) -> None:
        self._by_tokens = {item.sample.tokens.tobytes(): item for item in features}

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        for sample in samples:
            yield self._by_tokens[sample.tokens.tobytes()]


class Bench:
    """One step's tokens and states, and the product's parts that handle them."""

    def __init__(self, folder: Path, step: Step) -> None:
        self.folder = folder
        write_target(folder / "target", _TARGET | {"hidden_size": step.hidden_size})
        rng = np.random.default_rng(0)
        mask = np.arange(step.length) >= step.length * (1 - step.supervised)
        with write_tokens(folder / "tokens") as writer:
            for _ in range(step.samples):
                writer.add("train", Sample(rng.integers(256, size=step.length, dtype=np.int32), mask))
        self.tokens = TokenStore(folder / "tokens")
        states = torch.randn(step.length, 3 * step.hidden_size).bfloat16()
        self.features = [
            Features(sample, states.clone(), states[sample.label_positions, : step.hidden_size])
            for sample in (self.tokens["train"][index] for index in range(step.samples))
        ]
        self.size = sum(item.aux.nbytes + item.final.nbytes for item in self.features)
        self._memory = np.ones(self.size + (1 << 20), np.uint8)  # for the bare reader, and touched already

    def new_store(self, name: str, *settings: str) -> tuple[Job, FeatureStore]:
        given = [f"target.model={self.folder / 'target'}", f"output_dir={self.folder / name}", *settings]
        given += ["capture.shard_tokens=32768", "capture.max_perplexity=1e30", "draft.vocab_size=full"]
        recipe = load_recipe("quickstart", [*given, "train.batch_labels=16384", "train.pack_rows=4096"])
        target = TargetSpec.of_recipe(recipe).open()
        identity = FeatureSettings.of(recipe, target, head_config(recipe, target).aux_layers, CPU)
        return Job(recipe, target, identity, CPU), FeatureStore.create(recipe.features_dir, identity)

    def write(self, store: FeatureStore, inspector: Inspector) -> None:
        wanted = SampleSet.of(store, self.tokens.splits)
        capture_missing(store, wanted, inspector, lambda: ReadyStates(self.features))

    def feed(self, job: Job, store: FeatureStore) -> Work:
        """Return what reads the step into packs, as the training loop's thread does."""
        head = head_config(job.recipe, job.target)
        kind = provider_type(job.recipe.capture, streams=True)
        window = int(self.tokens["train"].lengths.sum())
        steps = steps_of(kind.traits, job.recipe, self.tokens, job.target.config, 3, window)
        provider = kind(job, self.tokens, store, steps, OneOf(), lambda: ReadyStates(self.features))
        provider.acquire(steps.window_at(0))
        feed = Feed(provider, head)
        for _ in range(2):  # it uses two buffers in turn
            assert feed(0).tokens == window
        return lambda: feed(0)

    def read_whole(self, store: FeatureStore) -> None:
        stored = StoredFeatures(store, store.keys_of(self.tokens["train"]))
        for index in range(len(stored)):
            stored[index]

    def bare_read(self, store: FeatureStore, block: int, threads: int, hashes: bool = True) -> None:
        """Read the store's shard into memory that is used again, an equal part on each thread."""
        (shard,) = store.shards
        assert shard.size >= self.size

        def read(start: int, stop: int) -> None:
            digest = xxh3_64()
            with (store.folder / shard.file).open("rb", buffering=0) as file:
                file.seek(start)
                for place in range(start, stop, block):
                    memory = self._memory[place : min(place + block, stop)].data
                    assert file.readinto(memory) == len(memory)
                    if hashes:
                        digest.update(memory)

        bounds = [shard.size * part // threads for part in range(threads + 1)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, bounds[:-1], bounds[1:]))

    def bare_write(self, path: Path, block: int) -> None:
        digest = xxh3_64()
        with path.open("wb", buffering=0) as file:
            for part in itertools.chain.from_iterable(_blocks(item, block) for item in self.features):
                digest.update(part.data)
                file.write(part.data)
            os.fsync(file.fileno())


def _blocks(item: Features, size: int) -> list[Bytes]:
    tensors = map(bytes_of, (item.aux, item.final))
    return [memory[start : start + size] for memory in tensors for start in range(0, len(memory), size)]


def cpu_seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def in_turns(timings: Mapping[Any, Callable[[], float]], rounds: int) -> dict[Any, float]:
    """Return each one's median. A first round, which touches new memory, does not count."""
    times = [[timing() for timing in timings.values()] for _ in range(rounds + 1)]
    return dict(zip(timings, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def time_writing(bench: Bench, rounds: int) -> dict[str, float]:
    # A run has one inspector. Its first check is larger than that of each later shard, and does not count.
    inspector = Inspector(bench.new_store("checked")[0])

    def real() -> float:
        job, store = bench.new_store("written")
        seconds = cpu_seconds(lambda: bench.write(store, inspector))
        assert sum(shard.size for shard in store.shards) >= bench.size
        shutil.rmtree(job.recipe.output_dir)
        return seconds

    def bare(block: int) -> float:
        path = bench.folder / "bare"
        seconds = cpu_seconds(lambda: bench.bare_write(path, block))
        path.unlink()
        return seconds

    found = in_turns({"write": real} | {size: lambda size=size: bare(size) for size in BLOCKS}, rounds)
    return {"write": found["write"], "bare_hash_and_write": min(found[size] for size in BLOCKS)}


def time_reading(bench: Bench, rounds: int) -> dict[str, float]:
    job, store = bench.new_store("read")
    bench.write(store, Inspector(job))
    # Threads that run side by side each take more CPU seconds, so the bare code gets as many as the feed.
    threads = {"bare_read_and_hash": reader_count(os.cpu_count() or 1, 1), "bare_on_one_thread": 1}
    works: dict[Any, Work] = {
        "feed": bench.feed(job, store),
        "whole": partial(bench.read_whole, store),
        "read": partial(bench.bare_read, store, BLOCKS[-1], 1, hashes=False),
    }
    for name, count in threads.items():
        works |= {(name, size): partial(bench.bare_read, store, size, count) for size in BLOCKS}
    found = in_turns({name: partial(cpu_seconds, work) for name, work in works.items()}, rounds)
    return {name: min(found.pop((name, size)) for size in BLOCKS) for name in threads} | found


def time_other_feed(bench: Bench, rounds: int, name: str, setting: str) -> dict[str, float]:
    job, store = bench.new_store(name, setting)
    if job.recipe.capture.mode == "stored":
        bench.write(store, Inspector(job))
    feed = bench.feed(job, store)
    return in_turns({name: lambda: cpu_seconds(feed)}, rounds)


def measure(step: Step, rounds: int, folder: Path) -> dict[str, Any]:
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        bench = Bench(folder, step)
        seconds = time_writing(bench, rounds) | time_reading(bench, rounds)
        seconds |= time_other_feed(bench, rounds, "copy", "capture.mode=online")
        seconds |= time_other_feed(bench, rounds, "feed_fp8", "capture.fp8_aux=true")
    costs = HostCosts(*(seconds[name] / bench.size for name in ("read", "feed", "whole", "copy", "write")))
    return {
        "feed_ratio": seconds["feed"] / seconds["bare_read_and_hash"],
        "write_ratio": seconds["write"] / seconds["bare_hash_and_write"],
        "cpu_seconds": seconds,
        "bytes": bench.size,
        "cpu_seconds_per_byte": asdict(costs),
        "processor": describe_device(CPU),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, default=Path("runs/benchmarks/host.json"))
    options = parser.parse_args()
    torch.set_num_threads(1)  # as under `accelerate launch`
    options.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.json.parent) as folder:  # /tmp may be memory, and no disk
        result = measure(Step(), options.rounds, Path(folder))
    write_json(options.json, result)
    store_host(HostCosts(**result["cpu_seconds_per_byte"]))
    seconds = result["cpu_seconds"]
    print(f"CPU seconds for a step of {result['bytes'] / 1e9:.2f} GB, on {result['processor']}:")
    for label, name in (
        ("The feed, from shards", "feed"),
        ("  bare read and hash, as many threads", "bare_read_and_hash"),
        ("  bare read and hash, one thread", "bare_on_one_thread"),
        ("  bare read, one thread", "read"),
        ("  from shards with capture.fp8_aux", "feed_fp8"),
        ("  from a window in memory", "copy"),
        ("  whole samples, for an evaluation", "whole"),
        ("The writer", "write"),
        ("  bare hash and write", "bare_hash_and_write"),
    ):
        print(f"{label:<40}{seconds[name]:.3f}")
    print(f"feed_ratio {result['feed_ratio']:.2f}, write_ratio {result['write_ratio']:.2f}: {options.json}")


if __name__ == "__main__":
    main()
