"""A plan in words: its figures, its assumptions, and what to change where it does not fit."""

import json
import math
import shlex
from collections.abc import Iterator

from huggingface_hub import constants

from eagle3_mla.console import human_bytes
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import kernels_take
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.train.plan.advice import Advice, Changes
from eagle3_mla.train.plan.hours import Hours
from eagle3_mla.train.plan.job_cost import JobCost
from eagle3_mla.train.plan.needs import Plan
from eagle3_mla.train.plan.shortfalls import memory_in_words, shortfalls

_FEW_STEPS = 20
_PAUSES = {"capture": "between captures", "training": "for evaluations and checkpoints"}


def report(plan: Plan, advice: Advice, price: float | None = None) -> Iterator[str]:
    if not plan.can_decode:
        obstacle = family_of(plan.weights.config).decoding_obstacle
        where = "in our runtime" if obstacle or not plan.size_is_known else "on this hardware"
        speedup = "no speedup" if obstacle or not plan.size_is_known else "a modelled speedup"
        yield (
            f"This target cannot decode {where}. Regenerating answers needs a server "
            f"(data.regenerate.url), and `run` reports acceptance from held-out features, with {speedup}.\n"
        )
    for label, text in _rows(plan, price):
        yield f"{label:<10}{text}"
    if plan.recipe.capture.uses_server:
        yield f"\n{server_advice(plan.recipe, plan.weights, plan.stored_layers, plan.data.has_images)}"
    yield ""
    faults = [found.problem for found in shortfalls(plan)]
    yield from (f"Does not fit: {fault}" for fault in faults)
    yield from (
        _advice(advice) if faults else [f"{'It fits' if plan.size_is_known else 'What is known of it fits'}."]
    )
    yield from (f"Note: {note}" for note in notes(plan))


def overrides(changes: Changes) -> list[str]:
    """Return the changes as they are typed after a recipe's name."""
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items()
    ]


def _advice(advice: Advice) -> Iterator[str]:
    options = [f"{option} {gigabytes}" for option, gigabytes in advice.hardware.items()]
    if options:
        yield "No setting makes it fit this hardware."
    if options or advice.changes:
        yield f"It fits with: {' '.join([*options, *map(shlex.quote, overrides(advice.changes))])}"
    if "data.regenerate.url" in advice.changes:
        yield "Serve the target with vLLM or SGLang first, and give that server's address."
    if "data.max_length" in advice.changes:
        yield "A lower data.max_length cuts samples, and the head then learns less of long contexts."


