"""How earlier releases split the rows: 05b99b2 by the seed, and 219603e by each row's own opening.

They serve only to make the lost tokens of such a run again, so that it resumes on the features that it has.
"""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from eagle3_mla.data.conversations.conversation import Conversation, Pretokenized, Row
from eagle3_mla.data.conversations.fingerprints import DATE_OR_TIME, Fingerprint, digest, is_held_out
from eagle3_mla.data.sources.held_out import Use
from eagle3_mla.data.stores.selections import Selections
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.recipe.data import DataSettings, SourceRole
from eagle3_mla.recipe.schema import Recipe, RunFolder
from eagle3_mla.staleness import Digests

_MIN_REPEATS = 0.01  # of all replies: below it, 219603e supervised every copy


def used_digests(recipe: Recipe) -> list[Digests]:
    """Return the digests of the tokens behind the run's checkpoints and behind its features."""
    features = RunFolder(recipe.run_dir).features_dir
    found = trained_tokens(recipe.checkpoints_dir)
    found += [selection.digests for selection in Selections(features).all() if not selection.run]
    run = recipe.run_dir.resolve()
    found += [
        selection.digests for selection in Selections(recipe.features_dir).all() if selection.run == run
    ]
    with suppress(UserError, LookupError, TypeError):  # only a store of version 1 names its tokens
        found.append(read_json(features / "manifest.json")["settings"]["tokens"])
    return found


def uses_by_opening(rows: Iterable[tuple[SourceRole, Fingerprint]], settings: DataSettings) -> list[Use]:
    """Return what 219603e did with each row. The evaluation set comes first."""
    evaluated_turns: set[int] = set()
    evaluated_starts: set[int] = set()
    uses = []
    for role, fingerprint in rows:
        turns = fingerprint.turns
        if role == "eval_path":
            evaluated_turns.update(turns)
            evaluated_starts.add(turns[: settings.split_turns][-1])
            uses.append(Use.HELD_OUT)
        elif turns[-1] in evaluated_turns or not evaluated_starts.isdisjoint(turns):
            uses.append(Use.IN_EVALUATION_SET)
        elif not is_held_out(fingerprint.opening(settings.split_turns), settings.held_out):
            uses.append(Use.TRAIN)
        else:
            uses.append(Use.REPLACED if role == "path" and settings.eval_path else Use.HELD_OUT)
    return uses


def repeated_by_prefix(rows: Iterable[tuple[int, int, Row]]) -> dict[int, list[int]]:
    """Return the indices of the replies that 219603e left to another row, by row.

    Each row comes with its number and its source. Two replies were the same if all before them was.
    """
    numbers = array("q")
    indices = array("q")
    found = array("Q")
    last = array("Q")
    for number, source, row in rows:
        replies = _reply_digests(row.content) if isinstance(row.content, Conversation) else []
        for index, reply in replies:
            numbers.append(number)
            indices.append(index)
            found.append(reply ^ source)
            last.append(replies[-1][1] ^ source)
    digests = np.array(found)
    endings = np.array(last)
    order = np.lexsort((digests != endings, digests))
    owners = order[np.searchsorted(digests[order], digests)]
    repeats = np.flatnonzero((digests != endings) & (endings[owners] != endings))
    repeated: dict[int, list[int]] = {}
    for entry in repeats.tolist() if len(repeats) >= _MIN_REPEATS * len(digests) else ():
        repeated.setdefault(numbers[entry], []).append(indices[entry])
    return repeated


def _reply_digests(conversation: Conversation) -> list[tuple[int, int]]:
    running = xxh3_64()
    digests = []
    for index, message in enumerate(conversation.messages):
        text = DATE_OR_TIME.sub("", message.content) if message.role == "system" else message.content
        calls = [(call.name, "".join(call.arguments.split())) for call in message.tool_calls]
        running.update(f"\0{message.role}{calls}{text.strip()}".encode(errors="surrogatepass"))
        if message.role == "assistant" and not message.context_only:
            digests.append((index, running.intdigest()))
    return digests


def split_by_seed(
    rows: Iterable[tuple[Row, Sequence[Sample]]], share: float, seed: int
) -> dict[Split, NDArray[np.int64]]:
    """Return the samples of each split in their stored order, numbered through all of the rows.

    Rows with the same first question stay together, or, if those are too many, identical rows.
    """
    first_questions = array("Q")
    whole_rows = array("Q")
    sample_counts = array("q")
    for row, samples in rows:
        tokens = b"".join(sample.tokens.tobytes() for sample in samples)
        first_questions.append(digest(_first_question(row, tokens)))
        whole_rows.append(digest(tokens))
        sample_counts.append(len(samples))
    rng = np.random.default_rng(seed)
    wanted = min(max(round(share * len(whole_rows)), 1), len(whole_rows) - 1) if share else 0
    chosen = _choose_groups(np.array(first_questions), wanted, rng)
    if chosen.sum() < wanted:
        chosen = _choose_groups(np.array(whole_rows), wanted, rng)
    is_held_out = np.repeat(chosen, sample_counts)
    order = rng.permutation(len(is_held_out))
    return {"train": order[~is_held_out[order]], "held_out": order[is_held_out[order]]}


def _first_question(row: Row, tokens: bytes) -> bytes:
    if isinstance(row.content, Conversation):
        return next((m.content for m in row.content.messages if m.role == "user"), "").encode()
    if isinstance(row.content, Pretokenized) and row.content.conversation_id:
        return row.content.conversation_id.encode()
    return tokens


def _choose_groups(digests: NDArray[np.uint64], wanted: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Choose about `wanted` rows, in whole groups of equal digests, and never every group."""
    groups, sizes = np.unique(digests, return_counts=True)
    small_enough = np.flatnonzero(sizes <= max(wanted, sizes.min()))
    order = rng.permutation(small_enough)[: len(groups) - 1]
    rows_before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(digests, groups[order[rows_before < wanted]])
