"""The capture stage. Every rank runs it, and they wait for each other through files."""

import itertools
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from eagle3_mla.console import human_bytes, say
from eagle3_mla.data.batches.rolling_windows import RollingWindows
from eagle3_mla.data.capture.backends.choice import fetch_weights, open_backend, stream_window
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.recorded import Recorded
from eagle3_mla.data.capture.checks import CHECK_FOLDER, Inspector
from eagle3_mla.data.capture.modes import window_folder
from eagle3_mla.data.capture.shard_locks import lock
from eagle3_mla.data.capture.shards import Part, check_disk, fill, plan_shards, require_disk
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FEATURES, FeatureSize, FeatureStore
from eagle3_mla.data.stores.recorded_states import discard_recording
from eagle3_mla.data.stores.tokens import SPLITS, Split, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import inference_dtype
from eagle3_mla.model.machine import free_disk, rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights, open_target
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.loading import require_runtime
from eagle3_mla.recipe import Recipe
from eagle3_mla.staleness import Digests, refuse_conflicts


def check_capture(recipe: Recipe, config_only: bool = False) -> ModelWeights:
    """Open the target, and refuse it if the recipe's back end cannot run it."""
    return require_capturable(recipe, open_target(recipe, config_only))


def require_capturable(recipe: Recipe, target: ModelWeights) -> ModelWeights:
    if recipe.capture.backend in ("auto", "resident", "streamed"):
        require_runtime(target)
    return target


def features_conflict(
    recipe: Recipe, target: ModelWeights, tokens: Digests | None, aux_layers: Sequence[int]
) -> str | None:
    """Why the features that are there cannot be kept. Without `tokens`, all else is compared."""
    folder = recipe.features_dir
    has_shards = any(folder.glob("*.safetensors"))
    if not FEATURES.path(folder).exists():
        if has_shards:
            raise UserError(
                f"{folder} holds safetensors files but no feature store. Choose another capture.dir."
            )
        return None
    stored = FeatureStore(folder).settings
    if not (changes := _changes(stored, recipe, target, tokens, aux_layers)):
        return Inspector(Job(recipe, target, stored, rank_device())).recorded_refusal()
    if not has_shards and not any(folder.glob("window-*")):  # as after a capture that failed at once
        return None
    return (
        f"The features in {folder} were made with other settings: {'; '.join(changes)}. Pass "
        "--overwrite to replace them, or set output_dir or capture.dir to another folder."
    )


def capture(
    recipe: Recipe,
    tokens: TokenStore,
    aux_layers: Sequence[int],
    overwrite: bool = False,
    target: ModelWeights | None = None,
) -> FeatureStore:
    """Capture what the store lacks. In rolling and online mode, that is only the held-out split."""
    target, mode = target or check_capture(recipe), recipe.capture.mode
    window_bytes = 0
    if mode == "rolling":
        windows = RollingWindows(recipe, tokens, target.config.hidden_size, len(aux_layers))
        window_bytes = windows.largest_bytes()
    store = _open_store(recipe, target, tokens, aux_layers, overwrite)
    job = Job(recipe, target, store.settings, rank_device())
    splits: Sequence[Split] = SPLITS if mode == "stored" else ["held_out"]
    parts = {split: Part.whole(tokens[split]) for split in splits}
    if window_bytes and not window_folder(recipe).exists():
        check_disk(job, store, parts, window_bytes)

    inspector = Inspector(job)
    longest = max(int(part.samples.lengths.max(initial=0)) for part in parts.values())
    start: Callable[[], Backend] = partial(open_backend, job, longest)
    if recipe.data.regenerate.record_features:
        start = partial(Recorded, job, itertools.chain(*tokens.splits.values()), start)
    was_missing = fill(store, parts, inspector, start)
    discard_recording(recipe.recording_dir)
    if not inspector.measured:
        inspector.judge(inspector.recorded(), "Pass --overwrite to capture again.")
    torch.cuda.empty_cache()

    shards = [shard for shard in store.shards if shard.split in splits]
    size = human_bytes(sum((store.folder / shard.file).stat().st_size for shard in shards))
    which, verb = "" if mode == "stored" else "held-out ", "written to" if was_missing else "are in"
    say(f"Features: {sum(shard.tokens for shard in shards):,} {which}tokens, {size}, {verb} {store.folder}.")
    return store


def _open_store(
    recipe: Recipe, target: ModelWeights, tokens: TokenStore, aux_layers: Sequence[int], overwrite: bool
) -> FeatureStore:
    """The store of this recipe, which may be incomplete. The first process to find none creates it."""
    folder = recipe.features_dir

    def usable_store() -> FeatureStore | None:
        refuse_conflicts(
            [conflict := features_conflict(recipe, target, tokens.digests, aux_layers)], overwrite
        )
        if conflict or not FEATURES.path(folder).exists():
            return None
        store = FeatureStore(folder)
        return None if _changes(store.settings, recipe, target, tokens.digests, aux_layers) else store

    if store := usable_store():  # without the lock: a finished store may be read-only
        return store
    with lock(folder, "store"):
        if store := usable_store():
            return store
        if not recipe.capture.uses_server:
            if target.share_to_download():
                _check_before_download(recipe, target.config, tokens, len(aux_layers))
            fetch_weights(target)
        _clear(recipe)
        settings = FeatureSettings.of(recipe, target, aux_layers, rank_device(), tokens.digests)
        parts = {split: Part.whole(tokens[split]) for split in SPLITS}
        return FeatureStore.create(folder, settings, plan_shards(parts, recipe.capture.shard_tokens))


def _check_before_download(recipe: Recipe, config: TargetConfig, tokens: TokenStore, aux_count: int) -> None:
    """Refuse too little disk or memory now. Capture checks both again, but for Kimi 600 GB later."""
    settings, splits, device = recipe.capture, tokens.splits.values(), rank_device()
    if settings.mode == "stored" and not FEATURES.path(recipe.features_dir).exists():
        size = FeatureSize.of(config.hidden_size, aux_count, settings.dtype, settings.fp8_aux)
        need = sum(size.total(int(split.lengths.sum()), int(split.labels.sum())) for split in splits)
        require_disk(need, recipe.features_dir, free_disk(recipe.features_dir))
    if settings.backend != "transformers":
        longest = max(int(split.lengths.max(initial=0)) for split in splits)
        stream_window(
            recipe, config, aux_count, inference_dtype(recipe.target.dtype, device), device, longest
        )


def _clear(recipe: Recipe) -> None:
    folder = recipe.features_dir
    if FEATURES.path(folder).exists():
        for shard in FeatureStore(folder).shards:
            (folder / shard.file).unlink(missing_ok=True)
        for inner in (folder / CHECK_FOLDER, window_folder(recipe)):
            shutil.rmtree(inner, ignore_errors=True)


def _changes(
    stored: FeatureSettings,
    recipe: Recipe,
    target: ModelWeights,
    tokens: Digests | None,
    aux_layers: Sequence[int],
) -> list[str]:
    # `auto` takes what the store has, so that features captured on a GPU can be read on a CPU.
    any_dtype = recipe.target.dtype == "auto"
    wanted = FeatureSettings.of(recipe, target, aux_layers, rank_device()).identity(any_dtype)
    return replace(wanted, tokens=tokens).changes_since(stored.identity(any_dtype))
