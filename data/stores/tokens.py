"""Tokenized samples, and the memory-mapped store that `prepare` writes them to."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.staleness import Digests

Split = Literal["train", "held_out"]
SPLITS: tuple[Split, ...] = ("train", "held_out")
TOKENS = StoredFormat("eagle3-mla tokens", 1)
Approve = Callable[[Digests], None]  # is shown the digests of a store, and raises an error to refuse it
_COLUMNS = {"tokens": "<i4", "mask": "?", "lengths": "<i8", "labels": "<i8"}


@dataclass(frozen=True)
class Sample:
    """One sequence. `mask` is true on the tokens that the model itself would have generated."""

    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]

    @property
    def label_positions(self) -> NDArray[np.int64]:
        """Positions whose next-token distribution is a training label.

        A reply is a contiguous run of the mask. Its first token comes from the prefill and is never
        drafted, so position p has a label when tokens p and p + 1 lie in one reply. Position 0 has no
        state before it to draft from.
        """
        return np.flatnonzero(self.mask[1:-1] & self.mask[2:]) + 1


class Samples:
    """The samples of one split. `lengths` and `labels` count each one's tokens and labels."""

    def __init__(self, folder: Path, split: Split, entry: Mapping[str, Any]) -> None:
        def column(name: str, count: int) -> NDArray[Any]:
            path, dtype = folder / f"{split}.{name}", np.dtype(_COLUMNS[name])
            if not path.is_file() or path.stat().st_size != count * dtype.itemsize:
                raise UserError(f"{path} is missing or cut short. Delete {folder} to prepare it again.")
            return np.memmap(path, dtype, "r") if count else np.empty(0, dtype)

        self.digest: str = entry["digest"]
        self.tokens, self.mask = column("tokens", entry["tokens"]), column("mask", entry["tokens"])
        self.lengths, self.labels = column("lengths", entry["samples"]), column("labels", entry["samples"])
        self._ends = np.cumsum(self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        span = slice(self._ends[index] - self.lengths[index], self._ends[index])
        return Sample(np.array(self.tokens[span]), np.array(self.mask[span]))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))


class TokenStore:
    """Both splits, and the `details` that the writer recorded about how they were made."""

    def __init__(self, folder: Path) -> None:
        manifest = TOKENS.read(folder)
        self.details: dict[str, Any] = manifest["details"]
        self.splits = {split: Samples(folder, split, manifest["splits"][split]) for split in SPLITS}

    def __getitem__(self, split: Split) -> Samples:
        return self.splits[split]

    @property
    def digests(self) -> dict[str, str]:
        """Equal for two stores exactly when they hold the same samples in the same order."""
        return {split: samples.digest for split, samples in self.splits.items()}


class TokenWriter:
    """Appends samples in constant memory. `details` goes into the manifest."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.details: dict[str, Any] = {}
        self._files = {
            (split, name): files.enter_context((folder / f"{split}.{name}").open("wb"))
            for split in SPLITS
            for name in _COLUMNS
        }
        self._digests = {split: hashlib.sha256() for split in SPLITS}
        self._counts = {split: {"samples": 0, "tokens": 0} for split in SPLITS}

    def add(self, split: Split, sample: Sample) -> None:
        columns = (sample.tokens, sample.mask, len(sample.tokens), len(sample.label_positions))
        for (name, dtype), values in zip(_COLUMNS.items(), columns, strict=True):
            content = np.asarray(values, dtype).tobytes()
            self._files[split, name].write(content)
            self._digests[split].update(content)
        self._counts[split]["samples"] += 1
        self._counts[split]["tokens"] += len(sample.tokens)

    def manifest(self) -> dict[str, Any]:
        splits = {
            split: {**self._counts[split], "digest": self._digests[split].hexdigest()[:16]}
            for split in SPLITS
        }
        return {"splits": splits, "details": self.details}


@contextmanager
def write_tokens(folder: Path, approve: Approve | None = None) -> Iterator[TokenWriter]:
    """The store replaces `folder` if neither the block nor `approve` raises an error."""
    with atomic_folder(folder) as scratch:
        with ExitStack() as files:
            writer = TokenWriter(scratch, files)
            yield writer
        TOKENS.write(scratch, writer.manifest())
        if approve:
            approve(TokenStore(scratch).digests)
