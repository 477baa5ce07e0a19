"""The text that a model generates for a reply.

Rendering a finished conversation does not give it: templates erase reasoning, rewrite the generation prompt
and leave out the stop token. So the template is shown made-up replies once, and the text around their parts
is put around the real ones. No user's text is ever searched for a marker.

No model needs a table of markers either. If a template has no end marker, like GLM's, the next speaker's
token is the reply's stop token.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from eagle3_mla.data.chat.template import REFUSED, ChatTemplate
from eagle3_mla.data.conversations.conversation import THINK_CLOSE, THINK_OPEN, BadRow, Message, ToolCall
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.target.tokenizer import vocabulary_digest

# Made-up messages. No template contains "zq", so their text is easy to find in what it renders.
QUESTION = Message("user", "zqquestion")
ANSWER = Message("assistant", "zqanswer")
CALL = replace(ANSWER, tool_calls=(ToolCall("f", "{}", "zqcallid0"),))
RESULT = Message("tool", "zqresult", tool_call_id="zqcallid0")
THOUGHT = "zqthought"


def opens_thinking(prompt: str) -> bool:
    return prompt[-64:].rstrip().endswith(THINK_OPEN)


def _common_length(one: Sequence[object], other: Sequence[object]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


class ReplyWriter:
    """The writer of replies, as the model would generate them under one chat template.

    `knows_thinking` says whether the template has a form for reasoning, and `thinks` whether that is on.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        try:
            self.first_prompt = template.render([QUESTION])
            finished = template.render([QUESTION, ANSWER], prompt=False)
            with_reasoning = template.render([QUESTION, replace(ANSWER, reasoning=THOUGHT)], prompt=False)
            padded = template.render([QUESTION, replace(ANSWER, content=f" {ANSWER.content} ")], prompt=False)
        except BadRow as error:
            raise UserError(
                f"The chat template fails on a plain question and answer: {error.detail}."
            ) from error
        if QUESTION.content not in self.first_prompt or ANSWER.content not in finished:
            raise UserError("The chat template leaves out the text of a plain question or answer.")
        self.before_question, _, self.after_question = self.first_prompt.partition(QUESTION.content)
        self._before_answer, _, self._after_answer = finished.partition(ANSWER.content)
        self._trims = f"{ANSWER.content} " not in padded  # the template strips white space from replies
        # What the model generates before its answer's text, such as a space or an empty think block.
        self.lead = self._after_prompt(self._before_answer) or ""
        # A template that renders reasoning shows the tags and the white space that go around it.
        before, found, after = with_reasoning.partition(THOUGHT)
        # `_opener` comes between the prompt and the reasoning, and `_closer` between that and the answer.
        self._opener = self._after_prompt(before) if found else None
        has_tags = THINK_CLOSE in f"{template.tokenizer.chat_template}{finished}{with_reasoning}"
        self.knows_thinking = has_tags or ANSWER.content in after
        if has_tags:
            self.thinks = not self.first_prompt.rstrip().endswith(THINK_CLOSE)
        else:  # it has markers of its own, and thinking is on if the reasoning follows the prompt
            self.thinks = self.knows_thinking and self._opener is not None
        self.thinks = self.thinks or opens_thinking(self.first_prompt)
        self._closer = after.partition(ANSWER.content)[0] if found else THINK_CLOSE

    def write(self, reply: Message, prompt: str) -> str:
        """Return what the model generates after `prompt`, up to and including its stop token."""
        opened = opens_thinking(prompt)
        reasoning = reply.reasoning if self.thinks else None
        answer = reply.content
        if opened and reply.cut_off and reply.reasoning is None and not reply.tool_calls:
            reasoning = answer  # the prompt had the opening tag, and the closing one never came
            answer = ""
        if self._trims:
            reasoning = reasoning and reasoning.strip()
            answer = answer.strip()

        # First comes all that precedes the answer.
        if reasoning:
            text = self._opening(opened)
            text += reasoning.lstrip("\n") if (prompt[-1:] + text).endswith("\n") else reasoning
            if reply.cut_off and not answer and not reply.tool_calls:
                return text
            text = (text.rstrip("\n") if self._closer.startswith("\n") else text) + self._closer
        elif opened:  # the prompt began a think block, which stays empty
            text = self.lead if THINK_CLOSE in self.lead else self._closer
        else:
            text = "" if opens_thinking(self.first_prompt) else self.lead

        # Then comes the answer, without white space that the text before it has already.
        left_out_reasoning = reply.reasoning is not None and not self.thinks
        answer = answer.removeprefix(" ") if text == " " else answer  # a decoded reply has its own space
        text += answer.lstrip("\n") if text.endswith("\n") or left_out_reasoning else answer
        if reply.tool_calls:
            text += self.calls(reply)
        return text if reply.cut_off else text + (self.call_ending if reply.tool_calls else self.ending)

    def ids(self, reply: Message, prompt: str, limit: int | None) -> list[int]:
        """Return the tokens of what `write` gives."""
        return self.template.encode_continuation(self.write(reply, prompt), limit)

    def prefilled_tokens(self, reply: Message, ids: Sequence[int], prompt: str, limit: int | None) -> int:
        """Return how many of the reply's `ids` stand for the prefix that the client wrote."""
        if not reply.prefilled:
            return 0
        reasoning = reply.reasoning and reply.reasoning[: reply.prefilled]
        content = reply.content[: reply.prefilled - len(reasoning or "")]
        prefix = self.ids(Message("assistant", content, reasoning), prompt, limit)
        return _common_length(prefix, ids)

    def must_think(self, prompt: str) -> bool:
        """Return whether the prompt has begun the reply's reasoning."""
        return opens_thinking(prompt)

    def as_history(self, reply: Message) -> Message:
        """Return a reply as later prompts show it.

        With thinking off the model writes no reasoning, so a later prompt shows none either.
        """
        return (
            reply if self.thinks or reply.generated or not reply.reasoning else replace(reply, reasoning=None)
        )

    @cached_property
    def ids_digest(self) -> str:
        """A digest of what stored token ids are valid for: the vocabulary, and thinking on or off."""
        return fingerprint([vocabulary_digest(self.template.tokenizer), self.after_question])

    @cached_property
    def ending(self) -> str:
        """The text from an answer's end through the stop token, which other markers may precede.

        In a template with no end marker (GLM), it is the next speaker's marker.
        """
        eos = self.template.tokenizer.eos_token or ""
        history = [QUESTION, ANSWER]
        following = replace(QUESTION, content="zqnext")
        if not self._after_answer.strip():
            return self._through_first_marker(self._between(history, following)) or eos
        # A template may end a whole text with markers that no turn has.
        in_history = self.template.render([*history, following], prompt=False).partition(ANSWER.content)[2]
        tail = self._after_answer[: _common_length(self._after_answer, in_history)]
        ending = ""
        while marker := self._through_first_marker(tail[len(ending) :]):
            ending += marker
            if any(stop and ending.endswith(stop) for stop in (eos, self.question_ending.strip())):
                break
        return ending or self._through_first_marker(self._after_answer) or eos

    @cached_property
    def call_ending(self) -> str:
        """The stop token's text after a reply with tool calls."""
        finished = self.template.render([QUESTION, CALL], prompt=False)
        if self._after_answer.strip():
            return self.ending if finished.endswith(self._after_answer) else ""
        return self._through_first_marker(self._between([QUESTION, CALL], RESULT)) or self.ending

    @cached_property
    def question_ending(self) -> str:
        """The marker that follows a user's message."""
        return self._through_first_marker(self.after_question) or self.after_question

    def question_in(self, text: str) -> str:
        """Return the user's message in text that a model wrote after the user's header."""
        for ending in filter(None, (self.question_ending, self.ending)):
            text = text.partition(ending)[0]
        return text

    def _opening(self, opened: bool) -> str:
        """Return the text before the reasoning. `opened` says that the prompt already ends in `<think>`."""
        if opened == opens_thinking(self.first_prompt) and self._opener is not None:
            return self._opener
        return "" if opened else THINK_OPEN

    def calls(self, reply: Message) -> str:
        """Return the text of a reply's tool calls, without the stop token."""
        stand_in = Message("assistant", reply.content.strip() and ANSWER.content, tool_calls=reply.tool_calls)
        text = self.template.render([QUESTION, stand_in], prompt=False)
        for start in (self._before_answer + ANSWER.content, self._before_answer, self.first_prompt):
            if text.startswith(start):
                return text[len(start) :].removesuffix(self._after_answer).rstrip()
        raise BadRow(REFUSED, "a reply with tool calls does not follow the generation prompt")

    def _after_prompt(self, text: str) -> str | None:
        return text[len(self.first_prompt) :] if text.startswith(self.first_prompt) else None

    def _between(self, history: Sequence[Message], following: Message) -> str:
        """Return what the template writes after a finished history and before the next message's text."""
        last_line = self.template.render(history, prompt=False).rpartition(ANSWER.content)[2].rstrip()
        longer = self.template.render([*history, following], prompt=False).rpartition(ANSWER.content)[2]
        return longer.removeprefix(last_line).partition(following.content)[0]

    def _through_first_marker(self, text: str) -> str:
        """Return `text` up to the end of its first special token or `<tag>`; empty if it has none."""
        spans = [(text.find(m), -len(m)) for m in self.template.markers if m.strip() and m in text]
        spans += [(tag.start(), -len(tag[0])) for tag in re.finditer(r"<[^<>\s]+>", text)]
        if not spans:
            return ""
        start, negative_length = min(spans)
        return text[: start - negative_length]
