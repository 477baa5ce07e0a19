"""How much data a recipe has, and of what shape, as well as can be told in seconds."""

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from eagle3_mla.data.chat.loading import image_reader
from eagle3_mla.data.prepare.row_counts import MAX_LOST_SHARE
from eagle3_mla.data.prepare.stage import row_counts_of, write_store
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sampling.estimate import BYTES_PER_TOKEN, sample_data
from eagle3_mla.data.sampling.traffic import Traffic
from eagle3_mla.data.sampling.unopened_images import has_more_images
from eagle3_mla.data.sources.finding import find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.names import source_names
from eagle3_mla.data.sources.opening import COMPRESSED_SUFFIXES
from eagle3_mla.data.sources.records import COLUMNAR_SUFFIXES
from eagle3_mla.data.stores.tokens import Samples, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.data import Source
from eagle3_mla.recipe.schema import RunFolder

QUICK_BYTES = 8_000_000  # tokenized in a few seconds
_QUICK_IMAGES = 200  # decoded in a few seconds
_MAX_EXPANSION = 50  # of a compressed or columnar file. Logs that repeat their histories reach it
_ASSUMED_TOKENS = 1e9
_ASSUMED_LENGTH = 1000
_ASSUMED_SUPERVISED = 0.7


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
    store: TokenStore | None = None  # if these very tokens were counted
    sample: Traffic | None = None  # if they were told from others
    doubt: str | None = None  # what kept them from being counted or sampled properly
    lost_share: float = 0  # of the replies: those beyond `data.max_length`, which all else leaves out

    @functools.cached_property
    def traffic(self) -> Traffic | None:
        """The data's shape, or None if it is assumed."""
        return Traffic.of_store(self.store["train"]) if self.store else self.sample

    @property
    def tokens(self) -> float:
        return self.train.tokens + self.held_out.tokens

    @property
    def labels(self) -> float:
        return self.train.labels + self.held_out.labels

    @property
    def distinct_share(self) -> float:
        """The share of tokens left if each shared prefix counts once. Assumed tokens share nothing."""
        if self.sample:
            return self.sample.own_share()
        tally = self.store.details.get("tally", {}) if self.store else {}
        return tally["distinct_tokens"] / tally["tokens"] if tally.get("distinct_tokens") else 1

    @property
    def is_cut(self) -> bool:
        return self.lost_share > MAX_LOST_SHARE

    @property
    def has_images(self) -> bool:
        return self.store.has_images if self.store else self.image_share > 0

    @property
    def image_share(self) -> float:
        """The share of the tokens that stand for images."""
        return self.traffic.total(self.traffic.image_tokens) / self.traffic.tokens if self.traffic else 0

    @property
    def own_image_share(self) -> float:
        """The same share among the tokens that are left if each shared prefix counts once."""
        return self.traffic.own_image_share if self.has_images and self.traffic else 0

    @property
    def image_file_bytes(self) -> float:
        """The bytes of the run's copies of the images, if each is shown in only one conversation."""
        if not (self.has_images and self.traffic):
            return 0
        return (
            self.tokens
            * self.distinct_share
            * self.own_image_share
            * self.traffic.means.file_bytes_per_vector
        )

    @property
    def context(self) -> float:
        """The mean position of a label. An assumed sample has one reply, at its end."""
        if self.traffic:
            return self.traffic.means.context
        return self.mean_length * (1 - self.train.labels / self.train.tokens / 2)

    @property
    def captured_length(self) -> float:
        return self.traffic.captured_length if self.traffic else self.mean_length

    @property
    def reply_length(self) -> float:
        return (
            self.traffic.means.reply_length if self.traffic else self.mean_length * self.labels / self.tokens
        )

    @property
    def prompt_tokens(self) -> float:
        """The tokens that a server with a prefix cache reads, and does not write."""
        return max(self.tokens * self.distinct_share - self.labels, 0)

    @classmethod
    def counted(cls, store: TokenStore, origin: str) -> "ExpectedData":
        lengths = store["train"].lengths
        train = Amount.of(store["train"])
        held_out = Amount.of(store["held_out"])
        lost = row_counts_of(store).share_of_replies_lost if "tally" in store.details else 0
        return cls(train, held_out, float(lengths.mean()), int(lengths.max()), origin, store, lost_share=lost)

    @classmethod
    def sampled(cls, recipe: Recipe, traffic: Traffic, origin: str) -> "ExpectedData":
        """Return the data that a sample stands for. Its longest row is taken to be twice the sample's."""
        parts = _split(recipe, traffic.tokens, traffic.total(traffic.labels))
        longest = min(2 * int(traffic.lengths.max()), recipe.data.max_length)
        return cls(*parts, traffic.mean_length, longest, origin, sample=traffic)

    @classmethod
    def assumed(cls, recipe: Recipe, tokens: float, origin: str) -> "ExpectedData":
        longest = recipe.data.max_length
        parts = _split(recipe, tokens, tokens * _ASSUMED_SUPERVISED)
        return cls(*parts, min(_ASSUMED_LENGTH, longest), longest, origin)

    def scaled(self, recipe: Recipe, tokens: float) -> "ExpectedData":
        """Return this many tokens of the same shape, split as `recipe` says.

        What a lower `max_length` would cut is not known.
        """
        train, held_out = _split(recipe, tokens, tokens * self.labels / self.tokens)
        longest = min(self.longest, recipe.data.max_length)
        return replace(
            self,
            train=train,
            held_out=held_out,
            mean_length=min(self.mean_length, longest),
            longest=longest,
            store=None,
            sample=self.traffic,
        )


