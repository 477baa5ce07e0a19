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
from eagle3_mla.manifest import differences
from eagle3_mla.model.devices import dtype_name, inference_dtype
from eagle3_mla.model.machine import free_disk, rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights, open_target
from eagle3_mla.model.target.loading import require_runtime
from eagle3_mla.recipe import Recipe


def check_capture(recipe: Recipe, config_only: bool = False) -> ModelWeights:
    """The target, if the recipe's back end can run it. Quick, so that it can come before any long work."""
    checkpoint = open_target(recipe, config_only)
    if recipe.capture.backend in ("auto", "resident", "streamed"):
        require_runtime(checkpoint)
    return checkpoint


def capture(
    recipe: Recipe, tokens: TokenStore, aux_layers: Sequence[int], overwrite: bool = False
) -> FeatureStore:
    """Unless the mode is `stored`, only the held-out split is captured here; training captures the rest."""
    checkpoint, device, mode = check_capture(recipe), rank_device(), recipe.capture.mode
    window_bytes = 0
    if mode == "rolling":
        windows = RollingWindows(recipe, tokens, checkpoint.config.hidden_size, len(aux_layers))
        window_bytes = windows.largest_bytes()
    job, store = _open_store(recipe, checkpoint, tokens, aux_layers, overwrite, device)
    splits: Sequence[Split] = SPLITS if mode == "stored" else ["held_out"]
    parts = {split: Part.whole(tokens[split]) for split in splits}
    if window_bytes and not window_folder(recipe).exists():
        check_disk(job, store, parts, window_bytes)

    inspector = Inspector(job)
    longest = max(int(part.samples.lengths.max(initial=0)) for part in parts.values())
    start: Callable[[], Backend] = partial(open_backend, job, longest)
    if recipe.data.regenerate.record_features:
        start = partial(Recorded, job, itertools.chain(*tokens.splits.values()), start)
    worked = fill(store, parts, inspector, start)
    discard_recording(recipe.recording_dir)
    if not inspector.measured:
        inspector.judge(inspector.recorded(), "Pass --overwrite to capture again.")
    torch.cuda.empty_cache()

    shards = [shard for shard in store.shards if shard.split in splits]
    size = human_bytes(sum((store.folder / shard.file).stat().st_size for shard in shards))
    kind, verb = "" if mode == "stored" else "held-out ", "written to" if worked else "are in"
    say(f"Features: {sum(shard.tokens for shard in shards):,} {kind}tokens, {size}, {verb} {store.folder}.")
    return store


def _open_store(
    recipe: Recipe,
    checkpoint: ModelWeights,
    tokens: TokenStore,
    aux_layers: Sequence[int],
    overwrite: bool,
    device: torch.device,
) -> tuple[Job, FeatureStore]:
    """The store of this recipe, which may be incomplete. One made with other settings is refused."""
    folder = recipe.features_dir

    def wanted() -> FeatureSettings:
        digests: dict[str, str] = {split: tokens[split].digest for split in SPLITS}
        return replace(FeatureSettings.of(recipe, checkpoint, aux_layers, device), tokens=digests)

    def existing() -> tuple[Job, FeatureStore] | None:
        if not FEATURES.path(folder).exists():
            return None
        store = FeatureStore(folder)
        job = Job(recipe, checkpoint, store.settings, device)
        inspector, changes = Inspector(job), _changes(store.settings, wanted(), recipe)
        refused = inspector.refuses(inspector.recorded())
        if overwrite and (changes or refused):
            return None
        # A store with no shard yet, as after a capture that failed at once, has nothing to lose.
        if changes and not any(folder.glob("*.safetensors")) and not any(folder.glob("window-*")):
            return None
        if changes:
            raise UserError(
                f"The features in {folder} were made with other settings: {'; '.join(changes)}. Pass "
                "--overwrite to replace them, or set output_dir or capture.dir to another folder."
            )
        if refused:
            inspector.judge(inspector.recorded(), "Pass --overwrite to capture again.")
        return job, store

    if found := existing():  # without the lock: a finished store may be read-only
        return found
    with lock(folder, "store"):
        if found := existing():
            return found
        if not recipe.capture.uses_server:
            if checkpoint.share_to_download():
                _check_before_download(recipe, checkpoint, tokens, aux_layers, device)
            fetch_weights(checkpoint)
        _clear(recipe)
        parts = {split: Part.whole(tokens[split]) for split in SPLITS}
        store = FeatureStore.create(folder, wanted(), plan_shards(parts, recipe.capture.shard_tokens))
    return Job(recipe, checkpoint, store.settings, device), store


def _check_before_download(
    recipe: Recipe,
    checkpoint: ModelWeights,
    tokens: TokenStore,
    aux_layers: Sequence[int],
    device: torch.device,
) -> None:
    """Capture checks the same again when it starts, which for Kimi is 600 GB later."""
    settings, splits = recipe.capture, [tokens[split] for split in SPLITS]
    if settings.mode == "stored" and not FEATURES.path(recipe.features_dir).exists():
        size = FeatureSize.of(
            checkpoint.config.hidden_size, len(aux_layers), settings.dtype, settings.fp8_aux
        )
        need = sum(size.total(int(split.lengths.sum()), int(split.labels.sum())) for split in splits)
        require_disk(need, recipe.features_dir, free_disk(recipe.features_dir))
    if settings.backend != "transformers":
        dtype = dtype_name(inference_dtype(recipe.target.dtype, device))
        job = Job(recipe, checkpoint, FeatureSettings({}, "", {}, dtype, aux_layers, settings.dtype), device)
        stream_window(job, max(int(split.lengths.max(initial=0)) for split in splits))


def _clear(recipe: Recipe) -> None:
    folder = recipe.features_dir
    if FEATURES.path(folder).exists():
        for shard in FeatureStore(folder).shards:
            (folder / shard.file).unlink(missing_ok=True)
        for inner in (folder / CHECK_FOLDER, window_folder(recipe)):
            shutil.rmtree(inner, ignore_errors=True)
    elif any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} holds safetensors files but no feature store. Choose another capture.dir.")


def _changes(stored: FeatureSettings, wanted: FeatureSettings, recipe: Recipe) -> list[str]:
    changes = []
    if stored.tokens != wanted.tokens:
        changes.append("the tokens differ (data, seed, tokenizer or chat template)")
    if change := stored.target_change(wanted.target_config, wanted.target_weights):
        changes.append(change)

    def named(settings: FeatureSettings) -> dict[str, object]:
        return {
            "draft.aux_layers (or draft.kind)": settings.aux_layers,
            "capture.dtype": settings.dtype,
            "capture.fp8_aux": settings.fp8_aux,
            "target.index_topk_pattern": settings.index_pattern,
            # `auto` takes what the store has, so that features captured on a GPU can be read on a CPU.
            "target.dtype": None if recipe.target.dtype == "auto" else settings.target_dtype,
        }

    return changes + differences(named(stored), named(wanted))
