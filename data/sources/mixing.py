"""Drawing rows from several sources, by weight and up to a cap."""

import random
from collections.abc import Iterator, Sequence

from eagle3_mla.console import progress, say
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.records import Record
from eagle3_mla.errors import UserError


class Mix:
    """The rows drawn from all sources. Every iteration gives the same rows in the same order."""

    def __init__(self, sources: Sequence[SourceFiles], max_rows: int | None, seed: int) -> None:
        self._sources, self._seed = sources, seed
        self._sizes = [_count_rows(source) for source in sources]
        for source, size in zip(sources, self._sizes, strict=True):
            if not size:
                raise UserError(f"{source.source.path} holds no rows.")
        weights = [source.source.weight or size for source, size in zip(sources, self._sizes, strict=True)]
        self._quotas = _quotas(self._sizes, weights, max_rows) if sources else []

    def __len__(self) -> int:
        return sum(self._quotas)

    def __iter__(self) -> Iterator[Record]:
        # Selection sampling: taking each row with probability wanted / left draws uniformly, in one pass.
        rng = random.Random(self._seed)
        for source, left, wanted in zip(self._sources, self._sizes, self._quotas, strict=True):
            for record in source.records():
                if not wanted:
                    break
                if rng.randrange(left) < wanted:
                    wanted -= 1
                    yield record
                left -= 1

    def announce(self) -> None:
        if len(self._sources) > 1 or self._quotas != self._sizes:
            for source, size, quota in zip(self._sources, self._sizes, self._quotas, strict=True):
                say(f"Drawing {quota:,} of the {size:,} rows in {source.source.path}.")


def _count_rows(source: SourceFiles) -> int:
    count = 0
    with progress("Counting", None, "rows") as bar:
        for count, _ in enumerate(source.records(), 1):
            if count % 1000 == 0:
                bar.advance(1000)
    return count


def _quotas(sizes: list[int], weights: list[float], max_rows: int | None) -> list[int]:
    """Each source's rows in the largest mix of these weights that repeats no row and fits the cap."""
    shares = [weight / sum(weights) for weight in weights]
    total = round(min(size / share for size, share in zip(sizes, shares, strict=True)))
    total = min(total, max_rows or total)
    quotas = [min(int(total * share), size) for size, share in zip(sizes, shares, strict=True)]
    by_remainder = sorted(range(len(sizes)), key=lambda i: quotas[i] - total * shares[i])
    for index in [i for i in by_remainder if quotas[i] < sizes[i]][: total - sum(quotas)]:
        quotas[index] += 1
    return quotas
