"""The one HTTP client, for regeneration, capture and `eval-accept --server`: address, key and retries."""

import json
import random
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager, contextmanager
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any, Self, TypeVar

import anyio
import httpx
from anyio.abc import TaskStatus
from anyio.from_thread import BlockingPortal, start_blocking_portal
from httpx_sse import EventSource, ServerSentEvent

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.vision.image import Image, data_url
from eagle3_mla.recipe.server import ServerSettings
from eagle3_mla.server_key import KEY_VARIABLE, key_header, quoted, read_key

T = TypeVar("T")
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 120.0
# vLLM's only route that takes token ids together with images. Its chat route would render the prompt itself.
VLLM_IMAGE_ROUTE = "/inference/v1/generate"
_CONNECT_SECONDS = 10  # for `eval-accept`, which has no setting; a recipe's `timeout` covers connecting too
_RETRY_STATUSES = (408, 409, 425, 429)
_REJECT_STATUSES = (400, 413, 422)
# The certificates are slow to load, and online capture makes clients at every step.
_certificates = cache(httpx.create_ssl_context)


class ServerUnavailable(Exception):
    """A request failed, and sending it again may work. `connected` is false if it reached no server."""

    def __init__(self, cause: str, retry_after: float = 0.0, connected: bool = True) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        self.connected = connected


class RequestRejected(Exception):
    """The server refused this request, say for its length, and may still take others."""

    def __init__(self, cause: str, full_text: str) -> None:
        super().__init__(cause)
        self.full_text = full_text  # never printed: it may repeat the key


