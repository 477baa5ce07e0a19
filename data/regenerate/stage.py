"""The `regenerate` stage: what has to be answered, what already is, and whether that still holds."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from eagle3_mla.console import progress, say
from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.conversations.conversation import BadRow, Conversation
from eagle3_mla.data.regenerate.conversation_replay import Replay
from eagle3_mla.data.regenerate.journal import Journal
from eagle3_mla.data.regenerate.self_prompts import SelfPrompts
from eagle3_mla.data.sources.finding import SourceFiles, find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.records import Record
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat, differences, fingerprint
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import tokenizer_digest
from eagle3_mla.recipe.data import Source
from eagle3_mla.recipe.schema import Recipe

ANSWERS = StoredFormat("eagle3-mla answers", 1)
_SETTINGS = {"max_new_tokens", "temperature", "top_p", "extra_body", "prompt_openings", "prompt_tokens"}


def answers_path(recipe: Recipe) -> Path:
    return recipe.output_dir.expanduser() / "answers" / "answers.jsonl"


def regenerate(
    recipe: Recipe, overwrite: bool = False, retry_dropped: bool = False, aux_layers: Sequence[int] = ()
) -> None:
    """Answer the rows that are not finished yet, if the recipe asks for regeneration.

    `aux_layers` are the states to record for `record_features`.
    """
    if recipe.data.regenerate.backend == "none":
        return
    path = answers_path(recipe)
    sources, encoder = [find_files(source) for source in recipe.data.sources], load_encoder(recipe)
    if any(file.resolve() == path.resolve() for source in sources for file in source.files):
        raise UserError(f"data.path includes {path}, which this run writes. Choose another output_dir.")
    inputs = _inputs(recipe, sources, encoder)
    if _is_complete(recipe, inputs) and not retry_dropped:
        say(f"The answers in {path} are up to date.")
        return
    # What can be refused at once is refused before `overwrite` deletes anything.
    if recipe.data.regenerate.backend == "local":
        from eagle3_mla.data.regenerate.local import require_room

        require_room(recipe, aux_layers)
    mix = Mix(sources, recipe.data.max_rows, recipe.seed)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another output_dir.") from error
    try:  # the commands lock all of output_dir; this guards the answers against any other caller
        with FileLock(path.with_name("answers.lock"), timeout=0):
            _check_earlier_answers(recipe, inputs, overwrite)
            if retry_dropped and path.exists():
                Journal(path, _manifest(recipe)["rows"]).put_in_order(only_answered=True)
            _answer_the_rest(recipe, mix, encoder, inputs, aux_layers)
    except Timeout as error:
        raise UserError(f"Another process is writing {path}. Wait for it, or stop it.") from error


def answer_source(recipe: Recipe, sources: list[SourceFiles], encoder: RowEncoder) -> SourceFiles:
    """The finished answers, which take the place of the recipe's data."""
    if not _is_complete(recipe, _inputs(recipe, sources, encoder)):
        raise UserError(
            f"The answers in {answers_path(recipe).parent} are missing, unfinished or made with other "
            "settings. Run `eagle3-mla regenerate` on this recipe first."
        )
    return find_files(Source(path=str(answers_path(recipe))))


def _inputs(recipe: Recipe, sources: list[SourceFiles], encoder: RowEncoder) -> dict[str, Any]:
    """What decides the answers. The server's address and the pace of the work do not."""
    data = recipe.data
    rows_are_drawn = data.max_rows or any(source.weight for source in data.sources)
    settings = data.regenerate.model_dump(mode="json", include=_SETTINGS)
    return {
        "the data": [source.digest() for source in sources],
        "the model": _model_identity(recipe),
        "the tokenizer with its template": tokenizer_digest(encoder.template.tokenizer),
        "seed": recipe.seed if rows_are_drawn else None,
        "data.max_rows": data.max_rows,
        "data.template_options": data.template_options,
        **{f"target.{name}": value for name, value in recipe.target.config_overrides.items()},
        **{f"data.regenerate.{name}": value for name, value in settings.items()},
    }


def _model_identity(recipe: Recipe) -> Any:
    if recipe.data.regenerate.backend == "server":
        return recipe.data.regenerate.model or recipe.target.model
    if ModelFiles(recipe.target.model).folder is None:
        return recipe.target.model
    from eagle3_mla.model.target.checkpoint import ModelWeights

    return fingerprint(ModelWeights(recipe.target.model).digests())


