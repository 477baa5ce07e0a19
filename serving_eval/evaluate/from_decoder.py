"""An evaluation in our own decoder: load the target and the heads, measure, and report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from eagle3_mla.console import Bar, progress
from eagle3_mla.data.lineage import Lineage, tokens_of
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import decoding_obstacle_here, should_dequantize_here
from eagle3_mla.model.decoding.scheduler import Reply
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.kernels.choice.chooser import has_chosen
from eagle3_mla.model.kernels.decoding.products import EXPERTS, PRODUCT
from eagle3_mla.model.kernels.experts import has_grouped_kernel
from eagle3_mla.model.layers.experts import QuantizedExperts, RoutedExperts
from eagle3_mla.model.layers.linear import QuantizedLinear
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target_fingerprint import target_fingerprint
from eagle3_mla.serving_eval.evaluate.conversations import Prompt, conversations, prompt_of
from eagle3_mla.serving_eval.evaluate.recommendation import recommend
from eagle3_mla.serving_eval.evaluate.round_time import mean_context, time_round
from eagle3_mla.serving_eval.evaluate.side_by_side import (
    HeadUnderTest,
    Runtime,
    Timing,
    answer_all,
    at_each_size,
    first_that_fits,
    head_result,
)
from eagle3_mla.serving_eval.evaluate.tuning import split_workload, tune
from eagle3_mla.serving_eval.evaluate.workload import NO_CURVE_UNTIMED, Workload, WorkloadSettings
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, LoadPoint, Report, RoundTime
from eagle3_mla.serving_eval.speculation.decoder import load_head_beside
from eagle3_mla.serving_eval.speculation.image_input import image_input_notes, image_inputs_for
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


@dataclass(frozen=True)
class Execution:
    dtype: str = "auto"
    devices: Sequence[torch.device] | None = None  # the target's layers are spread over these
    eager: bool = False
    compile: bool = False


def require_decodable(weights: ModelWeights, execution: Execution) -> None:
    if obstacle := decoding_obstacle_here(weights.config, execution.dtype, execution.devices):
        raise UserError(
            f"The target {weights.files.name} cannot decode here: {obstacle}. Measure it with --features "
            "or --server. If several GPUs can hold it, --devices spreads it over them."
        )


def evaluate(
    weights: ModelWeights,
    heads: Sequence[str],
    shape: TreeShape | None,
    questions: Workload | WorkloadSettings,
    execution: Execution,
    choose_on: Workload | None = None,
) -> Report:
    """Evaluate the heads.

    With no `shape`, each head gets the one that is fastest here on `choose_on`. By default that is a part of
    the questions, which the report then leaves out.
    """
    configs = [read_head_config(head, weights) for head in heads]
    require_decodable(weights, execution)
    if isinstance(questions, WorkloadSettings):
        questions = Workload.for_decoder(weights, questions)
    if shape and questions.settings.timed == 0 and len(questions.batch_sizes) > 1:
        raise UserError(NO_CURVE_UNTIMED)
    workload = questions
    if not (shape or choose_on):
        choose_on, workload = split_workload(questions)
    if weights.tower and questions.count_with_images():
        weights.tower.fetch()  # a tower that cannot be used is refused before the long load
    image_inputs = image_inputs_for(configs, questions.settings.image_input)
    try:
        dequantize = should_dequantize_here(
            weights.config, execution.dtype, execution.devices, execution.compile
        )
        target = load_target(weights, execution.dtype, execution.devices, dequantize)
        if target.device.type == "cuda":
            torch.cuda.set_device(target.device)  # graphs and events belong to the current device
        runtime = Runtime(target, workload, execution.eager, execution.compile)
        drafts = [
            HeadUnderTest(name, load_head_beside(name, weights, target), shape or TreeShape.of(), image_input)
            for name, image_input in zip(heads, image_inputs, strict=True)
        ]
        tuned = tune(runtime, choose_on, drafts) if choose_on else None
        report = measure(runtime, weights.files.name, drafts, tuned)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. Try a lower --batch-size, a smaller tree or --eager, or measure the "
            "head with --features or --server."
        ) from error
    if choose_on:
        for result in report.heads:
            recommend(result, weights, workload.settings.sampling.sample_drafts)
        count = len(choose_on.questions)
        largest = workload.batch_sizes[-1]
        repeated = f", repeated to fill a batch of {largest}" if count < largest else ""
        source = choose_on.settings.prompts
        report.notes.append(f"Shapes were chosen on {count} other questions from {source}{repeated}.")
    report.notes.extend(image_input_notes(configs, [result.image_input for result in report.heads]))
    prompts = [prompt_of(turn.prompt) for turn in workload.first_turns.values()]
    counts = {head: _count_trained(head, prompts) for head in heads}
    return replace(report, trained_on=counts, target_fingerprint=target_fingerprint(weights))


def _count_trained(head: str, prompts: Sequence[Prompt]) -> int | None:
    """Count the prompts that the head trained on. None if its runs cannot show that there are none."""
    lineage = Lineage(head)
    found = lineage.trained_on_prompts(prompts)
    if found is None or not (found.any() or all(map(tokens_of, lineage.runs))):
        return None
    return int(found.sum())


@dataclass(frozen=True)
class _BatchTiming:
    """What is kept of one batch size's timing, so that its decoders' memory is free for the next."""

    points: list[LoadPoint]  # one for each head, as below
    replies: list[list[Reply]]
    diverged: list[int]
    round_times: list[RoundTime | None]
    modes: set[str]


def _time(runtime: Runtime, drafts: Sequence[HeadUnderTest], size: int, bar: Bar) -> _BatchTiming:
    plain, *sides = runtime.time(drafts, runtime.workload.timed_requests(size), bar)

    def round_time(side: Timing) -> RoundTime | None:
        if not side.timings.rounds or size != runtime.workload.batch_sizes[0]:
            return None
        return time_round(side.rounds.decoder, mean_context(side.replies), side.rounds.recorder is None)

    return _BatchTiming(
        [
            LoadPoint(size, draft.shape, plain.speed, side.speed)
            for draft, side in zip(drafts, sides, strict=True)
        ],
        [side.replies for side in sides],
        [
            sum(a.tokens != b.tokens for a, b in zip(plain.replies, side.replies, strict=True))
            for side in sides
        ],
        list(map(round_time, sides)),
        {side.rounds.mode for side in (plain, *sides)},
    )


def measure(
    runtime: Runtime,
    target_name: str,
    drafts: Sequence[HeadUnderTest],
    tuned: Sequence[Sequence[LoadPoint]] | None = None,
) -> Report:
    """Measure the loaded heads.

    `tuned` has each head's shape at each batch size. Acceptance is that of the smallest one's shape.
    """
    workload = runtime.workload
    target = runtime.target
    sizes = workload.batch_sizes[: min(map(len, tuned))] if tuned else workload.batch_sizes

    def drafts_at(size: int) -> Sequence[HeadUnderTest]:
        shapes = [curve[sizes.index(size)].shape for curve in tuned] if tuned else [None] * len(drafts)
        return [
            replace(draft, shape=shape or draft.shape) for draft, shape in zip(drafts, shapes, strict=True)
        ]

    timed = [[index for batch in workload.timed_batches(size) for index in batch] for size in sizes]
    # The first turns that the smallest batch size answers count for the acceptance too, each question once.
    places = {index: place for place, index in reversed(list(enumerate(timed[0])))}
    turns = sum(len(question.turns) for question in workload.questions) - len(places)
    results = []
    with progress(
        "Evaluation", len(drafts) * turns + (len(drafts) + 1) * sum(map(len, timed)), "replies"
    ) as bar:
        curve = at_each_size(lambda size: _time(runtime, drafts_at(size), size, bar), sizes) if places else []
        modes = {mode for each in curve for mode in each.modes}
        untimed_sizes = sorted(
            {*sizes[: len(curve) or None], workload.settings.untimed_batch_size}, reverse=True
        )
        for number, draft in enumerate(drafts_at(sizes[0])):
            known = {index: curve[0].replies[number][place] for index, place in places.items()}
            replies, used = first_that_fits(partial(answer_all, runtime, draft, known, bar), untimed_sizes)
            results.append(head_result(workload, draft, replies))
            modes |= used

    for number, result in enumerate(results):
        result.load_curve = [each.points[number] for each in curve]
        if tuned:  # with nothing timed here, the measurements on the tuning questions stand
            pairs = zip(result.load_curve or tuned[number], tuned[number], strict=False)
            result.load_curve = [replace(point, trials=chosen.trials) for point, chosen in pairs]
        if curve:
            result.speed = curve[0].points[number].speed
            result.round_time = curve[0].round_times[number]
            result.diverged = None if workload.settings.sampling.sample_drafts else curve[0].diverged[number]

    devices = f"{len(target.stages)} x " if len(target.stages) > 1 else ""
    conditions = Conditions(
        target=target_name,
        source="decoder",
        prompts=workload.settings.prompts,
        questions=len(workload.questions),
        device=devices + describe_device(target.device),
        dtype=dtype_name(target.dtype),
        mode=" and ".join(sorted(modes)),
        batch_size=sizes[0],
        max_new_tokens=workload.settings.max_new_tokens,
        with_images=workload.count_with_images(),
        **asdict(workload.settings.sampling),
    )
    paired = workload.first_turns.values() if len(drafts) > 1 else ()
    asked = [[prompt_of(request.prompt)] for request in paired]
    notes = _notes(runtime, results, modes)
    baseline = curve[0].points[0].baseline if curve else None
    numbers = dict(enumerate(conversations(asked)))
    return Report(conditions, results, baseline, notes, conversations=numbers, modes=workload.modes)


def _notes(runtime: Runtime, results: Sequence[HeadResult], modes: set[str]) -> list[str]:
    target = runtime.target
    notes = runtime.workload.notes(len(results[0].outputs))
    if not any(result.by_question for result in results):
        notes.append("Every reply ended with its first token, so there was no round to measure.")
    if any(result.diverged for result in results):
        notes.append(
            "Some replies differ from plain decoding: a pass over several tokens rounds differently from a "
            f"pass over one, and in {dtype_name(target.dtype)} that can tip a close choice."
        )
    if runtime.compile and results[0].speed:
        notes.append("The speedup is that of compiled rounds. Single rounds were timed without compilation.")
    is_quantized = any(isinstance(module, (QuantizedLinear, QuantizedExperts)) for module in target.modules())
    if is_quantized and (runtime.compile or not has_chosen(PRODUCT, EXPERTS)):
        notes.append(
            "No fused kernel ran, so every pass dequantizes the quantised weights, which flatters the "
            "speedup. --kernels torch dequantizes them once, if they then take under half of the memory."
        )
    experts = [module for module in target.modules() if isinstance(module, RoutedExperts)]
    if (
        modes != {"eager"}
        and experts
        and not (has_chosen(EXPERTS) or has_grouped_kernel(experts[0].down_proj))
    ):
        notes.append(
            "No fused expert kernel ran, so recorded rounds copy each token's experts. Verifying costs more "
            "than in an engine, and --eager may be faster."
        )
    if len(target.stages) > 1:
        notes.append("The target is spread over devices and runs eagerly: a server's speedup will differ.")
    return notes
