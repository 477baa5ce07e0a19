"""Finding the replies in text that already carries the template. Only here do markers decide the mask."""

import re
from collections.abc import Sequence
from dataclasses import replace

from eagle3_mla.data.chat.replies import ANSWER, CALL, QUESTION, RESULT, ReplyWriter
from eagle3_mla.data.chat.turns import PartialSample
from eagle3_mla.data.conversations.conversation import THINK_CLOSE, THINK_OPEN, BadRow, Message

_NAME = "zqname"  # a made-up speaker's name, to see whether the header includes it
_THINK_TAG = re.compile(f"{THINK_OPEN}|{THINK_CLOSE}")
_MARKER = r"(?:<[|｜][^<>\s]{1,40}>|</?s>|<(?:bos|sop|start_of_turn|end_of_turn)>|\[/?INST\]|\[gMASK\])"
_MARKED_START = re.compile(rf"\s*+{_MARKER}.*?{_MARKER}", re.DOTALL)


class RenderedReader:
    def __init__(self, writer: ReplyWriter) -> None:
        self._writer = writer
        self._template = writer.template
        prompt_end = writer.after_question
        self.header = _THINK_TAG.split(prompt_end)[0]
        headers = [re.escape(self.header)]
        endings = [writer.ending]
        named = self._before_answer([QUESTION], replace(ANSWER, name=_NAME))
        if _NAME in named:
            headers.append(re.escape(named).replace(_NAME, "[^<\n]{1,64}"))
        if self._template.call_form.writes_results and self._template.call_form.writes_calls:
            headers.append(self._header_after_results())
            endings.append(writer.call_ending)
        # A think tag that ends the generation prompt was not generated, so it is not supervised.
        tags = (prompt_end[len(self.header) :], THINK_CLOSE)
        self._start = re.compile(f"(?:{_any_of(headers)})(?:{_any_of([re.escape(t) for t in tags])})?")
        self._end = re.compile(_any_of([re.escape(ending) for ending in endings]))

    def sample(self, text: str, max_length: int) -> PartialSample:
        sample = PartialSample()
        position = 0
        while (start := self._start.search(text, position)) and start.end() < len(text):
            if len(sample.tokens) > max_length:
                break
            end = self._end.search(text, start.end())
            stop = end.end() if end else len(text)
            encode = self._template.encode_continuation if position else self._template.encode
            sample.add(encode(text[position : start.end()], max_length), supervised=False)
            sample.add(
                self._template.encode_continuation(text[start.end() : stop], max_length), supervised=True
            )
            position = stop
        if not sample.tokens:
            raise BadRow("no reply", f"the text has no reply after the target's header {self.header!r}")
        return sample

    def first_prompt(self, text: str) -> str | None:
        """Return the text before its first reply, or None if it does not carry the template."""
        start = self._start.search(text) if self.header.strip() else None
        return text[: start.end()] if start and self._writer.before_question[-6:] in text else None

    def ends_in_header(self, prompt: str) -> bool:
        """Return whether a prompt is already rendered: it has a user's header, and ends in the reply's."""
        if self._writer.before_question[-6:] not in prompt:
            return False
        rest = prompt.rpartition(self.header)[2] if self.header.strip() else prompt
        if rest != prompt and not _THINK_TAG.sub("", rest).strip():
            return True
        # After a tool's result, a template may write another header.
        starts = self._start.finditer(prompt) if _MARKED_START.match(prompt) else ()
        return any(start.end() >= len(prompt.rstrip()) for start in starts)

    def require_unrendered(self, prompt: str) -> None:
        """Refuse a prompt that `ends_in_header` does not know, if it already carries some template."""
        if _MARKED_START.match(prompt):
            raise BadRow(
                "a rendered prompt that does not end in the target's header",
                f"it has another model's template, or goes on after {self.header!r}",
            )

    def _before_answer(self, history: Sequence[Message], answer: Message) -> str:
        text = self._template.render([*history, answer], prompt=False)
        between = text.rpartition(history[-1].content)[2].partition(answer.content)[0]
        return _THINK_TAG.split(between)[0]

    def _header_after_results(self) -> str:
        """Return a regular expression for the text between the last tool result and the reply to it."""
        header = self._before_answer([QUESTION, CALL, RESULT], ANSWER)
        two_calls = replace(CALL, tool_calls=CALL.tool_calls * 2)
        text = self._template.render([QUESTION, two_calls, RESULT, RESULT], prompt=False)
        between_results = text.split(RESULT.content)[1]
        # DeepSeek writes no header here, only the result's end marker, which also stands between results.
        if between_results.startswith(header):
            return f"(?!{re.escape(between_results)}){re.escape(header)}"
        return re.escape(header)


def _any_of(patterns: Sequence[str]) -> str:
    return "|".join(pattern for pattern in patterns if pattern) or "(?!)"
