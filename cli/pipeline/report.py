"""The last stage of `run`: the report on a recipe's head."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from eagle3_mla.cli.pipeline.held_out_prompts import (
    Budget,
    HeldOutWorkload,
    StoredQuestion,
    held_out_questions,
    within_budget,
)
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.console import is_main_process, say, timestamps
from eagle3_mla.data.chat.modes import NOT_THINKING, THINKING
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import decoding_obstacle_here
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.devices import default_device, training_dtype
from eagle3_mla.model.head_files.eagle_and_mtp import ships_mtp
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import TARGETS_OWN
from eagle3_mla.serving_eval.evaluate.from_decoder import Execution, evaluate
from eagle3_mla.serving_eval.evaluate.from_features import EstimateSettings, evaluate_features
from eagle3_mla.serving_eval.evaluate.tuning import NothingToTune, split_workload
from eagle3_mla.serving_eval.evaluate.workload import HELD_OUT_PROMPTS, Workload, WorkloadSettings
from eagle3_mla.serving_eval.publish.gate import decide
from eagle3_mla.serving_eval.report.difference import MIN_CONVERSATIONS
from eagle3_mla.serving_eval.report.output import output_report
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.speculation.drafters import shape_for
from eagle3_mla.train.checkpoints.best_head import exported_result
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.step.held_out import HeldOutResult

GPU_BUDGET = Budget(conversations=96, max_new_tokens=256, prefill_tokens=1 << 20)
CPU_BUDGET = Budget(conversations=24, max_new_tokens=96, prefill_tokens=1 << 15)
_TIMED_PROMPTS = 4
_TIMED_TO_CHOOSE = 2  # prompts, whose replies are half as long
_UNTIMED_BATCH_SIZE = 8
_FAR_ABOVE = 1.2  # times the upper end of the decoded length's interval
_FEWEST_TO_SPLIT = (
    3  # conversations. With fewer, all are reported on, and built-in questions choose the shape
)


def report(run: ResolvedRun) -> Report | None:
    """Evaluate the head on the run's held-out conversations, at its serving temperature and best shape.

    Only the first rank does so. The others get None.
    """
    if not is_main_process():
        return None
    run.record.enter("report")
    run.ran.append("report")
    decision = decide(run.recipe.head_dir, TargetSpec.of_recipe(run.recipe).source)
    found = _evaluate(run)
    with suppress(UserError):  # the checkpoints, which hold the estimate, may have been deleted
        _, estimated = exported_result(Checkpoints(run.recipe.checkpoints_dir))
        if note := estimated and describe_overestimate(estimated, found):
            found.notes.insert(0, note)
    if not decision.diagnosis.is_served():
        del found.heads[0].advice[1:]  # the first line says whether it pays, and the rest is about engines
        found.heads[0].commands.clear()
    with timestamps(False):
        output_report(found, run.recipe.report_json, run.recipe.report_page, decision.as_json())
    return found


def describe_overestimate(estimated: HeldOutResult, found: Report) -> str | None:
    """Say so if training's estimate is far above what decoding gave on the held-out conversations.

    The two are compared over the draft positions that both have.
    """
    conditions = found.conditions
    decoded = found.heads[0].overall
    is_alike = (conditions.prompts, conditions.temperature) == (HELD_OUT_PROMPTS, estimated.temperature)
    if not (is_alike and estimated.is_estimate and conditions.questions >= MIN_CONVERSATIONS):
        return None
    if not (decoded.interval and decoded.acceptance.length):
        return None
    expected = 1 + sum(estimated.acceptance_by_position[: len(decoded.acceptance.by_position)])
    if expected <= _FAR_ABOVE * decoded.interval[1]:
        return None
    return (
        f"Decoding gives an acceptance length of {decoded.acceptance.length:.2f}, far below the "
        f"{estimated.acceptance_length:.2f} that training estimated on the stored replies for a chain of "
        f"{len(estimated.acceptance_by_position)}. Trust the decoded figure. The likely cause is that the "
        "target did not write those replies. data.regenerate replaces them with its own."
    )


def _evaluate(run: ResolvedRun) -> Report:
    recipe = run.recipe
    heads = [str(recipe.head_dir)]
    if kind_of(run.head_config).part_of_target and ships_mtp(run.target):
        heads.append(TARGETS_OWN)  # the target's own MTP layer is the baseline
    sampling = Sampling(serving_temperature(recipe), seed=recipe.seed)
    if obstacle := decoding_obstacle_here(run.target.config, recipe.target.dtype):
        return _on_features(run, heads, sampling, f"The target cannot decode here: {obstacle}.")
    budget = GPU_BUDGET if default_device().type == "cuda" else CPU_BUDGET
    drawn = held_out_questions(run, budget.conversations)
    questions = within_budget(drawn, budget)
    too_long = "The held-out prompts are too long to be decoded quickly here."
    if drawn and not questions and _has_features(run):
        return _on_features(run, heads, sampling, f"{too_long} `eval-accept --prompts FILE` decodes any.")
    settings = WorkloadSettings(
        max_new_tokens=budget.max_new_tokens,
        timed=_TIMED_PROMPTS,
        untimed_batch_size=_UNTIMED_BATCH_SIZE,
        sampling=sampling,
    )
    found = _in_decoder(run, heads, questions, settings)
    if not questions:
        cause = too_long if drawn else "Nothing is held out."
        found.notes.append(f"{cause} These built-in questions may be unlike your traffic.")
    elif not all(source.path.startswith("builtin:") for source in recipe.data.sources):
        for head in found.heads:  # a report is passed around, so it holds none of the user's text
            head.examples.clear()
            head.outputs.clear()
    return found


def _has_features(run: ResolvedRun) -> bool:
    return any(run.recipe.features_dir.glob("*.safetensors"))


def _on_features(run: ResolvedRun, heads: Sequence[str], sampling: Sampling, reason: str) -> Report:
    say(f"Report: measuring the head on the captured hidden states. {reason}")
    config = run.target.config
    device = default_device()
    dtype = training_dtype(run.recipe.train.dtype, device)
    depth = shape_for([run.head_config]).depth
    is_modelled = not (config.unsupported or family_of(config).decoding_obstacle)
    estimation = EstimateSettings(tune=True) if is_modelled else None
    folders = [run.recipe.features_dir]
    found = evaluate_features(run.target, heads, folders, depth, None, device, dtype, sampling, estimation)
    found.notes.append(reason)
    return found


def _in_decoder(
    run: ResolvedRun, heads: Sequence[str], questions: Sequence[StoredQuestion], settings: WorkloadSettings
) -> Report:
    held_out = HeldOutWorkload.of(run, questions, replace(settings, prompts=HELD_OUT_PROMPTS))
    if len(questions) >= _FEWEST_TO_SPLIT:
        choose_on, workload = split_workload(held_out)
    else:
        in_modes = replace(settings, thinking_share=_thinking_share(run))
        context = run.target.config.max_positions
        choose_on, workload = split_workload(
            Workload.with_template(run.encoder.template, run.stop_tokens, context, in_modes)
        )
        workload = held_out if questions else workload
    brief = replace(choose_on.settings, timed=_TIMED_TO_CHOOSE, max_new_tokens=settings.max_new_tokens // 2)
    say(
        f"Report: tuning the draft shape on {len(choose_on.questions)} prompts, then decoding "
        f"{len(workload.questions)} others, with replies of up to {settings.max_new_tokens} tokens."
    )
    if questions and _has_features(run):
        folder = str(run.recipe.run_dir)
        quick = shlex.join(["eval-accept", "--draft", folder, "--features", folder])
        say(f"That can take minutes. For a quick acceptance length without decoding, run `{quick}`.")
    execution = Execution(run.recipe.target.dtype)
    try:
        return evaluate(run.target, heads, None, workload, execution, replace(choose_on, settings=brief))
    except NothingToTune:
        pass  # outside the handler, the loaded target has been freed
    return evaluate(run.target, heads, shape_for([run.head_config]), workload, execution)


def _thinking_share(run: ResolvedRun) -> float | None:
    """Return the share of the training samples that think, or None if their modes are not known."""
    modes = TokenStore(run.recipe.tokens_dir).names("train", "modes")
    thinking = modes.count(THINKING)
    others = modes.count(NOT_THINKING)
    return thinking / (thinking + others) if thinking or others else None
