"""A run's state, from another process or node. Nothing is written, and no weights are read."""

import json
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from eagle3_mla.cli.status.launch_record import BEAT_SECONDS, read_failure, read_record
from eagle3_mla.cli.status.reported import ReportedAcceptance, reported_acceptance
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import LaterVersion
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT
from eagle3_mla.output_lock import holder_of, is_held
from eagle3_mla.recipe.run_record import ORIGIN
from eagle3_mla.recipe.schema import RunFolder, RunPaths

State = Literal["running", "stopped", "failed", "finished"]
SILENT_SECONDS = 10 * BEAT_SECONDS  # after this long without a heartbeat, a launch is no longer heard from
# The progress bar that covers each stage. Any other shows only a part of it.
_WHOLE_STAGE = {"regenerate": "Answering", "prepare": "Tokenizing", "capture": "Capture", "train": "Training"}


@dataclass(frozen=True)
class Task:
    """One of the run's progress bars."""

    title: str
    share_done: float | None
    seconds_left: float | None


@dataclass(frozen=True)
class LatestAcceptance:
    step: int
    length: float
    interval: list[float] | None  # 95%
    temperature: float
    is_estimate: bool
    depth: int  # of the chain that was measured


@dataclass(frozen=True)
class RunStatus:
    """The fields are the keys of `status --json`. What is not known is None."""

    state: State
    stage: str | None  # the present one, or else the last that the run was in
    window: int | None  # counted from 1, in a run that captures in windows
    windows: int | None
    step: int | None
    total_steps: int | None
    saved_step: int | None  # from which the run would resume
    seconds_left: float | None  # in this stage
    tasks: list[Task]  # the outermost first
    acceptance: LatestAcceptance | None  # as training measures it, on stored replies
    reported: ReportedAcceptance | None  # of a finished run's head
    error: str | None
    process: str | None  # that holds the run
    started: float | None  # this and the next are Unix times
    last_heard: float | None  # the last heartbeat, or else the last change of the run's files

    def as_json(self) -> dict[str, Any]:
        length = self.acceptance and self.acceptance.length
        return {"format": "eagle3-mla status", "version": 1, **asdict(self), "acceptance_length": length}


def status(run: str | Path) -> RunStatus:
    """Return the state of the run whose `output_dir` is `run`, or else that of its pilot.

    The pilot's is given until the run begins, and while the pilot runs and the run does not.
    """
    paths = RunFolder(Path(run).expanduser())
    try:
        own = paths.answers_file, paths.tokens_dir, paths.head_dir, paths.heartbeat_file, paths.failures_dir
        has_begun = any(map(Path.exists, own))
        if (
            paths.pilot_dir.is_dir()
            and not is_held(paths.run_dir)
            and (is_held(paths.pilot_dir) or not has_begun)
        ):
            return _pilot_status(paths)
        return _status(paths)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or run}: {error.strerror}.") from error


def pilot_result_file(paths: RunPaths) -> Path:
    """Return the file that a pilot writes last."""
    return paths.pilot_dir / "result.json"


def _pilot_status(paths: RunFolder) -> RunStatus:
    """Return the pilot's state. Its parts have steps of their own, so only its tasks show progress."""
    found = replace(_status(RunFolder(paths.pilot_dir)), stage="pilot", step=None, total_steps=None)
    if found.state == "stopped":
        with suppress(FileNotFoundError):
            return replace(found, state="finished", last_heard=pilot_result_file(paths).stat().st_mtime)
    return found


