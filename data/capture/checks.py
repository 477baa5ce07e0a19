"""The checks between a back end and the store: a wrong capture must not train."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from eagle3_mla.console import say, warn, warn_here
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.perplexity import OutputHead, Plausibility, measure
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.tokens import Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

CHECK = StoredFormat("eagle3-mla capture check", 1, checked=True)
CHECK_FOLDER = "check"
_COUNTS = StoredFormat("eagle3-mla non-finite samples", 1, checked=True)
_EASE = "If the text is just that hard to predict, ease the limit."
_MOST_FAILED = 0.05  # share of the samples that may have non-finite states
_REMEMBERED = 2000  # about this many samples count towards that share, so that a late fault shows too
_LATER_LABELS = 256  # on which the perplexity is measured after the first time


def check_records(store: Path) -> tuple[Path, Path]:
    return CHECK.path(store / CHECK_FOLDER), _COUNTS.path(store / CHECK_FOLDER / "non-finite")


class Inspector:
    """Checks all features for NaNs, and measures the target's perplexity on every shard.

    The store keeps the worst perplexity and the recent share of NaNs, so that a new process knows them too.
    """

    def __init__(self, job: Job, tokens_between: int = 0) -> None:
        """`tokens_between` is for features that come in smaller groups than shards."""
        self._tokens_between = tokens_between
        self.job, self.folder = job, job.recipe.features_dir / CHECK_FOLDER
        self.measured = self._warned = False
        self._unmeasured_tokens = self._uncounted = 0

    @cached_property
    def output_head(self) -> OutputHead:
        return OutputHead(self.job.target.shared_tensors().lm_head, self.job.device)

    def inspect(self, features: list[Features], split: Split, indices: Sequence[int]) -> list[int]:
        """Returns the places in `features` of samples with a non-finite state, and empties their masks."""
        failed = [place for place, item in enumerate(features) if not item.is_finite()]
        self._uncounted += len(features)
        self._unmeasured_tokens += sum(len(item.aux) for item in features)
        is_due = self._unmeasured_tokens >= self._tokens_between
        if failed or is_due or not self.measured:
            self._count(len(failed), f"sample {indices[failed[-1]]} of the {split} split" if failed else "")
        for place in failed:
            features[place] = features[place].left_out()
        if not self.measured:
            self._measure(features)
        elif is_due:
            self._measure_again(features)
        return failed

    def _count(self, failures: int, last: str) -> None:
        folder = check_records(self.folder.parent)[1].parent
        with lock(self.folder.parent, CHECK_FOLDER):
            seen, failed = 0.0, 0.0
            with suppress(UserError, KeyError):  # without a sound record, the count starts again
                record = _COUNTS.read(folder)
                seen, failed = record["seen"], record["failed"]
            kept = min(max(_REMEMBERED - self._uncounted, 0) / max(seen, 1), 1)
            seen, failed, self._uncounted = seen * kept + self._uncounted, failed * kept + failures, 0
            if failures and failed > max(1, _MOST_FAILED * seen):
                raise UserError(
                    f"The target gave NaN or infinite states for {failed:.0f} of {seen:.0f} samples, last "
                    f"for {last}. Check its weights, or set target.dtype=float32."
                )
            _COUNTS.write(folder, {"seen": seen, "failed": failed})

    def recorded(self) -> Plausibility | None:
        """Without a sound record, the next capture measures again."""
        with suppress(UserError, KeyError, TypeError):
            return Plausibility(**CHECK.read(self.folder)["figures"])
        return None

    def recorded_refusal(self) -> str | None:
        """Why the store must not be trained on, if its recorded figures break a limit that stops a run."""
        problem = self._problem(self.recorded())
        if problem and self.job.recipe.capture.implausible == "stop":
            return f"{problem} {_EASE}"
        return None

    def judge(self, result: Plausibility | None, remedy: str) -> None:
        """Print the figures. If they break a limit, stop or warn, as `capture.implausible` says."""
        problem = self._problem(result)
        if problem and self.job.recipe.capture.implausible == "stop":
            raise UserError(f"{problem} {remedy} {_EASE}")
        if problem:
            warn_here(
                f"{problem} A head trained on it is useless. To capture again, pass --overwrite with "
                "capture.implausible=stop."
            )
        elif result:
            say(f"Capture check: {result}.")

    def _problem(self, result: Plausibility | None) -> str | None:
        if result is None or not (limit := self._broken_limit(result)):
            return None
        return (
            f"THE CAPTURE LOOKS WRONG: {result}, which is beyond {limit}. Check the weights, the config, the "
            "chat template and, with a server, its layer ids."
        )

    def _broken_limit(self, result: Plausibility) -> str | None:
        settings = self.job.recipe.capture
        if result.worst > settings.max_perplexity:
            return f"capture.max_perplexity={settings.max_perplexity:g}"
        if result.agreement < settings.min_agreement:
            return f"capture.min_agreement={settings.min_agreement:g}"
        return None

    def _measure(self, features: Sequence[Features]) -> None:
        result = measure(features, self.output_head)
        if result is None:
            return
        self.measured = True
        self._judge_and_record(result)

    def _measure_again(self, features: Sequence[Features]) -> None:
        """On a few labels, so only a clear fault counts."""
        self._unmeasured_tokens = 0
        if self._warned:
            return
        result = measure(features, self.output_head, _LATER_LABELS)
        if result and self._broken_limit(result.at_best()):
            self._judge_and_record(result)

    def _judge_and_record(self, result: Plausibility) -> None:
        self.judge(result, "These states were not kept.")
        self._warned, self._unmeasured_tokens = bool(self._problem(result)), 0
        with lock(self.folder.parent, CHECK_FOLDER):
            before = self.recorded()
            if before is None or result.worst > before.worst:
                CHECK.write(self.folder, {"figures": asdict(result)})


def warn_of_skipped(split: Split, indices: Sequence[int]) -> None:
    if indices:
        listed = ", ".join(map(str, indices[:20])) + ", ..." * (len(indices) > 20)
        warn(
            f"{len(indices)} sample(s) of the {split} split had non-finite states and are skipped: {listed}."
        )
