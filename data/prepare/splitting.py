"""The held-out split and the order of the samples, which wait in a scratch file until all are known."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.conversation import BadRow, Row
from eagle3_mla.data.conversations.fingerprints import is_held_out
from eagle3_mla.data.prepare.workers import Kept
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import choose_replay
from eagle3_mla.data.sources.records import Record
from eagle3_mla.data.stores.prefixes import sharing_order
from eagle3_mla.data.stores.tokens import Sample, Split, digest_of
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.staleness import Digests

Order = dict[Split, NDArray[np.int64]]  # the samples of each split, numbered as they were added
IN_EVALUATION_SET = "shares a conversation with data.eval_path"
REPLACED_BY_EVALUATION_SET = "held out, but data.eval_path is evaluated instead"
KEPT_OUT = (IN_EVALUATION_SET, REPLACED_BY_EVALUATION_SET)  # why rows with no fault are dropped
_BYTES_A_TOKEN = 5  # an int32 and its mask


class Splitter:
    """Keeps 16 bytes a sample and 29 a row in memory. The evaluation set must be added first."""

    def __init__(self, scratch: IO[bytes], sources: Sequence[SourceFiles], settings: DataSettings) -> None:
        self._scratch, self._sources, self._settings = scratch, sources, settings
        self._roles = [*(source.role for source in sources), "path"]  # the last is for self-prompts
        self._offsets, self._row_of_sample = array("Q", [0]), array("q")
        self._source, self._held_out = array("i"), array("b")  # these four are by row
        self._openings, self._ranks = array("Q"), array("q")
        self._numbers = array("q")  # each row's place among all that were read
        self._evaluated_turns, self._evaluated_starts = set[int](), set[int]()

    def add(self, row: Kept, number: int) -> BadRow | None:
        """Take the row, or return why it belongs to neither side."""
        role, turns = self._roles[row.source], row.fingerprint.turns
        opening = row.fingerprint.opening(self._settings.split_turns)
        held_out = role == "eval_path" or is_held_out(opening, self._settings.held_out)
        if role == "eval_path":
            self._evaluated_turns.update(turns)
            self._evaluated_starts.add(turns[: self._settings.split_turns][-1])
        elif turns[-1] in self._evaluated_turns or not self._evaluated_starts.isdisjoint(turns):
            return BadRow(IN_EVALUATION_SET)
        elif held_out and role == "path" and "eval_path" in self._roles:
            return BadRow(REPLACED_BY_EVALUATION_SET, "data.held_out=0 trains on it")
        for sample in row.encoded.samples:
            written = self._scratch.write(sample.tokens.tobytes() + sample.mask.tobytes())
            self._offsets.append(self._offsets[-1] + written)
            self._row_of_sample.append(len(self._source))
        self._source.append(row.source)
        self._held_out.append(held_out)
        self._openings.append(opening)
        self._ranks.append(row.fingerprint.rank)
        self._numbers.append(number)
        return None

    def order(self, seed: int) -> Order:
        """The seed shuffles the training samples, and decides nothing else."""
        rows = np.array(self._row_of_sample)
        train = np.random.default_rng(seed).permutation(np.flatnonzero(self._training_rows()[rows]))
        held_out = np.flatnonzero(np.array(self._held_out, bool)[rows])
        held_out = held_out[np.argsort(np.array(self._ranks)[rows[held_out]], kind="stable")]
        return {"train": train, "held_out": held_out[_taking_turns(np.array(self._source)[rows[held_out]])]}

    def digests(self, order: Order) -> Digests:
        return {split: digest_of(map(self._sample, part)) for split, part in order.items()}

    def shared_tokens(self, indices: NDArray[np.int64]) -> int:
        """Those that repeat the beginning of another of these samples."""
        return int(sharing_order(lambda place: self._sample(indices[place]), len(indices))[1].sum())

    def samples(self, indices: NDArray[np.int64]) -> Iterator[tuple[Sample, int]]:
        """Each with its source."""
        return ((self._sample(index), self._source[self._row_of_sample[index]]) for index in indices)

    def rows(self, records: Iterable[Record]) -> Iterator[tuple[Row, list[Sample]]]:
        """Yield each row that was taken, with its samples. `records` are all that were read, once more."""
        taken = set(self._numbers)
        kept = (record for number, record in enumerate(records) if number in taken)
        samples = itertools.groupby(range(len(self._row_of_sample)), self._row_of_sample.__getitem__)
        for record, (_, indices) in zip(kept, samples, strict=True):
            yield record.row(), list(map(self._sample, indices))

    def rows_by_source(self, indices: NDArray[np.int64]) -> list[int]:
        """How many rows of each source these samples come from."""
        rows = np.unique(np.array(self._row_of_sample)[indices])
        return list(map(int, np.bincount(np.array(self._source)[rows], minlength=len(self._roles))))

    @property
    def largest_group(self) -> int:
        """The most rows that share an opening, and so a side."""
        return int(np.unique(np.array(self._openings), return_counts=True)[1].max(initial=0))

    def _training_rows(self) -> NDArray[np.bool_]:
        """All that are not held out, less the replay rows that pass its share."""
        trains, source = ~np.array(self._held_out, bool), np.array(self._source)
        replay = [index for index, role in enumerate(self._roles) if role == "replay"]
        candidates = [np.flatnonzero(trains & (source == index)) for index in replay]
        chosen = choose_replay(
            [np.array(self._ranks)[rows] for rows in candidates],
            [self._sources[index].source.weight for index in replay],
            int(trains.sum()) - sum(map(len, candidates)),
            self._settings.replay_share,
        )
        for rows, some in zip(candidates, chosen, strict=True):
            trains[rows] = some
        return trains

    def _sample(self, index: int) -> Sample:
        self._scratch.seek(self._offsets[index])
        content = self._scratch.read(self._offsets[index + 1] - self._offsets[index])
        length = len(content) // _BYTES_A_TOKEN
        return Sample(np.frombuffer(content, np.int32, length), np.frombuffer(content[-length:], bool))


def _taking_turns(sources: NDArray[np.int32]) -> NDArray[np.int64]:
    """An order with the first sample of each source, then the second of each: a prefix covers them all."""
    turn = np.zeros(len(sources), np.int64)
    for source in np.unique(sources):
        turn[sources == source] = np.arange((sources == source).sum())
    return np.lexsort((sources, turn))