def _rows(plan: Plan, price: float | None) -> Iterator[tuple[str, str]]:
    config = plan.weights.config
    training = plan.training
    data = plan.data
    hardware = plan.hardware
    weights = config.quantization.name if config.quantization else "16 bits"
    sizes = f"{_count(plan.size.parameters)} parameters, {human_bytes(plan.size.stored_bytes)} in {weights}"
    sizes = sizes if plan.size_is_known else "size unknown"
    yield "Target", f"{plan.recipe.target.model}: {config.layers} layers, {sizes}"
    reads = f"aux layers {list(plan.head.aux_layers)}"
    reads = (
        reads if kind_of(plan.head).reads_aux_states else f"{kind_of(plan.head).a_head} on the final state"
    )
    if depth := method_of(plan.head).depth:
        reads += f"; {kind_of(plan.head).a_head} for blocks of {depth} drafts"
    yield (
        "Head",
        f"{_count(training.parameters)} parameters ({_count(training.trained)} trained), "
        f"{plan.head.draft_vocab_size:,} draft tokens, {reads}",
    )
    distinct = f"{_count(data.tokens * data.distinct_share)} distinct, " if data.distinct_share < 1 else ""
    share = data.labels / data.tokens
    supervised = f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
    yield "Data", f"{_count(data.tokens)} tokens, {distinct}{supervised} supervised ({data.origin})"
    yield (
        "",
        f"the mean sample has {data.mean_length:,.0f} tokens, and the mean reply {data.reply_length:,.0f}",
    )
    if data.has_images:
        images = f"{_count(data.tokens * data.image_share)} of the tokens stand for images"
        yield "", f"{images}, whose files take {human_bytes(data.image_file_bytes)} of the disk"

    memory = memory_in_words(plan, plan.capture_memory)
    if not plan.size_is_known and plan.backend == "transformers":
        memory += ", and the target's own, which is unknown"
    yield "Capture", f"{memory} (capture.backend={plan.backend}, capture.mode={plan.recipe.capture.mode})"
    if plan.backend == "streamed":
        yield (
            "",
            f"the target's weights go through each device once for every {_count(plan.stream_tokens)} tokens",
        )
    if plan.traits.holds_windows:
        parts = f"{_counted(plan.windows, 'part', 'parts')} of up to {_count(plan.window_tokens)} tokens"
        yield "", f"the data is captured into host memory and trained on in {parts}"
    if plan.kept_bytes:
        yield "", f"each node caches {human_bytes(plan.kept_bytes)} of the weights in its spare host memory"
    steps = _counted(training.steps, "optimizer step", "optimizer steps")
    passes = _counted(float(f"{plan.epochs:.3g}"), "pass", "passes")
    yield "Training", f"{steps}, {passes} over the data: {memory_in_words(plan, plan.training_memory)}"
    if training.cached_bytes:
        cached = human_bytes(training.cached_bytes)
        yield "", f"initializing the head (train.start=fitted) keeps {cached} of features in host memory"
    written = (
        f"{human_bytes(plan.disk_bytes)}: features {human_bytes(plan.feature_bytes)}, checkpoints "
        f"{human_bytes(plan.checkpoint_bytes)}, head {human_bytes(plan.head_bytes)}"
    )
    if plan.recording_bytes:
        written += f", and until training {human_bytes(plan.recording_bytes)} of recorded states"
    yield "Disk", written
    if plan.download_bytes:
        yield (
            "",
            f"and {human_bytes(plan.download_bytes)} to download into HF_HUB_CACHE, {constants.HF_HUB_CACHE}",
        )
    read = human_bytes(plan.weight_bytes_read)
    read = read if plan.size_is_known or plan.recipe.capture.uses_server else "unknown"
    disk = plan.weights.files.folder or constants.HF_HUB_CACHE
    yield "Read", f"weights {read} from {disk}, features {human_bytes(plan.feature_bytes_read)}"

    hours = Hours(plan)
    capture = _duration(hours.capture.total)
    if plan.recipe.capture.uses_server:
        capture = f"{_duration(hours.capture.computing * hardware.ranks)} of one GPU's work, on the server"
    capture = capture if plan.size_is_known else "unknown"
    yield "Time", f"capture {capture}; training {_duration(hours.training.total)}"
    if plan.tower_flops and plan.size_is_known:
        share = plan.tower_flops / (plan.tower_flops + plan.size.flops_per_token(data.captured_length))
        yield "", f"the vision tower does {share:.0%} of capture's arithmetic"
    stages = {"capture": hours.capture} if plan.backend == "streamed" else {}
    for name, needs in (stages | {"training": hours.training}).items():
        times = {"computing": needs.computing, "moving data": needs.host, "the disk": needs.disk}
        overlapping = ", ".join(f"{part} {_duration(time)}" for part, time in times.items() if time)
        if overlapping:
            yield (
                "",
                f"{name} takes the longest of: {overlapping}; plus {_duration(needs.pauses)} {_PAUSES[name]}",
            )
    if regeneration := hours.regeneration:
        server = regeneration.server
        where = f" on a server of {regeneration.gpus} x {server.name}" if server else ""
        at_once = f"at {regeneration.concurrency} requests at once"
        yield "", f"before that, regeneration: at least {_duration(regeneration.hours)}{where}, {at_once}"
    yield "Total", _total(plan, price)
    gpu = f" with {human_bytes(hardware.machine.gpu)}" if hardware.machine.gpu else ""
    yield (
        "Assumed",
        f"{hardware.ranks} x {hardware.name}{gpu}, {human_bytes(hardware.machine.host)} of host memory each",
    )
    space = "enough" if math.isinf(hardware.free_disk) else human_bytes(hardware.free_disk)
    disk = f"a disk of {human_bytes(hardware.disk_speed)}/s with {space} free space"
    nodes = "the node has" if hardware.nodes == 1 else f"each of {hardware.nodes} nodes has"
    yield "", f"{nodes} {hardware.cores} cores and {disk}"
    measured = "on this machine" if hours.measured_host_costs else "on an AMD EPYC"
    yield "", f"the CPUs move data as fast as was measured {measured}"
    rates = [("capture", hours.capture_rate, plan.target_dtype)] if plan.size_is_known else []
    for stage, rate, dtype in (*rates, ("training", hours.training_rate, plan.train_dtype)):
        yield "", f"{stage} at {rate.flops / 1e12:.3g} TFLOP/s in {dtype_name(dtype)}, {rate.source}"


