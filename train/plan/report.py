"""A plan in words: its figures, its assumptions, and what to change where it does not fit."""

import math
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from eagle3_mla.console import human_bytes
from eagle3_mla.data.capture.backends.choice import bytes_to_download
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.heads.config import kernels_take
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.machine import Memory, free_disk, same_disk
from eagle3_mla.train.first_weights.head import starting_head
from eagle3_mla.train.plan.needs import Plan


def report(plan: Plan) -> Iterator[str]:
    if not plan.can_decode:
        yield (
            "This target cannot decode on this hardware. Regenerating answers needs a server "
            "(data.regenerate.url), and `run` reports acceptance from held-out features, with no speedup.\n"
        )
    for label, text in _rows(plan):
        yield f"{label:<10}{text}"
    if plan.recipe.capture.uses_server:
        yield f"\n{server_advice(plan.recipe, plan.weights, plan.head.aux_layers)}"
    yield ""
    faults = problems(plan)
    yield from (f"Does not fit: {fault}" for fault in faults)
    if not faults:
        yield "It fits."
    yield from (f"Note: {note}" for note in _notes(plan))


def problems(plan: Plan) -> list[str]:
    machine, settings, found = plan.hardware.machine, plan.recipe.capture, []
    if not machine.holds(plan.capture_memory):
        if plan.backend == "streamed":
            fix = "Lower capture.stream_tokens, capture.batch_tokens, capture.shard_tokens or data.max_length"
        elif settings.uses_server:
            fix = "Lower capture.concurrency or capture.shard_tokens"
        else:
            fix = "Set capture.backend=streamed with capture.mode=stored or rolling, or use a server"
        found.append(f"capture needs {_memory(plan, plan.capture_memory)}. {fix}.")
    if not machine.holds(plan.training_memory):
        fix = "Lower train.pack_rows and train.pack_tokens, set train.recompute=true, or use more GPUs"
        if plan.head.experts and not plan.recipe.draft.freeze_experts:
            fix = (
                "Set draft.freeze_experts=true"
                if starting_head(plan.recipe.draft)
                else "Set draft.experts=false"
            )
        if plan.mode == "online" and not settings.uses_server:
            fix = "Set capture.mode=rolling, so that the target and the head take turns"
        found.append(f"training needs {_memory(plan, plan.training_memory)}. {fix}.")
    if plan.window_bytes < 0:
        found.append(
            "capture.disk_gb does not hold the held-out features and one step. Raise it, or lower "
            "data.held_out or train.batch_labels."
        )
    cache = Path(HF_HUB_CACHE)
    together = same_disk(cache, plan.recipe.features_dir)
    if not together and _download(plan) > free_disk(cache):
        found.append(f"the download does not fit in {cache}. Free some space, or move HF_HUB_CACHE.")
    need = plan.disk_bytes + _download(plan) * together
    if need > plan.hardware.free_disk:
        fix = (
            "Lower capture.disk_gb"
            if plan.mode == "rolling"
            else "Set capture.mode=rolling and capture.disk_gb"
        )
        if plan.recording_bytes:
            fix = f"Set data.regenerate.record_features=false to save {human_bytes(plan.recording_bytes)}"
        elif need - plan.window_bytes > plan.hardware.free_disk:
            fix = "That is too little in any capture.mode: use a larger disk, or fewer held-out samples"
        elif not settings.fp8_aux:
            fix += ", or set capture.fp8_aux=true"
        found.append(
            f"it writes {human_bytes(need)}, and {human_bytes(plan.hardware.free_disk)} are free. {fix}."
        )
    if plan.recipe.data.regenerate.backend == "local" and not plan.can_decode:
        found.append("data.regenerate.backend=local needs the whole target. Set data.regenerate.url.")
    return found