def _manifest(recipe: Recipe) -> dict[str, Any]:
    folder = answers_path(recipe).parent
    return ANSWERS.read(folder) if ANSWERS.path(folder).exists() else {}


def _is_complete(recipe: Recipe, inputs: dict[str, Any]) -> bool:
    manifest, path = _manifest(recipe), answers_path(recipe)
    return (
        path.is_file()
        and manifest.get("finished_bytes") == path.stat().st_size
        and manifest.get("self_prompts") == recipe.data.regenerate.self_prompts
        and not differences(manifest["inputs"], inputs)
    )


def _check_earlier_answers(recipe: Recipe, inputs: dict[str, Any], overwrite: bool) -> None:
    manifest, path = _manifest(recipe), answers_path(recipe)
    if not path.exists():
        return
    changes = differences(manifest["inputs"], inputs) if manifest else ["their manifest.json is gone"]
    if (before := manifest.get("self_prompts", 0)) > recipe.data.regenerate.self_prompts:
        changes.append(f"data.regenerate.self_prompts was {before}, and can only grow")
    holds_no_answer = manifest and not Journal(path, manifest["rows"]).answered
    if holds_no_answer or (changes and overwrite):
        path.unlink()
        shutil.rmtree(recipe.recording_dir, ignore_errors=True)
    elif changes:
        raise UserError(
            f"The answers in {path} were made with other settings: {'; '.join(changes)}. Pass --overwrite "
            "to replace them, or choose another output_dir."
        )


def _answer_the_rest(
    recipe: Recipe, mix: Mix, encoder: RowEncoder, inputs: dict[str, Any], aux_layers: Sequence[int]
) -> None:
    settings, path = recipe.data.regenerate, answers_path(recipe)
    rows = len(mix) + settings.self_prompts
    manifest = {"inputs": inputs, "rows": rows, "self_prompts": settings.self_prompts}
    ANSWERS.write(path.parent, manifest)
    journal = Journal(path, rows)
    mix.announce()
    say(
        f"Answering {rows - len(journal):,} rows" + (f"; {len(journal):,} are done." if len(journal) else ".")
    )

    with progress("Answering", rows, "rows", done=len(journal)) as bar:

        def finish(replay: Replay) -> None:
            journal.append(replay.stored_row())
            bar.advance()

        written = journal.prompts_from(len(mix))
        self_prompts = SelfPrompts(settings.prompt_openings, recipe.seed, written, settings.prompt_tokens)
        replays = _replays(mix, rows, journal, encoder, self_prompts)
        if settings.backend == "server":
            from eagle3_mla.data.regenerate.remote import answer_remotely

            answer_remotely(recipe, encoder.writer, replays, finish)
        elif len(journal) < rows:
            from eagle3_mla.data.regenerate.local import answer_locally

            answer_locally(recipe, encoder.writer, replays, finish, aux_layers)

    notes = "".join(f"\n  {note}: {count:,}" for note, count in journal.notes.items())
    if not journal.answered:
        raise UserError(f"None of the {rows:,} rows got an answer. {path} gives each one's reason.{notes}")
    journal.put_in_order()
    ANSWERS.write(path.parent, manifest | {"finished_bytes": path.stat().st_size})
    say(f"Answered {journal.answered:,} of {rows:,} rows, in {path}.{notes}")
    if journal.answered < rows:
        say("`eagle3-mla regenerate --retry-dropped` tries the rows without an answer again.")


def _replays(
    mix: Mix, rows: int, journal: Journal, encoder: RowEncoder, self_prompts: SelfPrompts
) -> Iterator[Replay]:
    for index, record in enumerate(mix):
        if index not in journal:
            yield Replay(index, record.place, _conversation(record, encoder))
    for index in range(len(mix), rows):
        if index not in journal:
            yield Replay(index, "a prompt that the target wrote", self_prompts)


def _conversation(record: Record, encoder: RowEncoder) -> Conversation | BadRow:
    try:
        content = record.row().content
    except BadRow as error:
        return error
    if not isinstance(content, Conversation) or encoder.is_rendered_prompt(content):
        return BadRow(
            "not a conversation",
            "it is rendered text or tokens; name prompts in data.columns.prompt",
        )
    return content
