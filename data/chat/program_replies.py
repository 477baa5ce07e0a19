"""The tokens of a reply where a program builds the prompts, as Kimi-K3's does.

Such a program writes a finished reply just as the model generates it, and encodes each piece of it apart.
So a reply's tokens are what the program adds to a prompt, and no text is encoded here.
"""

from dataclasses import replace
from functools import cached_property

from eagle3_mla.data.chat.replies import ANSWER, QUESTION, THOUGHT, ReplyWriter
from eagle3_mla.data.chat.template import REFUSED, ChatTemplate
from eagle3_mla.data.conversations.conversation import BadRow, Message
from eagle3_mla.errors import UserError


class ProgramReplyWriter(ReplyWriter):
    def __init__(self, template: ChatTemplate) -> None:
        super().__init__(template)
        try:
            self._prompt = template.program_ids([QUESTION])
            with_reasoning = self._finished(replace(ANSWER, reasoning=THOUGHT))
        except BadRow as error:
            raise UserError(
                f"The tokenizer's chat program fails on a plain answer: {error.detail}."
            ) from error
        self.knows_thinking = True
        self.thinks = THOUGHT in template.decode(with_reasoning)
        # How many tokens follow a reply's text, and how many its reasoning if it has no text.
        self._after_text = self._tokens_after(ANSWER, replace(ANSWER, content="1"))
        self._after_reasoning = self._tokens_after(
            *(Message("assistant", "", reasoning=r) for r in (THOUGHT, "1"))
        )

    def ids(self, reply: Message, prompt: str, limit: int | None) -> list[int]:
        if self.thinks and reply.cut_off and reply.reasoning is None and not reply.tool_calls:
            reply = replace(reply, reasoning=reply.content, content="")  # the reasoning never ended
        ids = self._finished(reply)
        if not reply.cut_off:
            return ids
        in_reasoning = self.thinks and not reply.content
        return ids[
            : -(1 if reply.tool_calls else self._after_reasoning if in_reasoning else self._after_text)
        ]

    def write(self, reply: Message, prompt: str) -> str:
        return self.template.decode(self.ids(reply, prompt, None))

    def must_think(self, prompt: str) -> bool:
        return self.thinks

    @cached_property
    def ending(self) -> str:
        return self.template.decode(self._finished(ANSWER)[-1:])

    def _finished(self, reply: Message) -> list[int]:
        ids = self.template.program_ids([QUESTION, replace(reply, name=None)], prompt=False)
        if ids[: len(self._prompt)] != self._prompt:
            raise BadRow(REFUSED, "a finished reply does not follow the generation prompt")
        return ids[len(self._prompt) :]

    def _tokens_after(self, one: Message, other: Message) -> int:
        """Return the length of the end that the two replies have in common."""
        pairs = list(zip(reversed(self._finished(one)), reversed(self._finished(other)), strict=False))
        return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def reply_writer(template: ChatTemplate) -> ReplyWriter:
    return ProgramReplyWriter(template) if template.is_program else ReplyWriter(template)
