"""The `prepare` stage: from the user's rows to the token store."""

import json
import tempfile
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import progress, say, warn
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
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.tokens import Approve, TokenStore, write_tokens
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import tokenizer_digest
from eagle3_mla.recipe.schema import Recipe, RunPaths
from eagle3_mla.staleness import Identity

_MASK_RULES = 1  # increase it when the same rows would give other tokens, so that old stores are rebuilt
_SETTINGS = {
    "max_rows",
    "max_length",
    "held_out",
    "template_options",
    "reasoning",
    "samples_per_conversation",
}


def prepare(recipe: Recipe) -> TokenStore:
    """This stage alone."""
    return prepare_tokens(RunInputs(recipe))


def prepare_tokens(run: RunInputs, approve: Approve | None = None) -> TokenStore:
    """Write `tokens/`, unless it already holds these rows prepared in this way.

    `approve` sees the tokens in either case. New ones replace the old only after it has.
    """
    recipe, answers = run.recipe, Answers(run)
    sources = [answers.as_source()] if answers.wanted else run.sources
    identity = _identity(run, sources)
    store = _current_store(recipe.tokens_dir, identity)
    if store is None:
        mix = Mix(sources, None if answers.wanted else recipe.data.max_rows, recipe.seed)
        mix.announce()
        store = write_store(run, mix, recipe, identity, approve)
    elif approve:
        approve(store.digests)
    store.details["tally"].update(_coverage(store, run))  # not stored: it depends on the head
    counts = row_counts_of(store)
    if problem := _too_many_dropped(counts, recipe, recipe):
        raise UserError(problem)
    say(counts.report())
    if counts.rows_dropped:
        say(f"Every dropped row is listed in {recipe.dropped_rows_file}.")
    if recipe.data.held_out and not counts.held_out_samples:
        warn("Nothing is held out, because the data has only one distinct conversation.")
    return store


def row_counts_of(store: TokenStore) -> RowCounts:
    return RowCounts(**store.details["tally"])


def write_store(
    run: RunInputs,
    mix: Mix,
    paths: RunPaths,
    identity: Identity | None = None,
    approve: Approve | None = None,
) -> TokenStore:
    """Tokenize `mix` into the token store of `paths`. If too many rows are dropped, only list those."""
    recipe = run.recipe
    with atomic_file(paths.dropped_rows_file) as listing, tempfile.TemporaryFile(dir=paths.run_dir) as file:
        splitter = Splitter(file)
        with listing.open("w", encoding="utf-8") as dropped:
            counts = _read_rows(run, mix, splitter, dropped)
        if not (problem := _too_many_dropped(counts, recipe, paths)):
            with write_tokens(paths.tokens_dir, approve) as writer:
                for split, sample in splitter.shuffled(recipe.data.held_out, recipe.seed):
                    writer.add(split, sample)
                    counts.held_out_samples += split == "held_out"
                writer.details.update(inputs=identity.settings if identity else {}, tally=asdict(counts))
    if problem:
        raise UserError(problem)
    return TokenStore(paths.tokens_dir)


def _coverage(store: TokenStore, run: RunInputs) -> dict[str, Any]:
    vocab_size = run.encoder.vocab_size
    counts = {name: count_tokens(split, vocab_size) for name, split in store.splits.items() if len(split)}
    size = draft_vocabulary_size(run.recipe.draft.vocab_size, vocab_size)
    vocabulary = choose_vocabulary(counts["train"], size, protected_tokens(run.tokenizer, run.stop_tokens))
    return {
        "draft_vocab_size": size,
        "coverage": {name: coverage(counts[name], vocabulary) for name in counts},
    }


def _identity(run: RunInputs, sources: list[SourceFiles]) -> Identity:
    settings = run.recipe.data.model_dump(include=_SETTINGS)
    return Identity(
        {
            "the data": [source.digest() for source in sources],
            "the tokenizer with its template": tokenizer_digest(run.tokenizer),
            "the mask rules": _MASK_RULES,
            "the vocabulary size": run.encoder.vocab_size,
            "seed": run.recipe.seed,
            **{f"data.{name}": value for name, value in settings.items()},
        }
    )


def _current_store(folder: Path, identity: Identity) -> TokenStore | None:
    with suppress(UserError):  # absent or damaged: tokens are cheap to make again
        store = TokenStore(folder)
        changes = identity.changes_since(Identity(store.details.get("inputs", {})))
        if not changes:
            say(f"The tokens in {folder} are up to date.")
            return store
        say(f"Preparing the tokens again: {'; '.join(changes)}.")
    return None


def _read_rows(run: RunInputs, mix: Mix, splitter: Splitter, dropped: TextIO) -> RowCounts:
    counts = RowCounts()
    with (
        progress("Tokenizing", len(mix), "rows") as bar,
        closing(tokenize(mix, run.encoder, run.recipe)) as rows,
    ):
        for place, row in rows:
            counts.add(place, row)
            if isinstance(row, BadRow):
                print(json.dumps({"row": place, "reason": row.reason, "detail": row.detail}), file=dropped)
            else:
                splitter.add(row)
            bar.advance()
    return counts


def _too_many_dropped(counts: RowCounts, recipe: Recipe, paths: RunPaths) -> str | None:
    share = counts.rows_dropped / counts.rows_read
    if not counts.rows_kept:
        problem = f"The data has nothing to supervise: all of its {counts.rows_read:,} rows were dropped."
    elif share > recipe.data.max_dropped:
        problem = (
            f"{counts.rows_dropped:,} of {counts.rows_read:,} rows ({share:.0%}) were dropped, more than "
            f"data.max_dropped={recipe.data.max_dropped:g} allows. Put them right, or raise the limit."
        )
    else:
        return None
    lines = [problem, *counts.dropped_lines(), f"Every dropped row is listed in {paths.dropped_rows_file}."]
    if "no reply" in counts.dropped:
        lines.append("data.regenerate.backend=local lets the target answer rows that have only prompts.")
    return "\n".join(lines)
