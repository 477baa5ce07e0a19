"""What storing the aux states in FP8 does to acceptance.

python -m benchmarks.fp8_aux [KEY=VALUE ...]

Two quickstart heads are trained alike, one on 16-bit and one on FP8 aux states. Both are judged on the
16-bit held-out states, which are what an engine feeds a head.
"""

import argparse
import tempfile
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.cli.pipeline.stages import run_to_features, run_to_head
from eagle3_mla.console import human_bytes
from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.batches.schedule import PackLimits
from eagle3_mla.data.stores.features import FeatureStore, RunFeatures, StoredFeatures
from eagle3_mla.model.devices import default_device
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe import Recipe, load_recipe


def in_fp8(store: FeatureStore, folder: Path) -> FeatureStore:
    """Write what capture would write with `capture.fp8_aux`, without running the target a second time."""
    copy = FeatureStore.create(folder, replace(store.settings, fp8_aux=True))
    for shard in store.shards:
        source = StoredFeatures(store, shard.keys)
        copy.write(shard.keys, [source[row] for row in range(len(source))], shard.skipped)
    return copy


def rounds_by_sample(recipe: Recipe, features: RunFeatures) -> np.ndarray:
    """Return the tokens gained and the rounds played, as [samples, 2]."""
    target = TargetSpec.of_recipe(recipe).open()
    device = default_device()
    head = load_head(recipe.head_dir, target).to(device)
    source = features["held_out"]
    teacher = Teacher(target.shared_tensors().lm_head, head.vocabulary, torch.float32).to(device)
    unroll = Unroll(head)
    found = stored_drafts(unroll, teacher, source, range(len(source)), 3, PackLimits(4096, 1024))
    return np.array([(sum(sample.gains), len(sample.gains)) for sample in found])


def length(counts: np.ndarray) -> np.ndarray:
    return counts[..., 0].sum(-1) / counts[..., 1].sum(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="changes to the quickstart recipe")
    settings = parser.parse_args().settings
    counts = []
    with tempfile.TemporaryDirectory() as scratch:
        plain = load_recipe("quickstart", [f"output_dir={scratch}/plain", *settings])
        changes = [f"output_dir={scratch}/fp8", "capture.dir=null", "capture.fp8_aux=true"]
        fp8 = load_recipe("quickstart", [*settings, *changes])
        features = run_to_features(plain)
        in_fp8(features.store, fp8.features_dir)
        for name, recipe in (("bfloat16", plain), ("FP8", fp8)):
            with redirect_stdout(StringIO()):
                run_to_head(recipe)
            counts.append(rounds_by_sample(recipe, features))
            size = human_bytes(sum(path.stat().st_size for path in recipe.features_dir.glob("*.safetensors")))
            print(
                f"Trained on {name} aux states ({size}): acceptance length {length(counts[-1]):.3f}",
                flush=True,
            )
    draws = np.random.default_rng(0).integers(len(counts[0]), size=(2000, len(counts[0])))
    low, high = np.percentile(length(counts[1][draws]) - length(counts[0][draws]), [2.5, 97.5])
    print(f"Difference: {low:+.3f} to {high:+.3f} (95%, resampling the {len(counts[0])} held-out samples)")


if __name__ == "__main__":
    main()
