"""Requests to an OpenAI-compatible server: its key, time-outs and back-off."""

import asyncio
import random
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import httpx

from eagle3_mla.console import warn
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.server import ServerSettings
from eagle3_mla.server_key import key_header, quoted, read_key

T = TypeVar("T")
REJECTED = "rejected by the server"
TOKEN_IDS_FIELD = "return_token_ids"  # vLLM's and SGLang's; other servers ignore it or refuse it
FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 1.0, 120.0
_TRY_AGAIN = (408, 409, 425, 429)
_ABOUT_THE_ROW = (400, 413, 422)


class Unavailable(Exception):
    """A request failed in a way that a later one may not."""

    def __init__(self, cause: str, retry_after: float = 0.0, connected: bool = True) -> None:
        super().__init__(cause)
        self.retry_after, self.connected = retry_after, connected


class Client:
    def __init__(self, settings: ServerSettings, extra_body: Mapping[str, Any] | None = None) -> None:
        self._settings, self._key, self._extra = (
            settings,
            read_key(settings.api_key_env),
            dict(extra_body or {}),
        )
        if not self._key and "api_key_env" in settings.model_fields_set:
            warn(f"The variable that {settings.section}.api_key_env names is not set: no key is sent.")
        try:
            url = httpx.URL((settings.url or "").rstrip("/").removesuffix("/chat/completions"))
        except httpx.InvalidURL as error:
            raise UserError(f"{settings.section}.url is no valid address: {error}.") from error
        self.url = url.copy_with(path="/v1") if url.path == "/" else url
        self._left_out = {name for name, value in self._extra.items() if value is None}
        self.http = httpx.AsyncClient(
            base_url=self.url,
            headers=key_header(self._key),
            timeout=None,  # httpx times each read; a server that trickles needs one limit for the whole
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=settings.concurrency),
        )

    async def post(self, path: str, body: dict[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """`read` makes the result from the response, and raises `Unavailable` if that is broken."""
        attempt = 0
        while True:
            try:
                return read(await self._post_once(path, body))
            except Unavailable as failure:
                if attempt == self._settings.retries:
                    raise
                back_off = FIRST_WAIT_SECONDS * 2 ** min(attempt, 10) * random.uniform(0.75, 1.25)
                await asyncio.sleep(min(max(back_off, failure.retry_after), _LONGEST_WAIT_SECONDS))
                attempt += 1

    async def _post_once(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        body = {k: v for k, v in (body | self._extra).items() if k not in self._left_out}
        response = await self._send(path, body)
        if (
            response.status_code in _ABOUT_THE_ROW
            and TOKEN_IDS_FIELD in body
            and TOKEN_IDS_FIELD in response.text
        ):
            response = await self._send(path, {k: v for k, v in body.items() if k != TOKEN_IDS_FIELD})
            if response.is_success:  # or else the error only quoted the request, and the field is welcome
                self._left_out.add(TOKEN_IDS_FIELD)
        if not response.is_success:
            raise self._failure(response)
        try:
            content = response.json()
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            raise Unavailable(f"the response is no JSON object: {quoted(response.text, self._key)}")
        return content

    async def _send(self, path: str, body: dict[str, Any]) -> httpx.Response:
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await self.http.post(path, json=body)
        except TimeoutError:
            raise Unavailable(
                f"no answer in {self._settings.timeout:g} s ({self._settings.section}.timeout)"
            ) from None
        except httpx.HTTPError as error:
            cause = f"{type(error).__name__} {quoted(str(error), self._key)}"
            raise Unavailable(cause, connected=not isinstance(error, httpx.ConnectError)) from None

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        cause = f"HTTP {status} {quoted(response.text, self._key)}"
        if status in _TRY_AGAIN or status >= 500:
            seconds = response.headers.get("Retry-After", "")
            return Unavailable(cause, float(seconds) if seconds.replace(".", "", 1).isdecimal() else 0.0)
        if status in _ABOUT_THE_ROW:
            return BadRow(REJECTED, cause)
        fix = f"Check {self._settings.section}.url and {self._settings.section}.model."
        if status in (401, 402, 403):
            fix = f"Put a valid key in the environment variable {self._settings.api_key_env}."
        return UserError(f"{response.url} answered {cause}. {fix}")
