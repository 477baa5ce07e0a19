"""The settings of a section that may send requests to a server."""

import re
from typing import ClassVar, Self

from pydantic import model_validator

from eagle3_mla.recipe.section import Count, Natural, Positive, Section
from eagle3_mla.server_key import KEY_VARIABLE

KEY_FROM_ENVIRONMENT = "takes a key only from the environment variable that api_key_env names, in capitals"


class ServerSettings(Section):
    section: ClassVar[str]  # its name in a recipe

    url: str | tuple[str, ...] | None = None
    """The server, as in `http://127.0.0.1:8000`, or a list of servers that share the work."""
    model: str | None = None
    """The server's name for the target, if it has another."""
    api_key_env: str = KEY_VARIABLE
    """The name, in capitals, of the environment variable that holds the server's key. Never give the key
    itself."""
    concurrency: Count = 16
    """Requests in flight to each server, from each rank."""
    timeout: Positive = 600
    """Seconds that one request may take."""
    retries: Natural = 6
    """Further attempts after a time-out, a broken response, a 429 or a 5xx."""

    @property
    def urls(self) -> tuple[str, ...]:
        return (self.url,) if isinstance(self.url, str) else self.url or ()

    @property
    def has_http_urls(self) -> bool:
        return bool(self.urls) and all(url.startswith(("http://", "https://")) for url in self.urls)

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        """Refuse a key that is written into the recipe. The message does not repeat it."""
        in_url = any(character in url for url in self.urls for character in "@?")
        if in_url or not re.fullmatch("[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError(KEY_FROM_ENVIRONMENT)
        return self


class ServerPoolSettings(ServerSettings):
    """The settings of a section whose results are large, and may come from several servers."""

    tokens_in_flight: Count | None = None
    """The most tokens whose states one rank has requested from the servers and not yet used. A longer sample
    is requested by itself. Default: as many as take 8 GB."""

    @model_validator(mode="after")
    def _check_list(self) -> Self:
        if any(re.search(r"[,;\s]https?://", url) for url in self.urls):
            raise ValueError("takes several servers as a list, as in 'url=[http://a:8000, http://b:8000]'")
        return self
