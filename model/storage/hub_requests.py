"""Telling apart the ways in which a request to the Hub fails. Only a 404 means that a file is absent."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import httpx

from eagle3_mla.errors import UserError

Answer = TypeVar("Answer")
_PAUSES = (1.0, 4.0)  # seconds before each further try
_NO_ACCESS = "Check that your token may read this repository, and that no proxy or mirror blocks it."
_RUN_AGAIN = "What has arrived is kept, so run the same command again."


class HubOffline(UserError):
    """Offline mode is on, or there is no connection."""


def ask_hub(what: str, request: Callable[[], Answer], retry: bool = True) -> Answer | None:
    """Return the answer, or None if the Hub has no such file. `what` names the file in a message."""
    pauses = _PAUSES if retry else ()
    for pause in (*pauses, None):
        try:
            return request()
        except (OSError, ValueError, httpx.HTTPError) as error:
            # The client reports most failures as a file that is not in its cache.
            cause = error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error
            status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
            reason = f"HTTP {status}" if status else f"{type(cause).__name__}: {str(cause)[:200]}"
            failure = f"{what} could not be fetched from the Hub"
            if isinstance(cause, RevisionNotFoundError):
                raise UserError(f"{failure}, which has no such revision.") from error
            if isinstance(cause, RepositoryNotFoundError) or status == 401:
                raise UserError(
                    f"{failure} ({reason}). Check the name; a private or gated model needs `hf auth login`."
                ) from error
            if status == 404:
                return None
            is_offline = isinstance(cause, OfflineModeIsEnabled | LocalEntryNotFoundError)
            if is_offline or (pause is None and isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)):
                raise HubOffline(
                    f"{failure} ({type(cause).__name__}). Check the name and network."
                ) from error
            if pause is None:
                # A 403 is also what an expired download link gives, so it is tried again like the others.
                advice = _NO_ACCESS if status == 403 else _RUN_AGAIN
                raise UserError(
                    f"{failure} in {len(pauses) + 1} tries ({reason}). {advice} HF_HUB_OFFLINE=1 uses only "
                    "what is cached."
                ) from error
            time.sleep(pause)
    raise AssertionError("the last try returns or raises")
