"""One conversation whose replies are being regenerated turn by turn, locally or by a server."""

import json
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.conversation import (
    UNANSWERED,
    BadRow,
    Conversation,
    Message,
    RequestSettings,
    ToolCall,
)
from eagle3_mla.data.conversations.messages import openai_message, url_part
from eagle3_mla.data.images.folder import stored_reference
from eagle3_mla.data.regenerate.self_prompts import SelfPrompts, whole_sentences

VARIABLES = "chat_template_kwargs"  # the column of an answer that has its own mode
PROMPT_TOKENS = 256  # the most in a prompt that the target writes for itself
PROMPT_ATTEMPTS = 6
OTHER_CALLS = "Conversations that end early because the target's tool calls differ from the recorded ones"
CUT_SHORT = "Conversations that end early, after an answer that was cut off"
LATER_TURN_FAILED = "Conversations that end early, at a turn that could not be answered"


class Replay:
    """A conversation that is being answered.

    Until it is `finished`, it awaits a reply to `history`, or first a prompt if `needs_prompt`.
    """

    def __init__(self, index: int, location: str, conversation: Conversation | BadRow | SelfPrompts) -> None:
        self.index = index
        self.location = location
        self.history: list[Message] = []
        self.notes: list[str] = []
        self.recorded_calls: tuple[ToolCall, ...] = ()  # the calls of the reply that is being replaced
        self._self_prompts = conversation if isinstance(conversation, SelfPrompts) else None
        self.needs_prompt = self._self_prompts is not None
        self.prompt_attempts = 0
        self.finished = False
        self.answers = 0
        self._failure = BadRow("no question", "no message from a user")
        self.tools = conversation.tools if isinstance(conversation, Conversation) else ()
        self.served = conversation.served if isinstance(conversation, Conversation) else RequestSettings()
        self._rest = deque(conversation.messages if isinstance(conversation, Conversation) else ())
        self._only_questions = all(message.role != "assistant" for message in self._rest)
        if isinstance(conversation, BadRow):
            self.fail(conversation)
        elif isinstance(conversation, Conversation):
            self._advance()

    @property
    def opening(self) -> str:
        """The first words of the next attempt at a prompt, which the target continues."""
        return self._self_prompts.opening(self.index, self.prompt_attempts) if self._self_prompts else ""

    @property
    def prompt_tokens(self) -> int:
        return (self._self_prompts and self._self_prompts.cut_at) or PROMPT_TOKENS

    def add_prompt(self, rest: str | None, ended: bool = True) -> None:
        """Record an attempt at a prompt.

        `rest` is what the target wrote after the opening. `ended` is false if it hit `prompt_tokens`.
        """
        if rest and not ended:
            rest = whole_sentences(rest) if self._self_prompts and self._self_prompts.cut_at else None
        prompt = (self.opening + rest).strip() if rest and rest.strip() else ""
        self.prompt_attempts += 1
        if prompt and self._self_prompts and self._self_prompts.claim(prompt):
            self.history.append(Message("user", prompt))
            self.needs_prompt = False
        elif self.prompt_attempts == PROMPT_ATTEMPTS:
            self.fail(BadRow("no prompt", f"{PROMPT_ATTEMPTS} attempts were empty, too long or repeats"))

    def add_reply(self, reply: Message, calls_unknown_tool: bool = False) -> None:
        """Add the target's reply.

        The recorded tool results answer the recorded calls, so other calls end the conversation.
        """
        same_calls = not calls_unknown_tool and _names_and_arguments(
            reply.tool_calls
        ) == _names_and_arguments(self.recorded_calls)
        if same_calls:
            pairs = zip(reply.tool_calls, self.recorded_calls, strict=True)
            reply = replace(reply, tool_calls=tuple(replace(new, id=old.id) for new, old in pairs))
        self.history.append(reply)
        self.answers += 1
        if same_calls and not reply.cut_off:
            self._advance()
        else:
            self.finished = True
            self.notes += [CUT_SHORT if reply.cut_off else OTHER_CALLS] if self._rest else []

    def fail(self, failure: BadRow) -> None:
        """End the conversation here. Turns that are already answered are kept."""
        self.finished = True
        self._failure = failure
        self.notes += [LATER_TURN_FAILED] if self.answers else []

    def stored_row(self) -> dict[str, Any]:
        row: dict[str, Any] = {"index": self.index, "source": self.location}
        if not self.answers:
            return row | {UNANSWERED: {"reason": self._failure.reason, "detail": self._failure.detail}}
        last_reply = max(i for i, message in enumerate(self.history) if message.role == "assistant")
        messages = [_stored_message(message) for message in self.history[: last_reply + 1]]
        optional = {"tools": list(self.tools), "notes": self.notes}
        row |= {"messages": messages} | {key: value for key, value in optional.items() if value}
        return row | self.sampling | ({VARIABLES: self._variables} if self._variables else {})

    @property
    def sampling(self) -> dict[str, float]:
        """The request's own temperature and top-p, where they apply."""
        given = {"temperature": self.served.temperature, "top_p": self.served.top_p}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def _variables(self) -> dict[str, Any]:
        switch = {} if self.served.thinking is None else {"thinking": self.served.thinking}
        return dict(self.served.variables) | switch

    def _advance(self) -> None:
        """Copy recorded messages into `history` up to the next reply that has to be generated."""
        self.recorded_calls = ()
        prompted = False
        while self._rest:
            message = self._rest.popleft()
            if message.role == "assistant" and prompted and not message.context_only:
                self.recorded_calls = message.tool_calls
                return
            if message.role == "assistant" and not prompted and self.answers:
                continue  # more of the answer that has just been replaced
            self.history.append(message)
            prompted = prompted if message.role == "system" else message.role != "assistant"
            if prompted and self._only_questions:
                return
        self.finished = not prompted


def _names_and_arguments(calls: Sequence[ToolCall]) -> list[tuple[str, Any]]:
    return [(call.name, parsed_arguments(call)) for call in calls]


def parsed_arguments(call: ToolCall) -> Any:
    try:
        return json.loads(call.arguments, strict=False)
    except (ValueError, RecursionError):
        return call.arguments


def _stored_message(message: Message) -> dict[str, Any]:
    stored = openai_message(message, lambda image: url_part(stored_reference(image)))
    if message.cut_off:
        stored["finish_reason"] = "length"
    if message.context_only:
        stored["weight"] = 0
    if message.generated:
        stored |= {"token_ids": list(message.generated.ids), "tokenizer": message.generated.tokenizer}
    return stored