def vllm_image_body(
    ids: Sequence[int], images: Sequence[Image], sampling: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a request to `VLLM_IMAGE_ROUTE`. The `ids` are those of `ImageProcessor.for_vllm`."""
    parts = [{"type": "image_url", "url": data_url(image)} for image in images]
    return {"token_ids": list(ids), "content_parts": parts, "sampling_params": dict(sampling)}


def server_urls(address: str) -> tuple[str, str]:
    """Return the server's root, under which `/generate` and `/metrics` lie, and the base of its OpenAI API.

    `address` may be either, or the chat endpoint. A path other than `/v1` is a vendor's or a gateway's own.
    """
    try:
        url = httpx.URL(address.rstrip("/").removesuffix("/chat/completions"))
    except httpx.InvalidURL as error:
        raise UserError(f"{address!r} is no valid address of a server: {error}.") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise UserError(f"{address!r} is no valid address of a server. Write it as in http://127.0.0.1:8000.")
    return str(url).removesuffix("/v1"), f"{url}/v1" if url.path == "/" else str(url)


def distinct_roots(addresses: Iterable[str]) -> list[str]:
    """Return each server's root once, however often and in whichever spelling it is named."""
    return list(dict.fromkeys(server_urls(address)[0] for address in addresses))


def back_off(earlier_failures: int, retry_after: float = 0.0) -> float:
    """Return the seconds to wait after a failure. They double with each one."""
    seconds = FIRST_BACKOFF_SECONDS * 2 ** min(earlier_failures, 10) * random.uniform(0.75, 1.25)
    return float(min(max(seconds, retry_after), MAX_BACKOFF_SECONDS))


def _retry_after(header: str) -> float:
    """Return the seconds that a Retry-After header asks for, as a number or as a date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    try:
        date = parsedate_tz(header)
        return max(mktime_tz(date) - time.time(), 0.0) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0


class Client:
    """Requests to one server. `section` is the recipe's section that names it, if a recipe does."""

    def __init__(
        self,
        address: str,
        connections: int,
        timeout: float = 600,
        retries: int = 0,
        key_variable: str = KEY_VARIABLE,
        section: str | None = None,
    ) -> None:
        self.root_url, self.api_url = server_urls(address)
        self._timeout = timeout
        self._retries = retries
        self._section = section
        self._key_variable = key_variable
        self._key = read_key(key_variable)
        self._http = httpx.AsyncClient(
            headers=key_header(self._key),
            verify=_certificates(),
            timeout=httpx.Timeout(timeout, connect=None if section else _CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=connections),
        )

    @classmethod
    def from_settings(cls, settings: ServerSettings, address: str, retries: int) -> Self:
        variable = settings.api_key_env
        return cls(address, settings.concurrency, settings.timeout, retries, variable, settings.section)

    def portal(self) -> AbstractContextManager[BlockingPortal]:
        return open_portal(self)

    async def get(self, url: str) -> str:
        async with self._request("GET", url) as response:
            await response.aread()
            return response.text

    async def get_optional(self, url: str) -> Any:
        """Return the JSON of an endpoint that a gateway may hide, or else None."""
        try:
            return json.loads(await self.get(url))
        except ServerUnavailable as failure:
            if not failure.connected:
                raise
            return None
        except (RequestRejected, UserError, ValueError, RecursionError):
            return None

    @asynccontextmanager
    async def stream(
        self, url: str, body: Mapping[str, Any]
    ) -> AsyncIterator[AsyncIterator[ServerSentEvent]]:
        """Yield server-sent events as they arrive. The time-out is for each read, and nothing is retried."""
        async with self._request("POST", url, body) as response:
            yield EventSource(response).aiter_sse()

    async def post(self, url: str, body: Mapping[str, Any], read: Callable[[dict[str, Any]], T]) -> T:
        """Post with retries. `read` parses the JSON, and raises `ServerUnavailable` if it is invalid."""
        attempt = 0
        while True:
            try:
                return read(await self._post_once(url, body))
            except ServerUnavailable as failure:
                if attempt == self._retries:
                    raise
                await anyio.sleep(back_off(attempt, failure.retry_after))
                attempt += 1

    def quoted(self, text: str) -> str:
        """Return the server's words, short and without the key, for a message."""
        return quoted(text, self._key)

    async def _post_once(self, url: str, body: Mapping[str, Any]) -> dict[str, Any]:
        # Not `response.aread`: a response keeps its body until the garbage collector finds it.
        received = bytearray()
        # httpx times each read, so a server that trickles needs a limit for the whole request too.
        with anyio.move_on_after(self._timeout) as deadline:
            async with self._request("POST", url, body) as response:
                async for chunk in response.aiter_bytes():
                    received += chunk
        if deadline.cancelled_caught:
            raise self._timed_out()
        try:
            content = json.loads(received)
        except (ValueError, RecursionError):
            content = None
        if not isinstance(content, dict):
            text = received.decode(errors="replace")
            raise ServerUnavailable(f"the response is no JSON object: {self.quoted(text)}")
        return content

    @asynccontextmanager
    async def _request(self, method: str, url: str, body: Any = None) -> AsyncIterator[httpx.Response]:
        """Yield a successful response whose body is still to be read."""
        try:
            async with self._http.stream(method, url, json=body) as response:
                if not response.is_success:
                    await response.aread()
                    raise self._failure(response)
                yield response
        except httpx.ReadTimeout:
            raise self._timed_out() from None
        except httpx.HTTPError as error:
            connected = not isinstance(error, (httpx.ConnectError, httpx.ConnectTimeout))
            cause = f"{type(error).__name__} {self.quoted(str(error))}"
            raise ServerUnavailable(cause, connected=connected) from None

    def _timed_out(self) -> ServerUnavailable:
        setting = f" ({self._section}.timeout)" if self._section else ""
        return ServerUnavailable(f"no answer in {self._timeout:g} s{setting}")

    def _failure(self, response: httpx.Response) -> Exception:
        status = response.status_code
        cause = f"HTTP {status} {self.quoted(response.text)}"
        if status in _RETRY_STATUSES or status >= 500:
            return ServerUnavailable(cause, _retry_after(response.headers.get("Retry-After", "")))
        if status in _REJECT_STATUSES:
            return RequestRejected(cause, response.text)
        fix = (
            f"Check {self._section}.url and {self._section}.model." if self._section else "Check the address."
        )
        if status in (401, 402, 403):
            fix = f"Put a valid key in the environment variable {self._key_variable}."
        return UserError(f"{response.url} answered {cause}. {fix}")


def warn_of_missing_key(settings: ServerSettings) -> None:
    if "api_key_env" in settings.model_fields_set and not read_key(settings.api_key_env):
        warn(f"The variable that {settings.section}.api_key_env names is not set: no key is sent.")


@contextmanager
def open_portal(*clients: Client) -> Iterator[BlockingPortal]:
    """Let code that is not async make requests, with the portal's `call` and `start_task_soon`.

    The event loop has a thread of its own. So requests go on while the caller works, and the caller may
    be inside another loop, as a notebook is. Leaving cancels what is in flight and closes the clients.
    """

    async def stay_open(task_status: TaskStatus[None]) -> None:
        async with AsyncExitStack() as held:
            for client in clients:
                await held.enter_async_context(client._http)
            task_status.started()
            await anyio.sleep_forever()

    with start_blocking_portal() as portal:
        portal.start_task(stay_open)
        try:
            yield portal
        finally:
            portal.call(portal.stop, True)
