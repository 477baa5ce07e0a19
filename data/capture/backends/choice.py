"""Choosing a capture back end, and starting it."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from eagle3_mla.console import human_bytes, say, warn
from eagle3_mla.data.capture.backends.by_sglang import SglangBackend
from eagle3_mla.data.capture.backends.by_transformers import TransformersBackend
from eagle3_mla.data.capture.backends.by_vllm import VllmBackend
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory, StreamingPlan, tower_memory
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.machine import Memory, free_disk
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.rendezvous import agreed_machine
from eagle3_mla.model.target.tensor_check import check_tensors

_PLAN = "`eagle3-mla plan` shows what would fit."


def open_backend(job: Job, longest: int, tokens: float = math.inf) -> Backend:
    """Start the back end for writing shards, of `tokens` in all and with samples of up to `longest`."""
    aux_count = len(job.settings.aux_layers)
    tower = tower_memory(job.target, job.dtype, job.has_images)
    memory = CaptureMemory(job.recipe, job.target.config, aux_count, job.dtype, longest, tokens, tower=tower)
    return start_backend(job, memory)


def start_backend(job: Job, memory: CaptureMemory, host: float | None = None) -> Backend:
    """Start the back end that `memory` chooses. Within `node_capture`, all ranks of a node choose alike.

    `host` is the host memory that a rank had free earlier, to count on in place of what it has free now.
    """
    settings = job.recipe.capture
    if job.has_images:
        fetch_tower(job)
    if settings.uses_server:
        server = VllmBackend(job) if settings.backend == "vllm" else SglangBackend(job)
        say(f"Capture: from {settings.backend} at {server.url}. {server.advice()}")
        config = job.target.config
        if config.latent_norm_eps != config.rms_norm_eps:
            warn(
                f"The server gives the latent norms an epsilon of {config.rms_norm_eps:g}. States in this "
                f"store that did not come from a server had {config.latent_norm_eps:g}, and differ a little."
            )
        return server
    on_device = f"on {describe_device(job.device)}"
    if settings.backend == "transformers":
        fetch_weights(job.target)
        say(f"Capture: transformers runs the target {on_device}.")
        return TransformersBackend(job)
    fetch_weights(job.target)

    streaming = choose_streaming(memory, job.device, host)
    if streaming is None:
        say(f"Capture: the whole target is {on_device}.")
        return ResidentBackend(job)
    window = streaming.window_tokens
    kept = memory.kept_bytes(streaming)
    say(
        f"Capture: streaming the target over windows of up to {window:,} tokens, {on_device}."
        + (f" {human_bytes(kept)} of its weights stay in host memory." if kept else "")
    )
    return StreamedBackend(job, window, streaming.kept_bytes, streaming.held_tokens)


def choose_streaming(
    memory: CaptureMemory, device: torch.device, host: float | None = None
) -> StreamingPlan | None:
    """Return how the target is streamed, or None if it stays resident. What does not fit is refused."""
    machine = agreed_machine(device)
    if host is not None:
        machine = replace(machine, host=host)
    free = machine.gpu or machine.host
    if memory.choose(machine) == "resident":
        weights = memory.size.loaded_bytes(memory.dtype, dequantize=True)
        if weights > free:
            raise UserError(
                f"The target's weights take {human_bytes(weights)}, and {device} has {human_bytes(free)} "
                f"free. Set capture.backend=streamed. {_PLAN}"
            )
        return None
    if streaming := memory.streaming(machine):
        return streaming
    need = memory.streamed(memory.longest, memory.held_tokens or 0) + Memory(host=memory.reserved.host)
    held = f" for the features of {memory.held_tokens:,} tokens" if memory.held_tokens else ""
    window = "capture.window_tokens" if memory.held_tokens else "capture.shard_tokens"
    raise UserError(
        f"Even a streamed capture needs {human_bytes(need.device)} on {device} and "
        f"{human_bytes(need.host)} on the host{held}. Lower capture.batch_tokens, {window} or "
        f"data.max_length. {_PLAN}"
    )


def bytes_to_download(target: ModelWeights) -> float:
    """Return the bytes to download as the Hub counts them.

    If it cannot be reached, estimate them from the config.
    """
    if (size := target.download_size()) is not None:
        return size
    return (
        0
        if target.config.unsupported
        else target.share_to_download() * TargetSize.of(target.config).stored_bytes
    )


def fetch_weights(target: ModelWeights) -> None:
    if (need := bytes_to_download(target)) and need > (free := free_disk(Path(HF_HUB_CACHE))):
        raise UserError(
            f"About {human_bytes(need)} of {target.files.name} must be downloaded, and "
            f"{HF_HUB_CACHE} has {human_bytes(free)} free. Free some space, or move HF_HUB_CACHE."
        )
    if need:
        check_tensors(target, whole=not target.config.unsupported)
    target.fetch_all()


def fetch_tower(job: Job) -> None:
    """Download the tower if it runs here, and tie the store to it."""
    tower = job.target.tower
    assert tower
    if tower.is_in_transformers:
        need = job.target.files.download_size(tower.files) or 0
        if need > (free := free_disk(Path(HF_HUB_CACHE))):
            raise UserError(
                f"The vision tower of {job.target.files.name} takes {human_bytes(need)}, and {HF_HUB_CACHE} "
                f"has {human_bytes(free)} free. Free some space, or move HF_HUB_CACHE."
            )
        tower.fetch()
    FeatureStore(job.recipe.features_dir).record_tower(tower.digests())
