"""A diagnosis in the terminal and as JSON."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from eagle3_mla.console import printable, say, show
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.check.diagnosis import Diagnosis
from eagle3_mla.serving_eval.check.misreadings import measured_depth
from eagle3_mla.serving_eval.engines.commands import PARALLELISM, serve_commands
from eagle3_mla.serving_eval.engines.findings import EXPORT, Effect, Finding, describe_effects, verdict
from eagle3_mla.serving_eval.engines.rules import RULES
from eagle3_mla.serving_eval.speculation.image_input import describe_input

_SEVERITIES = ("Fault", "Limit of the target", "Limit of the format", "Note")


def faults(diagnosis: Diagnosis, engines: Sequence[str]) -> list[Finding]:
    return [finding for finding in diagnosis.findings if finding.is_fault(engines)]


def repair_command(diagnosis: Diagnosis, engines: Sequence[str]) -> str | None:
    """Return the `export` command that repairs the faults, or None if an export can repair none."""
    repairable = [
        one for one in faults(diagnosis, engines) if one.fix.startswith(EXPORT) or one.export_options
    ]
    options = [option for finding in repairable for option in finding.export_options]
    options += [] if "--engine" in options else diagnosis.export_options
    folder = Path(diagnosis.head).absolute().parent
    if folder == RunFolder(folder.parent).exports_dir:  # the default --out would be the head itself
        options += ["--out", f"{Path(diagnosis.head)}-repaired"]
    command = ["eagle3-mla", "export", diagnosis.head, "--target", diagnosis.target, *options]
    return shlex.join(command) if repairable else None


def print_diagnosis(diagnosis: Diagnosis, engines: Sequence[str]) -> None:
    say(f"Head {diagnosis.head}, target {diagnosis.target}")
    for finding in sorted(
        diagnosis.findings, key=lambda finding: _SEVERITIES.index(_severity(finding, engines))
    ):
        severity = _severity(finding, engines)
        effects = describe_effects(finding.effects)
        say("")
        say(f"{severity}: {printable(finding.problem)}")
        for line in filter(None, (effects, finding.fix)):
            say(f"  {line}")
    depth = measured_depth(diagnosis.config)
    if diagnosis.fits:
        say(f"\nA greedy chain of {depth} on {diagnosis.measured_on}:")
        show(_fit_table(diagnosis))
    if len(diagnosis.fits) > 1:
        say(f"Each row after the first changes one setting of the config. {_fit_conclusion(diagnosis)}")
    say(f"\nLengths: {diagnosis.trained_lengths}")
    if diagnosis.image_training:
        say(f"\nImages: {printable(diagnosis.image_training)}")
    for image_input, fit in diagnosis.image_fits.items():
        given = describe_input(diagnosis.config, image_input)
        length = f"acceptance length {fit.length:.2f} for a chain of {depth}"
        say(f"  On {len(fit.rounds)} samples with images, given {given}: {length}")
    for reason in diagnosis.skipped:
        say(f"\n{reason}")

    say("")
    found = faults(diagnosis, engines)
    for engine in engines:
        say(f"{engine + ':':<14}{_describe_verdict(diagnosis, engine)}")
    if found:
        say(f"\n{len(found)} fault{'s' if len(found) > 1 else ''}.")
        if command := repair_command(diagnosis, engines):
            say(f"To export it again, run this, and check the result:\n{command}")
        return
    say(f"\n{_describe_faultless(diagnosis, engines)}")
    print_serve_commands(diagnosis, engines)


def _describe_faultless(diagnosis: Diagnosis, engines: Sequence[str]) -> str:
    """Return the conclusion on a head without faults. A limit may still keep it from an engine."""
    stopped = [engine for engine in engines if verdict(diagnosis.findings, engine) >= Effect.MISREADS]
    if not stopped:
        return "The head is valid."
    limits = [finding for finding in diagnosis.findings if finding.effect(engines) >= Effect.MISREADS]
    owners = sorted({"the target" if limit.is_target_limit else "its format" for limit in limits})
    return (
        f"The head itself has no fault. It does not work in {' or '.join(stopped)} because of the limits of "
        f"{' and '.join(owners)}, which are listed above."
    )


def print_serve_commands(diagnosis: Diagnosis, engines: Sequence[str]) -> None:
    """Print the command of each engine that is not known to refuse or misread the head."""
    commands = serve_commands(diagnosis.target, diagnosis.head, launch=diagnosis.launch)
    for engine, command in commands.items():
        effect = verdict(diagnosis.findings, engine)
        if engine in engines and effect < Effect.MISREADS:
            doubt = " (not known to work)" if effect else ""
            say(f"\n{engine}{doubt}:\n{command}")
        elif engine in engines and (options := _export_for(diagnosis, engine)):
            export = ["eagle3-mla", "export", diagnosis.head, "--target", diagnosis.target, *options]
            say(f"\n{engine} needs a folder of its own, which this writes:\n{shlex.join(export)}")
    if any(verdict(diagnosis.findings, engine) < Effect.MISREADS for engine in commands.keys() & engines):
        say(f"\n{PARALLELISM}")


def _export_for(diagnosis: Diagnosis, engine: str) -> tuple[str, ...]:
    """Return the options of an export that `engine` reads, if the spelling is all that stops it."""
    against = [finding for finding in diagnosis.findings if finding.effect([engine]) >= Effect.MISREADS]
    return (
        against[0].export_options
        if all(one.is_format_limit and one.export_options for one in against)
        else ()
    )


def diagnosis_json(diagnosis: Diagnosis, engines: Sequence[str]) -> dict[str, Any]:
    return {
        "sound": not faults(diagnosis, engines),
        "verdicts": {engine: verdict(diagnosis.findings, engine).name.lower() for engine in engines},
        "findings": [
            {
                "kind": _severity(finding, engines).split()[0].lower(),
                "problem": finding.problem,
                "effects": {engine: effect.name.lower() for engine, effect in finding.effects.items()},
                "fix": finding.fix,
            }
            for finding in diagnosis.findings
        ],
        "repair": repair_command(diagnosis, engines),
        "acceptance_by_reading": {fit.reading.name: fit.length for fit in diagnosis.fits},
        "skipped": diagnosis.skipped,
        "images": _images_json(diagnosis) if diagnosis.image_training else None,
        "lengths": diagnosis.config.lengths and diagnosis.config.lengths.to_json(),
    }


def _images_json(diagnosis: Diagnosis) -> dict[str, Any]:
    config = diagnosis.config
    return {
        "training": config.images and config.images.to_json(),
        "input_by_engine": dict(kind_of(config).image_inputs),
        "acceptance_by_input": {name: fit.length for name, fit in diagnosis.image_fits.items()},
    }


def _severity(finding: Finding, engines: Sequence[str]) -> str:
    reasons = finding.is_fault(engines), finding.is_target_limit, finding.is_format_limit, True
    return _SEVERITIES[reasons.index(True)]


def _describe_verdict(diagnosis: Diagnosis, engine: str) -> str:
    effect = verdict(diagnosis.findings, engine)
    if effect == Effect.SERVES:
        return f"{effect} ({RULES[diagnosis.config.kind].evidence(engine)})"
    own = verdict([finding for finding in diagnosis.findings if not finding.is_target_limit], engine)
    return f"{effect} beside this target" if effect > own else str(effect)


def _fit_conclusion(diagnosis: Diagnosis) -> str:
    own, *others = diagnosis.fits
    if any(fit.beats(own) for fit in others):
        return "A change fits better, so the config does not describe how the head was trained."
    if any(fit.leads(own) for fit in others):
        return "A change is ahead, but these samples are too few to tell whether it is better."
    return "No change is clearly better."


def _fit_table(diagnosis: Diagnosis) -> Table:
    table = Table("Settings", "Acceptance length", box=box.ROUNDED)
    own = diagnosis.fits[0]
    for fit in diagnosis.fits:
        remark = "  fits better" if fit.beats(own) else "  may be chance" if fit.leads(own) else ""
        table.add_row(Text(fit.reading.name), f"{fit.length:.2f}{remark}")
    return table
