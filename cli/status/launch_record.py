"""What a launch tells `status`: a heartbeat while it runs, and its failure if it fails.

The heartbeat is deleted when a launch ends by itself. So one that is left over belongs to a launch that was
interrupted or killed.
"""

import json
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import PARTIAL_SUFFIX
from eagle3_mla.console import activity
from eagle3_mla.errors import LimitReached, UserError
from eagle3_mla.launch import Launch
from eagle3_mla.output_lock import holder_of, is_held, output_lock
from eagle3_mla.recipe.schema import RunPaths

BEAT_SECONDS = 3
VERSION = 1
_EXIT_SECONDS = 1  # a killed rank's connections may close this long before its lock is released
_LOST_CONTACT = re.compile(r"gloo/|NCCL|Connection (closed|reset)")  # how a rank learns of another's failure


class LaunchRecord:
    """The stage that this launch is in. Only the first rank locks the run and writes the heartbeat."""

    def __init__(self, paths: RunPaths) -> None:
        self._paths = paths
        self._stage: str | None = None
        self._has_begun = False
        self._beat: dict[str, Any] | None = None  # the heartbeat's constant part, while the run is locked
        self._writing = threading.Lock()

    def enter(self, stage: str) -> None:
        self._stage = stage
        activity.position.clear()
        self._write_heartbeat()

    def begin(self) -> None:
        """Say that the launch was not refused. From here on, the way it ends is the run's state."""
        if self._beat and not self._has_begun:
            shutil.rmtree(self._paths.failures_dir, ignore_errors=True)
        self._has_begun = True
        self._write_heartbeat()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's lock, and keep the heartbeat going."""
        paths = self._paths
        with output_lock(paths.run_dir):
            earlier = read_record(paths.heartbeat_file)
            self._beat = {"holder": holder_of(paths.run_dir), "started": time.time()}
            if not any(paths.run_dir.glob("[!.]*")):  # a refusal has nothing to keep as it was
                self.begin()
            try:
                with self._beating(), self.recording_failure():
                    yield
            except Exception:
                paths.heartbeat_file.unlink(missing_ok=True)
                raise
            finally:
                self._beat = None
                if earlier and not self._has_begun:
                    _write(paths.heartbeat_file, earlier)
            paths.heartbeat_file.unlink(missing_ok=True)

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        """Record an error of the block, on any rank.

        Once the first rank has been killed, the errors of the others are no failure of the run.
        """
        try:
            yield
        except Exception as error:
            paths = self._paths
            rank = Launch.from_environment().rank
            if rank and _LOST_CONTACT.search(str(error)):
                time.sleep(_EXIT_SECONDS)
            if self._has_begun and (is_held(paths.run_dir) or paths.failures_dir.exists()):
                kind = "" if isinstance(error, UserError | LimitReached) else f"{type(error).__name__}: "
                message = f"(rank {rank}) {kind}{error}" if rank else f"{kind}{error}"
                failure = {"stage": self._stage, **activity.position, "error": message}
                _write(paths.failures_dir / f"rank-{rank}.json", failure)
            raise

    @contextmanager
    def _beating(self) -> Iterator[None]:
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(BEAT_SECONDS):
                self._write_heartbeat()

        thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
        thread.start()
        activity.on_move = self._write_heartbeat
        try:
            yield
        finally:
            activity.on_move = None
            ended.set()
            thread.join()

    def _write_heartbeat(self) -> None:
        if self._beat is None:
            return
        with self._writing:
            tasks = [
                {"title": bar.title, "share_done": bar.share_done, "seconds_left": bar.seconds_left()}
                for bar in tuple(activity.bars)
            ]
            now = {"stage": self._stage, "has_begun": self._has_begun, **activity.position, "tasks": tasks}
            _write(self._paths.heartbeat_file, self._beat | now)


def read_record(path: Path) -> dict[str, Any]:
    """Return a heartbeat or a failure. It is empty if there is none that this release can read."""
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and record.get("version") == VERSION:
            return record
    return {}


def read_failure(paths: RunPaths) -> dict[str, Any]:
    """Return the earliest error that is not the mere effect of another rank's, or else an empty record."""
    failures = filter(None, map(read_record, paths.failures_dir.glob("*.json")))
    return min(
        failures, key=lambda each: (bool(_LOST_CONTACT.search(each["error"])), each["time"]), default={}
    )


def _write(path: Path, record: dict[str, Any]) -> None:
    """Replace the file. Neither a busy disk nor a full one may hold the run up, so nothing is flushed."""
    scratch = path.with_name(f"{path.name}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(exist_ok=True)
        scratch.write_text(json.dumps({"version": VERSION, "time": time.time(), **record}), encoding="utf-8")
        scratch.rename(path)
    except OSError:
        with suppress(OSError):
            scratch.unlink()
