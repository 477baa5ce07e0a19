"""Choosing a capture back end, and starting it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from eagle3_mla.console import human_bytes, say
from eagle3_mla.data.capture.backends.by_server import ServerBackend
from eagle3_mla.data.capture.backends.by_sglang import FromSglang
from eagle3_mla.data.capture.backends.by_transformers import ByTransformers
from eagle3_mla.data.capture.backends.by_vllm import FromVllm
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.capture.backends.resident import Resident
from eagle3_mla.data.capture.backends.streamed import Streamed
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import Machine, free_disk
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import Recipe

_PLAN = "`eagle3-mla plan` shows what would fit."


def open_backend(job: Job, longest: int) -> Backend:
    """`longest` is the length of the longest sample."""
    settings = job.recipe.capture
    if settings.uses_server:
        server = open_server(job)
        say(f"Capture: from {settings.backend} at {server.url}. {server.advice()}")
        return server
    fetch_weights(job.checkpoint)
    if settings.backend == "transformers":
        return ByTransformers(job)

    if (window := stream_window(job, longest)) is None:
        return Resident(job)
    say(f"Capture: streaming the target over windows of up to {window:,} tokens.")
    return Streamed(job, window)


def stream_window(job: Job, longest: int) -> int | None:
    """In tokens, or None for a resident target. What does not fit is refused, from the config alone."""
    machine = Machine.here(job.device)
    memory = CaptureMemory(
        job.recipe, job.checkpoint.config, len(job.settings.aux_layers), job.dtype, longest
    )
    free = machine.gpu or machine.host
    if memory.choose(machine) == "resident":
        weights = memory.size.parameters * job.dtype.itemsize
        if weights > free:
            raise UserError(
                f"The target's weights take {human_bytes(weights)}, and {job.device} has {human_bytes(free)} "
                f"free. Set capture.backend=streamed, with capture.mode=stored or rolling. {_PLAN}"
            )
        return None
    window = memory.stream_tokens(machine)
    if not window:
        need = memory.streamed(longest)
        raise UserError(
            f"Even a streamed capture needs {human_bytes(need.device)} on {job.device} and "
            f"{human_bytes(need.host)} on the host. Lower capture.batch_tokens, capture.shard_tokens or "
            f"data.max_length. {_PLAN}"
        )
    return window


def open_server(job: Job) -> ServerBackend:
    return FromVllm(job) if job.recipe.capture.backend == "vllm" else FromSglang(job)


def server_advice(recipe: Recipe, checkpoint: ModelWeights, aux_layers: Sequence[int]) -> str:
    """How to start the recipe's server. It needs no weights."""
    settings = FeatureSettings({}, "", {}, "float32", aux_layers, recipe.capture.dtype)
    return open_server(Job(recipe, checkpoint, settings, torch.device("cpu"))).advice()


def bytes_to_download(checkpoint: ModelWeights) -> float:
    """A new commit to the repository leaves the files unlinked, but their contents in the cache."""
    if not (share := checkpoint.share_to_download()) or checkpoint.config.unsupported:
        return 0
    blobs = Path(HF_HUB_CACHE, f"models--{checkpoint.files.name.replace('/', '--')}", "blobs")
    whole = TargetSize.of(checkpoint.config).stored_bytes
    return max(min(share * whole, whole - sum(blob.stat().st_size for blob in blobs.glob("*"))), 0)


def fetch_weights(checkpoint: ModelWeights) -> None:
    if (need := bytes_to_download(checkpoint)) and need > (free := free_disk(Path(HF_HUB_CACHE))):
        raise UserError(
            f"About {human_bytes(need)} of {checkpoint.files.name} must be downloaded, and "
            f"{HF_HUB_CACHE} has {human_bytes(free)} free. Free some space, or move HF_HUB_CACHE."
        )
    checkpoint.fetch_all()
