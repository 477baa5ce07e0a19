"""Capture from the states that were recorded with the answers. The target runs only for what they lack."""

from collections.abc import Callable, Sequence
from functools import cache

from eagle3_mla.data.capture.job import Advance, Backend, Captured, Job
from eagle3_mla.data.recording import Recording
from eagle3_mla.data.samples import Sample


class Recorded:
    appetite = 0

    def __init__(self, job: Job, start_target: Callable[[], Backend]) -> None:
        self.recording = Recording(job.recipe.recording_dir, job.settings, job.checkpoint.config.hidden_size)
        self._target = cache(start_target)

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        lacking = [sample for sample in samples if sample not in self.recording]
        captured = self._target().run(lacking, advance) if lacking else iter(())
        for sample in samples:
            if sample in self.recording:
                advance(len(sample.tokens))
                yield self.recording[sample]
            else:
                yield next(captured)
