"""The target's chat template and tokenizer, as a server applies them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from jinja2 import UndefinedError

from eagle3_mla.data.chat.images import TargetImages
from eagle3_mla.data.chat.tool_calls import CallForm, probe_call_form, with_call_ids
from eagle3_mla.data.conversations.conversation import (
    IMAGES_DROPPED,
    BadRow,
    ImageReference,
    Message,
    images_of,
)
from eagle3_mla.data.conversations.messages import openai_message, read_messages
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import Tokenizer, has_chat_program
from eagle3_mla.recipe.data import RowFormat

Tools = Sequence[dict[str, Any]]
REFUSED = "refused by the chat template"
_WORD = re.compile(r"\w+")
_ONLY_IDS = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
_CHARACTERS_PER_TOKEN = 16  # several times the usual number


class ChatTemplate:
    """A tokenizer with its chat template. `options` are the template's own variables, such as `thinking`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Mapping[str, Any] | None = None,
        images: TargetImages | None = None,
    ) -> None:
        self.is_program = has_chat_program(tokenizer)
        if not (tokenizer.chat_template or self.is_program):
            raise UserError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template. Use the chat version of "
                "the model, or give a Jinja file as data.chat_template."
            )
        self.tokenizer = tokenizer
        self.options = dict(options or {})
        self.images = images
        # Given any option, Kimi's Python tokenizer logs a warning and takes a slow path that adds spaces.
        self._takes_no_options = not getattr(tokenizer, "is_fast", False) and not tokenizer.encode("")

    def prompt_ids(
        self, messages: Sequence[Message | Mapping[str, Any]], tools: Tools = (), limit: int | None = None
    ) -> list[int]:
        """Return the ids of the history and the generation prompt.

        Reasoning in earlier answers may be in any spelling.
        """
        history = self.history(read_messages(list(messages), RowFormat()))
        return self.prompt(history, tools, limit)[1]

    def prompt(self, history: Sequence[Message], tools: Tools, limit: int | None) -> tuple[str, list[int]]:
        """Return the text and the tokens that a reply to `history` follows."""
        text = self.render(history, tools)
        ids = self.program_ids(history, tools) if self.is_program else self.encode(text, limit)
        return text, self.with_images(text, ids, history, limit)

    def with_images(
        self, text: str, ids: list[int], messages: Sequence[Message], limit: int | None
    ) -> list[int]:
        """Return the `ids` of the rendered `text` of `messages`, with the tokens of their images."""
        images = images_of(messages)
        return self._require_images().expanded(text, ids, images, limit) if images else ids

    def for_server(self, messages: Sequence[Message], tools: Tools) -> tuple[list[dict[str, Any]], Tools]:
        """Return the messages and tools of the chat request whose prompt is that of `messages`."""
        request = (list(map(openai_message, messages)), list(tools))
        return tuple(self._require_images().escaped(request)) if images_of(messages) else request

    def program_ids(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = True) -> list[int]:
        """Return a chat program's ids.

        A chat program encodes each piece apart, so a user's text never becomes a special token.
        """
        return list(self._call(*self._as_read(messages, tools), prompt, tokenize=True, return_dict=False))

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with the call ids that the target would have given them."""
        uses_tools = any(message.tool_calls or message.role == "tool" for message in messages)
        return with_call_ids(messages, self.call_form.numbering) if uses_tools else list(messages)

    def render(self, messages: Sequence[Message], tools: Tools = (), prompt: bool = True) -> str:
        """Render the messages as text. `prompt` adds the generation prompt."""
        return self._apply(*self._as_read(messages, tools), prompt)

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Tokenize text. The template writes the start token itself, so none is added.

        A tokenizer needs some 200 bytes a character. So given a `limit`, it sees only as much of a long text
        as gives over twice that many tokens. The first `limit` of them are those of the whole text.
        """
        options = {} if self._takes_no_options else _ONLY_IDS
        size = len(text) if limit is None else _CHARACTERS_PER_TOKEN * max(limit, 1024)
        while True:
            ids = list(self.tokenizer.encode(text[:size], **options))
            if limit is None or size >= len(text) or len(ids) > 2 * limit + 1:
                return ids
            size *= 2

    def encode_continuation(self, text: str, limit: int | None = None) -> list[int]:
        """Encode text that follows other tokens, without the space that some tokenizers put first."""
        return self.encode(self._anchor + text, limit)[1 if self._anchor else 0 :]

    def decode(self, ids: Sequence[int]) -> str:
        """Decode ids to text.

        It drops an image's negative ids, and ids past the tokenizer, which a padded output head can draw.
        """
        options = {} if self._takes_no_options else {"clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode([token for token in ids if 0 <= token < self._size], **options))

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def markers(self) -> frozenset[str]:
        """The strings that are tokens of their own."""
        return frozenset({*self.tokenizer.get_added_vocab(), *self.tokenizer.all_special_tokens})

    @cached_property
    def call_form(self) -> CallForm:
        return probe_call_form(lambda messages, tools: self._apply(messages, tools, prompt=False))

    @cached_property
    def _anchor(self) -> str:
        """A special token to put before a continuation, or nothing if the tokenizer has none."""
        token = self.tokenizer.eos_token or ""
        return token if len(self.encode(token)) == 1 else ""

    def _require_images(self) -> TargetImages:
        if not self.images or self.images.refusal:
            raise BadRow(IMAGES_DROPPED, (self.images and self.images.refusal) or "")
        return self.images

    def _as_read(self, messages: Sequence[Message], tools: Tools) -> tuple[list[dict[str, Any]], Tools]:
        """Return the messages and tools as vLLM gives them to the template."""
        given = [self._as_read_by_template(message) for message in messages]
        if not any(message.parts for message in messages):
            return given, tools
        images = self._require_images()
        if any(isinstance(part, ImageReference) for message in messages for part in message.parts):
            raise BadRow(IMAGES_DROPPED)  # no `ImageReader` has read them
        given, tools = images.escaped((given, tools))
        for message in given if self.is_program else ():
            if isinstance(message["content"], list):
                message["content"] = images.as_text(message["content"])
        return given, tools

    def _as_read_by_template(self, message: Message) -> dict[str, Any]:
        if message.tool_calls and self.call_form.arguments_as_object:
            calls = [replace(call, arguments=_arguments(call.arguments)) for call in message.tool_calls]
            message = replace(message, tool_calls=tuple(calls))
        return openai_message(message, lambda _: {"type": "image"})

    def _apply(self, messages: list[dict[str, Any]], tools: Tools, prompt: bool) -> str:
        return str(self._call(messages, tools, prompt, tokenize=False))

    def _call(self, messages: list[dict[str, Any]], tools: Tools, prompt: bool, **output: bool) -> Any:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, add_generation_prompt=prompt, **output, **self.options
            )
        except Exception as error:  # a template is a program, and can fail in any way
            cause = self._without_quotes(error, f"{messages} {tools}")
            raise BadRow(REFUSED, f"{type(error).__name__}: {cause!r}") from error

    def _without_quotes(self, error: Exception, given: str) -> str:
        """Return the error's text without the words that it took from the row, since logs show it."""
        if isinstance(error, TypeError | AttributeError | UndefinedError):  # these name types and attributes
            return str(error)[:200]
        own_words = set(_WORD.findall(str(self.tokenizer.chat_template)))
        return _WORD.sub(
            lambda word: "…" if word[0] not in own_words and word[0] in given else word[0], str(error)[:200]
        )


def _arguments(text: str) -> Any:
    try:
        arguments = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise BadRow("malformed tool", "a call's arguments are not a JSON object")
    return arguments
