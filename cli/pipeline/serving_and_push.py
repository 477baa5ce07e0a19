"""What a run does about serving and publishing, before it trains and after."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.console import is_main_process, say, timestamps, warn
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.head_files.folder import file_names
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import Origin, find_origin, record_run
from eagle3_mla.serving_eval.check.output import print_serve_commands
from eagle3_mla.serving_eval.engines.findings import ENGINES, Effect, Finding, describe_effects
from eagle3_mla.serving_eval.engines.rules import RULES
from eagle3_mla.serving_eval.engines.target_rules import target_findings
from eagle3_mla.serving_eval.publish import hub
from eagle3_mla.serving_eval.publish.gate import decide, record_review
from eagle3_mla.serving_eval.publish.push import PushRefused, Upload, push
from eagle3_mla.serving_eval.report.results import HeadResult, Report


def before_training(recipe: Recipe, head_config: HeadConfig, target: TargetConfig) -> None:
    """Warn of a head that an engine would refuse or misread, and stop if the push could not succeed."""
    if not is_main_process():
        return
    of_kind = RULES[head_config.kind].expected(head_config, target, DTYPES[recipe.train.export_dtype])
    findings = [*of_kind, *target_findings(head_config, target)]
    serious = [
        one
        for one in findings
        if one.effect() >= Effect.MISREADS and not (one.is_format_limit and one.export_options)
    ]
    limits = [finding for finding in serious if finding.is_target_limit]
    for finding in [*limits[:1], *(finding for finding in serious if not finding.is_target_limit)]:
        warn(f"{finding.problem} {describe_effects(finding.effects)} {finding.fix}")

    settings = recipe.hub
    if settings.repo and not any(recipe.checkpoints_dir.glob("step-*")):  # a run that has begun goes on
        _require_shippable(recipe, head_config, findings)
    if settings.repo and settings.dry_run:
        hub.check_name(settings.repo)
    elif settings.repo:
        try:
            hub.check_access(settings.repo, settings.private, file_names(kind_of(head_config))[1:])
        except hub.HubUnreachable as error:
            warn(f"{error} Training goes on; if the push fails, `eagle3-mla push` does it later.")


def _require_shippable(recipe: Recipe, head_config: HeadConfig, findings: Sequence[Finding]) -> None:
    """Stop before any work if the gate is certain to refuse the head."""
    if (faults := [finding for finding in findings if finding.is_fault()]) and not recipe.hub.allow_faults:
        raise UserError(
            f"hub.repo would refuse this head after training: {faults[0].problem} Change that, or set "
            "hub.allow_faults=true."
        )
    is_fine_tune = recipe.draft.init_from or kind_of(head_config).part_of_target
    holds_nothing_out = recipe.data.held_out == 0 and not recipe.data.eval_path
    if is_fine_tune and holds_nothing_out and not recipe.hub.any_verdict:
        raise UserError(
            "hub.repo pushes a fine-tune only if it beats its starting head, and with data.held_out=0 "
            "nothing can show that. Hold some conversations out, or set hub.any_verdict=true."
        )


def review_head(recipe: Recipe) -> None:
    """Record what the gate needs from the features of a run that has just finished. The run is locked."""
    if not is_main_process():
        return
    temperature = serving_temperature(recipe)
    if (origin := find_origin(str(recipe.head_dir))) is None:
        record_run(recipe, temperature=temperature)
    elif origin.temperature != temperature:
        say(f"The serving temperature was {origin.temperature:g}, and is now {temperature:g}.")
        replace(origin, temperature=temperature).write(recipe.run_dir)
    record_review(recipe.head_dir)


def serve_and_push(run: ResolvedRun, report: Report | None = None) -> None:
    """End a run's command. `report` is the one that it has just printed."""
    if run.recipe.hub.repo:
        run.record.enter("push")
    with timestamps(False):  # its commands are there to be copied
        after_training(run.recipe, report.heads[0] if report else None)


def after_training(recipe: Recipe, result: HeadResult | None = None) -> None:
    """Print the serve commands, and push the head if the recipe asks for it.

    A tuned `result` has brought the commands of its own shapes, if the head pays.
    """
    if not is_main_process():
        return
    head = recipe.head_dir
    settings = recipe.hub
    decision = decide(head, TargetSpec.of_recipe(recipe).source)
    diagnosis = decision.diagnosis
    check = shlex.join(["eagle3-mla", "check", str(head)])
    if not diagnosis.is_served():
        say(f"No engine is known to serve this head: see `{check}`.")
    elif not (result and result.advice):
        print_serve_commands(diagnosis, ENGINES)
    elif not any(point.pays for point in result.load_curve):
        say(
            _no_gain(result)
            + f" So there are no serve commands. To try it all the same, `{check}` prints them."
        )
    if settings.repo is None:
        if objections := decision.objections(settings):
            warn("\n".join([f"{head} is not fit to ship.", *objections]))
        return
    try:
        push(Upload(head, find_origin(str(head)) or Origin.of(recipe), settings))
    except PushRefused:
        raise
    except UserError as error:
        again = ["eagle3-mla", "push", str(head), settings.repo, *([] if settings.private else ["--public"])]
        again += ["--dry-run"] if settings.dry_run else []
        again += ["--base-model", settings.base_model] if settings.base_model else []
        again += ["--license", settings.license] if settings.license else []
        again += ["--allow-faults"] if settings.allow_faults else []
        again += ["--any-verdict"] if settings.any_verdict else []
        raise UserError(
            f"{error} The head is safe in {head}. To push it again: {shlex.join(again)}"
        ) from error


def _no_gain(result: HeadResult) -> str:
    best = max(result.load_curve, key=lambda point: point.speedup or 0)
    if best.speedup is None:
        return "No speedup could be measured."
    if estimate := best.speedup_range:
        return f"The head is not shown to pay: at best its speedup is estimated at {estimate.as_speedup()}."
    return f"The head does not pay on this machine: at its best shape, the speedup is {best.speedup:.2f}x."
