"""The capture stage. Every rank runs it, and they wait for each other through files."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from eagle3_mla.console import human_bytes, is_main_process, say, warn
from eagle3_mla.data.batches.window_budget import DiskBudget
from eagle3_mla.data.batches.windows import WindowedSteps
from eagle3_mla.data.capture.agreement import report_agreement
from eagle3_mla.data.capture.backends.choice import choose_streaming, fetch_weights, open_backend
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory, tower_memory
from eagle3_mla.data.capture.backends.recorded import RecordedBackend
from eagle3_mla.data.capture.checks import Inspector, check_records
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import capture_missing, check_disk, require_disk
from eagle3_mla.data.capture.store_status import features_status, settings_changes
from eagle3_mla.data.capture.together import release_weight_cache
from eagle3_mla.data.capture.window_folder import window_folder
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.images.backends import require_image_backend
from eagle3_mla.data.stores.feature_identity import FeatureSettings, config_digest
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.locks import activity_lock, lock, require_idle
from eagle3_mla.data.stores.recording_folder import discard_recording
from eagle3_mla.data.stores.shard_file import is_unverified, remove_partial_files, remove_shard, shard_paths
from eagle3_mla.data.stores.shard_index import IndexFile
from eagle3_mla.data.stores.tokens import Samples, Split, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import inference_dtype
from eagle3_mla.model.machine import free_disk, rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import require_runtime
from eagle3_mla.model.target.tensor_check import check_tensors
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from eagle3_mla.staleness import refuse_conflicts


def check_capture(recipe: Recipe, config_only: bool = False) -> ModelWeights:
    """Open the target, and refuse it if the recipe's back end cannot run it."""
    return require_capturable(recipe, TargetSpec.of_recipe(recipe).open(config_only))


def require_capturable(recipe: Recipe, target: ModelWeights) -> ModelWeights:
    config = target.config
    backend = recipe.capture.backend
    if uses_own_runtime(recipe):
        require_runtime(target)
    elif config.aux_state and backend == "transformers":
        raise UserError(
            f"transformers does not give the states of {target.files.name}. Use capture.backend=auto."
        )
    elif backend == "transformers" and not target.files.optional_json("config.json"):
        raise UserError(
            f"transformers cannot load {target.files.name}, which has no config.json. "
            "Use capture.backend=auto."
        )
    elif config.aux_state == "block_sum":
        raise UserError(
            f"With target.aux_state=block_sum, {backend} gives no state from which the target's logits can "
            "be rebuilt. Use mixture, or capture.backend=auto."
        )
    elif recipe.capture.uses_server and config.latent_norm_eps != config.rms_norm_eps:
        raise UserError(
            f"target.latent_norm_eps is {config.latent_norm_eps:g}, and {backend} always computes with the "
            f"config's {config.rms_norm_eps:g}. Leave it out."
        )
    return target


def uses_own_runtime(recipe: Recipe) -> bool:
    """Return whether capture uses our own target runtime."""
    return recipe.capture.backend in ("auto", "resident", "streamed")


def check_unopened_weights(recipe: Recipe, target: ModelWeights) -> None:
    """Compare the tensors that capture will read with the target's headers, unless it has begun already."""
    folder = recipe.features_dir
    if not FEATURES.path(folder).exists() or FeatureStore(folder).settings.target_config != config_digest(
        target
    ):
        check_tensors(target, whole=uses_own_runtime(recipe))


def layers_to_store(recipe: Recipe, target: ModelWeights, read: Sequence[int]) -> tuple[int, ...]:
    """Return the aux layers of the run's features: those that its head will `read`, and perhaps more.

    A store that has them all, and is otherwise the recipe's, keeps its layers.
    """
    extra = recipe.capture.aux_layers
    last = target.config.layers - 1
    if any(not 1 <= layer <= last for layer in extra):
        raise UserError(f"capture.aux_layers is {list(extra)}, but this target has the ids 1 to {last}.")
    requested = {*read, *extra}
    if FEATURES.path(recipe.features_dir).exists():
        stored = FeatureStore(recipe.features_dir).settings
        others = settings_changes(stored, recipe, target, stored.aux_layers, compare_weights=False)
        if requested <= {*stored.aux_layers} and not others:
            return tuple(stored.aux_layers)
    return tuple(sorted(requested))


def missing_samples(
    recipe: Recipe, target: ModelWeights, source: Mapping[Split, Samples], aux_layers: Sequence[int]
) -> SampleSet:
    """Return the samples that the recipe's store lacks. Nothing is written or downloaded.

    They are all lacking if there is no store, or its settings or target's config are not the recipe's.
    """
    if FEATURES.path(recipe.features_dir).exists():
        store = FeatureStore(recipe.features_dir)
        if not settings_changes(store.settings, recipe, target, aux_layers, compare_weights=False):
            return SampleSet.of(store, source).missing_from(store)
    return SampleSet.of(None, source).distinct()


