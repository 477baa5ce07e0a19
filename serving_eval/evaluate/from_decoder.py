"""An evaluation in our own decoder: load the target and the heads, measure, and report."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import torch

from eagle3_mla.console import progress
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import decoding_obstacle_here
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.kernels.experts import has_grouped_kernel
from eagle3_mla.model.layers.experts import RoutedExperts
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.serving_eval.engines.commands import ServeOptions, serve_commands
from eagle3_mla.serving_eval.engines.findings import SGLANG
from eagle3_mla.serving_eval.evaluate.round_time import time_round
from eagle3_mla.serving_eval.evaluate.side_by_side import (
    HeadUnderTest,
    Runtime,
    Timing,
    answer_all,
    head_result,
    time_side_by_side,
)
from eagle3_mla.serving_eval.evaluate.tuning import split_workload, tune
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from eagle3_mla.serving_eval.report.results import Conditions, Report, Trial
from eagle3_mla.serving_eval.speculation.decoder import load_head_beside
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


@dataclass(frozen=True)
class Execution:
    dtype: str = "auto"
    devices: Sequence[torch.device] | None = None  # the target's layers are spread over these
    eager: bool = False
    compile: bool = False


def require_room(weights: ModelWeights, execution: Execution) -> None:
    if obstacle := decoding_obstacle_here(weights.config, execution.dtype, execution.devices):
        raise UserError(
            f"The target {weights.files.name} cannot decode here: {obstacle}. Measure it with --features "
            "or --server. If several GPUs can hold it dequantised, --devices spreads it over them."
        )


def evaluate(
    weights: ModelWeights,
    heads: Sequence[str],
    shape: TreeShape | None,
    questions: Workload | WorkloadSettings,
    execution: Execution,
) -> Report:
    """With no `shape`, each head gets the one that is fastest here."""
    for head in heads:
        read_head_config(head, weights)
    require_room(weights, execution)
    if isinstance(questions, WorkloadSettings):
        questions = Workload.load(weights.files.name, weights.config.max_positions, questions)
    choose_on, workload = (None, questions) if shape else split_workload(questions)
    try:
        target = load_target(weights, execution.dtype, execution.devices)
        if target.device.type == "cuda":
            torch.cuda.set_device(target.device)  # graphs and events belong to the current device
        runtime = Runtime(target, workload, execution.eager, execution.compile)
        drafts = [
            HeadUnderTest(name, load_head_beside(name, weights, target), shape or TreeShape.of())
            for name in heads
        ]
        if choose_on is None:
            return measure(runtime, weights.files.name, drafts)
        trials = tune(runtime, choose_on, drafts)
        drafts = [replace(draft, shape=found[0].shape) for draft, found in zip(drafts, trials, strict=True)]
        report = measure(runtime, weights.files.name, drafts)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. Try a lower --batch-size, a smaller tree or --eager, or measure the "
            "head with --features or --server."
        ) from error
    for result, found in zip(report.heads, trials, strict=True):
        result.trials, result.commands = found, _commands(weights, result.name, found)
    report.notes.append(
        f"The shape was chosen on {len(choose_on.questions)} other questions of the same file."
    )
    return report


def measure(runtime: Runtime, target_name: str, drafts: Sequence[HeadUnderTest]) -> Report:
    workload, target = runtime.workload, runtime.target
    first_turns = workload.next_requests(0, [[] for _ in workload.questions])
    batches = [[first_turns[index] for index in batch] for batch in workload.timed_batches()]
    timed = [index for batch in workload.timed_batches() for index in batch]
    turns = sum(len(question.turns) for question in workload.questions)

    results, sides = [], []
    with progress("Evaluation", len(drafts) * turns + len(timed), "replies") as bar:
        if timed:
            sides = [
                Timing(runtime.rounds(draft, [first_turns[i] for i in timed])) for draft in (None, *drafts)
            ]
            time_side_by_side(sides, batches, bar)
        modes = {side.rounds.mode for side in sides}
        for number, draft in enumerate(drafts, 1):
            known = dict(zip(timed, sides[number].replies, strict=True)) if timed else {}
            replies, used = answer_all(runtime, draft, known, bar)
            results.append(head_result(workload, draft, replies))
            modes |= used

    for result, side in zip(results, sides[1:], strict=False):
        result.speed = side.speed
        result.diverged = sum(
            a.tokens != b.tokens for a, b in zip(sides[0].replies, side.replies, strict=True)
        )
        if side.clock.rounds:
            context = sum(
                len(reply.request.prompt) + len(reply.tokens) // 2 for reply in side.replies
            ) // len(timed)
            result.round_time = time_round(side.rounds.decoder, context, side.rounds.recorder is None)

    devices = f"{len(target.stages)} x " if len(target.stages) > 1 else ""
    conditions = Conditions(
        target=target_name,
        source="decoder",
        prompts=workload.settings.prompts,
        questions=len(workload.questions),
        device=devices + describe_device(target.device),
        dtype=dtype_name(target.dtype),
        mode=" and ".join(sorted(modes)),
        batch_size=workload.batch_size,
        max_new_tokens=workload.settings.max_new_tokens,
        **asdict(workload.settings.sampling),
    )
    notes = workload.notes(len(results[0].outputs))
    if not any(result.by_question for result in results):
        notes.append("Every reply ended with its first token, so there was no round to measure.")
    if any(result.diverged for result in results):
        notes.append(
            "Some replies differ from plain decoding: a pass over several tokens rounds differently from a "
            f"pass over one, and in {conditions.dtype} that can tip a close choice."
        )
    if runtime.compile and timed:
        notes.append("The speedup is that of compiled rounds. Single rounds were timed without compilation.")
    experts = [module for module in target.modules() if isinstance(module, RoutedExperts)]
    if modes != {"eager"} and experts and not has_grouped_kernel(experts[0].down_proj):
        notes.append(
            "There is no grouped expert kernel for this device and dtype, so recorded rounds copy each "
            "token's experts. Verifying costs more than in an engine, and --eager may be faster."
        )
    if devices:
        notes.append("The target is spread over devices and runs eagerly: a server's speedup will differ.")
    return Report(conditions, results, sides[0].speed if timed else None, notes)


def _commands(target: ModelWeights, head: str, trials: Sequence[Trial]) -> dict[str, str]:
    """SGLang gets the best shape. The other engines draft chains, so they get the best chain."""
    best = trials[0].shape
    chain = next(trial.shape for trial in trials if trial.shape.topk == 1)
    name, launch = target.files.name, ServeOptions.of(target, read_head_config(head, target))
    chains = serve_commands(name, head, chain.depth, launch=launch)
    trees = serve_commands(name, head, best.depth, best.topk, best.tokens, launch)
    commands = {f"{engine} ({chain})": line for engine, line in chains.items() if engine != SGLANG}
    return {f"{SGLANG} ({best})": trees[SGLANG], **commands}
