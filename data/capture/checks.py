"""The checks between a back end and the store: a wrong capture must not train."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

from eagle3_mla.console import progress, say, warn, warn_here
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.perplexity import (
    MAX_TEXT_PERPLEXITY,
    OutputHead,
    Plausibility,
    measure,
    perplexity_limit,
)
from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.chat.reference_text import reference_sample
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

CHECK = StoredFormat("eagle3-mla capture check", 1, checked=True)
CHECK_FOLDER = "check"
_COUNTS = StoredFormat("eagle3-mla non-finite samples", 1, checked=True)
_RELAX_ADVICE = "If the capture is right all the same, ease that limit."
_TOY_SIZE = 4_000_000  # layers times the square of the width: about 50 million parameters
_MAX_FAILED = 0.05  # share of the samples that may have non-finite states
_RECENT_SAMPLES = 2000  # about this many samples count towards that share, so that a late fault shows too
_LATER_LABELS = 256  # after the first time, the perplexity is measured on this many labels


def check_records(store: Path) -> tuple[Path, Path]:
    return CHECK.path(store / CHECK_FOLDER), _COUNTS.path(store / CHECK_FOLDER / "non-finite")


def recorded_figures(store: Path) -> Plausibility | None:
    """Return the worst figures that a capture has measured, or None if their record is damaged or absent."""
    with suppress(UserError, KeyError, TypeError):
        return Plausibility(**CHECK.read(store / CHECK_FOLDER)["figures"])
    return None


class Inspector:
    """The capture check, which scans all features for NaNs and measures the perplexity on every shard.

    The store keeps the worst perplexity and the recent share of NaNs, so that a new process knows them too.
    A high perplexity is excused if the same back end predicts a built-in text well.
    """

    def __init__(self, job: Job, tokens_between: int = 0) -> None:
        """Measure at most every `tokens_between` tokens, for groups that are smaller than shards."""
        self._tokens_between = tokens_between
        self.job = job
        self.folder = job.recipe.features_dir / CHECK_FOLDER
        self.measured = False
        self._warned = False
        self._unmeasured_tokens = 0
        self._uncounted = 0
        config = job.target.config
        self._is_toy = config.layers * config.hidden_size**2 < _TOY_SIZE
        self._limit = perplexity_limit(job.recipe.capture, self._is_toy)
        self._reference: float | None = None  # the perplexity of the built-in text
        self._wants_reference = self._limit < MAX_TEXT_PERPLEXITY  # above that, it could excuse nothing
        self._on_demand: weakref.ref[Backend] | None = None

    @cached_property
    def output_head(self) -> OutputHead:
        return OutputHead(self.job.target.shared_tensors().lm_head, self.job.device)

    def begin_call(self, backend: Backend) -> list[Sample]:
        """Return the samples to capture ahead of the caller's, whose features go to `score_reference`.

        A back end that works a shard at a time is asked for the built-in text only if a check fails. Any
        other is busy by then, and a streamed one would read all weights again, so it gets the text now.
        """
        self._on_demand = None if backend.tokens_per_call else weakref.ref(backend)  # it may leave the device
        if self._on_demand or not self._wants_reference:
            return []
        if not self.job.recipe.capture.uses_server and (known := self._recorded_own_reference()):
            self._reference = known
            self._wants_reference = False
        return self._unscored_reference()

    def score_reference(self, features: Features) -> None:
        result = measure([features], self.output_head)
        self._reference = result.perplexity if result else None

    def _unscored_reference(self) -> list[Sample]:
        """Return the built-in text at most once."""
        sample = reference_sample(load_encoder(self.job.recipe)) if self._wants_reference else None
        self._wants_reference = False
        return [sample] if sample else []

    def _recorded_own_reference(self) -> float | None:
        """Return what our own runtime scored for this store. A server may since have been started anew."""
        with suppress(UserError, KeyError):
            return CHECK.read(self.folder)["own_reference"]
        return None

    def inspect(self, features: list[Features], split: Split, indices: Sequence[int]) -> list[int]:
        """Return the indices in `features` of samples with a non-finite state, and empty their masks."""
        failed = [index for index, item in enumerate(features) if not item.is_finite()]
        self._uncounted += len(features)
        self._unmeasured_tokens += sum(len(item.aux) for item in features)
        is_due = self._unmeasured_tokens >= self._tokens_between
        if failed or is_due or not self.measured:
            self._count(len(failed), f"sample {indices[failed[-1]]} of the {split} split" if failed else "")
        for index in failed:
            features[index] = features[index].as_skipped()
        if not self.measured:
            self._measure(features)
        elif is_due:
            self._measure_again(features)
        return failed

    def _count(self, failures: int, last: str) -> None:
        folder = check_records(self.folder.parent)[1].parent
        with lock(self.folder.parent, CHECK_FOLDER):
            seen = 0.0
            failed = 0.0
            with suppress(UserError, KeyError):  # without a valid record, the count starts again
                record = _COUNTS.read(folder)
                seen = record["seen"]
                failed = record["failed"]
            kept = min(max(_RECENT_SAMPLES - self._uncounted, 0) / max(seen, 1), 1)
            seen = seen * kept + self._uncounted
            failed = failed * kept + failures
            self._uncounted = 0
            if failures and failed > max(1, _MAX_FAILED * seen):
                raise UserError(
                    f"The target gave NaN or infinite states for {failed:.0f} of {seen:.0f} samples, last "
                    f"for {last}. Check its weights, or set target.dtype=float32."
                )
            _COUNTS.write(folder, {"seen": seen, "failed": failed})

    def recorded(self) -> Plausibility | None:
        figures = recorded_figures(self.folder.parent)
        return figures and replace(figures, toy_target=self._is_toy)

    def restore_record(self, store: FeatureStore) -> None:
        """Measure the stored shards again if their record is lost, and refuse them if they are wrong.

        The back end that gave them is gone, so the built-in text excuses nothing here.
        """
        if self.recorded() or not store.shards:
            return
        with lock(store.folder, CHECK_FOLDER):
            if not self.recorded() and (found := list(self._stored_figures(store))):
                first, *later = found
                self._record([first, *(each for each in later if self._problem(each.optimistic()))], None)
        if refusal := self.recorded_refusal():
            raise UserError(f"{refusal} Otherwise pass --overwrite to capture again.")

    def _stored_figures(self, store: FeatureStore) -> Iterator[Plausibility]:
        say(f"The record in {self.folder} is damaged or gone, so the stored features are checked again.")
        measure_shard = measure
        with progress("Capture check", len(store.shards), "shards") as bar:
            for shard in store.shards:
                stored = StoredFeatures(store, shard.keys)
                features = []
                with suppress(UserError):  # a damaged shard is captured, and so checked, again
                    features = [stored[index] for index in range(len(stored))]
                if result := measure_shard(features, self.output_head):
                    yield replace(result, toy_target=self._is_toy)
                    measure_shard = partial(measure, labels=_LATER_LABELS)
                bar.advance()

    def recorded_refusal(self) -> str | None:
        """Return why the store must not be trained on, if its recorded figures exceed a fatal limit."""
        problem = self._problem(self.recorded())
        if problem and self.job.recipe.capture.implausible == "stop":
            return f"{problem} {_RELAX_ADVICE}"
        return None

    def enforce_limits(self, result: Plausibility | None, remedy: str) -> None:
        """Print the figures. If they break a limit, stop or warn, as `capture.implausible` says."""
        problem = self._problem(result)
        if problem and self.job.recipe.capture.implausible == "stop":
            raise UserError(f"{problem} {remedy} {_RELAX_ADVICE}")
        if problem:
            warn_here(
                f"{problem} A head trained on it is marked as unfit to ship. To capture again, pass "
                "--overwrite with capture.implausible=stop."
            )
        elif result and math.isinf(self._limit):
            say(
                f"Capture check: {result}. A target this small cannot be expected to predict text, so that "
                "is not judged unless capture.max_perplexity is set."
            )
        elif result:
            hard = (
                ", so the data is merely hard for it. If another model wrote the replies, data.regenerate "
                "replaces them with the target's own"
            )
            say(f"Capture check: {result}{hard if result.worst > self._limit else ''}.")

    def _problem(self, result: Plausibility | None) -> str | None:
        if result is None or not (limit := result.exceeded_limit(self.job.recipe.capture)):
            return None
        advice = "Check the weights, the config, the chat template and, with a server, its layer ids."
        if result.worst > self._limit and result.passes_reference(self._limit):
            advice = (
                "The target reads that short text well, so check its RoPE and other settings for long "
                "contexts, and whether the data has this target's token ids."
            )
        return f"THE CAPTURE LOOKS WRONG: {result}. That is beyond {limit}. {advice}"

    def _measure(self, features: Sequence[Features]) -> None:
        result = measure(features, self.output_head)
        if result is None:
            return
        self.measured = True
        self._enforce_and_record(self._with_reference(result))

    def _measure_again(self, features: Sequence[Features]) -> None:
        """Measure a later group on a few labels, so that only a clear fault counts."""
        self._unmeasured_tokens = 0
        if self._warned:
            return
        result = measure(features, self.output_head, _LATER_LABELS)
        if result is None or not self._problem(replace(result.optimistic(), toy_target=self._is_toy)):
            return
        # So few labels may have no near position, or only easy ones.
        nears = [each.near_perplexity for each in (result, self.recorded()) if each and each.near_perplexity]
        result = replace(self._with_reference(result), near_perplexity=max(nears, default=None))
        if self._problem(result.optimistic()):
            self._enforce_and_record(result)

    def _with_reference(self, result: Plausibility) -> Plausibility:
        backend = self._on_demand() if self._on_demand else None
        if backend and result.worst > self._limit and (samples := self._unscored_reference()):
            (features,) = backend.run(samples, lambda tokens: None)
            self.score_reference(features)
        return replace(result, reference_perplexity=self._reference, toy_target=self._is_toy)

    def _enforce_and_record(self, result: Plausibility) -> None:
        self.enforce_limits(result, "These states were not kept.")
        self._warned = bool(self._problem(result))
        self._unmeasured_tokens = 0
        is_own = not (self._on_demand or self.job.recipe.capture.uses_server)
        with lock(self.folder.parent, CHECK_FOLDER):
            known = [figures for figures in (self.recorded(), result) if figures]
            self._record(known, self._reference if is_own else self._recorded_own_reference())

    def _record(self, known: Sequence[Plausibility], own_reference: float | None) -> None:
        """Write the worst of these figures. Call it with the check's lock held."""
        worst = max(known, key=lambda figures: (bool(self._problem(figures)), figures.worst))
        CHECK.write(self.folder, {"figures": asdict(worst), "own_reference": own_reference})


def warn_of_skipped(split: Split, indices: Sequence[int]) -> None:
    if indices:
        listed = ", ".join(map(str, indices[:20])) + (", ..." if len(indices) > 20 else "")
        warn(
            f"{len(indices)} sample(s) of the {split} split had non-finite states and are skipped: {listed}."
        )
