"""The `prepare` stage: from the user's rows to the token store."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import say, warn
from eagle3_mla.data.conversations.grouping import Numbers, count_distinct
from eagle3_mla.data.migrations.splits import used_digests
from eagle3_mla.data.migrations.tokens import OUTDATED_RULES
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_conversations,
    count_tokens,
    coverage,
    draft_vocabulary_size,
    protected_tokens,
)
from eagle3_mla.data.prepare.earlier_splits import earlier_splits
from eagle3_mla.data.prepare.row_counts import UNKNOWN_MODE, UNNAMED_MODEL, RowCounts
from eagle3_mla.data.prepare.splitting import RowSplit, split_rows
from eagle3_mla.data.prepare.tokenized_rows import TokenizedRows
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.names import SELF_PROMPTS, source_names
from eagle3_mla.data.stores.tokens import (
    SPLITS,
    UNNAMED,
    Split,
    TokenStore,
    TokenWriter,
    token_files,
    write_tokens,
)
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import LaterVersion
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
# A conversation that has this share of the rows, and at least this many, skews the split.
_LARGE_GROUP_SHARE = 0.25
_LARGE_GROUP_ROWS = 10


@dataclass(frozen=True)
class StagedTokens:
    """A recipe's tokens, which wait in a scratch folder if they are new."""

    digests: Digests
    commit: Callable[[], TokenStore]  # makes them the run's, and prints what they hold


def prepare_tokens(run: RunInputs) -> TokenStore:
    """Write `tokens/`, unless it already holds these rows prepared in this way."""
    with stage_tokens(run) as staged:
        return staged.commit()


@contextmanager
def stage_tokens(run: RunInputs) -> Iterator[StagedTokens]:
    """Yield the recipe's tokens. The block commits them, or raises an error and so leaves the old ones."""
    recipe = run.recipe
    answers = Answers(run)
    answered = answers.as_source() if answers.enabled else None
    identity = _identity(run, answered)
    current = _current_store(recipe, identity)
    with ExitStack() as staging:

        def commit() -> TokenStore:
            staging.close()
            store = current or TokenStore(recipe.tokens_dir)
            store.upgrade()
            answers.upgrade()
            return _report(store, run)

        staged = current
        if staged is None:
            mix = answers.mix()
            if not answered:
                mix.print_summary()
            used = [] if _has_current_rules(recipe) else used_digests(recipe)
            staged = staging.enter_context(_staged_store(run, mix, recipe, identity, answered, used))
        yield StagedTokens(staged.digests, commit)


def _report(store: TokenStore, run: RunInputs) -> TokenStore:
    recipe = run.recipe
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


def write_store(run: RunInputs, mix: Mix, paths: RunPaths) -> TokenStore:
    """Tokenize `mix` into the token store of `paths`, which need not be the run's."""
    with _staged_store(run, mix, paths):
        pass
    return TokenStore(paths.tokens_dir)


@contextmanager
def _staged_store(
    run: RunInputs,
    mix: Mix,
    paths: RunPaths,
    identity: Identity | None = None,
    answered: SourceFiles | None = None,
    used: Sequence[Digests] = (),
) -> Iterator[TokenStore]:
    """Tokenize `mix`, or the file in which it was `answered`. After the block it is the store of `paths`.

    If too many rows are dropped, only list those. If an earlier release's rules give tokens that the run has
    `used`, and today's do not, the store gets those.
    """
    recipe = run.recipe
    names = _source_names(run, answered is not None)
    list_file = paths.refused_rows_file if paths.tokens_dir.exists() else paths.dropped_rows_file
    with atomic_file(list_file) as listing, tempfile.TemporaryFile(dir=paths.run_dir) as scratch:
        rows = TokenizedRows(scratch, run, mix, answered)
        split = split_rows(rows)
        details: dict[str, Any] = {"inputs": identity.settings if identity else {}}
        if used and split.digests() not in used:
            candidates = earlier_splits(scratch, run, mix, answered)
            if earlier := next((each for each in candidates if each.digests() in used), None):
                say(
                    "The rows are split as an earlier release split them, since this run has used that split."
                )
                split = earlier
                details[OUTDATED_RULES] = True
        counts = _count_rows(split, names, listing)
        counts.rows_left_out_by_where = mix.left_out
        if not (problem := _too_many_dropped(counts, recipe, list_file) or _empty_side(counts, run)):
            with write_tokens(paths.tokens_dir) as writer:
                _write_samples(split, writer, counts)
                _write_names(split, writer, is_regenerated=answered is not None)
                if not (answered or paths.tokens_dir.exists() or used):  # a run that has begun goes on
                    _require_length(counts, recipe)
                writer.source_names = names
                writer.details.update(details, tally=asdict(counts))
                yield writer.finish()
    if problem:
        raise UserError(problem)
    list_file.replace(paths.dropped_rows_file)


