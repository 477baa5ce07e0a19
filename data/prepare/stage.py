"""The `prepare` stage: from the user's rows to the token store."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import say, warn
from eagle3_mla.data.chat.loading import image_reader
from eagle3_mla.data.conversations.conversation import IMAGES_DROPPED
from eagle3_mla.data.images.folder import STORED_REFERENCE
from eagle3_mla.data.images.links import image_change, record_images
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
from eagle3_mla.data.prepare.row_checks import (
    count_rows,
    empty_side,
    require_length,
    split_warnings,
    too_many_dropped,
)
from eagle3_mla.data.prepare.row_counts import RowCounts
from eagle3_mla.data.prepare.splitting import RowSplit, split_rows
from eagle3_mla.data.prepare.tokenized_rows import TokenizedRows
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.names import SELF_PROMPTS, source_names
from eagle3_mla.data.stores.tokens import (
    SPLITS,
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
_IMAGES = "images"  # only the details of tokens whose rows have images have this key
_SETTINGS = {
    "max_rows",
    "max_length",
    "held_out",
    "template_options",
    "reasoning",
    "samples_per_conversation",
}


@dataclass(frozen=True)
class StagedTokens:
    """A recipe's tokens, which wait in a scratch folder if they are new."""

    digests: Digests
    commit: Callable[[], TokenStore]  # makes them the run's, and prints what they hold
    is_new: bool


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
    current = _current_store(run, identity)
    with ExitStack() as staging:

        def commit() -> TokenStore:
            staging.close()
            store = current or TokenStore(recipe.tokens_dir)
            store.upgrade()
            answers.upgrade()
            if not current:
                _delete_unused_images(run, store)
            return _report(store, run)

        staged = current
        if staged is None:
            mix = answers.mix()
            if not answered:
                mix.print_summary()
            used = [] if _has_current_rules(recipe) else used_digests(recipe)
            staged = staging.enter_context(_staged_store(run, mix, recipe, identity, answered, used))
        yield StagedTokens(staged.digests, commit, current is None)


def _delete_unused_images(run: RunInputs, store: TokenStore) -> None:
    """Delete the images that no token or answer names, unless the data itself may name them.

    Data in the run's folder can, such as a copy of earlier answers. Not all of its rows need have been read.
    """
    if not run.recipe.images_dir.exists():
        return
    run_dir = run.recipe.run_dir.resolve()
    if any(file.resolve().is_relative_to(run_dir) for source in run.sources for file in source.files):
        return
    used = {name.partition("-")[0] for name in store.image_files}
    with suppress(FileNotFoundError), run.recipe.answers_file.open(errors="replace") as lines:
        used.update(found[2] for line in lines for found in STORED_REFERENCE.finditer(line))
    run.images.delete_unused(used)


def _report(store: TokenStore, run: RunInputs) -> TokenStore:
    recipe = run.recipe
    store.details["tally"].update(_coverage(store, run))  # not stored: it depends on the head
    counts = row_counts_of(store)
    if problem := too_many_dropped(counts, recipe, recipe.dropped_rows_file):
        raise UserError(problem)
    say(counts.report())
    if counts.rows_dropped:
        say(f"Every dropped row is listed in {recipe.dropped_rows_file}.")
    for warning in (*split_warnings(counts, run), *counts.cut_warnings(recipe.data.max_length)):
        warn(warning)
    return store


def row_counts_of(store: TokenStore) -> RowCounts:
    return RowCounts(**store.details["tally"])


def write_store(run: RunInputs, mix: Mix, paths: RunPaths, answered: SourceFiles | None = None) -> TokenStore:
    """Tokenize `mix`, or the file in which it was `answered`, into the token store of `paths`."""
    with _staged_store(run, mix, paths, answered=answered):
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
    images = run.images if identity or answered else image_reader(run.encoder, recipe.data, paths.images_dir)
    with atomic_file(list_file) as listing, tempfile.TemporaryFile(dir=paths.run_dir) as scratch:
        rows = TokenizedRows(scratch, run, mix, answered, images)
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
        counts = count_rows(split, names, listing)
        counts.rows_left_out_by_where = mix.left_out
        if not (problem := too_many_dropped(counts, recipe, list_file) or empty_side(counts, run)):
            with write_tokens(paths.tokens_dir) as writer:
                _write_samples(split, writer, counts)
                _write_names(split, writer, is_regenerated=answered is not None)
                if not (answered or paths.tokens_dir.exists() or used):  # a run that has begun goes on
                    require_length(counts, recipe)
                writer.source_names = names
                writer.details.update(details, tally=counts.as_stored())
                if identity and images.has_met_images:
                    writer.details[_IMAGES] = record_images(images, writer.folder)
                yield writer.finish()
    if problem:
        if not (answered or paths.tokens_dir.exists()):  # nothing rests on them, and the network may be back
            images.forget_failed_fetches()
        raise UserError(problem)
    list_file.replace(paths.dropped_rows_file)


def _write_samples(split: RowSplit, writer: TokenWriter, counts: RowCounts) -> None:
    digests: set[str] = set()
    for side, indices in split.order.items():
        for index, source in zip(indices, split.sources(side), strict=True):
            sample = split.rows.sample_with_images(index)
            digests.update(image.digest for image in sample.images)
            writer.add(side, sample, source)
            counts.add_stored(side, sample)
        writer.record_conversations(side, split.conversations(side))
    counts.images = len(digests)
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


def _image_changes(run: RunInputs, store: TokenStore) -> list[str]:
    """Return why the same rows would now give other tokens for their images."""
    if entry := store.details.get(_IMAGES):
        change = image_change(run.images, run.origins, store.folder, entry)
        return [change] if change else []
    dropped = store.details.get("tally", {}).get("dropped", {})
    return (
        ["rows with images are now kept"] if IMAGES_DROPPED in dropped and not run.images.use.refusal else []
    )


def _current_store(run: RunInputs, identity: Identity) -> TokenStore | None:
    recipe = run.recipe
    folder = recipe.tokens_dir
    try:
        store = TokenStore(folder)
        store.verify()
        store.verify_images()
    except LaterVersion:
        raise
    except UserError as error:  # tokens are cheap to make again
        if token_files(folder):
            fault = f"{error.path} {error.fault}." if isinstance(error, Damaged) else error
            warn(f"{fault} The tokens are prepared again.")
        return None
    changes = identity.changes_since(Identity(store.details.get("inputs", {}))) or _image_changes(run, store)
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