def _rows(plan: Plan) -> Iterator[tuple[str, str]]:
    config, training, data, hardware = plan.weights.config, plan.training, plan.data, plan.hardware
    weights = config.quantization.name if config.quantization else "16 bits"
    sizes = f"{_count(plan.size.parameters)} parameters, {human_bytes(plan.size.stored_bytes)} in {weights}"
    yield "Target", f"{plan.recipe.target.model}: {config.layers} layers, {sizes}"
    reads = f"aux layers {list(plan.head.aux_layers)}"
    reads = reads if kind_of(plan.head).reads_aux_states else f"an {plan.head.kind} head on the final state"
    yield (
        "Head",
        f"{_count(training.parameters)} parameters ({_count(training.trained)} trained), "
        f"{plan.head.draft_vocab_size:,} draft tokens, {reads}",
    )
    tokens, labels = data.train.tokens + data.held_out.tokens, data.train.labels + data.held_out.labels
    yield "Data", f"{_count(tokens)} tokens, {labels / tokens:.0%} supervised ({data.origin})"

    window = f", {_count(plan.stream_tokens)} tokens for each reading" * (plan.backend == "streamed")
    yield "Capture", f"{plan.backend}, {plan.mode}{window}: {_memory(plan, plan.capture_memory)}"
    passes = f"{training.steps:,} steps, {plan.epochs:.3g} passes over the data"
    yield "Training", f"{passes}: {_memory(plan, plan.training_memory)}"
    yield (
        "Disk",
        f"{human_bytes(plan.disk_bytes)}: features {human_bytes(plan.feature_bytes)}, checkpoints "
        f"{human_bytes(plan.checkpoint_bytes)}, head {human_bytes(plan.head_bytes)}"
        + f", and until training {human_bytes(plan.recording_bytes)} of recorded states"
        * bool(plan.recording_bytes)
        + f"; and {human_bytes(_download(plan))} to download" * bool(_download(plan)),
    )
    yield (
        "Read",
        f"weights {human_bytes(plan.weight_bytes_read)}, features {human_bytes(plan.feature_bytes_read)}",
    )

    capture = _duration(plan.capture_hours)
    if plan.recipe.capture.uses_server:
        capture = (
            f"{_duration(plan.capture_computing_hours * hardware.ranks)} of one GPU's work, on the server"
        )
    yield "Time", f"capture {capture}; training {_duration(plan.training_hours)}"
    gpu = f" with {human_bytes(hardware.machine.gpu)}" if hardware.machine.gpu else ""
    yield (
        "Assumed",
        f"{hardware.ranks} x {hardware.name}{gpu}, {human_bytes(hardware.machine.host)} of host memory each",
    )
    disk = "any size" if math.isinf(hardware.free_disk) else f"{human_bytes(hardware.free_disk)} free"
    yield "", f"a disk of {human_bytes(hardware.disk_speed)}/s for each, {disk}"
    for stage, rate, dtype in (
        ("capture", plan.capture_rate, plan.target_dtype),
        ("training", plan.training_rate, plan.train_dtype),
    ):
        yield "", f"{stage} at {rate.flops / 1e12:.3g} TFLOP/s in {dtype_name(dtype)}, {rate.source}"


def _notes(plan: Plan) -> Iterator[str]:
    computing = plan.capture_computing_hours
    if plan.backend == "streamed" and plan.capture_hours > 1.2 * computing > 0:
        yield (
            f"capture waits for the disk; computing alone would take {_duration(computing)}. A faster disk "
            "helps, and so do larger windows (GPU memory, host memory, capture.disk_gb)."
        )
    if plan.weights.config.unsupported:
        yield "the target's size and time are those of a Llama of its dimensions, and may be far off."
    if not kernels_take(plan.head.attention):
        yield "no engine has GPU kernels for this head's sizes, so it is for eval-accept only."
    if not plan.on_gpu:
        yield "this machine has no GPU. To plan for one, pass --gpu-memory 80."


def _download(plan: Plan) -> float:
    if plan.recipe.capture.uses_server:
        return 2 * plan.size.shared_parameters * plan.weights.share_to_download()
    return bytes_to_download(plan.weights)


def _memory(plan: Plan, need: Memory) -> str:
    if plan.on_gpu:
        return f"{human_bytes(need.device)} on the GPU and {human_bytes(need.host)} on the host"
    return f"{human_bytes(need.device + need.host)} of memory"


def _count(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return f"{count:,.0f}"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.{int(hours < 10)}f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 1.5 else f"{hours * 3600:.0f} seconds"
