"""Answers from an OpenAI-compatible server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import anyio

from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.replies import ReplyWriter
from eagle3_mla.data.chat.template import Tools
from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Conversation,
    GeneratedTokens,
    Message,
    RequestSettings,
)
from eagle3_mla.data.conversations.messages import read_message
from eagle3_mla.data.regenerate.conversation_replay import PROMPT_TOKENS, Replay
from eagle3_mla.data.server_client import Client, RequestRejected, ServerUnavailable, warn_of_missing_key
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import stop_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.data import RowFormat
from eagle3_mla.recipe.schema import Recipe

T = TypeVar("T")
REJECTED = "rejected by the server"
OTHER_IDS = "Answers kept only as text because their token ids are another tokenizer's"
OTHER_PROMPT = "Answers to a prompt that the server built differently (compare the chat templates)"
_TOKEN_IDS_FIELD = "return_token_ids"  # vLLM's and SGLang's; other servers ignore it or refuse it
_TOOL_PARSER = "--tool-call-parser"  # vLLM names this flag when it refuses a request with tools
_ABORT_REASONS = ("abort", "error", "insufficient_system_resource")  # finish reasons of a failing server
_MAX_FAILURES_IN_A_ROW = 16  # by then the cause may be the server or the settings, not the rows
_SKIP_ADVICE = " data.regenerate.skip_failed=true drops such rows."
_PROBE_QUESTION = Message("user", "Say OK.")


def answer_remotely(
    recipe: Recipe, encoder: RowEncoder, replays: Iterator[Replay], finish: Callable[[Replay], None]
) -> None:
    _Session(recipe, encoder, finish).run(replays)


class _Session:
    def __init__(self, recipe: Recipe, encoder: RowEncoder, finish: Callable[[Replay], None]) -> None:
        self._settings = recipe.data.regenerate
        self._writer = encoder.writer
        self._finish = finish
        self._encoder = encoder
        self._template = encoder.template
        self._client = Client.from_settings(self._settings, self._settings.urls[0], self._settings.retries)
        warn_of_missing_key(self._settings)
        self._omitted_fields = {name for name, value in self._settings.extra_body.items() if value is None}
        self._model = self._settings.model or recipe.target.model
        self._stops = stop_tokens(TargetSpec.of_recipe(recipe).source, self._template.tokenizer)
        self._unanswered = 0
        self._failures_in_a_row = 0
        self._last_failure = ""
        # Failed rows are stored as dropped only once another answer shows that the server was not at fault.
        self._dropped: list[Replay] = []
        self._checking = anyio.Lock()

    def run(self, replays: Iterator[Replay]) -> None:
        with self._client.portal() as portal:
            portal.call(self._answer_all, replays)
        if self._unanswered:
            raise self._abort_error(f"{self._unanswered:,} rows are left without an answer", _SKIP_ADVICE)

    async def _answer_all(self, replays: Iterator[Replay]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                for _ in range(self._settings.concurrency):
                    tasks.start_soon(self._work, replays)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if self._dropped:
            await self._probe_server(self._dropped[-1])

    async def _work(self, replays: Iterator[Replay]) -> None:
        for replay in replays:
            try:
                while not replay.finished:
                    await (self._write_prompt(replay) if replay.needs_prompt else self._write_reply(replay))
                    self._record_success()
            except BadRow as error:
                replay.fail(error)
                if error.reason == REJECTED:
                    self._dropped.append(replay)
                    await self._count_failure(replay, error.detail)
                    continue
            except ServerUnavailable as failure:
                if self._settings.skip_failed and failure.connected:
                    replay.fail(BadRow("the server kept failing", str(failure)))
                    self._dropped.append(replay)
                else:
                    self._unanswered += 1
                await self._count_failure(replay, str(failure))
                continue
            self._finish(replay)

    def _record_success(self) -> None:
        self._failures_in_a_row = 0
        while self._dropped:
            self._finish(self._dropped.pop())

    async def _count_failure(self, replay: Replay, cause: str) -> None:
        self._failures_in_a_row = self._failures_in_a_row + 1
        self._last_failure = cause
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW and not replay.finished:
            raise self._abort_error(f"{self._failures_in_a_row} rows failed one after another", _SKIP_ADVICE)
        async with self._checking:
            if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
                await self._probe_server(replay)

    async def _probe_server(self, failed: Replay) -> None:
        """Stop the run unless the server answers an easy request.

        Refusals come back sooner than answers, so a working server too can give many in a row.
        """
        if failed.needs_prompt:
            path = "completions"
            body = self._prompt_body("")
        else:
            path = "chat/completions"
            body = self._chat_body([_PROBE_QUESTION], failed.tools, RequestSettings())
        try:
            await self._post(path, body, _choice)
        except (BadRow, ServerUnavailable):
            raise self._abort_error("Rows failed one after another, and so did an easy request") from None
        self._record_success()

    def _abort_error(self, what: str, advice: str = "") -> UserError:
        return UserError(
            f"{what} at {self._client.api_url}. The last failure: {self._last_failure}. Finished answers are "
            f"kept, and the same command resumes.{advice}"
        )

    async def _post(self, path: str, body: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """Post a request. A server that refuses to return token ids is asked again without that field."""
        body = {k: v for k, v in (body | self._settings.extra_body).items() if k not in self._omitted_fields}
        url = f"{self._client.api_url}/{path}"
        try:
            try:
                return await self._client.post(url, body, read)
            except RequestRejected as refusal:
                if _TOKEN_IDS_FIELD not in body or _TOKEN_IDS_FIELD not in refusal.full_text:
                    raise
            del body[_TOKEN_IDS_FIELD]
            result = await self._client.post(url, body, read)
        except RequestRejected as refusal:
            if _TOOL_PARSER in refusal.full_text:
                raise UserError(
                    f"The server at {self._client.api_url} takes no tools. Start vLLM with "
                    f"--enable-auto-tool-choice and the model's {_TOOL_PARSER}. Finished answers are kept."
                ) from None
            raise BadRow(REJECTED, str(refusal)) from None
        # Only this success shows that the field was the cause: an error may just quote the whole request.
        self._omitted_fields.add(_TOKEN_IDS_FIELD)
        return result

    async def _write_prompt(self, replay: Replay) -> None:
        choice = await self._post(
            "completions", self._prompt_body(replay.opening, replay.prompt_tokens), _choice
        )
        text = choice.get("text")
        ended = choice["finish_reason"] != "length"
        replay.add_prompt(self._writer.question_in(text) if isinstance(text, str) else None, ended)

    async def _write_reply(self, replay: Replay) -> None:
        body = self._chat_body(replay.history, replay.tools, replay.served) | replay.sampling
        replay.add_reply(await self._post("chat/completions", body, partial(self._reply, replay)))

    def _prompt_body(self, opening: str, tokens: int = PROMPT_TOKENS) -> dict[str, Any]:
        return {
            "model": self._model,
            "prompt": self._template.encode(self._writer.before_question + opening),
            "max_tokens": tokens,
            "temperature": 1.0,
            "stop": [self._writer.question_ending],
            "skip_special_tokens": False,
        }

    def _chat_body(
        self, messages: Sequence[Message], tools: Tools, served: RequestSettings
    ) -> dict[str, Any]:
        writer = self._encoder.in_mode(served).writer
        history = writer.template.history(list(map(writer.as_history, messages)))
        sent, tools = writer.template.for_server(history, tools)
        optional = {"tools": list(tools), "chat_template_kwargs": writer.template.options}
        return {
            "model": self._model,
            "messages": sent,
            "max_tokens": self._settings.max_new_tokens,
            **self._settings.usual_sampling,
            _TOKEN_IDS_FIELD: True,
            **{name: value for name, value in optional.items() if value},
        }

    def _reply(self, replay: Replay, response: dict[str, Any]) -> Message:
        choice = _choice(response)
        if not isinstance(choice.get("message"), dict):
            raise ServerUnavailable("the response has no message")
        if choice["message"].get("refusal"):
            raise BadRow("filtered by the server")
        keys = ("content", "reasoning_content", "reasoning", "tool_calls")
        given = {key: choice["message"].get(key) for key in keys}
        reply = read_message(
            given | {"role": "assistant", "finish_reason": choice["finish_reason"]}, RowFormat()
        )
        if not (reply.content.strip() or reply.reasoning or reply.tool_calls):
            raise BadRow("empty answer")
        ids = choice.get("token_ids") or choice.get("response_token_ids")  # vLLM's name, and SGLang's
        prompt_ids = response.get("prompt_token_ids") or choice.get("prompt_token_ids")
        encoder = self._encoder.in_mode(replay.served)
        writer = encoder.writer
        asked = Conversation(tuple(replay.history), replay.tools)
        is_our_prompt = prompt_ids and prompt_ids == self._served_prompt(encoder, asked)
        if not is_our_prompt:
            self._require_thinking_mode(reply, writer)
        if not ids:
            return reply
        if not self._ids_match_text(ids, reply):
            replay.notes.append(OTHER_IDS)
            return reply
        if prompt_ids and not is_our_prompt:
            replay.notes.append(OTHER_PROMPT)
        ending = writer.call_ending if reply.tool_calls else writer.ending
        if not (reply.cut_off or ids[-1] in self._stops or self._template.decode(ids).endswith(ending)):
            ids = [*ids, *self._template.encode_continuation(ending)]  # some servers leave the stop token out
        return replace(reply, generated=GeneratedTokens(tuple(ids), writer.ids_digest))

    def _served_prompt(self, encoder: RowEncoder, asked: Conversation) -> list[int]:
        """Return the ids that a server reports for our prompt."""
        prompt = encoder.prompt(asked)
        if not (asked.images and encoder.template.images):
            return prompt
        return encoder.template.images.processor.with_placeholders(prompt)

    def _require_thinking_mode(self, reply: Message, writer: ReplyWriter) -> None:
        """Stop if the server thinks although thinking is off: that reasoning is paid for, then dropped."""
        if (reply.reasoning or "").strip() and writer.knows_thinking and not writer.thinks:
            raise UserError(
                f"The server at {self._client.api_url} answered with reasoning, although thinking is off. It "
                "may not read chat_template_kwargs. Give its own switch in data.regenerate.extra_body, for "
                "Moonshot's API {thinking: {type: disabled}}, or turn thinking on in data.template_options."
            )

    def _ids_match_text(self, ids: Any, reply: Message) -> bool:
        """Return whether our tokenizer decodes the ids to this reply.

        A vendor may serve another tokenizer.
        """
        size = len(self._template.tokenizer)
        if not isinstance(ids, list) or not all(
            isinstance(token, int) and 0 <= token < size for token in ids
        ):
            return False
        text = self._template.decode(ids)
        parts = (reply.content, reply.reasoning or "", *(call.name for call in reply.tool_calls))
        return all(part.strip().rstrip("\ufffd") in text for part in parts)


def _choice(response: dict[str, Any]) -> dict[str, Any]:
    match response:
        case {"choices": [{"finish_reason": "content_filter"}, *_]}:
            raise BadRow("filtered by the server")
        case {"choices": [{"finish_reason": "repetition"} as choice, *_]}:  # vLLM ended a loop
            return {**choice, "finish_reason": "length"}
        case {"choices": [{"finish_reason": str(reason)} as choice, *_]} if reason not in _ABORT_REASONS:
            return dict(choice)
    raise ServerUnavailable("the response holds no finished answer")
