"""What is asked of the target for each row: which turns, in which mode and at which temperature."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from xxhash import xxh3_128_digest

from eagle3_mla.data.conversations.conversation import EXACT_COPY, BadRow, Conversation, RequestSettings
from eagle3_mla.data.conversations.exchanges import exchanges_of_conversation
from eagle3_mla.data.requests.history import with_fixed_history
from eagle3_mla.data.requests.served import read_request_settings
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.sources.records import Record


class AskedRows:
    """The rows of a mix. Each keeps only those of its own settings that the recipe leaves open."""

    def __init__(self, mix: Mix, run: RunInputs) -> None:
        self._mix = mix
        self._encoder = run.encoder
        self._images = run.images
        self._data = run.recipe.data
        self._settings = run.recipe.data.regenerate
        self._forced_thinking = read_request_settings(self._settings.extra_body).thinking

    def __len__(self) -> int:
        return len(self._mix)

    def __iter__(self) -> Iterator[tuple[str, Conversation | BadRow]]:
        """Yield each row's location, and its conversation or why it gets no answer."""
        seen = set()
        for record in self._mix:
            try:
                given = self._conversation(record)
                conversation = self._asked(given)
                # A prompt that is listed twice asks for two answers.
                if self._data.copies == "drop" and given.messages[-1].role == "assistant":
                    # `prepare` compares the sources, once it knows the side of each row.
                    digest = xxh3_128_digest(ascii(conversation).encode(), seed=record.source)
                    if digest in seen:
                        raise BadRow(EXACT_COPY, "data.copies=keep answers it again")
                    seen.add(digest)
                yield record.location, conversation
            except BadRow as error:
                yield record.location, error

    def _conversation(self, record: Record) -> Conversation:
        content = record.row(self._images).content
        if not isinstance(content, Conversation) or self._encoder.is_rendered_prompt(content):
            raise BadRow(
                "not a conversation", "it is rendered text or tokens; name prompts in data.columns.prompt"
            )
        return content

    def _asked(self, conversation: Conversation) -> Conversation:
        served = self._own_settings(conversation)
        turns = self._settings.turns
        if turns == "last" or (turns == "auto" and self._is_request(conversation)):
            conversation = with_fixed_history(conversation)
        messages = tuple(replace(message, unread=()) for message in conversation.messages)
        return replace(conversation, messages=messages, served=served)

    def _own_settings(self, conversation: Conversation) -> RequestSettings:
        served = self._encoder.served(conversation)
        if self._forced_thinking is not None and self._data.row_modes:
            served = replace(served, thinking=self._forced_thinking)
        self._encoder.in_mode(served)  # the template may refuse the request's switches
        own_sampling = {
            name: getattr(served, name)
            for name, usual in self._settings.usual_sampling.items()
            if getattr(self._settings, name) is None and getattr(served, name) != usual
        }
        return RequestSettings(
            thinking=served.thinking if self._encoder.modes.switch else None,
            variables=self._encoder.modes.variables(replace(served, thinking=None)),
            **own_sampling,
        )

    def _is_request(self, conversation: Conversation) -> bool:
        """Return whether the row is a logged request.

        A log may hold each reply among the messages. Then only other rows show a row to be a request.
        """
        if conversation.served.is_request:
            return True
        *history, _ = exchanges_of_conversation(conversation).items
        return bool(history) and history[-1].key in self._last_exchanges

    @cached_property
    def _last_exchanges(self) -> set[int]:
        keys = set()
        for record in self._mix:
            with suppress(BadRow):
                keys.add(exchanges_of_conversation(self._conversation(record)).items[-1].key)
        return keys
