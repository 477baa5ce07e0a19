"""Running the versions of an operation on the same inputs: do they agree, and how long do they take?"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from eagle3_mla.model.devices import synchronize
from eagle3_mla.model.kernels.choice.operation import PLAIN, TRIAL_ROWS, Case, NotApplicable

_ROUNDS, _CALLS = 3, 3
_HEAD_START_CYCLES = 10_000_000  # about 6 ms
_ROW_ALLOWANCE = 10  # a single row may be this many times further off than a whole tensor


@dataclass(frozen=True)
class Verdict:
    """`crashes` means that the GPU takes no more work from this process."""

    kind: Literal["agrees", "differs", "fails", "crashes", "does not apply"]
    seconds: float = 0.0  # of one call, if it agrees
    detail: str = ""

    @property
    def is_lasting(self) -> bool:
        """A failure may come from a missing compiler or a full device, so it is tried again next time."""
        return self.kind != "fails"


def compare(case: Case, names: Sequence[str], rows: int = TRIAL_ROWS) -> dict[str, Verdict]:
    """The verdicts on the plain version and on the candidates `names`. It stops after one that crashes."""

    def work() -> dict[str, Verdict]:
        if case.device.type == "cuda":
            torch.cuda.set_device(case.device)
        with torch.autograd.set_multithreading_enabled(False):
            return _compare(case, names, rows)

    # The caller may be inside autocast, no_grad or a recomputed block. A new thread is outside all of them.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def relative_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest among the tensors and, with an allowance, among their rows. NaN if any holds a NaN."""
    errors = []
    for one, other in zip(found, wanted, strict=True):
        if one.shape != other.shape:
            raise ValueError(f"a result has the shape {list(one.shape)}, not {list(other.shape)}")
        off, size = (x.float().norm(dim=-1 if x.ndim else None) for x in (one.float() - other.float(), other))
        errors.append(off.norm() / size.norm().clamp(min=1e-20))
        errors.append((off / size.clamp(min=size.mean() + 1e-20)).max() / _ROW_ALLOWANCE)
    return float(torch.stack(errors).max())


def _compare(case: Case, names: Sequence[str], rows: int) -> dict[str, Verdict]:
    run, operation = case.trial(rows), case.operation
    wanted = run(operation.plain)
    tolerance = operation.tolerance[max(min(case.dtype.itemsize, *(x.element_size() for x in wanted)), 2)]
    verdicts = {PLAIN: Verdict("agrees", _seconds(lambda: run(operation.plain), case.device))}

    def judge(name: str) -> Verdict:
        version = operation.version(name)
        error = relative_error(run(version), wanted)
        if not error <= tolerance:
            return Verdict("differs", detail=f"its relative error against the plain version is {error:.1e}")
        return Verdict("agrees", _seconds(lambda: run(version), case.device))

    for name in names:
        try:
            verdicts[name] = judge(name)
        except NotApplicable as reason:
            verdicts[name] = Verdict("does not apply", detail=str(reason))
        except Exception as error:  # compilers and libraries each have errors of their own
            detail = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
            verdicts[name] = Verdict("fails" if _still_works(case.device) else "crashes", detail=detail)
            if verdicts[name].kind == "crashes":
                break
    return verdicts


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    return min(_time_of_calls(work, device) for _ in range(_ROUNDS)) / _CALLS


def _time_of_calls(work: Callable[[], object], device: torch.device) -> float:
    """A GPU's own time. It is kept busy while the calls are queued, as it is in a run."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(_CALLS):
            work()
        return time.perf_counter() - start
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START_CYCLES)
    before.record()
    for _ in range(_CALLS):
        work()
    after.record()
    after.synchronize()
    return before.elapsed_time(after) / 1e3


def _still_works(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True
