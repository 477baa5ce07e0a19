"""The last stage of `run`: the report on a recipe's head."""

from eagle3_mla.cli.pipeline.run import ResolvedRun
from eagle3_mla.console import is_main_process, timestamps
from eagle3_mla.data.chat.modes import NOT_THINKING, THINKING
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.decoding.capacity import decoding_obstacle_here
from eagle3_mla.model.devices import default_device, training_dtype
from eagle3_mla.model.head_files.eagle_and_mtp import ships_mtp
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import TARGETS_OWN
from eagle3_mla.serving_eval.evaluate.from_decoder import Execution, evaluate
from eagle3_mla.serving_eval.evaluate.from_features import EstimateSettings, evaluate_features
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from eagle3_mla.serving_eval.publish.gate import decide
from eagle3_mla.serving_eval.report.output import output_report
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.speculation.drafters import shape_for

_TIMED_PROMPTS = 3


def report(run: ResolvedRun) -> Report | None:
    """Evaluate on the built-in prompts, or on the held-out features where the target cannot decode.

    Only the first rank does so. The others get None.
    """
    if not is_main_process():
        return None
    run.record.enter("report")
    run.ran.append("report")
    decision = decide(run.recipe.head_dir, TargetSpec.of_recipe(run.recipe).source)
    found = _evaluate(run)
    with timestamps(False):
        output_report(found, run.recipe.report_json, run.recipe.report_page, decision.as_json())
    return found


def _evaluate(run: ResolvedRun) -> Report:
    recipe = run.recipe
    target = run.target
    heads = [str(run.recipe.head_dir)]
    shape = shape_for([run.head])
    if kind_of(run.head).part_of_target and ships_mtp(target):
        heads.append(TARGETS_OWN)  # the target's own MTP layer is the baseline
    execution = Execution(recipe.target.dtype)
    if obstacle := decoding_obstacle_here(target.config, execution.dtype):
        device = default_device()
        dtype = training_dtype(recipe.train.dtype, device)
        inputs = target, heads, [recipe.features_dir], shape.depth, None, device, dtype
        is_modelled = not (target.config.unsupported or family_of(target.config).decoding_obstacle)
        found = evaluate_features(*inputs, estimation=EstimateSettings() if is_modelled else None)
        found.notes.append(f"The target cannot decode here: {obstacle}.")
        return found
    settings = WorkloadSettings(timed=_TIMED_PROMPTS, thinking_share=_thinking_share(run))
    workload = Workload.with_template(
        run.encoder.template, run.stop_tokens, target.config.max_positions, settings
    )
    return evaluate(target, heads, shape, workload, execution)


def _thinking_share(run: ResolvedRun) -> float | None:
    """Return the share of the training samples that think, or None if their modes are not known."""
    modes = TokenStore(run.recipe.tokens_dir).names("train", "modes")
    thinking = modes.count(THINKING)
    others = modes.count(NOT_THINKING)
    return thinking / (thinking + others) if thinking or others else None
