"""A run's status on a terminal."""

import time
from collections.abc import Iterator
from pathlib import Path

from eagle3_mla.acceptance import describe_temperature
from eagle3_mla.cli.status.reported import ReportedAcceptance
from eagle3_mla.cli.status.run_status import SILENT_SECONDS, RunStatus, Task
from eagle3_mla.console import human_duration, human_time, say


def print_status(run: Path, found: RunStatus) -> None:
    subject = f"The pilot in {run}" if found.stage == "pilot" else run
    say(f"{subject}: {found.state}" + (f" ({found.process})" if found.process else ""))
    for label, value in _rows(found):
        say(f"  {label + ':':<12}{value}")
    if found.state == "stopped":
        say("Run its command again to go on.")


def _rows(found: RunStatus) -> Iterator[tuple[str, str]]:
    if found.stage and found.state != "finished":
        window = f", window {found.window:,} of {found.windows:,}" if found.window else ""
        yield "Stage", found.stage + window
    if found.step is not None and found.total_steps:
        saved = f"saved at {found.saved_step:,}" if found.saved_step else "none saved"
        unsaved = "" if found.state == "finished" else f", {saved}"
        yield "Step", f"{found.step:,} of {found.total_steps:,}{unsaved}"
    if found.tasks:
        yield "Now", "; ".join(map(_describe, found.tasks))
    if found.state == "running":
        yield "Time left", _time_left(found)
    if latest := found.acceptance:
        interval = " ({:.2f} to {:.2f})".format(*latest.interval) if latest.interval else ""
        estimated = ", estimated" if latest.is_estimate else ""
        sampling = describe_temperature(latest.temperature)
        length = f"{latest.length:.2f}{interval} for a chain of {latest.depth}"
        yield "Acceptance", f"{length} at step {latest.step:,}, {sampling}{estimated}"
    if found.reported:
        yield from _reported_rows(found.reported)
    if found.last_heard:
        age = max(time.time() - found.last_heard, 0)
        if found.state != "running" or age > SILENT_SECONDS:
            yield "Last heard", f"{human_time(found.last_heard)}, {human_duration(age)} ago"
    if found.error:
        yield "Error", found.error


def _reported_rows(found: ReportedAcceptance) -> Iterator[tuple[str, str]]:
    if found.is_decoded:
        interval = " ({:.2f} to {:.2f})".format(*found.interval) if found.interval else ""
        sampling = describe_temperature(found.temperature)
        yield "Decoded", f"{found.length:.2f}{interval} for a {found.shape}, {sampling}"
    if found.foreign_sources:
        yield "Warning", "Stored replies are not the target's own, so decoding may give far less."
    if found.advice:
        yield "Advice", found.advice


def _describe(task: Task) -> str:
    return task.title if task.share_done is None else f"{task.title} {task.share_done:.0%}"


def _time_left(found: RunStatus) -> str:
    if found.seconds_left is not None:
        return f"{human_duration(found.seconds_left)} in this stage"
    for task in found.tasks:
        if task.seconds_left:
            return f"{human_duration(task.seconds_left)} for {task.title.lower()}; the rest is not known yet"
    return "not known yet"
