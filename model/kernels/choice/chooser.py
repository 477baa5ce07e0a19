"""The choice of kernels in this process.

A case is settled the first time that the run meets it, so always at the run's own widths: in the first
pack, the first layer of a capture, or the eager round that precedes a recorded one.
"""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.console import say, warn, warn_here
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.choice.comparison import Verdict, run_trials
from eagle3_mla.model.kernels.choice.operation import PLAIN, TRITON, Case, Operation, Version
from eagle3_mla.model.kernels.choice.records import cache_verdicts, cached_verdicts, record_choice
from eagle3_mla.recipe.section import KernelSetting


class Chooser:
    """The chooser of kernels.

    `record` is a folder that all ranks of a run see, and that a resumed run finds again.
    """

    def __init__(self, setting: KernelSetting = "auto", record: Path | None = None) -> None:
        self.setting = setting
        self.record = record
        self.versions: dict[tuple[Case, str | None], Any] = {}

    def is_plain_on(self, device: torch.device) -> bool:
        """Return whether the plain versions run.

        The interpreter is only for machines with no GPU: beside one, a few tensors stay on the host.
        """
        if self.setting == "torch" or device.type == "cuda":
            return self.setting == "torch"
        return self.setting == "auto" or device.type == "meta" or torch.cuda.is_available()

    def version(self, case: Case, forced: str | None) -> Any:
        if (case, forced) not in self.versions:
            self.versions[case, forced] = case.operation.version(self.decide(case, forced))
        return self.versions[case, forced]

    def decide(self, case: Case, forced: str | None) -> str:
        """Return the name of the version that is to run."""
        if case.operation.ranked:
            return _first_that_agrees(case)
        candidates = list(case.operation.candidates)
        if not forced and self.setting == "triton" and TRITON in candidates:
            forced = TRITON
        if case.device.type != "cuda" and self.setting == "triton":
            _require_interpreter()
            return forced or PLAIN
        verdicts = self._verdicts(case, [forced] if forced else candidates)
        if forced and verdicts[forced].kind != "agrees":
            raise UserError(
                f"The {forced} kernel for {case} was asked for, but it {verdicts[forced].kind}: "
                f"{verdicts[forced].detail}. Set kernels and train.attention to auto, which skips it."
            )
        for name, verdict in verdicts.items():
            if verdict.kind not in ("agrees", "does not apply"):
                warn(f"The {name} kernel for {case} {verdict.kind}, and is skipped: {verdict.detail}.")
        seconds = {name: verdict.seconds for name, verdict in verdicts.items() if verdict.kind == "agrees"}
        chosen = forced or min(seconds, key=seconds.__getitem__)
        if self.record and not forced:
            chosen, replaced = record_choice(self.record, case, chosen, seconds)
            if replaced:
                warn_here(
                    f"This run chose {replaced} for {case}, which cannot run here. {chosen} takes over."
                )
        say(f"Kernel for {case}: {chosen} ({_timings(seconds)}).{_not_tried(verdicts)}")
        return chosen

    def _verdicts(self, case: Case, names: Sequence[str]) -> dict[str, Verdict]:
        verdicts = cached_verdicts(case)
        if missing := [name for name in (PLAIN, *names) if name not in verdicts]:
            fresh = run_trials(case, missing)
            verdicts |= fresh
            cache_verdicts(case, verdicts)
            for name, verdict in fresh.items():
                if verdict.kind == "crashes":
                    raise UserError(
                        f"The {name} kernel for {case} crashed in its trial ({verdict.detail}). Run the same "
                        "command again, which skips it, or set kernels to torch."
                    )
        return {name: verdicts[name] for name in (PLAIN, *names)}


_current = Chooser()


def choose(
    operation: Operation[Version], like: Tensor, *, forced: str | None = None, **widths: object
) -> Version:
    """Return the version of `operation` for these `widths`, on the device and in the type of `like`.

    `forced` names a candidate that a recipe asks for. Under `torch.compile` the plain version runs, which
    the compiler fuses by itself.
    """
    if torch.compiler.is_compiling() or (
        _current.is_plain_on(like.device) and not (forced or operation.ranked)
    ):
        return operation.plain
    return _current.version(Case(operation, like.device, like.dtype, tuple(widths.items())), forced)


def kernel_setting() -> KernelSetting:
    return _current.setting


def has_chosen(*operations: Operation[Any]) -> bool:
    """Return whether a candidate has replaced the plain version in some case of these operations."""
    chosen = _current.versions.items()
    return any(case.operation in operations and one is not case.operation.plain for (case, _), one in chosen)


def use_kernels(setting: KernelSetting, record: Path | None = None) -> AbstractContextManager[None]:
    """Apply a kernel setting for the length of a command. Outside one the setting is `auto`."""
    if setting == "triton" and not torch.cuda.is_available():
        _require_interpreter()  # before any long work
        say("Kernels: ours, in Triton's interpreter. That is for checking them, and is very slow.")
    return choosing_with(Chooser(setting, record))


@contextmanager
def choosing_with(chooser: Chooser) -> Iterator[None]:
    """Use this chooser inside the block.

    It holds in all threads, since backward passes and readers have threads of their own.
    """
    global _current
    before = _current
    _current = chooser
    try:
        yield
    finally:
        _current = before


def _first_that_agrees(case: Case) -> str:
    for name in case.operation.candidates:
        verdict = run_trials(case, [name])[name]
        if verdict.kind == "agrees":
            return name
        if verdict.kind != "does not apply":
            warn_here(
                f"The {name} kernel for {case} {verdict.kind}: {verdict.detail}. A slower one takes over."
            )
    return PLAIN


def _require_interpreter() -> None:
    if importlib.util.find_spec("triton") is None:
        raise UserError(
            "kernels is triton, but Triton is not installed. Run pip install triton, or use auto."
        )
    from triton import knobs

    if not knobs.runtime.interpret:
        raise UserError(
            "kernels is triton, which needs a GPU. To check the kernels on a CPU, very slowly, set "
            "TRITON_INTERPRET=1. Otherwise use auto."
        )


def _not_tried(verdicts: Mapping[str, Verdict]) -> str:
    reasons = (
        f" Not {name}: {one.detail}." for name, one in verdicts.items() if one.kind == "does not apply"
    )
    return "".join(reasons)


def _timings(seconds: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {1e3 * time:.3g} ms" for name, time in sorted(seconds.items(), key=lambda x: x[1])
    )
