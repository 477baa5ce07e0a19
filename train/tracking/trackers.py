"""Where metrics go: `metrics.jsonl` and `curves.png` always, wandb and TensorBoard if the recipe asks."""

import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from accelerate.tracking import TensorBoardTracker, WandBTracker

from eagle3_mla.console import is_main_process, warn
from eagle3_mla.errors import install_hint
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import public_settings, publishable
from eagle3_mla.train.checkpoints.store import RunState
from eagle3_mla.train.tracking.curves import draw_curves
from eagle3_mla.train.tracking.metrics_file import Line, append_line, read_lines, rewind

_REDRAW_SECONDS = 300
_MAX_FAILURES = 3  # after this many in a row, a tracker gets no more lines
_SENT_TO_WANDB = ("seed", "target", "draft", "train")
# The console, the command line, the checkout and the host name may hold users' text, paths and addresses.
_PRIVATE_WANDB = {
    "console": "off",
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "disable_code": True,
    "host": "withheld",
    "quiet": True,
}


class Sink(Protocol):
    def log(self, line: Line) -> None: ...

    def finish(self, completed: bool) -> None: ...


class Tracking:
    """The trackers of a run, on the first rank. A tracker's failure is a warning, and training goes on."""

    def __init__(self, recipe: Recipe, progress: RunState) -> None:
        settings = recipe.train.tracking
        wanted: dict[str, Callable[[Recipe, RunState], Sink]] = {
            "metrics.jsonl": _File,
            "curves.png": _Curves,
        }
        wanted |= {"wandb": _Wandb} if settings.wandb else {}
        wanted |= {"tensorboard": _TensorBoard} if settings.tensorboard else {}
        self._sinks: dict[str, Sink] = {}
        self._failures = dict.fromkeys(wanted, 0)
        for name, open_sink in wanted.items() if is_main_process() else ():
            with self._guard(name):
                self._sinks[name] = open_sink(recipe, progress)

    def log(self, line: Line) -> None:
        for name, sink in self._sinks.items():
            if self._failures[name] < _MAX_FAILURES or isinstance(sink, _File):
                with self._guard(name):
                    sink.log(line)

    def __enter__(self) -> "Tracking":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for name, sink in self._sinks.items():
            with self._guard(name):
                sink.finish(completed=error_type is None)

    @contextmanager
    def _guard(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failures[name]:
                warn(f"Tracking to {name} failed, and training goes on: {error}")
            self._failures[name] += 1
        else:
            self._failures[name] = 0


class _File:
    def __init__(self, recipe: Recipe, progress: RunState) -> None:
        self._path = recipe.metrics_file
        rewind(self._path, progress)

    def log(self, line: Line) -> None:
        append_line(self._path, line)

    def finish(self, completed: bool) -> None:
        return None


class _Curves:
    def __init__(self, recipe: Recipe, progress: RunState) -> None:
        self._recipe = recipe
        self._drawn = time.monotonic()

    def log(self, line: Line) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self.finish(completed=False)

    def finish(self, completed: bool) -> None:
        self._drawn = time.monotonic()
        draw_curves(list(read_lines(self._recipe.metrics_file)), self._recipe.curves_file)


class _Wandb:
    def __init__(self, recipe: Recipe, progress: RunState) -> None:
        _require("wandb")
        settings = recipe.train.tracking
        folder = recipe.run_dir
        # An offline run cannot ask the server where it was. `wandb sync` joins its parts by their id.
        options: dict[str, Any] = {"mode": "offline"} if settings.wandb_offline else {"resume": "allow"}
        if settings.wandb_offline:
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        published = publishable(public_settings(recipe))
        self._tracker = WandBTracker(
            settings.wandb_project,
            id=progress.run_id,
            entity=settings.wandb_entity,
            name=settings.wandb_name or folder.resolve().name,
            dir=str(folder),
            config={name: published[name] for name in _SENT_TO_WANDB},
            settings=_PRIVATE_WANDB,
            **options,
        )
        self._tracker.start()
        # After a kill a run repeats steps, which wandb's own step counter would drop. So ours is the x axis.
        self._tracker.tracker.define_metric("*", step_metric="step")

    def log(self, line: Line) -> None:
        if by_source := line.get("acceptance_by_source"):  # sources are named after the user's files
            numbered = {f"source {number}": value for number, value in enumerate(by_source.values(), 1)}
            line = line | {"acceptance_by_source": numbered}
        self._tracker.log(_scalars(line))

    def finish(self, completed: bool) -> None:
        self._tracker.tracker.finish(exit_code=0 if completed else 1)


class _TensorBoard:
    def __init__(self, recipe: Recipe, progress: RunState) -> None:
        _require("tensorboard")
        self._tracker = TensorBoardTracker(
            progress.run_id, recipe.tensorboard_dir, purge_step=progress.step + 1
        )
        self._tracker.start()

    def log(self, line: Line) -> None:
        scalars = _scalars(line)
        self._tracker.log(scalars, step=scalars.pop("step"))

    def finish(self, completed: bool) -> None:
        self._tracker.finish()


def _require(extra: str) -> None:
    if importlib.util.find_spec(extra) is None:
        raise ModuleNotFoundError(f"it is not installed. {install_hint(extra)}")


def _scalars(line: Line) -> dict[str, float]:
    """Flatten a line: a list becomes `name/1`, `name/2` and so on, and a mapping `name/key`."""
    scalars: dict[str, float] = {}
    for name, value in line.items():
        if isinstance(value, list):
            scalars |= _scalars({f"{name}/{number}": item for number, item in enumerate(value, 1)})
        elif isinstance(value, dict):
            scalars |= {f"{name}/{key}": item for key, item in value.items()}
        elif isinstance(value, int | float) and name != "version":
            scalars[name] = value
    return scalars
