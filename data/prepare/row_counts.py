"""The counts of rows kept, cut and dropped, and the report that `prepare` prints."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from eagle3_mla.data.chat.notes import PAST_MAX_LENGTH
from eagle3_mla.data.conversations.columns import count_unread, listed_counts
from eagle3_mla.data.conversations.conversation import LOGGABLE_REASONS, example_for_log
from eagle3_mla.data.prepare.repeated_replies import ONLY_HISTORY
from eagle3_mla.data.prepare.splitting import SPLIT_REASONS
from eagle3_mla.data.prepare.temperature import logged_temperature
from eagle3_mla.data.prepare.tokenized_rows import RowOutcome
from eagle3_mla.data.rows.row_shapes import ONLY_ANNOUNCED
from eagle3_mla.data.stores.tokens import SPLITS, Sample, Split

UNNAMED_MODEL = "(none named)"
UNKNOWN_MODE = "(unknown)"
_EXAMPLES = 3  # rows named for each reason
_SHOWN_TEMPERATURES = 6
_DETAIL = re.compile(r"(, (?:line|row) \d+): .*", re.DOTALL)
MAX_LOST_SHARE = 0.03  # of the replies, which `data.max_length` may lose without a warning


@dataclass
class RowCounts:
    """The counts of `prepare`. The fields are the keys that `prepare --json` writes."""

    rows_read: int = 0
    rows_kept: int = 0
    rows_cut: int = 0
    rows_left_out_by_where: int = 0  # they do not count as read
    dropped: dict[str, int] = field(default_factory=dict)
    dropped_examples: dict[str, list[str]] = field(default_factory=dict)
    cut_examples: list[str] = field(default_factory=list)
    shapes: dict[str, int] = field(default_factory=dict)
    unread: dict[str, int] = field(default_factory=dict)  # by column or other part: the rows that have it
    notes: dict[str, int] = field(default_factory=dict)
    sources: dict[str, dict[str, int]] = field(default_factory=dict)  # each one's rows, by split
    conversations: dict[str, dict[str, int]] = field(default_factory=dict)  # the same for conversations
    models: dict[str, int] = field(default_factory=dict)  # the stored rows, by the model that they name
    modes: dict[str, int] = field(default_factory=dict)  # the same by mode
    temperatures: dict[str, int] = field(default_factory=dict)  # the same by their request's temperature
    largest_group: int = 0  # the most rows in one conversation
    samples: int = 0
    held_out_samples: int = 0
    tokens: int = 0
    distinct_tokens: int = 0  # with each shared prefix counted once
    supervised_tokens: int = 0
    samples_with_images: int = 0
    images: int = 0  # the different ones in the samples
    image_tokens: int = 0  # the positions that take an image's vectors
    replies: int = 0  # the replies that are supervised, wholly or in part
    tokens_in_longest_samples: int = 0  # summed over each kept row's longest sample
    tokens_in_other_samples: int = 0
    draft_vocab_size: int = 0
    # By split: the share of the supervised tokens that can be drafted.
    coverage: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for reason, examples in self.dropped_examples.items():
            if reason not in LOGGABLE_REASONS:  # earlier releases stored every detail
                examples[:] = [_DETAIL.sub(r"\1", example) for example in examples]

    def add(self, result: RowOutcome) -> None:
        self.rows_read += 1
        location = result.location
        if result.reason:
            _count(self.dropped, result.reason)
            example = example_for_log(location, result.reason, result.detail)
            _add_example(self.dropped_examples.setdefault(result.reason, []), example)
            return
        self.rows_kept += 1
        _count(self.shapes, result.shape)
        count_unread(self.unread, result.unread)
        for note, count in result.notes.items():
            _count(self.notes, note, count)
        if result.cut:
            self.rows_cut += 1
            _add_example(self.cut_examples, location)
        self.tokens_in_longest_samples += max(result.lengths)
        self.tokens_in_other_samples += sum(result.lengths) - max(result.lengths)

    def add_stored(self, split: Split, sample: Sample) -> None:
        self.samples += 1
        self.held_out_samples += split == "held_out"
        self.tokens += len(sample.tokens)
        self.supervised_tokens += int(sample.mask.sum())
        if sample.images:
            self.samples_with_images += 1
            self.image_tokens += int((sample.tokens < 0).sum())
        self.replies += int((sample.mask[1:] > sample.mask[:-1]).sum() + sample.mask[0])

    def as_stored(self) -> dict[str, Any]:
        """Return the counts for a manifest. Those of images are left out if there are none."""
        return {name: value for name, value in asdict(self).items() if self.images or "image" not in name}

    @property
    def rows_dropped(self) -> int:
        return self.rows_read - self.rows_kept

    @property
    def rows_unusable(self) -> int:
        """Return how many rows were dropped for a fault of their own."""
        harmless = (*SPLIT_REASONS, ONLY_ANNOUNCED)
        faults = (reason for reason in self.dropped if reason not in harmless and ONLY_HISTORY not in reason)
        return sum(self.dropped[reason] for reason in faults)

    @property
    def replies_lost(self) -> int:
        """The replies that start beyond `data.max_length`. A row that was dropped for that counts as one."""
        dropped = sum(count for reason, count in self.dropped.items() if reason.startswith("prompt too long"))
        return self.notes.get(PAST_MAX_LENGTH, 0) + dropped

    @property
    def share_of_replies_lost(self) -> float:
        return self.replies_lost / (self.replies_lost + self.replies) if self.replies else 0

    def cut_warnings(self, max_length: int) -> list[str]:
        share = self.share_of_replies_lost
        lost = f"data.max_length={max_length} loses {share:.0%} of the replies ({self.replies_lost:,})"
        if share <= MAX_LOST_SHARE:
            return []
        return [f"{lost}. Raise it, so that the head also learns from long conversations."]

    def dropped_lines(self) -> list[str]:
        lines = []
        for reason, count in sorted(self.dropped.items(), key=lambda entry: -entry[1]):
            lines.append(f"  {count:,} dropped: {reason}")
            lines += [f"      {example}" for example in self.dropped_examples[reason]]
        return lines

    def report(self) -> str:
        lines = [
            f"Rows: {self.rows_read:,} read, {self.rows_kept:,} kept ({self.rows_cut:,} of them cut), "
            f"{self.rows_dropped:,} dropped. Columns read: {listed_counts(self.shapes)}.",
            *self.dropped_lines(),
        ]
        if self.rows_left_out_by_where:
            lines.append(f"  data.where leaves out {self.rows_left_out_by_where:,} other rows")
        if self.rows_cut:
            lines.append(f"  {self.rows_cut:,} cut at data.max_length")
            lines += [f"      {example}" for example in self.cut_examples]
        lines += [f"  {note}: {count:,}" for note, count in self.notes.items()]
        if self.unread:
            lines.append(f"  Not read: {listed_counts(self.unread)}.")
        if self.models:
            lines.append(f"Rows by the model that they name: {_with_shares(self.models)}.")
        if self.modes:
            lines.append(f"Rows by mode: {_with_shares(self.modes)}.")
        if self.temperatures:
            lines.append(self._temperature_line())
        if len(self.sources) > 1:
            lines += self._source_lines()
        if self.conversations:
            train, held_out = (sum(each[split] for each in self.conversations.values()) for split in SPLITS)
            lines.append(f"Conversations: {train:,} to train on, {held_out:,} held out.")
        lines.append(
            f"Samples: {self.samples - self.held_out_samples:,} to train on, {self.held_out_samples:,} held "
            f"out. Tokens: {self.tokens:,}, of which {self.supervised_tokens:,} are supervised."
        )
        if self.images:
            lines.append(
                f"  Samples with images: {self.samples_with_images:,}. Different images: {self.images:,}. "
                f"Image tokens: {self.image_tokens:,} ({self.image_tokens / self.tokens:.0%} of all)."
            )
        if 0 < self.distinct_tokens < self.tokens:
            lines.append(
                f"  Distinct tokens: {self.distinct_tokens:,} ({self.distinct_tokens / self.tokens:.0%}). "
                "A prefix that samples share is captured and stored once in each shard."
            )
        if self.replies and self.replies_lost:
            lines.append(
                f"  Replies: {self.replies:,} supervised, {self.replies_lost:,} lost to data.max_length."
            )
        if self.tokens_in_other_samples:
            lines.append(
                f"  Turns that are no prefix of the next need samples of their own: "
                f"{1 + self.tokens_in_other_samples / self.tokens_in_longest_samples:.2f} times the tokens "
                "of one sample a row."
            )
        shares = ", ".join(f"{share:.1%} ({split})" for split, share in self.coverage.items())
        lines.append(f"Supervised tokens in a draft vocabulary of {self.draft_vocab_size:,}: {shares}.")
        return "\n".join(lines)

    def _temperature_line(self) -> str:
        commonest = dict(list(self.temperatures.items())[:_SHOWN_TEMPERATURES])
        if others := sum(self.temperatures.values()) - sum(commonest.values()):
            commonest["(others)"] = others
        return (
            f"Rows by their request's temperature: {_with_shares(commonest)}. "
            f"The default of serving.temperature is their median, {logged_temperature(self.temperatures):g}."
        )

    def _source_lines(self) -> list[str]:
        total = max(sum(rows["train"] for rows in self.sources.values()), 1)
        lines = [
            f"  {name}: {rows['train']:,} rows to train on ({rows['train'] / total:.0%} of them), "
            f"{rows['held_out']:,} held out"
            for name, rows in self.sources.items()
        ]
        if surplus := self.rows_kept - sum(sum(rows.values()) for rows in self.sources.values()):
            lines.append(f"  Replay rows left out after all, to keep to data.replay_share: {surplus:,}")
        return ["Sources:", *lines]


def _with_shares(counts: dict[str, int]) -> str:
    total = sum(counts.values())
    return "; ".join(f"{name} {count:,} ({count / total:.0%})" for name, count in counts.items())


def _count(counts: dict[str, int], key: str, amount: int = 1) -> None:
    counts[key] = counts.get(key, 0) + amount


def _add_example(examples: list[str], example: str) -> None:
    if len(examples) < _EXAMPLES:
        examples.append(example)
