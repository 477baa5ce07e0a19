"""The `prepare` stage: from the user's rows to the token store."""

import json
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import progress, say, warn
from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_tokens,
    coverage,
    draft_vocabulary_size,
    protected_tokens,
)
from eagle3_mla.data.prepare.row_counts import RowCounts
from eagle3_mla.data.prepare.splitting import Splitter
from eagle3_mla.data.prepare.workers import tokenize
from eagle3_mla.data.regenerate.stage import answer_source
from eagle3_mla.data.sources.finding import SourceFiles, find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.tokens import TokenStore, write_tokens
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import differences
from eagle3_mla.model.target.tokenizer import stop_tokens, tokenizer_digest
from eagle3_mla.recipe.schema import Recipe

_MASK_RULES = 1  # raised when the same rows would give other tokens, so that old stores are rebuilt
_SETTINGS = {
    "max_rows",
    "max_length",
    "held_out",
    "template_options",
    "reasoning",
    "samples_per_conversation",
}


def prepare(recipe: Recipe) -> TokenStore:
    """Write `recipe.tokens_dir`, unless it already holds these rows prepared in this way."""
    regenerated = recipe.data.regenerate.backend != "none"
    sources = [find_files(source) for source in recipe.data.sources]
    encoder = load_encoder(recipe)
    if regenerated:
        sources = [answer_source(recipe, sources, encoder)]
    inputs = _inputs(recipe, sources, encoder)
    store = _current_store(recipe.tokens_dir, inputs)
    if store is None:
        mix = Mix(sources, None if regenerated else recipe.data.max_rows, recipe.seed)
        mix.announce()
        _write_store(recipe, mix, encoder, inputs)
        store = TokenStore(recipe.tokens_dir)
    store.details["tally"].update(_coverage(store, recipe, encoder))  # not stored: it depends on the head
    tally = row_counts_of(store)
    _check_dropped(tally, recipe)
    say(tally.report())
    if tally.rows_dropped:
        say(f"Every dropped row is listed in {_dropped_path(recipe)}.")
    if recipe.data.held_out and not tally.held_out_samples:
        warn("Nothing is held out, because the data has only one distinct conversation.")
    return store


def row_counts_of(store: TokenStore) -> RowCounts:
    return RowCounts(**store.details["tally"])


def _coverage(store: TokenStore, recipe: Recipe, encoder: RowEncoder) -> dict[str, Any]:
    tokenizer = encoder.template.tokenizer
    counts = {
        name: count_tokens(split, encoder.vocab_size) for name, split in store.splits.items() if len(split)
    }
    size = draft_vocabulary_size(recipe.draft.vocab_size, encoder.vocab_size)
    protected = protected_tokens(tokenizer, stop_tokens(recipe.target.model, tokenizer))
    vocabulary = choose_vocabulary(counts["train"], size, protected)
    return {
        "draft_vocab_size": size,
        "coverage": {name: coverage(counts[name], vocabulary) for name in counts},
    }


def _inputs(recipe: Recipe, sources: list[SourceFiles], encoder: RowEncoder) -> dict[str, Any]:
    settings = recipe.data.model_dump(include=_SETTINGS)
    return {
        "the data": [source.digest() for source in sources],
        "the tokenizer with its template": tokenizer_digest(encoder.template.tokenizer),
        "the mask rules": _MASK_RULES,
        "the vocabulary size": encoder.vocab_size,
        "seed": recipe.seed,
        **{f"data.{name}": value for name, value in settings.items()},
    }


def _current_store(folder: Path, inputs: dict[str, Any]) -> TokenStore | None:
    with suppress(UserError):  # absent or damaged: tokens are cheap to make again
        store = TokenStore(folder)
        changes = differences(store.details.get("inputs", {}), inputs)
        if not changes:
            say(f"The tokens in {folder} are up to date.")
            return store
        say(f"Preparing the tokens again: {'; '.join(changes)}.")
    return None


def _dropped_path(recipe: Recipe) -> Path:
    return recipe.tokens_dir.with_name("dropped_rows.jsonl")


def _write_store(recipe: Recipe, mix: Mix, encoder: RowEncoder, inputs: dict[str, Any]) -> None:
    with (
        write_tokens(recipe.tokens_dir) as writer,
        tempfile.TemporaryFile(dir=recipe.tokens_dir.parent) as file,
    ):
        splitter = Splitter(file)
        with atomic_file(_dropped_path(recipe)) as path, path.open("w", encoding="utf-8") as dropped:
            tally = _read(recipe, mix, encoder, splitter, dropped)
        _check_dropped(tally, recipe)
        for split, sample in splitter.shuffled(recipe.data.held_out, recipe.seed):
            writer.add(split, sample)
            tally.held_out_samples += split == "held_out"
        writer.details.update(inputs=inputs, tally=asdict(tally))


def _read(recipe: Recipe, mix: Mix, encoder: RowEncoder, splitter: Splitter, dropped: TextIO) -> RowCounts:
    tally = RowCounts()
    with progress("Tokenizing", len(mix), "rows") as bar, closing(tokenize(mix, encoder, recipe)) as outcomes:
        for place, outcome in outcomes:
            tally.add(place, outcome)
            if isinstance(outcome, BadRow):
                print(
                    json.dumps({"row": place, "reason": outcome.reason, "detail": outcome.detail}),
                    file=dropped,
                )
            else:
                splitter.add(outcome)
            bar.advance()
    return tally


def _check_dropped(tally: RowCounts, recipe: Recipe) -> None:
    share = tally.rows_dropped / tally.rows_read
    if not tally.rows_kept:
        problem = f"The data has nothing to supervise: all of its {tally.rows_read:,} rows were dropped."
    elif share > recipe.data.max_dropped:
        problem = (
            f"{tally.rows_dropped:,} of {tally.rows_read:,} rows ({share:.0%}) were dropped, more than "
            f"data.max_dropped={recipe.data.max_dropped:g} allows. Put them right, or raise the limit."
        )
    else:
        return
    lines = [problem, *tally.dropped_lines(), f"Every dropped row is listed in {_dropped_path(recipe)}."]
    if "no reply" in tally.dropped:
        lines.append("data.regenerate.backend=local lets the target answer rows that have only prompts.")
    raise UserError("\n".join(lines))
