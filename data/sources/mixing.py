"""Drawing rows from several sources: by weight and up to a cap, and replay up to its share."""

import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.console import progress, say
from eagle3_mla.data.conversations.columns import has_column
from eagle3_mla.data.conversations.conversation import BadRow, Conversation
from eagle3_mla.data.conversations.exchanges import exchanges_of_conversation
from eagle3_mla.data.conversations.fingerprints import digest, is_held_out, of_conversation
from eagle3_mla.data.conversations.grouping import Grouper
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.requests.where import RowFilter
from eagle3_mla.data.sources.finding import ReplayRule, SourceFiles
from eagle3_mla.data.sources.held_out import held_out_conversations
from eagle3_mla.data.sources.records import Record, Side
from eagle3_mla.errors import UserError

_ALWAYS = -1  # in place of a rank: this replay row is drawn whatever the share


class Mix:
    """The rows drawn from all sources. Every iteration gives the same rows in the same order.

    `max_rows` and `seed` apply to the sources of `data.path`. The evaluation set comes whole, and first.
    Replay is thinned here so that no row is answered or tokenized in vain. How many rows there are to train
    on is known only after tokenizing, so `prepare` takes out the few that are still too many.

    `by_opening` draws replay as release 219603e did, for the runs whose answers or tokens it made.
    `images` reads the replay's images, which tell its conversations apart.
    """

    def __init__(
        self,
        sources: Sequence[SourceFiles],
        max_rows: int | None,
        seed: int,
        by_opening: bool = False,
        images: ImageReader | None = None,
    ) -> None:
        self._sources = sources
        self._seed = seed
        self.by_opening = by_opening
        filters = [RowFilter(source.source.where) for source in sources]
        self._replay = {
            i: _replay_rows(s.records(filters[i]), s.replay, by_opening, images)
            for i, s in enumerate(sources)
            if s.replay
        }
        ranks = {index: rows.ranks for index, rows in self._replay.items()}
        self._sizes = [
            len(ranks[i]) if i in ranks else _count_rows(s.records(filters[i])) for i, s in enumerate(sources)
        ]
        for source, size, where in zip(sources, self._sizes, filters, strict=True):
            where.require_rows(source.source.path)
            if source.files and not size:
                raise UserError(f"{source.source.path} holds no rows.")
        self.left_out = sum(where.left_out for where in filters)  # by `data.where`
        _require_mapped_columns(sources)
        self._quotas = list(self._sizes)
        new = [i for i, source in enumerate(sources) if source.role == "path"]
        quotas = row_quotas([self._sizes[i] for i in new], [sources[i].source.weight for i in new], max_rows)
        for index, quota in zip(new, quotas, strict=True):
            self._quotas[index] = quota
        self._replayed: dict[int, NDArray[np.bool_]] = {}
        if rule := next((source.replay for source in sources if source.replay), None):
            candidates = [found[found != _ALWAYS] for found in ranks.values()]
            weights = [sources[i].source.weight for i in ranks]
            chosen = choose_replay(candidates, weights, sum(quotas) + rule.self_prompts, rule.share)
            for (index, found), some in zip(ranks.items(), chosen, strict=True):
                drawn = found == _ALWAYS
                self._replayed[index] = drawn
                drawn[found != _ALWAYS] = some
                self._quotas[index] = int(drawn.sum())

    def __len__(self) -> int:
        return sum(self._quotas)

    def __iter__(self) -> Iterator[Record]:
        rng = random.Random(self._seed)
        for index in sorted(range(len(self._sources)), key=lambda i: self._sources[i].role != "eval_path"):
            for record in self._draw(index, rng):
                yield replace(record, source=index)

    def _draw(self, index: int, rng: random.Random) -> Iterator[Record]:
        source = self._sources[index]
        left = self._sizes[index]
        wanted = self._quotas[index]
        if source.role == "eval_path":
            yield from source.records()
        elif source.replay:
            pairs = enumerate(zip(source.records(), self._replayed[index], strict=False))
            side = self._replay[index].side
            yield from (replace(record, side=side(row)) for row, (record, is_drawn) in pairs if is_drawn)
        else:  # selection sampling: taking each row with probability wanted / left is uniform, in one pass
            for record in source.records():
                if not wanted:
                    break
                if rng.randrange(left) < wanted:
                    wanted -= 1
                    yield record
                left -= 1

    def print_summary(self) -> None:
        for source in self._sources:
            if source.other_splits:
                say(source.describe_other_splits())
            if count := len(source.results):
                say(f"Joining {count:,} result file(s) to the requests in {source.source.path}.")
        if len(self._sources) > 1 or self._quotas != self._sizes:
            purposes = {"path": "", "replay": ", as replay", "eval_path": ", to evaluate on"}
            for source, size, quota in zip(self._sources, self._sizes, self._quotas, strict=True):
                if size:
                    purpose = purposes[source.role]
                    taken = "Using all" if quota == size else f"Drawing {quota:,} of the"
                    say(f"{taken} {size:,} rows in {source.source.path}{purpose}.")

    def match_answers(self, answers: SourceFiles) -> Iterator[Record]:
        """Yield the regenerated rows, each with the row of this mix that its `index` names.

        Prompts that the target wrote come after the mix, and are one more source.
        """
        asked = enumerate(self)
        for answer in answers.records():
            try:
                wanted = answer.value()["index"]
            except BadRow:  # it will be dropped, whatever its source
                yield answer
                continue
            original = next((record for index, record in asked if index == wanted), None)
            source = original.source if original else len(self._sources)
            yield replace(answer, source=source, asked=original, self_prompted=original is None)


