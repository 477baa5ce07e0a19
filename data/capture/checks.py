"""The checks between a back end and the store: a wrong capture must not train."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from eagle3_mla.console import say, warn
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.perplexity import Plausibility, measure
from eagle3_mla.data.stores.features import Features
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

CHECK = StoredFormat("eagle3-mla capture check", 1)
CHECK_FOLDER = "check"
_EASE = "If the text is just that hard to predict, ease the limit."
_MOST_FAILED = 0.05  # share of the samples that may have non-finite states


class Inspector:
    """Checks all features for NaNs, and measures the target's perplexity on the first that it sees.

    The store keeps the worst perplexity that any process has measured.
    """

    def __init__(self, job: Job) -> None:
        self.job, self.folder = job, job.recipe.features_dir / CHECK_FOLDER
        self.seen = self.failed = 0
        self.measured = False

    def inspect(self, features: list[Features], split: Split, indices: Sequence[int]) -> list[int]:
        """Returns the places in `features` of samples with a non-finite state, and empties their masks."""
        failed = [place for place, item in enumerate(features) if not _is_finite(item)]
        self.seen, self.failed = self.seen + len(features), self.failed + len(failed)
        if failed and self.failed > max(1, _MOST_FAILED * self.seen):
            raise UserError(
                f"The target gave NaN or infinite states for {self.failed} of {self.seen} samples, last for "
                f"sample {indices[failed[-1]]} of the {split} split. Check its weights, or set "
                "target.dtype=float32."
            )
        for place in failed:
            item = features[place]
            unsupervised = Sample(item.sample.tokens, np.zeros_like(item.sample.mask))
            features[place] = Features(unsupervised, item.aux.new_zeros(item.aux.shape), item.final[:0])
        if not self.measured:
            self._measure(features)
        return failed

    def recorded(self) -> Plausibility | None:
        if not CHECK.path(self.folder).exists():
            return None
        return Plausibility(**CHECK.read(self.folder)["figures"])

    def recorded_refusal(self) -> str | None:
        """Why the store must not be trained on, if its recorded figures break a limit that stops a run."""
        problem = self._problem(self.recorded())
        if problem and self.job.recipe.capture.implausible == "stop":
            return f"{problem} Pass --overwrite to capture again. {_EASE}"
        return None

    def judge(self, result: Plausibility | None, remedy: str) -> None:
        """Print the figures. If they break a limit, stop or warn, as `capture.implausible` says."""
        problem = self._problem(result)
        if problem and self.job.recipe.capture.implausible == "stop":
            raise UserError(f"{problem} {remedy} {_EASE}")
        if problem:
            warn(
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
        result = measure(features, self.job.target.shared_tensors().lm_head, self.job.device)
        if result is None:
            return
        self.measured = True
        self.judge(result, "These states were not kept.")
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


def _is_finite(item: Features) -> bool:
    """A NaN or an infinity shows in the extremes, which cost less than `isfinite` on every value."""
    extremes = (end for states in (item.aux, item.final) if len(states) for end in states.aminmax())
    return all(end.isfinite() for end in extremes)