def _status(paths: RunFolder) -> RunStatus:
    # The lock is asked about first. A launch lets go of it last, so all that it wrote is then in place.
    holder = holder_of(paths.run_dir)
    is_running = is_held(paths.run_dir)
    beat = read_record(paths.heartbeat_file)
    is_running = is_running or _beats_on_another_node(beat, holder)
    if not (beat.get("holder") == holder if is_running else beat.get("has_begun")):
        beat = {}  # of an earlier launch, or of one that had changed nothing
    failure = {} if is_running else read_failure(paths)
    stored_stage = _last_stored_stage(paths)
    if not (is_running or beat or failure or stored_stage):
        raise UserError(
            f"{paths.run_dir} holds no run. Name a recipe's output_dir. A launch appears there once it has "
            "opened its target."
        )

    saved = _saved_progress(paths)
    state: State = "running" if is_running else "failed" if failure else "stopped"
    if state == "stopped" and not beat and _is_finished(paths, saved):
        state = "finished"
    record = failure or beat
    # Metrics without a checkpoint may be those of a run that `--overwrite` has just replaced.
    has_metrics = saved or state == "finished" or "total_steps" in record
    metrics = paths.metrics_file.read_bytes() if has_metrics and paths.metrics_file.is_file() else b""
    steps = [_last_line(metrics, "learning_rate").get("step"), saved.get("step")]
    stage = record.get("stage") or stored_stage
    tasks = [_aged(Task(**task), beat["time"]) for task in beat.get("tasks", ())] if is_running else []
    return RunStatus(
        state=state,
        stage=stage,
        window=record.get("window"),
        windows=record.get("windows"),
        step=max(filter(None, steps), default=0 if "total_steps" in record else None),
        total_steps=record.get("total_steps") or saved.get("total_steps"),
        saved_step=saved.get("step"),
        seconds_left=tasks[0].seconds_left
        if tasks and tasks[0].title == _WHOLE_STAGE.get(stage or "")
        else None,
        tasks=tasks,
        acceptance=_acceptance(_last_line(metrics, "acceptance_length")),
        reported=reported_acceptance(paths) if state == "finished" else None,
        error=failure.get("error"),
        process=holder if is_running else None,
        started=beat.get("started"),
        last_heard=record.get("time") or _last_change(paths),
    )


def _beats_on_another_node(beat: Mapping[str, Any], holder: str | None) -> bool:
    """Return whether a launch elsewhere is heard from. On some shared disks, only its node sees its lock."""
    if not holder or beat.get("holder") != holder or holder.endswith(f" on {socket.gethostname()}"):
        return False
    return bool(time.time() - beat["time"] < SILENT_SECONDS)


def _aged(task: Task, written: float) -> Task:
    """Return the task as it is now. A launch that is not heard from has no known time left."""
    age = max(time.time() - written, 0)
    left = None if task.seconds_left is None or age > SILENT_SECONDS else max(task.seconds_left - age, 0)
    return Task(task.title, task.share_done, left)


def _last_stored_stage(paths: RunFolder) -> str | None:
    outputs = {
        "report": paths.report_json.exists() and paths.head_dir.is_dir(),
        "train": paths.checkpoints_dir.is_dir() or paths.metrics_file.exists(),
        "capture": paths.features_dir.is_dir(),
        "prepare": paths.tokens_dir.is_dir(),
        "regenerate": paths.answers_file.parent.is_dir(),
    }
    return next((stage for stage, exists in outputs.items() if exists), None)


def _saved_progress(paths: RunFolder) -> dict[str, Any]:
    """Return the progress of the latest checkpoint that can be read. The run may be deleting some."""
    for folder in sorted(paths.checkpoints_dir.glob("step-*"), reverse=True):
        try:
            return dict(CHECKPOINT.read(folder)["progress"])
        except LaterVersion:
            raise
        except (UserError, KeyError):
            continue
    return {}


def _is_finished(paths: RunFolder, saved: Mapping[str, Any]) -> bool:
    if not paths.head_dir.is_dir():
        return False
    if saved:
        return bool(saved["step"] == saved["total_steps"] and not saved["evaluation_due"])
    return ORIGIN.path(paths.run_dir).exists()  # its checkpoints were deleted afterwards


def _last_line(metrics: bytes, key: str) -> dict[str, Any]:
    """Return the last whole line that has this key, without parsing the others."""
    end = len(metrics)
    while (found := metrics.rfind(f'"{key}":'.encode(), 0, end)) >= 0:
        end = metrics.rfind(b"\n", 0, found) + 1
        with suppress(ValueError):  # a line that is being written, or that a kill cut short
            line = json.loads(metrics[end : metrics.index(b"\n", found)])
            if key in line:
                return dict(line)
    return {}


def _acceptance(line: Mapping[str, Any]) -> LatestAcceptance | None:
    if not line:
        return None
    return LatestAcceptance(
        line["step"],
        line["acceptance_length"],
        line.get("acceptance_interval"),
        line.get("temperature", 0.0),
        line.get("acceptance_is_estimate", True),
        len(line["acceptance_by_position"]),
    )


def _last_change(paths: RunFolder) -> float | None:
    outputs = paths.answers_file, paths.tokens_dir, paths.features_dir, paths.metrics_file
    changed = []
    for path in (*outputs, paths.head_dir, paths.report_json):
        with suppress(FileNotFoundError):
            changed.append(path.stat().st_mtime)
    return max(changed, default=None)