def choose_replay(
    ranks: Sequence[NDArray[np.int64]], weights: Sequence[float | None], new_rows: int, share: float
) -> list[NDArray[np.bool_]]:
    """Return, for each replay source, which of its training rows to take beside `new_rows` others.

    Those of the lowest rank are taken, so a larger share or more new rows only add to the choice.
    """
    max_rows = int(new_rows * share / (1 - share) + 1e-6) if share < 1 else None
    quotas = row_quotas([len(found) for found in ranks], weights, max_rows)
    positions = (np.argsort(np.argsort(found, kind="stable")) for found in ranks)
    return [position < quota for position, quota in zip(positions, quotas, strict=True)]


def _require_mapped_columns(sources: Sequence[SourceFiles]) -> None:
    """Refuse a mapped column that no row has.

    Sources share `data.columns`, so a column has to be in only one of them.
    """
    mapped = [source.source.columns.model_dump(exclude_none=True).items() for source in sources]
    for key, name in dict.fromkeys(entry for entries in mapped for entry in entries if entry[1]):
        using = [source for source, entries in zip(sources, mapped, strict=True) if (key, name) in entries]
        columns: dict[str, None] = {}
        for record in (record for source in using for record in source.records()):
            with suppress(BadRow):
                value = record.value()
                if has_column(value, name, in_messages=key in ("role", "content", "reasoning")):
                    break
                columns = columns or dict.fromkeys(value if isinstance(value, dict) else ())
        else:
            paths = ", ".join(source.source.path for source in using)
            has = f" The first has the columns {', '.join(list(columns)[:20])}." if columns else ""
            raise UserError(f"data.columns.{key} is {name!r}, but no row of {paths} has that.{has}")


@dataclass(frozen=True)
class _ReplayRows:
    """What is known of each row of a replay source before it is tokenized."""

    ranks: NDArray[np.int64]
    keys: NDArray[np.uint64]  # of its conversation, or 0 if `prepare` decides its side

    def side(self, row: int) -> Side | None:
        return Side(int(self.keys[row]), bool(self.ranks[row] == _ALWAYS)) if self.keys[row] else None


def _replay_rows(
    records: Iterable[Record], rule: ReplayRule, by_opening: bool, images: ImageReader | None
) -> _ReplayRows:
    """Split the whole source, as the run that first trained on it did."""
    grouper = Grouper(rule.split_turns)
    found = array("q")
    grouped = array("q")
    with progress("Choosing replay", None, "rows") as bar:
        for number, record in enumerate(records):
            bar.advance()
            try:
                content = record.row(images, store=False).content
            except BadRow:  # drawn as often as any other, so that the report shows how common such rows are
                found.append(digest(ascii(record.raw).encode()) % 2**32)
                continue
            if not isinstance(content, Conversation):  # only its tokens tell its side
                found.append(_ALWAYS)
                continue
            fingerprint = of_conversation(content)
            found.append(fingerprint.rank)
            if not by_opening:
                grouper.add(fingerprint, exchanges_of_conversation(content))
                grouped.append(number)
            elif is_held_out(fingerprint.opening(rule.split_turns), rule.held_out):
                found[-1] = _ALWAYS
    conversations = grouper.conversations()
    held_out = held_out_conversations(conversations, rule.held_out, [conversations.of_row])
    ranks = np.array(found, np.int64)
    ranks[np.array(grouped, np.int64)[held_out[conversations.of_row]]] = _ALWAYS
    keys = np.zeros(len(ranks), np.uint64)
    keys[np.array(grouped, np.int64)] = conversations.keys[conversations.of_row]
    return _ReplayRows(ranks, keys)


def _count_rows(records: Iterable[Record]) -> int:
    count = 0
    with progress("Counting", None, "rows") as bar:
        for count, _ in enumerate(records, 1):
            if count % 1000 == 0:
                bar.advance(1000)
    return count


def row_quotas(sizes: Sequence[int], given: Sequence[float | None], max_rows: int | None) -> list[int]:
    """Return each source's rows in the largest mix of these weights that repeats no row and fits the cap."""
    if not any(sizes):
        return list(sizes)
    weights = [(weight or size) if size else 0 for weight, size in zip(given, sizes, strict=True)]
    shares = [weight / sum(weights) for weight in weights]
    total = round(min(size / share for size, share in zip(sizes, shares, strict=True) if size))
    total = total if max_rows is None else min(total, max_rows)
    quotas = [min(int(total * share), size) for size, share in zip(sizes, shares, strict=True)]
    by_remainder = sorted(range(len(sizes)), key=lambda i: quotas[i] - total * shares[i])
    for index in [i for i in by_remainder if quotas[i] < sizes[i]][: total - sum(quotas)]:
        quotas[index] += 1
    return quotas
