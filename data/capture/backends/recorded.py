"""Capture from the states that were recorded with the answers. The target runs only for what they lack."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from eagle3_mla.console import say
from eagle3_mla.data.capture.backends.choice import fetch_tower
from eagle3_mla.data.capture.backends.interface import Backend, FeatureStream, Job, ProgressCallback
from eagle3_mla.data.capture.backends.sharing import with_shared_rows
from eagle3_mla.data.stores.recorded_states import Recording
from eagle3_mla.data.stores.tokens import Sample


class RecordedBackend:
    def __init__(self, job: Job, samples: Iterable[Sample], start_target: Callable[[], Backend]) -> None:
        self.recording = Recording(job.recipe.recording_dir, job.settings, job.target.config.hidden_size)
        found = [sample in self.recording for sample in samples]
        rest = "" if all(found) else " The target is run for the others."
        say(f"Capture: {sum(found):,} of {len(found):,} samples were recorded with their answers.{rest}")
        if job.has_images:
            fetch_tower(job)
        self._start_target = start_target
        self._target = None if all(found) else start_target()
        self.tokens_per_call = self._target.tokens_per_call if self._target else 0

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        recorded = list(map(self.recording.is_valid, samples))
        missing = [sample for sample, is_recorded in zip(samples, recorded, strict=True) if not is_recorded]
        with closing(self._captured(missing, advance)) as captured:
            for sample, is_recorded in zip(samples, recorded, strict=True):
                if is_recorded:
                    advance(len(sample.tokens))
                    yield self.recording[sample]
                else:
                    yield next(captured)

    def _captured(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        if samples:
            self._target = self._target or self._start_target()
            with closing(self._target.run(samples, advance)) as captured:
                yield from with_shared_rows(captured)
