"""Answers without a file of row keys, as version 1 has them.

While their data is unchanged, `Answers.upgrade` writes the keys from it, once. If the data has changed before
that, the keys are recovered here from the stored conversations.
"""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_128_hexdigest

from eagle3_mla.data.conversations.conversation import BadRow, Conversation
from eagle3_mla.data.regenerate.answer_store import KnownAnswers
from eagle3_mla.data.regenerate.conversation_replay import CUT_SHORT, LATER_TURN_FAILED, OTHER_CALLS
from eagle3_mla.data.regenerate.row_keys import RowKeys

_ENDED_EARLY = {CUT_SHORT, OTHER_CALLS, LATER_TURN_FAILED}


def recovered_key(keys: RowKeys, row: Mapping[str, Any], manifest: Mapping[str, Any]) -> str:
    """Return the key of a line of `answers.jsonl`, as far as the line tells it.

    A conversation that ended early has lost its later prompts, so it gets the key of a beginning.
    """
    first_self_prompt = manifest["rows"] - manifest.get("self_prompts", 0)
    if row["index"] >= first_self_prompt:
        return keys.of_self_prompt(row["index"] - first_self_prompt)
    key = keys.of_stored_turns(row)[-1]
    return _key_of_beginning(key) if _ENDED_EARLY.intersection(row.get("notes", ())) else key


def take_by_beginning(
    known: KnownAnswers, keys: RowKeys, row: Conversation | BadRow | None
) -> dict[str, Any] | None:
    """Take the longest answer that ended early and whose conversation began as this row does."""
    for key in reversed(keys.of_turns(row) if row else []):
        if answer := known.take(_key_of_beginning(key), again=False):
            return answer
    return None


def _key_of_beginning(turn_key: str) -> str:
    return xxh3_128_hexdigest(f"{turn_key} and more".encode())
