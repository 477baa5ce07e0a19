"""The counts of rows kept, cut and dropped, and the report that `prepare` prints."""

from dataclasses import dataclass, field

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.prepare.workers import Kept

_EXAMPLES = 3  # rows named for each reason


@dataclass
class RowCounts:
    """Its fields are the keys that `prepare --json` writes."""

    rows_read: int = 0
    rows_kept: int = 0
    rows_cut: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    dropped_examples: dict[str, list[str]] = field(default_factory=dict)
    cut_examples: list[str] = field(default_factory=list)
    shapes: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    samples: int = 0
    held_out_samples: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    tokens_in_longest_samples: int = 0  # summed over each row's longest sample
    draft_vocab_size: int = 0
    coverage: dict[str, float] = field(
        default_factory=dict
    )  # by split: supervised tokens that can be drafted

    def add(self, place: str, result: Kept | BadRow) -> None:
        self.rows_read += 1
        if isinstance(result, BadRow):
            _count(self.dropped, result.reason)
            example = f"{place}: {result.detail}" if result.detail else place
            _remember(self.dropped_examples.setdefault(result.reason, []), example)
            return
        self.rows_kept += 1
        _count(self.shapes, result.shape)
        for note, count in result.encoded.notes.items():
            _count(self.notes, note, count)
        if result.encoded.cut:
            self.rows_cut += 1
            _remember(self.cut_examples, place)
        samples = result.encoded.samples
        self.samples += len(samples)
        self.tokens += sum(len(sample.tokens) for sample in samples)
        self.supervised_tokens += sum(int(sample.mask.sum()) for sample in samples)
        self.tokens_in_longest_samples += max(len(sample.tokens) for sample in samples)

    @property
    def rows_dropped(self) -> int:
        return self.rows_read - self.rows_kept

    def dropped_lines(self) -> list[str]:
        lines = []
        for reason, count in sorted(self.dropped.items(), key=lambda entry: -entry[1]):
            lines.append(f"  {count:,} dropped: {reason}")
            lines += [f"      {example}" for example in self.dropped_examples[reason]]
        return lines

    def report(self) -> str:
        shapes = "; ".join(f"{shape} ({count:,})" for shape, count in self.shapes.items())
        lines = [
            f"Rows: {self.rows_read:,} read, {self.rows_kept:,} kept ({self.rows_cut:,} of them cut), "
            f"{self.rows_dropped:,} dropped. Columns read: {shapes}.",
            *self.dropped_lines(),
        ]
        if self.rows_cut:
            lines.append(f"  {self.rows_cut:,} cut at data.max_length")
            lines += [f"      {example}" for example in self.cut_examples]
        lines += [f"  {note}: {count:,}" for note, count in self.notes.items()]
        lines.append(
            f"Samples: {self.samples - self.held_out_samples:,} to train on, {self.held_out_samples:,} held "
            f"out. Tokens: {self.tokens:,}, of which {self.supervised_tokens:,} are supervised."
        )
        if self.samples > self.rows_kept:
            lines.append(
                f"  Turns that are no prefix of the next need samples of their own: "
                f"{self.tokens / self.tokens_in_longest_samples:.2f} times the tokens of one sample a row."
            )
        shares = ", ".join(f"{share:.1%} ({split})" for split, share in self.coverage.items())
        lines.append(f"Supervised tokens in a draft vocabulary of {self.draft_vocab_size:,}: {shares}.")
        return "\n".join(lines)


def _count(counts: dict[str, int], key: str, amount: int = 1) -> None:
    counts[key] = counts.get(key, 0) + amount


def _remember(examples: list[str], example: str) -> None:
    if len(examples) < _EXAMPLES:
        examples.append(example)
