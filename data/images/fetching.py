"""Images on the web. Each is fetched once for a run, and only from the hosts that its recipe lists."""

import asyncio
import fcntl
import hashlib
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

import httpx

from eagle3_mla.atomic import write_text
from eagle3_mla.data.conversations.conversation import BadImage
from eagle3_mla.data.images.checking import require_byte_count
from eagle3_mla.data.images.folder import FILE_NAME, ImageFolder, file_name
from eagle3_mla.model.vision.image import Image

NOT_ALLOWED = "image on the web (see data.image_hosts)"
NOT_FETCHED = "image that could not be fetched"
FETCH_SECONDS = 30
_MAX_REDIRECTS = 5


def allowed_url(given: str | httpx.URL, hosts: Sequence[str]) -> httpx.URL:
    """Return the URL without the user and password that it may name."""
    try:
        url = httpx.URL(given).copy_with(userinfo=b"")
        host = url.host
    except (httpx.InvalidURL, ValueError):
        raise BadImage(NOT_FETCHED, "it is no URL") from None
    if url.scheme not in ("http", "https") or not any(fnmatchcase(host, each.lower()) for each in hosts):
        raise BadImage(NOT_ALLOWED, f"its host is {host!r}")
    return url


def fetch(url: str, hosts: Sequence[str], seconds: float = FETCH_SECONDS) -> bytes:
    # Only a task can be stopped in the middle of a slow response, and the caller may be in an event loop.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, asyncio.wait_for(_download(url, hosts), seconds)).result()
        except TimeoutError:
            raise BadImage(NOT_FETCHED, f"it took more than {seconds:g} seconds") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ExceptionGroup) as error:
            raise BadImage(NOT_FETCHED, type(error).__name__) from None


async def _download(given: str, hosts: Sequence[str]) -> bytes:
    url = allowed_url(given, hosts)
    async with httpx.AsyncClient(timeout=None, headers={"Accept-Encoding": "identity"}) as client:
        for _ in range(_MAX_REDIRECTS + 1):
            async with client.stream("GET", url) as response:
                if not response.next_request:
                    return await _body(response)
                url = allowed_url(response.next_request.url, hosts)
    raise BadImage(NOT_FETCHED, "it is redirected too often")


async def _body(response: httpx.Response) -> bytes:
    if not response.is_success:
        raise BadImage(NOT_FETCHED, f"status {response.status_code}")
    require_byte_count(int(response.headers.get("Content-Length", 0)))
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        require_byte_count(len(body))
    return bytes(body)


class FetchedImages:
    """What each URL gave. A note under the URL's digest names the stored image, or says why there is none."""

    def __init__(self, folder: ImageFolder) -> None:
        self._folder = folder
        self._fetched = folder.path / "fetched"
        self._failed = folder.path / "failed"

    def image(self, url: str, download: Callable[[], Image]) -> Image:
        """Return the URL's image. `download` is called only if no process of this run has done so."""
        note, failure = self._notes(url)
        self._fetched.mkdir(parents=True, exist_ok=True)
        with note.open("a") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            if (image := self.stored(url)) and not self._folder.fault(file_name(image)):
                return image
            try:
                image = download()
            except BadImage as error:
                write_text(failure, f"{error.reason}\n{error.detail}")
                raise
            held.truncate(0)
            held.write(file_name(image))
        return image

    def stored(self, url: str) -> Image | None:
        """Return what the URL gave, or raise why it gave nothing. None if it has not been fetched."""
        note, failure = self._notes(url)
        if failure.exists():
            raise BadImage(*failure.read_text(errors="replace").split("\n", 1))
        if not (note.exists() and FILE_NAME.fullmatch(name := note.read_text(errors="replace"))):
            return None
        digest, _, size = name.partition("-")
        width, height = map(int, size.split("x"))
        return Image(digest, width, height, self._folder.path / name)

    def digests(self) -> set[str]:
        return {note.read_text(errors="replace").partition("-")[0] for note in _notes_in(self._fetched)}

    def forget_failures(self) -> None:
        for note in _notes_in(self._failed):
            note.unlink()

    def _notes(self, url: str) -> tuple[Path, Path]:
        name = hashlib.sha256(url.encode(errors="surrogatepass")).hexdigest()
        return self._fetched / name, self._failed / name


def _notes_in(folder: Path) -> list[Path]:
    """Return our notes. An `output_dir` may have had a folder of this name before."""
    return [path for path in folder.glob("*") if re.fullmatch("[0-9a-f]{64}", path.name)]