def _write_samples(split: RowSplit, writer: TokenWriter, counts: RowCounts) -> None:
    for side, indices in split.order.items():
        for index, source in zip(indices, split.sources(side), strict=True):
            sample = split.rows.sample(index)
            writer.add(side, sample, source)
            counts.add_stored(side, sample)
        writer.record_conversations(side, split.conversations(side))
    counts.distinct_tokens = counts.tokens - sum(map(split.shared_tokens, SPLITS))


def _write_names(split: RowSplit, writer: TokenWriter, is_regenerated: bool) -> None:
    """Record each sample's mode and model.

    The model that a regenerated row names did not write its replies.
    """
    rows = split.rows
    for side in SPLITS:
        numbers = split.row_numbers(side)
        writer.record_names(side, "modes", rows.mode_names, np.array(rows.modes)[numbers])
        if not is_regenerated:
            writer.record_names(side, "models", rows.model_names, np.array(rows.models)[numbers])


def _source_names(run: RunInputs, answered: bool) -> list[str]:
    data = run.recipe.data
    return source_names(data.sources) + ([SELF_PROMPTS] if answered and data.regenerate.self_prompts else [])


def _count_rows(split: RowSplit, names: list[str], list_file: Path) -> RowCounts:
    """Return the counts, and list the dropped rows in `list_file`."""
    counts = RowCounts()
    with list_file.open("w", encoding="utf-8") as dropped:
        for row in split.outcomes():
            counts.add(row)
            if row.reason:
                print(
                    json.dumps({"row": row.location, "reason": row.reason, "detail": row.detail}),
                    file=dropped,
                )

    def by_source(numbers_of: Callable[[Split], Numbers]) -> dict[str, dict[str, int]]:
        found = {side: count_distinct(split.sources(side), numbers_of(side), len(names)) for side in SPLITS}
        return {name: {side: int(found[side][i]) for side in SPLITS} for i, name in enumerate(names)}

    counts.sources = by_source(split.row_numbers)
    counts.conversations = by_source(split.conversations)
    counts.models = _rows_by_name(split, split.rows.model_names, split.rows.models, UNNAMED_MODEL)
    counts.modes = _rows_by_name(split, split.rows.mode_names, split.rows.modes, UNKNOWN_MODE)
    counts.largest_group = split.largest_conversation
    return counts


def _rows_by_name(split: RowSplit, names: list[str], indices: Sequence[int], unnamed: str) -> dict[str, int]:
    """Count the stored rows, the commonest name first. Empty if none of them has a name."""
    stored = np.unique(np.concatenate([split.row_numbers(side) for side in SPLITS]))
    found = Counter(np.array(indices)[stored].tolist())
    if set(found) <= {UNNAMED}:
        return {}
    return {unnamed if index == UNNAMED else names[index]: count for index, count in found.most_common()}


def _require_length(counts: RowCounts, recipe: Recipe) -> None:
    """Stop if a length that nobody chose would lose much of the data."""
    data = recipe.data
    if "max_length" not in data.model_fields_set and counts.share_of_replies_lost > data.max_dropped:
        raise UserError(
            f"The default data.max_length={data.max_length} would lose {counts.share_of_replies_lost:.0%} of "
            f"the replies ({counts.replies_lost:,}). Set it to the length that you will serve, or to "
            f"{data.max_length} to accept that."
        )


