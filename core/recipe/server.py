"""The settings of a section that may send requests to a server."""

import re
from typing import ClassVar, Self

from pydantic import model_validator

from eagle3_mla.recipe.section import Count, Natural, Positive, Section
from eagle3_mla.server_key import KEY_VARIABLE

KEY_FROM_ENVIRONMENT = "takes a key only from the environment variable that api_key_env names, in capitals"


class ServerSettings(Section):
    section: ClassVar[str]  # its name in a recipe

    url: str | None = None
    """The server, as in `http://127.0.0.1:8000`."""
    model: str | None = None
    """The server's name for the target, if it has another."""
    api_key_env: str = KEY_VARIABLE
    """The name, in capitals, of the environment variable that holds the server's key. Never the key."""
    concurrency: Count = 16
    """Requests in flight to the server, from each rank."""
    timeout: Positive = 600
    """Seconds that one request may take."""
    retries: Natural = 6
    """Further attempts after a time-out, a broken response, a 429 or a 5xx."""

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        """Refuse a key that is written into the recipe. The message does not repeat it."""
        in_url = any(character in (self.url or "") for character in "@?")
        if in_url or not re.fullmatch("[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise ValueError(KEY_FROM_ENVIRONMENT)
        return self
