"""The tokenization of a dataset's row into samples, each with its loss mask.

A conversation gets its mask in `turns.py`, and text that already carries the template in `rendered_text.py`.
A pretokenized row brings its own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from eagle3_mla.data.chat import notes
from eagle3_mla.data.chat.modes import MAX_MODES, Modes, mode_name, thinking_in
from eagle3_mla.data.chat.program_replies import reply_writer
from eagle3_mla.data.chat.rendered_text import RenderedReader
from eagle3_mla.data.chat.replies import ReplyWriter
from eagle3_mla.data.chat.template import REFUSED, ChatTemplate
from eagle3_mla.data.chat.turns import PartialSample, TurnMerger
from eagle3_mla.data.conversations.conversation import (
    THINK_CLOSE,
    THINK_OPEN,
    BadRow,
    Conversation,
    Message,
    Pretokenized,
    RenderedText,
    RequestSettings,
)
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.storage.deepseek_v32_template import is_v32_template
from eagle3_mla.model.vision.image import Image
from eagle3_mla.recipe.data import DataSettings


@dataclass(frozen=True)
class EncodedRow:
    samples: list[Sample]
    cut: bool  # tokens or whole replies were left out because of `max_length`
    notes: Counter[str]
    mode: str | None = None  # None if the template has no modes, or the row does not show its own


class RowEncoder:
    """The encoder from rows to samples.

    A *mode* is a setting of the template's variables, such as thinking on or off. `encode` finds each row's
    mode. The other methods keep to the mode of `template`, and `in_mode` gives the encoder of another.
    """

    def __init__(
        self,
        template: ChatTemplate,
        settings: DataSettings,
        vocab_size: int,
        writer: ReplyWriter | None = None,
    ) -> None:
        self.template = template
        self._settings = settings
        self.vocab_size = vocab_size
        self.writer = writer or reply_writer(template)
        self.modes = Modes(self.writer)
        self._with_writer = lru_cache(MAX_MODES)(
            lambda other: RowEncoder(other.template, settings, vocab_size, other)
        )

    def served(self, content: Conversation | RenderedText | Pretokenized) -> RequestSettings:
        """Return what the row says of its request, with the thinking that its replies show."""
        given = content.served if isinstance(content, Conversation) else RequestSettings()
        if not self._settings.row_modes:
            return replace(given, thinking=None, variables=())
        if not self.modes.switch:
            return given
        if (turns := self._rendered_turns(content)) is not None:
            return replace(given, thinking=thinking_in(turns))
        if isinstance(content, Conversation):
            return replace(given, thinking=self.modes.thinking_of(content))
        return given

    def in_mode(self, served: RequestSettings) -> "RowEncoder":
        writer = self.modes.writer(served)
        return self if writer is self.writer else self._with_writer(writer)

    def encode(self, content: Conversation | RenderedText | Pretokenized) -> EncodedRow:
        return self.in_mode(self.served(content))._encode(content)

    def _encode(self, content: Conversation | RenderedText | Pretokenized) -> EncodedRow:
        note_counts = Counter[str]()
        limit = self._settings.max_length
        if isinstance(content, Pretokenized):
            self._check_ids(content.ids)
            uncut = [PartialSample(list(content.ids), list(content.mask))]
        elif isinstance(content, RenderedText):
            uncut = [self._rendered.sample(content.text, limit)]
        elif self.is_rendered_prompt(content):
            uncut = [self._completion(*content.messages)]
            note_counts[notes.CUT_OFF] += content.messages[-1].cut_off
        else:
            uncut = self._conversation(content, note_counts)
        cut = note_counts[notes.PAST_MAX_LENGTH] > 0 or any(len(sample.tokens) > limit for sample in uncut)
        samples = [
            Sample(np.array(s.tokens[:limit], np.int32), np.array(s.mask[:limit], bool)) for s in uncut
        ]
        samples = [sample for sample in samples if len(sample.label_positions)]
        if isinstance(content, Conversation) and (images := content.images):
            assert self.template.images
            samples = [self.with_images(sample, images) for sample in samples]
            for sample in samples:
                if sample.images:
                    self.template.images.require_no_marker(sample.tokens.tolist())
        if not samples and cut:
            raise BadRow("prompt too long", f"no reply starts within data.max_length={limit}")
        if not samples:
            raise BadRow("nothing to supervise", "no reply has two supervised tokens")
        return EncodedRow(samples, cut, +note_counts, self.mode_of(content))

    def with_images(self, sample: Sample, images: Sequence[Image]) -> Sample:
        """Return the sample with those of its conversation's `images` that its tokens reach."""
        assert self.template.images
        seen = self.template.images.processor.seen_in(sample.tokens.tolist(), images)
        return Sample(sample.tokens, sample.mask, tuple(seen))

    def mode_of(self, content: Conversation | RenderedText | Pretokenized) -> str | None:
        """Return the name of this encoder's mode, or of the one that a rendered row shows."""
        if isinstance(content, Pretokenized) or not (self.writer.thinks or self.writer.knows_thinking):
            return None
        turns = self._rendered_turns(content)
        return mode_name(self.writer.thinks if turns is None else thinking_in(turns))

    def _rendered_turns(self, content: Conversation | RenderedText | Pretokenized) -> list[str] | None:
        """Return the text after each header whose reply is supervised, if the row carries the template."""
        if isinstance(content, Conversation) and self.is_rendered_prompt(content):
            return [content.messages[0].content.rpartition(self._rendered.header)[2]]
        if isinstance(content, RenderedText):
            return content.text.split(self._rendered.header or None)[1:]
        return None

    def prompt(self, conversation: Conversation, limit: int | None = None) -> list[int]:
        """Return the tokens that a reply to the last message would follow in a sample.

        Negative ones stand for the vectors of `conversation.images`.
        """
        first = conversation.messages[0].content
        if conversation.may_be_rendered and len(conversation.messages) == 1:
            rendered = first if self._rendered.ends_in_header(first) else self._rendered.first_prompt(first)
            if rendered:
                return self.template.encode(rendered, limit)
        history = [self.writer.as_history(self._as_written(message)) for message in conversation.messages]
        return self.template.prompt_ids(history, conversation.tools, limit)

    def tool_notes(self, conversation: Conversation) -> list[str]:
        defined = [tool["function"].get("name") for tool in conversation.tools]
        calls = (call for message in conversation.messages for call in message.tool_calls)
        found = [notes.UNDEFINED_TOOL] if any(call.name not in defined for call in calls) else []
        if conversation.tools and not self.template.call_form.lists_tools:
            found.append(notes.TOOLS_IGNORED)
        has_system_prompt = conversation.messages[0].role == "system"
        if (
            conversation.tools
            and has_system_prompt
            and is_v32_template(self.template.tokenizer.chat_template)
        ):
            found.append(notes.TOOLS_ORDER)
        return found

    def template_omits(self, message: Message) -> bool:
        """Return whether this is a tool's call or result that the template does not write."""
        if message.tool_calls:
            return not self.template.call_form.writes_calls
        return message.role == "tool" and not self.template.call_form.writes_results

    def is_rendered_prompt(self, conversation: Conversation) -> bool:
        return conversation.may_be_rendered and self._rendered.ends_in_header(
            conversation.messages[0].content
        )

    @cached_property
    def _rendered(self) -> RenderedReader:
        return RenderedReader(self.writer)

    def _without_stop_token(self, reply: Message) -> Message:
        """Strip a trailing stop token.

        A reply decoded with its special tokens ends in the stop token, which would be added twice.
        """
        ending = self.writer.ending
        content = reply.content.rstrip()
        ends = ending and content.endswith(ending)
        return replace(reply, content=content.removesuffix(ending)) if ends else reply

    def _completion(self, prompt: Message, reply: Message | None = None) -> PartialSample:
        if reply is None:
            raise BadRow("no reply", "the row has only a prompt")
        sample = PartialSample()
        limit = self._settings.max_length
        sample.add(self.template.encode(prompt.content, limit), supervised=False)
        sample.add(self.writer.ids(self._without_stop_token(reply), prompt.content, limit), supervised=True)
        return sample

    def _conversation(self, conversation: Conversation, note_counts: Counter[str]) -> list[PartialSample]:
        if conversation.may_be_rendered:
            self._rendered.require_unrendered(conversation.messages[0].content)
        messages = [self._validate_message(message, note_counts) for message in conversation.messages]
        note_counts.update(self.tool_notes(conversation))
        merger = TurnMerger(self.writer, messages, conversation.tools, self._settings.max_length)
        uncut = merger.samples(self._settings.samples_per_conversation)
        note_counts += merger.notes
        return uncut

    def _validate_message(self, message: Message, note_counts: Counter[str]) -> Message:
        """Refuse what the template cannot render, and drop token ids that are another tokenizer's."""
        if self.template_omits(message):
            if failure := self.template.call_form.failure:
                raise BadRow(REFUSED, f"on a tool call, {failure}")
            raise BadRow("tools unknown to the template", "it would leave out the calls or their results")
        if message.generated and message.generated.tokenizer not in (None, self.writer.ids_digest):
            note_counts[notes.OTHER_TOKENIZER] += 1
            message = replace(message, generated=None)
        if message.generated:
            self._check_ids(message.generated.ids)
        return self._as_written(message)

    def _as_written(self, message: Message) -> Message:
        if message.role == "assistant" and not message.cut_off:
            message = self._without_stop_token(message)
        if message.reasoning and self._settings.reasoning == "keep" and not self.writer.knows_thinking:
            closer = "" if message.cut_off and not message.content else THINK_CLOSE
            inline = f"{THINK_OPEN}{message.reasoning}{closer}{message.content}"
            tags = THINK_OPEN + (closer if message.prefilled > len(message.reasoning) else "")
            prefilled = message.prefilled and message.prefilled + len(tags)
            message = replace(message, content=inline, reasoning=None, prefilled=prefilled)
        return message

    def _check_ids(self, ids: tuple[int, ...]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise BadRow("malformed tokens", f"the target's ids run from 0 to {self.vocab_size - 1}")