def _empty_side(counts: RowCounts, run: RunInputs) -> str | None:
    """Return why no store can be written: the training split or an evaluation set is empty."""
    data = run.recipe.data
    sides = list(counts.sources.values())
    for source, rows in zip(run.sources, sides, strict=False):
        if source.files and source.role == "eval_path" and not rows["held_out"]:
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
    data = run.recipe.data
    warnings = []
    if data.held_out and not counts.held_out_samples:
        warnings.append(
            f"Nothing is held out, so no acceptance will be measured: with data.held_out={data.held_out:g}, "
            f"none of the {counts.rows_kept:,} rows falls on that side. Raise it, or give data.eval_path."
        )
    elif data.held_out or data.replay:
        warnings += [
            f"No row of {name} is held out, so its acceptance will not be measured. Raise data.held_out."
            for source, (name, rows) in zip(run.sources, counts.sources.items(), strict=False)
            if source.files and not rows["held_out"] and (source.role == "replay" or not data.eval_path)
        ]
    if data.held_out and not data.eval_path and (shared := _shared_opening(counts)):
        warnings.append(shared.lstrip())
    return warnings


def _shared_opening(counts: RowCounts) -> str:
    """Return a warning, with a leading space, if many rows are one conversation."""
    if counts.largest_group < max(_LARGE_GROUP_ROWS, _LARGE_GROUP_SHARE * counts.rows_kept):
        return ""
    return (
        f" {counts.largest_group:,} of the {counts.rows_kept:,} rows share an opening or exchanges, "
        "and so a side of the split. If only their first turns are the same, raise data.split_turns."
    )


def _coverage(store: TokenStore, run: RunInputs) -> dict[str, Any]:
    vocab_size = run.encoder.vocab_size
    counts = {name: count_tokens(split, vocab_size) for name, split in store.splits.items() if len(split)}
    size = draft_vocabulary_size(run.recipe.draft.vocab_size, vocab_size)
    protected = protected_tokens(run.tokenizer, run.stop_tokens)
    vocabulary = choose_vocabulary(count_conversations(store["train"], vocab_size), size, protected)
    return {
        "draft_vocab_size": size,
        "coverage": {name: coverage(counts[name], vocabulary) for name in counts},
    }


def _identity(run: RunInputs, answered: SourceFiles | None) -> Identity:
    data = run.recipe.data
    settings = data.model_dump(include=_SETTINGS)
    # These count only where they are used, so that stores that are older than they are stay current.
    settings |= data.model_dump(include={"split_turns"}, exclude_defaults=True)
    if data.row_modes:
        settings["row_modes"] = True
    if data.copies == "drop":
        settings["copies"] = data.copies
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


def _is_outdated(store: TokenStore) -> bool:
    return OUTDATED_RULES in store.details or not store["train"].records_conversations


def _has_current_rules(recipe: Recipe) -> bool:
    """Return whether the run's tokens show that it has left the rules of earlier releases behind."""
    try:
        return not _is_outdated(TokenStore(recipe.tokens_dir))
    except UserError:
        return False


def _current_store(recipe: Recipe, identity: Identity) -> TokenStore | None:
    folder = recipe.tokens_dir
    try:
        store = TokenStore(folder)
        store.verify()
    except LaterVersion:
        raise
    except UserError as error:  # tokens are cheap to make again
        if token_files(folder):
            fault = f"{error.path} {error.fault}." if isinstance(error, Damaged) else error
            warn(f"{fault} The tokens are prepared again.")
        return None
    changes = identity.changes_since(Identity(store.details.get("inputs", {})))
    if not changes and not _is_outdated(store):
        say(f"The tokens in {folder} are up to date.")
        return store
    if not changes and any(any(path.glob("*")) for path in (recipe.checkpoints_dir, recipe.features_dir)):
        say(
            f"The tokens in {folder} are kept as an earlier release read and split them, since this run "
            "has used them. A new output_dir gets a split that keeps each conversation on one side."
        )
        return store
    say(f"Preparing the tokens again: {'; '.join(changes) or 'an earlier release made them'}.")
    return None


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
    if "no request" in counts.dropped:
        lines.append("A batch's results are joined to its requests if data.path includes both files.")
    if "unknown speaker" in counts.dropped:
        lines.append("data.speakers gives each speaker's name a role.")
    return "\n".join(lines)
