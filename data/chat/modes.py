"""The mode of a row: the values that the chat template's variables had when the row was served."""

import inspect
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from eagle3_mla.data.chat.program_replies import reply_writer
from eagle3_mla.data.chat.replies import ReplyWriter
from eagle3_mla.data.chat.template import REFUSED, ChatTemplate
from eagle3_mla.data.conversations.conversation import (
    THINK_CLOSE,
    THINK_OPEN,
    BadRow,
    Conversation,
    Message,
    RequestSettings,
)
from eagle3_mla.data.requests.served import THINKING_SWITCHES
from eagle3_mla.errors import UserError

THINKING = "thinking"
NOT_THINKING = "not thinking"
Variables = tuple[tuple[str, Any], ...]
# A row may set a template's variables, but not the arguments that choose the template or what it is given.
_ARGUMENTS = re.compile(
    r"self|messages|conversation|tools|documents|chat_template|add_generation_prompt|continue_final_message"
    r"|tokenize\w*|padding|truncation|max_length|return_\w+|\w+_tokens?"
)
_PROGRAM_SWITCH = re.compile("thinking|effort")  # a program's source names much that is no variable
MAX_MODES = 64  # the writers of this many are cached


class Modes:
    """The reply writers of a template's modes. The options of the `usual` writer override a row's own."""

    def __init__(self, usual: ReplyWriter) -> None:
        self._usual = usual
        self._writer_with = lru_cache(MAX_MODES)(self._new_writer)

    @cached_property
    def switch(self) -> str | None:
        """The variable that turns thinking on and off, if the template has one that the user leaves open."""
        for name in THINKING_SWITCHES:
            if self._is_open(name):
                other = self._writer_with(((name, not self._usual.thinks),))
                if isinstance(other, ReplyWriter) and other.thinks != self._usual.thinks:
                    return name
        return None

    def variables(self, served: RequestSettings) -> Variables:
        """Return those of a request's variables that take effect."""
        own = tuple(entry for entry in served.variables if self._is_open(entry[0]))
        return (*own, (self.switch, served.thinking)) if self.switch and served.thinking is not None else own

    def writer(self, served: RequestSettings) -> ReplyWriter:
        variables = self.variables(served)
        found = self._writer_with(variables) if variables else self._usual
        if isinstance(found, str):
            raise BadRow(REFUSED, f"with the request's switches: {found}")
        return found

    def thinking_of(self, conversation: Conversation) -> bool | None:
        """Return whether the row was served with thinking on, or None if it does not tell."""
        if conversation.served.thinking is not None or not self.switch:
            return conversation.served.thinking
        replies = [message for message in conversation.messages if message.role == "assistant"]
        if replies and (thinking := self._thinking_of_ids(replies[-1])) is not None:
            return thinking
        if any(reply.reasoning and not reply.reasoning.isspace() for reply in replies):
            return True
        # A history often lacks its reasoning, and a reply that was cut off may be nothing but reasoning.
        if conversation.served.is_request:
            replies = replies[-1:] if conversation.messages[-1].role == "assistant" else []
        answers = (reply for reply in replies if not reply.cut_off or reply.reasoning == "")
        is_answered = any(reply.content or reply.tool_calls for reply in answers)
        return False if is_answered else None

    def _thinking_of_ids(self, reply: Message) -> bool | None:
        """Return the thinking mode that a reply's regenerated token ids were made in, if it has any."""
        if reply.generated and reply.generated.tokenizer:
            for thinking in (True, False):
                if self.writer(RequestSettings(thinking)).ids_digest == reply.generated.tokenizer:
                    return thinking
        return None

    def _is_open(self, name: str) -> bool:
        return name in self._names and name not in self._usual.template.options

    @cached_property
    def _names(self) -> set[str]:
        template = self._usual.template
        names = {name for name in names_in(template) if not _ARGUMENTS.fullmatch(name)}
        return set(filter(_PROGRAM_SWITCH.search, names)) if template.is_program else names

    def _new_writer(self, variables: Variables) -> ReplyWriter | str:
        """Return the writer, or why the template refuses these variables."""
        usual = self._usual.template
        try:
            return reply_writer(ChatTemplate(usual.tokenizer, dict(variables) | usual.options, usual.images))
        except UserError as error:
            return str(error)


def names_in(template: ChatTemplate) -> set[str]:
    """Return the words in the template's code, among which are all the variables that it reads."""
    code = " ".join(re.findall(r"\{[{%].*?[%}]\}", str(template.tokenizer.chat_template), re.DOTALL))
    if template.is_program:
        code = inspect.getsource(type(template.tokenizer).apply_chat_template)
    return set(re.findall(r"\w+", code))


def thinking_in(turns: Sequence[str]) -> bool | None:
    """Return whether any of these rendered turns reasons after its header. None if they have no think tag."""
    tagged = [turn.partition(THINK_CLOSE) for turn in turns if THINK_OPEN in turn or THINK_CLOSE in turn]
    if not tagged:
        return None
    return any(not closer or thought.replace(THINK_OPEN, "").strip() for thought, closer, _ in tagged)


def mode_name(thinking: bool | None) -> str | None:
    """Return what reports call a mode."""
    return None if thinking is None else THINKING if thinking else NOT_THINKING