def _split(recipe: Recipe, tokens: float, labels: float) -> tuple[Amount, Amount]:
    shares = (1 - recipe.data.held_out, recipe.data.held_out)
    train, held_out = (Amount(max(tokens * share, 1), max(labels * share, 1)) for share in shares)
    return train, held_out


def expected_data(recipe: Recipe, tokens: float | None, scratch: Path) -> ExpectedData:
    """Count or sample the recipe's data, and scale it to `tokens` if they are given.

    Downloads no data and writes only to `scratch`.
    """
    found = _own_data(recipe, scratch)
    if not tokens:
        return found
    if not found.traffic:
        return replace(found.scaled(recipe, tokens), origin="the total as given; the other figures assumed")
    return replace(
        found.scaled(recipe, tokens), origin=f"the total as given; the other figures {found.origin}"
    )


def served_data(recipe: Recipe, data: ExpectedData, max_positions: int, scratch: Path) -> ExpectedData:
    """Return the recipe's `data` as a server meets it, with the replies that `data.max_length` loses.

    Data that is not on this machine stays as it is.
    """
    if not data.is_cut or max_positions <= recipe.data.max_length:
        return data
    uncut = _own_data(recipe.changed({"data.max_length": max_positions}), scratch)
    return uncut if uncut.traffic else data


def _own_data(recipe: Recipe, scratch: Path) -> ExpectedData:
    files = _local_files(recipe)
    regenerated = recipe.data.regenerate.backend != "none"
    when = " before regeneration" if regenerated else ""
    run = RunInputs(recipe)
    quick = bool(files) and sum(map(_most_text_bytes, files)) <= QUICK_BYTES and not _has_many_images(run)
    if (regenerated or not quick) and (store := _prepared(run, bool(files) and not regenerated)):
        return ExpectedData.counted(store, f"counted in {recipe.tokens_dir}")
    doubt = None
    lost_share = 0.0
    if quick:
        try:
            return ExpectedData.counted(_tokenized(run, scratch), f"counted{when}")
        except UserError as error:
            doubt = f"counting the tokens failed. {str(error).splitlines()[0]}"
    rows: float | None = recipe.data.max_rows or (
        not recipe.data.sources and recipe.data.regenerate.self_prompts
    )
    if files:
        try:
            sampled = sample_data(run, scratch)
        except UserError as error:
            doubt = f"sampling the data failed. {str(error).splitlines()[0]}"
        else:
            rows = sampled.rows
            lost_share = sampled.lost_share
            origin = f"sampled{when}: {sampled.drawn_rows:,} rows stand for about {sampled.rows:,.0f}"
            if sampled.tokenizer_problem:
                guess = f"{BYTES_PER_TOKEN} bytes count as a token, and images as none"
                doubt = f"{guess}. {sampled.tokenizer_problem}"
            if sampled.traffic:
                found = ExpectedData.sampled(recipe, sampled.traffic, origin)
                return replace(found, doubt=doubt, lost_share=lost_share)
            doubt = f"no sampled row has a reply to train on ({sampled.row_problem}), so lengths are assumed."
    elif recipe.data.sources:
        paths = [source.path for source in recipe.data.sources]
        absent = next((source.path for source in recipe.data.sources if not _is_local(source)), paths[0])
        doubt = (
            f"{absent} is not on this machine, so the data is taken to be chat. To price "
            "your own traffic, give a file of it as data.path."
        )
    tokens = rows * min(_ASSUMED_LENGTH, recipe.data.max_length) if rows else _ASSUMED_TOKENS
    return replace(ExpectedData.assumed(recipe, tokens, "assumed"), doubt=doubt, lost_share=lost_share)


def _local_files(recipe: Recipe) -> list[Path]:
    """Return the data's files, or none if some source is on the Hub or does not exist yet."""
    sources = recipe.data.sources
    if all(map(_is_local, sources)):
        with suppress(UserError):
            return [file for source in sources for file in find_files(source).files]
    return []


def _has_many_images(run: RunInputs) -> bool:
    with suppress(UserError):  # counting will report it
        return has_more_images(
            (record for source in run.sources for record in source.records()), _QUICK_IMAGES
        )
    return False


def _most_text_bytes(file: Path) -> int:
    is_packed = file.suffix.lower() in (*COMPRESSED_SUFFIXES, *COLUMNAR_SUFFIXES)
    return file.stat().st_size * (_MAX_EXPANSION if is_packed else 1)


def _is_local(source: Source) -> bool:
    path = source.path
    return path.startswith("builtin:") or Path(path).expanduser().exists() or any(c in path for c in "*?[")


def _prepared(run: RunInputs, compare_files: bool) -> TokenStore | None:
    """Return the run's tokens, if they are of the recipe's sources, and cut and split as it says.

    Without `compare_files`, the sources are known only by their names.
    """
    data = run.recipe.data
    with suppress(UserError):
        store = TokenStore(run.recipe.tokens_dir)
        inputs = store.details.get("inputs", {})
        settings = ("max_rows", "max_length", "held_out")
        if (
            all(inputs.get(f"data.{key}") == getattr(data, key) for key in settings)
            and store.source_names[: len(data.sources)] == source_names(data.sources)
            and not (compare_files and inputs.get("the data") != [each.digest() for each in run.sources])
        ):
            return store
    return None


def _tokenized(run: RunInputs, scratch: Path) -> TokenStore:
    """Tokenize the recipe's own rows, even where regeneration will replace their answers."""
    recipe = run.recipe
    folder = RunFolder(scratch)
    images = image_reader(run.encoder, recipe.data, folder.images_dir)
    return write_store(run, Mix(run.sources, recipe.data.max_rows, recipe.seed, images=images), folder)
