"""How much data a recipe has, as well as can be told in seconds."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagle3_mla.data.prepare.stage import write_store
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.tokens import Samples, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.data import Source
from eagle3_mla.recipe.schema import RunFolder

QUICK_BYTES = 8_000_000  # tokenized in a few seconds
_ASSUMED_TOKENS = 1e9
_ASSUMED_LENGTH = 1000
_ASSUMED_SUPERVISED = 0.7
BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Amount:
    tokens: float
    labels: float

    @classmethod
    def of(cls, samples: Samples) -> "Amount":
        return cls(int(samples.lengths.sum()), int(samples.labels.sum()))


@dataclass(frozen=True)
class ExpectedData:
    train: Amount
    held_out: Amount
    mean_length: float
    longest: int
    origin: str
    store: TokenStore | None = None  # if the tokens were counted

    @property
    def distinct_share(self) -> float:
        """The share of tokens left if each shared prefix counts once.

        Only counted tokens are known to share.
        """
        tally = self.store.details.get("tally", {}) if self.store else {}
        return tally["distinct_tokens"] / tally["tokens"] if tally.get("distinct_tokens") else 1

    @classmethod
    def counted(cls, store: TokenStore, origin: str) -> "ExpectedData":
        lengths = store["train"].lengths
        train = Amount.of(store["train"])
        held_out = Amount.of(store["held_out"])
        return cls(train, held_out, float(lengths.mean()), int(lengths.max()), origin, store)

    @classmethod
    def assumed(cls, recipe: Recipe, tokens: float, origin: str) -> "ExpectedData":
        parts = (tokens * (1 - recipe.data.held_out), tokens * recipe.data.held_out)
        train, held_out = (Amount(max(part, 1), max(part * _ASSUMED_SUPERVISED, 1)) for part in parts)
        longest = recipe.data.max_length
        return cls(train, held_out, min(_ASSUMED_LENGTH, longest), longest, origin)

    def under(self, recipe: Recipe) -> "ExpectedData":
        """Return the same totals, split as `recipe` says.

        What a lower `max_length` would cut is not known.
        """
        tokens = self.train.tokens + self.held_out.tokens
        labels = self.train.labels + self.held_out.labels
        shares = (1 - recipe.data.held_out, recipe.data.held_out)
        longest = min(self.longest, recipe.data.max_length)
        train, held_out = (Amount(tokens * share, labels * share) for share in shares)
        return ExpectedData(train, held_out, min(self.mean_length, longest), longest, self.origin)


def expected_data(recipe: Recipe, tokens: float | None, scratch: Path) -> ExpectedData:
    """Count or estimate the recipe's data.

    Downloads no data and writes only to `scratch`. `tokens` replaces whatever could be counted.
    """
    if tokens:
        return ExpectedData.assumed(recipe, tokens, "the total is yours, the rest assumed")
    size = _local_bytes(recipe)
    regenerated = recipe.data.regenerate.backend != "none"
    quick = size is not None and size <= QUICK_BYTES
    trouble = ""
    if (regenerated or not quick) and (store := _prepared(recipe)):
        return ExpectedData.counted(store, f"counted in {recipe.tokens_dir}")
    if quick:
        try:
            origin = "counted before regeneration" if regenerated else "counted"
            return ExpectedData.counted(_tokenized(recipe, scratch), origin)
        except UserError as error:
            trouble = f". Counting failed: {str(error).splitlines()[0].rstrip('.')}"
    guesses = [size / BYTES_PER_TOKEN] if size and not regenerated else []
    if rows := recipe.data.max_rows or (not recipe.data.sources and recipe.data.regenerate.self_prompts):
        guesses.append(rows * min(_ASSUMED_LENGTH, recipe.data.max_length))
    origin = f"assumed: pass --tokens, or run `eagle3-mla prepare` first{trouble}"
    return ExpectedData.assumed(recipe, min(guesses, default=_ASSUMED_TOKENS), origin)


def _local_bytes(recipe: Recipe) -> int | None:
    """Return the size of the data's files, or None if some source is on the Hub or does not exist yet."""
    sources = recipe.data.sources
    if sources and all(map(_is_local, sources)):
        with suppress(UserError):
            return sum(file.stat().st_size for source in sources for file in find_files(source).files)
    return None


def _is_local(source: Source) -> bool:
    path = source.path
    return path.startswith("builtin:") or Path(path).expanduser().exists() or any(c in path for c in "*?[")


def _prepared(recipe: Recipe) -> TokenStore | None:
    """Return the run's tokens, if they were cut and split as the recipe says. Their data is not compared."""
    with suppress(UserError):
        store = TokenStore(recipe.tokens_dir)
        inputs = store.details.get("inputs", {})
        if all(
            inputs.get(f"data.{key}") == getattr(recipe.data, key)
            for key in ("max_rows", "max_length", "held_out")
        ):
            return store
    return None


def _tokenized(recipe: Recipe, scratch: Path) -> TokenStore:
    """Tokenize the recipe's own rows, even where regeneration will replace their answers."""
    run = RunInputs(recipe)
    return write_store(run, Mix(run.sources, recipe.data.max_rows, recipe.seed), RunFolder(scratch))
