"""The `prepare` stage: from the user's rows to the token store."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TextIO

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import progress, say, warn
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.repeated_replies import Replies
from eagle3_mla.data.migrations.splits import split_by_seed, used_digests
from eagle3_mla.data.migrations.tokens import OUTDATED_RULES
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_tokens,
    coverage,
    draft_vocabulary_size,
    protected_tokens,
)
from eagle3_mla.data.prepare.row_counts import RowCounts
from eagle3_mla.data.prepare.splitting import Order, Splitter
from eagle3_mla.data.prepare.workers import Kept, tokenize
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.names import SELF_PROMPTS, source_names
from eagle3_mla.data.sources.records import Record
from eagle3_mla.data.stores.tokens import Approve, TokenStore, token_files, write_tokens
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.model.target.tokenizer import tokenizer_digest
from eagle3_mla.recipe.schema import Recipe, RunPaths
from eagle3_mla.staleness import Digests, Identity

_MASK_RULES = 1  # increase it when the same rows would give other tokens, so that old stores are rebuilt
_SETTINGS = {
    "max_rows",
    "max_length",
    "held_out",
    "template_options",
    "reasoning",
    "samples_per_conversation",
}
_LARGE_GROUP_SHARE, _LARGE_GROUP_ROWS = 0.25, 10  # from here on, rows with one opening skew the split


def prepare_tokens(run: RunInputs, approve: Approve | None = None) -> TokenStore:
    """Write `tokens/`, unless it already holds these rows prepared in this way.

    `approve` sees the tokens in either case. New ones replace the old only after it has.
    """
    recipe, answers = run.recipe, Answers(run)
    answered = answers.as_source() if answers.wanted else None
    identity = _identity(run, answered)
    store = _current_store(recipe, identity)
    if store is None:
        mix = Mix(run.sources, recipe.data.max_rows, recipe.seed)
        if not answered:
            mix.announce()
        store = write_store(run, mix, recipe, identity, approve, answered)
    elif approve:
        approve(store.digests)
    store.upgrade()
    store.details["tally"].update(_coverage(store, run))  # not stored: it depends on the head
    counts = row_counts_of(store)
    if problem := _too_many_dropped(counts, recipe, recipe.dropped_rows_file):
        raise UserError(problem)
    say(counts.report())
    if counts.rows_dropped:
        say(f"Every dropped row is listed in {recipe.dropped_rows_file}.")
    for warning in (*_split_warnings(counts, run), *counts.cut_warnings(recipe.data.max_length)):
        warn(warning)
    return store


def row_counts_of(store: TokenStore) -> RowCounts:
    return RowCounts(**store.details["tally"])


def write_store(
    run: RunInputs,
    mix: Mix,
    paths: RunPaths,
    identity: Identity | None = None,
    approve: Approve | None = None,
    answered: SourceFiles | None = None,
) -> TokenStore:
    """Tokenize `mix`, or the file in which it was `answered`, into the token store of `paths`.

    If too many rows are dropped, only list those.
    """
    recipe, names = run.recipe, _source_names(run, answered is not None)
    rows = len(mix) + (recipe.data.regenerate.self_prompts if answered else 0)
    list_file = paths.refused_rows_file if paths.tokens_dir.exists() else paths.dropped_rows_file
    with atomic_file(list_file) as listing, tempfile.TemporaryFile(dir=paths.run_dir) as file:

        def read(repeated: Mapping[int, Sequence[int]]) -> tuple[Splitter, RowCounts, Replies]:
            file.seek(0)
            splitter, records = (
                Splitter(file, run.sources, recipe.data),
                mix.matched(answered) if answered else mix,
            )
            if repeated:
                records = (
                    replace(each, repeated=tuple(repeated.get(n, ()))) for n, each in enumerate(records)
                )
            with listing.open("w", encoding="utf-8") as dropped:
                return splitter, *_read_rows(run, records, rows, splitter, dropped)

        splitter, counts, replies = read({})
        used = used_digests(paths) if counts.rows_kept else []
        order = (
            _used_order(splitter, mix.matched(answered) if answered else mix, recipe, used) if used else None
        )
        # A run that has trained on every copy of its replies goes on with those tokens.
        if not order and (repeated := replies.repeated()):
            splitter, counts, _ = read(repeated)
        if not (problem := _too_many_dropped(counts, recipe, list_file)):
            order = order or splitter.order(recipe.seed)
            _count_split(counts, splitter, order, names)
            problem = _empty_side(counts, run)
        if order and not problem:
            with write_tokens(paths.tokens_dir, approve) as writer:
                for split, indices in order.items():
                    for sample, source in splitter.samples(indices):
                        writer.add(split, sample, source)
                        counts.add_stored(split, sample)
                counts.distinct_tokens = counts.tokens - sum(map(splitter.shared_tokens, order.values()))
                writer.source_names = names
                writer.details.update(inputs=identity.settings if identity else {}, tally=asdict(counts))
    if problem:
        raise UserError(problem)
    list_file.replace(paths.dropped_rows_file)
    return TokenStore(paths.tokens_dir)


def _used_order(
    splitter: Splitter, records: Iterable[Record], recipe: Recipe, used: Sequence[Digests]
) -> Order | None:
    """Return the order that gives the very tokens that the run has `used`, if the rules of any release do."""
    order = splitter.order(recipe.seed)
    if splitter.digests(order) in used:
        return order
    order = split_by_seed(splitter.rows(records), recipe.data.held_out, recipe.seed)
    if splitter.digests(order) in used:
        say("The rows are split as an earlier release split them, since this run has used that split.")
        return order
    return None


def _source_names(run: RunInputs, answered: bool) -> list[str]:
    data = run.recipe.data
    return source_names(data.sources) + ([SELF_PROMPTS] if answered and data.regenerate.self_prompts else [])


def _count_split(counts: RowCounts, splitter: Splitter, order: Order, names: list[str]) -> None:
    rows = {split: splitter.rows_by_source(indices) for split, indices in order.items()}
    counts.sources = {name: {split: rows[split][i] for split in rows} for i, name in enumerate(names)}
    counts.largest_group = splitter.largest_group


def _empty_side(counts: RowCounts, run: RunInputs) -> str | None:
    """Why no store can be written: there is nothing to train on, or nothing of an evaluation set is left."""
    data, sides = run.recipe.data, list(counts.sources.values())
    for source, rows in zip(run.sources, sides, strict=False):
        if source.role == "eval_path" and not rows["held_out"]:
            problem = f"No row of the evaluation set {source.source.path} can be used."
            return "\n".join([problem, *counts.dropped_lines()])
    if any(rows["train"] for rows in sides):
        return None
    if data.eval_path:
        return "\n".join(["Nothing is left to train on beside data.eval_path.", *counts.dropped_lines()])
    return (
        f"Nothing is left to train on: with data.held_out={data.held_out:g}, all {counts.rows_kept:,} rows "
        f"fall on the held-out side. Lower it, or add rows.{_shared_opening(counts)}"
    )


def _split_warnings(counts: RowCounts, run: RunInputs) -> list[str]:
    data, warnings = run.recipe.data, []
    if data.held_out and not counts.held_out_samples:
        warnings.append(
            f"Nothing is held out, so no acceptance will be measured: with data.held_out={data.held_out:g}, "
            f"none of the {counts.rows_kept:,} rows falls on that side. Raise it, or give data.eval_path."
        )
    elif data.held_out or data.replay:
        warnings += [
            f"No row of {name} is held out, so its acceptance will not be measured. Raise data.held_out."
            for source, (name, rows) in zip(run.sources, counts.sources.items(), strict=False)
            if not rows["held_out"] and (source.role == "replay" or not data.eval_path)
        ]
    if data.held_out and not data.eval_path and (shared := _shared_opening(counts)):
        warnings.append(shared.lstrip())
    return warnings


def _shared_opening(counts: RowCounts) -> str:
    """Sentences, with a leading space, if many rows open alike."""
    if counts.largest_group < max(_LARGE_GROUP_ROWS, _LARGE_GROUP_SHARE * counts.rows_kept):
        return ""
    return (
        f" {counts.largest_group:,} of the {counts.rows_kept:,} rows have the same opening, and so the same "
        "side of the split. If they are different conversations, raise data.split_turns."
    )


def _coverage(store: TokenStore, run: RunInputs) -> dict[str, Any]:
    vocab_size = run.encoder.vocab_size
    counts = {name: count_tokens(split, vocab_size) for name, split in store.splits.items() if len(split)}
    size = draft_vocabulary_size(run.recipe.draft.vocab_size, vocab_size)
    vocabulary = choose_vocabulary(counts["train"], size, protected_tokens(run.tokenizer, run.stop_tokens))
    return {
        "draft_vocab_size": size,
        "coverage": {name: coverage(counts[name], vocabulary) for name in counts},
    }


def _identity(run: RunInputs, answered: SourceFiles | None) -> Identity:
    data = run.recipe.data
    settings = data.model_dump(include=_SETTINGS)
    # These count only where they are used, so that stores that are older than they are stay current.
    settings |= data.model_dump(include={"split_turns"}, exclude_defaults=True)
    if any(source.name for source in data.sources):
        settings["source names"] = [source.name for source in data.sources]
    sources = [answered, *(s for s in run.sources if s.role != "path")] if answered else run.sources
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


def _current_store(recipe: Recipe, identity: Identity) -> TokenStore | None:
    folder = recipe.tokens_dir
    try:
        store = TokenStore(folder)
        store.verify()
    except UserError as error:  # tokens are cheap to make again
        if token_files(folder):
            fault = f"{error.path} {error.fault}." if isinstance(error, Damaged) else error
            warn(f"{fault} The tokens are prepared again.")
        return None
    changes = identity.changes_since(Identity(store.details.get("inputs", {})))
    if not changes and OUTDATED_RULES not in store.details:
        say(f"The tokens in {folder} are up to date.")
        return store
    if not changes and any(any(path.glob("*")) for path in (recipe.checkpoints_dir, recipe.features_dir)):
        say(
            f"The tokens in {folder} are kept as an earlier release read and split them, since this run "
            "has used them. A new output_dir gets a split that stays as the data grows."
        )
        return store
    say(f"Preparing the tokens again: {'; '.join(changes) or 'an earlier release made them'}.")
    return None


def _read_rows(
    run: RunInputs, records: Iterable[Record], total: int, splitter: Splitter, dropped: TextIO
) -> tuple[RowCounts, Replies]:
    counts, replies = RowCounts(), Replies()
    with (
        progress("Tokenizing", total, "rows") as bar,
        closing(tokenize(records, run.encoder, run.recipe)) as rows,
    ):
        for place, row in rows:
            if isinstance(row, Kept):
                row = splitter.add(row, counts.rows_read) or row
            if isinstance(row, Kept):
                replies.add(counts.rows_read, row.source, row.replies)
            counts.add(place, row)
            if isinstance(row, BadRow):
                print(json.dumps({"row": place, "reason": row.reason, "detail": row.detail}), file=dropped)
            bar.advance()
    return counts, replies


def _too_many_dropped(counts: RowCounts, recipe: Recipe, list_file: Path) -> str | None:
    share = counts.rows_unusable / counts.rows_read
    if not counts.rows_kept:
        problem = f"The data has nothing to supervise: all of its {counts.rows_read:,} rows were dropped."
    elif share > recipe.data.max_dropped:
        problem = (
            f"{counts.rows_unusable:,} of {counts.rows_read:,} rows ({share:.0%}) were dropped, more than "
            f"data.max_dropped={recipe.data.max_dropped:g} allows. Put them right, or raise the limit."
        )
    else:
        return None
    lines = [problem, *counts.dropped_lines(), f"Every dropped row is listed in {list_file}."]
    if "no reply" in counts.dropped:
        lines.append("data.regenerate.backend=local lets the target answer rows that have only prompts.")
    return "\n".join(lines)