def _total(plan: Plan, price: float | None) -> str:
    job = JobCost.of(plan, price)
    text = f"{_duration(job.hours)} of wall-clock time"
    if job.gpu_hours is not None:
        text += f", {_amount(job.gpu_hours)} GPU-hours"
    if job.cost is not None:
        text += f", which cost {_amount(job.cost)} at a price of {price:g} per GPU-hour"
    left_out = (
        "downloads, tokenizing and the report of `run`" if plan.size_is_known else "the target's passes"
    )
    return f"{text} (modelled, without {left_out})"


def deadline(hours: float, tokens: float, plan: Plan | None) -> str:
    """Say how much data fits in `hours`. `plan` is that for these tokens, if there are any."""
    if plan is None:
        return f"No amount of data is done in {_duration(hours)} on this hardware."
    text = (
        f"In {_duration(hours)} this hardware takes up to {_count(tokens)} tokens of this kind, "
        f"{_count(plan.data.labels)} of them supervised."
    )
    return text + (f" That needs other settings: see --tokens {tokens:.2g}." if any(shortfalls(plan)) else "")


def notes(plan: Plan) -> Iterator[str]:
    hours = Hours(plan)
    if plan.data.doubt:
        yield plan.data.doubt
    if plan.data.is_cut:
        yield (
            f"data.max_length={plan.recipe.data.max_length} loses {plan.data.lost_share:.0%} of the replies, "
            "and the job is priced without them. Raise it, so that the head also learns from long "
            "conversations."
        )
    if plan.training.steps < _FEW_STEPS and not plan.recipe.train.steps:
        steps = _counted(plan.training.steps, "optimizer step", "optimizer steps")
        yield (
            f"the head learns little in {steps}. Add data, or lower train.batch_labels from "
            f"{plan.recipe.train.batch_labels:,} supervised tokens."
        )
    regeneration = hours.regeneration
    given = plan.recipe.data.regenerate.concurrency
    if regeneration and regeneration.server and regeneration.concurrency != given:
        yield (
            f"regeneration is priced with the server's cache full. For that, set data.regenerate.concurrency="
            f"{regeneration.concurrency}, and let the server admit as many. The default is {given}."
        )
    for name, stage in (("capture", hours.capture), ("training", hours.training)):
        if max(stage.disk, stage.host) > 1.2 * stage.computing > 0:
            alone = f"computing alone would take {_duration(stage.computing)}"
            if stage.host > stage.disk:
                yield f"{name} waits for the CPUs to move data; {alone}. More cores for each GPU help."
            elif name == "capture":
                yield f"capture waits for the disk; {alone}. A faster disk helps, and so does more memory."
            else:
                yield f"training waits for the disk; {alone}. capture.mode=online reads no features from it."
    if plan.repeated_share > 0.1:
        yield (
            f"each rank captures the whole samples that it needs for a step, so {plan.repeated_share:.0%} "
            "more tokens are captured than on one GPU. A larger train.batch_labels lowers that share."
        )
    if plan.new_share < 1:
        yield f"{1 - plan.new_share:.0%} of the tokens need no capture: the store has them, or they repeat."
    if (
        plan.recipe.capture.asks_for_windows
        and not plan.recipe.capture.whole_conversations
        and plan.data.distinct_share < 0.7 * plan.own_share
    ):
        yield "many samples share a prefix. With capture.whole_conversations=true a window captures it once."
    if not plan.size_is_known:
        yield f"the target's size and time are unknown and not counted: {plan.weights.config.unsupported}."
    if not kernels_take(plan.head.attention):
        yield "no engine has GPU kernels for this head's sizes, so it is for eval-accept only."
    if not plan.on_gpu:
        yield "this machine has no GPU. To plan for one, pass --hardware H100."


def _count(count: float) -> str:
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.3g}{unit}"
    return f"{count:,.0f}"


def _counted(number: float, singular: str, plural: str) -> str:
    return f"{number:,.10g} {singular if number == 1 else plural}"


def _amount(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _duration(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.{int(hours < 10)}f} hours"
    return f"{hours * 60:.0f} minutes" if hours * 60 >= 1.5 else f"{hours * 3600:.0f} seconds"
