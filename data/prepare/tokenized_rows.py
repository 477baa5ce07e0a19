"""The tokenized rows, which wait in a scratch file until all are known and can be split."""

import json
import os
from array import array
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
from xxhash import xxh3_64

from eagle3_mla.console import progress
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.grouping import ExchangeTable, Grouper, Numbers
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.prepare.workers import RowResult, TokenizedRow, tokenize
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.records import Record
from eagle3_mla.data.stores.tokens import UNNAMED, Sample
from eagle3_mla.model.vision.image import Image

UNDECIDED = -1  # in place of whether a row is held out
_MAX_MODELS = 50  # some data names another in every row
_OTHER_MODELS = "(others)"
_BYTES_PER_TOKEN = 5  # an int32 and its mask


@dataclass(frozen=True)
class RowOutcome:
    """What the report needs to know of a row. A dropped one has a `reason`."""

    location: str
    reason: str = ""
    detail: str = ""
    shape: str = ""
    unread: Sequence[str] = ()
    notes: dict[str, int] = field(default_factory=dict)
    cut: bool = False
    lengths: Sequence[int] = ()  # of its samples
    turns: Sequence[int] = ()  # this and the next are its fingerprint's
    given_id: int | None = None


class TokenizedRows:
    """All rows of `mix`, or of the file in which it was `answered`, as tokens. Only numbers stay in memory.

    *Records* are numbered as they were read, and *rows* are the records that could be tokenized.
    """

    def __init__(
        self, scratch: IO[bytes], run: RunInputs, mix: Mix, answered: SourceFiles | None, images: ImageReader
    ) -> None:
        self.run = run
        self.images = images
        self.grouper = Grouper(run.recipe.data.split_turns)
        self.exchanges = ExchangeTable() if answered else self.grouper.exchanges  # the supervised ones
        self.record_numbers = array("q")  # this and the following are by row
        self.sources = array("i")
        self.ranks = array("q")
        self.held_out = array("b")
        self.contents = array("Q")  # equal for exact copies
        self.modes = array("i")  # this and the next two are indices into the names below, or else UNNAMED
        self.models = array("i")
        self.temperatures = array("i")
        self.mode_names: list[str] = []
        self.model_names: list[str] = []
        self.temperature_names: list[str] = []
        self._first_samples = array("q")
        self._sample_counts = array("i")
        self.row_of_sample = array("q")  # this and the following are by sample
        self.lengths = array("i")
        self._sample_offsets = array("q")
        self._image_offsets: dict[int, int] = {}  # by sample, if it has images
        self._outcome_offsets = array("q")  # by record
        self._scratch = scratch
        self._mix = mix
        self._answered = answered
        total = len(mix) + (run.recipe.data.regenerate.self_prompts if answered else 0)
        with closing(self._tokenize(self._records(), total)) as results:
            for location, result in results:
                if isinstance(result, TokenizedRow):
                    self._add_row(result)
                self._outcome_offsets.append(self._write_outcome(location, result))

    def __len__(self) -> int:
        return len(self.sources)

    def records(self, rows: Iterable[int]) -> Iterator[Record]:
        """Read these rows again. They must be in ascending order."""
        records = enumerate(self._records())
        for row in rows:
            yield next(record for number, record in records if number == self.record_numbers[row])

    def exclude_replies(self, repeats: Iterable[tuple[int, Sequence[int]]], count: int) -> None:
        """Tokenize `count` rows again, each without the given replies. It iterates more than once."""
        if not count:
            return
        pairs = zip(self.records(row for row, _ in repeats), repeats, strict=True)
        records = (replace(record, repeated=tuple(indices)) for record, (_, indices) in pairs)
        with closing(self._tokenize(records, count)) as results:
            for (row, _), (location, result) in zip(repeats, results, strict=True):
                samples = result.encoded.samples if isinstance(result, TokenizedRow) else []
                self._first_samples[row] = self._write_samples(row, samples)
                self._sample_counts[row] = len(samples)
                self._outcome_offsets[self.record_numbers[row]] = self._write_outcome(location, result)

    def samples_of(self, rows: Numbers) -> Numbers:
        """Return the numbers of these rows' samples, row by row."""
        counts = np.array(self._sample_counts)[rows]
        before = np.cumsum(counts) - counts
        return np.repeat(np.array(self._first_samples)[rows] - before, counts) + np.arange(counts.sum())

    def has_samples(self) -> np.ndarray:
        return np.array(self._sample_counts) > 0

    def sample(self, index: int) -> Sample:
        """Return a sample's tokens and mask, which identify it."""
        length = self.lengths[index]
        self._scratch.seek(self._sample_offsets[index])
        content = self._scratch.read(length * _BYTES_PER_TOKEN)
        return Sample(np.frombuffer(content, np.int32, length), np.frombuffer(content[-length:], bool))

    def sample_with_images(self, index: int) -> Sample:
        sample = self.sample(index)
        if index not in self._image_offsets:
            return sample
        assert self.images.folder
        self._scratch.seek(self._image_offsets[index])
        listed = (
            Image(digest, width, height, b"")
            for digest, width, height in json.loads(self._scratch.readline())
        )
        # The sample may have been shortened since.
        return self.run.encoder.with_images(sample, list(map(self.images.folder.located, listed)))

    def replace_sample(self, index: int, sample: Sample) -> None:
        self._sample_offsets[index] = self._write(sample.tokens.tobytes() + sample.mask.tobytes())
        self.lengths[index] = len(sample.tokens)

    @property
    def records_read(self) -> int:
        return len(self._outcome_offsets)

    def outcome(self, record: int) -> RowOutcome:
        self._scratch.seek(self._outcome_offsets[record])
        return RowOutcome(**json.loads(self._scratch.readline()))

    def _records(self) -> Iterable[Record]:
        return self._mix.match_answers(self._answered) if self._answered else self._mix

    def _tokenize(self, records: Iterable[Record], total: int) -> Generator[RowResult, None, None]:
        with (
            progress("Tokenizing", total, "rows") as bar,
            closing(tokenize(records, self.run.encoder, self.images, self.run.recipe)) as results,
        ):
            for result in results:
                yield result
                bar.advance()

    def _add_row(self, row: TokenizedRow) -> None:
        self._first_samples.append(self._write_samples(len(self), row.encoded.samples))
        self._sample_counts.append(len(row.encoded.samples))
        self.record_numbers.append(self.records_read)
        self.sources.append(row.source)
        self.ranks.append(row.fingerprint.rank)
        self.held_out.append(UNDECIDED if row.held_out is None else row.held_out)
        self.contents.append(_content_digest(row))
        self.modes.append(_index_in(self.mode_names, row.encoded.mode))
        self.models.append(_index_in(self.model_names, self._model_name(row)))
        # Rounding bounds their number, and undoes a log's float32 spelling of 0.7.
        temperature = None if row.temperature is None else f"{round(row.temperature, 2):g}"
        self.temperatures.append(_index_in(self.temperature_names, temperature))
        self.grouper.add(row.fingerprint, row.given_exchanges)
        if self._answered:
            self.exchanges.add(row.exchanges)

    def _model_name(self, row: TokenizedRow) -> str | None:
        fits = len(self.model_names) < _MAX_MODELS or row.model in self.model_names
        return row.model if fits or row.model is None else _OTHER_MODELS

    def _write_samples(self, row: int, samples: Sequence[Sample]) -> int:
        """Write a row's samples to the scratch file, and return the number of the first."""
        for sample in samples:
            if sample.images:
                listed = [(image.digest, image.width, image.height) for image in sample.images]
                self._image_offsets[len(self.lengths)] = self._write(json.dumps(listed).encode() + b"\n")
            self._sample_offsets.append(self._write(sample.tokens.tobytes() + sample.mask.tobytes()))
            self.lengths.append(len(sample.tokens))
            self.row_of_sample.append(row)
        return len(self.lengths) - len(samples)

    def _write_outcome(self, location: str, result: TokenizedRow | BadRow) -> int:
        if isinstance(result, BadRow):
            outcome = RowOutcome(location, result.reason, result.detail)
        else:
            outcome = RowOutcome(
                location,
                shape=result.shape,
                unread=result.unread,
                notes=result.encoded.notes,
                cut=result.encoded.cut,
                lengths=[len(sample.tokens) for sample in result.encoded.samples],
                turns=result.fingerprint.turns,
                given_id=result.fingerprint.given_id,
            )
        return self._write(json.dumps(vars(outcome)).encode() + b"\n")

    def _write(self, content: bytes) -> int:
        """Append to the scratch file, and return where."""
        offset = self._scratch.seek(0, os.SEEK_END)
        self._scratch.write(content)
        return offset


def _content_digest(row: TokenizedRow) -> int:
    """Return a digest for finding copies.

    Rows that differ only beyond `data.max_length` have the same samples, and are no copies.
    """
    digest = xxh3_64(seed=row.exchanges.whole)
    for sample in row.encoded.samples:
        digest.update(sample.tokens.tobytes())
        digest.update(sample.mask.tobytes())
    return digest.intdigest()


def _index_in(names: list[str], name: str | None) -> int:
    """Return the name's index in `names`, to which a new one is added."""
    if name is None:
        return UNNAMED
    if name not in names:
        names.append(name)
    return names.index(name)