def capture(
    recipe: Recipe,
    tokens: TokenStore,
    aux_layers: Sequence[int],
    overwrite: bool,
    target: ModelWeights,
    on_work: Callable[[], object] = lambda: None,
) -> FeatureStore:
    """Capture what the store lacks. In rolling and online mode, that is only of the held-out split.

    `on_work` is called first, if it lacks anything.
    """
    mode = recipe.capture.mode
    if tokens.has_images:
        require_image_backend(recipe.capture.backend, target.files)
    window_bytes = 0
    if mode == "rolling":
        budget = DiskBudget(recipe.capture, target.config, len(aux_layers), tokens["held_out"])
        window_bytes = WindowedSteps(recipe, tokens["train"], budget).largest()
    store = _open_store(recipe, target, tokens, aux_layers, overwrite)
    job = Job(recipe, target, store.settings, rank_device(), tokens.has_images)
    requested = SampleSet.of(store, tokens.splits if mode == "stored" else {"held_out": tokens["held_out"]})
    with ExitStack() as held:
        missing = _register_run(store, recipe, tokens, requested, held)
        if missing:
            on_work()
        _report_damage(store, requested)
        if window_bytes and not window_folder(recipe).exists():
            check_disk(job, store, missing, window_bytes)
        which = "" if mode == "stored" else "held-out "
        found = int((store.index.find(requested.keys) >= 0).sum())
        say(
            f"Capture: found {found:,} of {len(requested):,} {which}samples in the store"
            + (f"; capturing {len(missing):,} ({missing.tokens:,} tokens)." if missing else ".")
        )
        inspector = Inspector(job)
        inspector.restore_record(store)
        start: Callable[[], Backend] = partial(
            open_backend, job, int(missing.lengths.max(initial=0)), missing.tokens
        )
        if recipe.data.regenerate.record_features:
            start = partial(RecordedBackend, job, (missing[index] for index in range(len(missing))), start)
        capture_missing(store, requested, inspector, start)
    release_weight_cache()
    discard_recording(recipe.recording_dir)
    if not inspector.measured:
        inspector.enforce_limits(inspector.recorded(), "Pass --overwrite to capture again.")
    torch.cuda.empty_cache()

    size = human_bytes(sum(shard.size for shard in store.shards))
    verb = "written to" if missing else "are in"
    say(f"Features: {requested.tokens:,} {which}tokens {verb} {store.folder}, which holds {size}.")
    if is_main_process() and (missing or not any(recipe.checkpoints_dir.glob("step-*"))):
        report_agreement(store, tokens, inspector)
    return store


def _report_damage(store: FeatureStore, requested: SampleSet) -> None:
    for damage in (*store.index.damaged, *store.index.missing(requested.keys)):
        warn(f"{damage.path} {damage.fault}. What this run needs of it is captured again.")
    if count := sum(is_unverified(store.folder, shard) for shard in store.shards):
        command = f"eagle3-mla verify {store.folder} --repair"
        say(f"{count:,} shard(s) are unverified. `{command}` gives them checksums.")


def _register_run(
    store: FeatureStore, recipe: Recipe, tokens: TokenStore, requested: SampleSet, held: ExitStack
) -> SampleSet:
    """Make the run known to the store, and return what is missing. If nothing is, it may be read-only."""
    try:
        held.enter_context(activity_lock(store.folder, "capture"))
        store.register_run(recipe.run_dir, tokens)
    except UserError as error:
        if requested.missing_from(store):
            raise
        warn(f"The store cannot be written to, so it will not know that this run uses it. {error}")
    if FeatureStore(store.folder).settings != store.settings:
        raise UserError(
            f"A run with other settings has just taken {store.folder}. Choose another capture.dir."
        )
    return requested.missing_from(store)


def _open_store(
    recipe: Recipe, target: ModelWeights, tokens: TokenStore, aux_layers: Sequence[int], overwrite: bool
) -> FeatureStore:
    """Return the store of this recipe, which may be incomplete. The first process to find none creates it."""
    folder = recipe.features_dir
    current_status = partial(features_status, recipe, target, aux_layers, tokens.has_images)
    if current_status().is_current:  # without the lock: it may be read-only
        return FeatureStore(folder)
    with lock(folder):
        status = current_status()
        if status.is_current:
            return FeatureStore(folder)
        refuse_conflicts([status], overwrite)
        try:
            require_idle(folder, "capture")
        except UserError as error:
            raise UserError(
                f"{error} It has other settings, so this run needs another capture.dir."
            ) from None
        if tokens.has_images and target.tower and target.tower.is_in_transformers:
            target.tower.check()
        if not recipe.capture.uses_server:
            if target.share_to_download():
                _check_before_download(recipe, target, tokens, len(aux_layers))
            fetch_weights(target)
        _clear(recipe)
        return FeatureStore.create(folder, FeatureSettings.of(recipe, target, aux_layers, rank_device()))


def _check_before_download(recipe: Recipe, target: ModelWeights, tokens: TokenStore, aux_count: int) -> None:
    """Refuse too little disk or memory now. Capture checks both again, but for Kimi 600 GB later."""
    settings = recipe.capture
    config = target.config
    splits = tokens.splits.values()
    device = rank_device()
    if settings.mode == "stored" and not FEATURES.path(recipe.features_dir).exists():
        size = FeatureSize.of(config.hidden_size, aux_count, settings.dtype, settings.fp8_aux)
        need = (
            SampleSet.of(None, tokens.splits)
            .in_sharing_order(config)
            .stored_bytes(size, settings.shard_tokens)
        )
        require_disk(need, recipe.features_dir, free_disk(recipe.features_dir))
    if uses_own_runtime(recipe):
        longest = max(int(split.lengths.max(initial=0)) for split in splits)
        dtype = inference_dtype(recipe.target.dtype, device)
        tower = tower_memory(target, dtype, tokens.has_images)
        choose_streaming(CaptureMemory(recipe, config, aux_count, dtype, longest, tower=tower), device)


def _clear(recipe: Recipe) -> None:
    """Delete the store's features. Its answers, and files that are not ours, stay."""
    folder = recipe.features_dir
    if FEATURES.path(folder).exists():
        store = FeatureStore(folder)
        for path in shard_paths(folder):
            remove_shard(path)
        for path in (IndexFile(folder, store.stamps).path, *check_records(folder)):
            path.unlink(missing_ok=True)
        remove_partial_files(folder)
        store.selections.remove(lambda selection: True)
        shutil.rmtree(window_folder(recipe), ignore_errors=True)
