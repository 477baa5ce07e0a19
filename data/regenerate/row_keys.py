"""The key under which a row's answer is found again: a hash of all that decides the answer.

That is the settings, the request's own settings, the tools, and the prompts with their images. Of a reply
that is to be replaced only its tool calls count, since they decide whether the recorded results can follow.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from eagle3_mla.data.conversations.conversation import BadRow, Conversation, Message, ToolCall
from eagle3_mla.data.images.reader import ImageUse
from eagle3_mla.data.regenerate.conversation_replay import VARIABLES, Replay, parsed_arguments

NO_KEY = "0" * 32  # the key of a row that asks nothing


class RowKeys:
    """The keys of rows under one recipe.

    `settings` is a digest of what decides any answer, and `prompting` of what decides a self prompt.
    `thinks` is the mode of a row that has none of its own.
    The digest of `images` counts in rows that have any.
    """

    def __init__(self, settings: str, prompting: str, thinks: bool, images: ImageUse | None = None) -> None:
        self._images = images
        self._thinks = thinks
        self.settings = settings
        self._prompting = prompting

    def of_turns(self, conversation: Conversation | BadRow) -> list[str]:
        """Return a key for the conversation up to each reply that will be generated.

        The last is the row's.
        """
        replay = Replay(0, "", conversation)
        while not replay.finished:
            replay.add_reply(Message("assistant", tool_calls=replay.recorded_calls))
        return self.of_stored_turns(replay.stored_row()) if replay.answers else [NO_KEY]

    def of_self_prompt(self, number: int) -> str:
        return xxh3_128_hexdigest(f"{self.settings} {self._prompting} {number}".encode())

    def of_stored_turns(self, row: Mapping[str, Any]) -> list[str]:
        """Return the keys of `of_turns` for a line of `answers.jsonl`."""
        digest = xxh3_128(json.dumps([self.settings, row.get("tools")]).encode())
        keys = []
        prompted = False
        if own := self._own_settings(row):
            digest.update(json.dumps(own, sort_keys=True).encode())
        for message in row["messages"]:
            if message["role"] == "assistant" and prompted and message.get("weight") != 0:
                keys.append(digest.hexdigest())
                digest.update(_calls(message.get("tool_calls", ())).encode())
            else:
                digest.update(json.dumps(message, sort_keys=True).encode())
            if isinstance(message.get("content"), list) and self._images and not self._images.refusal:
                digest.update(self._images.digest.encode())
            prompted = prompted if message["role"] == "system" else message["role"] != "assistant"
        return keys

    def _own_settings(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Return the row's own request settings.

        A request that only spells out the usual mode has the key of one that does not.
        """
        own = {name: row[name] for name in ("temperature", "top_p") if name in row}
        variables = dict(row.get(VARIABLES, {}))
        if variables.get("thinking") == self._thinks:
            del variables["thinking"]
        return own | {VARIABLES: variables} if variables else own


def _calls(calls: Sequence[Mapping[str, Any]]) -> str:
    """Return the tool calls as text that does not depend on the formatting of their arguments."""
    parsed = [ToolCall(call["function"]["name"], call["function"]["arguments"], call["id"]) for call in calls]
    return json.dumps([(call.id, call.name, parsed_arguments(call)) for call in parsed], sort_keys=True)
