"""The capture stage: fill in what the feature store lacks."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from eagle3_mla.data.capture.resident import capture_resident, group_by_tokens
from eagle3_mla.data.features import FEATURES, Features, FeatureSettings, FeatureStore, Shard
from eagle3_mla.data.samples import SPLITS, Sample, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import differences, fingerprint
from eagle3_mla.model.devices import default_device, dtype_name, inference_dtype
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.progress import human_bytes, progress, say, warn
from eagle3_mla.recipe import Recipe

_MOST_FAILED = 0.05  # share of a shard's samples that may have non-finite states


def capture(
    recipe: Recipe, tokens: TokenStore, aux_layers: Sequence[int], overwrite: bool = False
) -> FeatureStore:
    checkpoint = Checkpoint(recipe.target.model)
    store = open_store(recipe, checkpoint, tokens, aux_layers, overwrite)
    missing = store.missing()
    total = sum(shard.tokens for shard in store.shards)
    if not missing:
        say(f"Features: {total:,} tokens are in {store.folder}.")
        return store

    target = load_target(checkpoint, store.settings.target_dtype)
    with progress("Capture", total, "tokens", total - sum(shard.tokens for shard in missing)) as bar:
        for shard in missing:
            samples = [tokens[shard.split][shard.first + index] for index in range(shard.count)]
            features = []
            for item in capture_resident(target, samples, aux_layers, recipe.capture.batch_tokens):
                features.append(item)
                bar.advance(len(item.sample.tokens))
            store.write(shard, _without_failures(shard, features))
    size = sum((store.folder / shard.file).stat().st_size for shard in store.shards)
    say(f"Features: {total:,} tokens, {human_bytes(size)}, written to {store.folder}.")
    return store


def open_store(
    recipe: Recipe, checkpoint: Checkpoint, tokens: TokenStore, aux_layers: Sequence[int], overwrite: bool
) -> FeatureStore:
    """The store of this recipe, which may be incomplete. One made with other settings is refused."""
    folder = recipe.features_dir
    if FEATURES.path(folder).exists():
        store = FeatureStore(folder)
        changes = _changes(store.settings, _settings(recipe, checkpoint, tokens, aux_layers), recipe)
        if not changes:
            return store
        if not overwrite:
            raise UserError(
                f"The features in {folder} were made with other settings: {'; '.join(changes)}. Pass "
                "--overwrite to replace them, or set output_dir or capture.dir to another folder."
            )
        for shard in store.shards:
            (folder / shard.file).unlink(missing_ok=True)
    elif any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} holds safetensors files but no feature store. Choose another capture.dir.")

    checkpoint.fetch_all()
    shards = []
    for split in SPLITS:
        lengths = tokens[split].lengths.tolist()
        for group in group_by_tokens(lengths, recipe.capture.shard_tokens):
            shards.append(Shard(split, group.start, len(group), sum(lengths[group.start : group.stop])))
    return FeatureStore.create(folder, _settings(recipe, checkpoint, tokens, aux_layers), shards)


def _settings(
    recipe: Recipe, checkpoint: Checkpoint, tokens: TokenStore, aux_layers: Sequence[int]
) -> FeatureSettings:
    checkpoint.ends()  # their files are then on this disk, so that some digest can always be compared
    return FeatureSettings(
        tokens={split: tokens[split].digest for split in SPLITS},
        target_config=fingerprint(asdict(checkpoint.config)),
        target_weights=checkpoint.digests(),
        target_dtype=dtype_name(inference_dtype(recipe.target.dtype, default_device())),
        aux_layers=list(aux_layers),
        dtype=recipe.capture.dtype,
    )


def _changes(stored: FeatureSettings, wanted: FeatureSettings, recipe: Recipe) -> list[str]:
    changes = []
    if stored.tokens != wanted.tokens:
        changes.append("the tokens differ (data, seed, tokenizer or chat template)")
    if stored.target_config != wanted.target_config:
        changes.append("the config of target.model differs")
    elif any(stored.target_weights.get(file) != digest for file, digest in wanted.target_weights.items()):
        changes.append("the weights of target.model differ")

    def named(settings: FeatureSettings) -> dict[str, object]:
        # `auto` takes what the store has, so that features captured on a GPU can be read on a CPU.
        computed = {} if recipe.target.dtype == "auto" else {"target.dtype": settings.target_dtype}
        return {"draft.aux_layers": settings.aux_layers, "capture.dtype": settings.dtype, **computed}

    return changes + differences(named(stored), named(wanted))


def _without_failures(shard: Shard, features: list[Features]) -> list[Features]:
    """A sample with a non-finite state keeps its place, but is never trained on."""
    failed = [
        i
        for i, item in enumerate(features)
        if not (item.aux.isfinite().all() and item.final.isfinite().all())
    ]
    if len(failed) > max(1, _MOST_FAILED * len(features)):
        raise UserError(
            f"The target gave NaN or infinite states for {len(failed)} of {len(features)} samples. "
            "Check its weights, or set target.dtype=float32."
        )
    for index in failed:
        warn(f"Sample {shard.first + index} of the {shard.split} split has non-finite states and is skipped.")
        item = features[index]
        unsupervised = Sample(item.sample.tokens, np.zeros_like(item.sample.mask))
        features[index] = Features(unsupervised, item.aux.new_zeros(item.aux.shape), item.final[:0])
    return features
