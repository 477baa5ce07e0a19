"""A server's key: it comes from the environment, and appears in no message."""

import json
import os

from eagle3_mla.errors import UserError

KEY_VARIABLE = "EAGLE3_API_KEY"


def read_key(variable: str = KEY_VARIABLE) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"The key in {variable} has characters that no HTTP header can hold.")
    return key


def key_header(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def quoted(text: str, key: str) -> str:
    """Quote a server's text for a log, without the key, which some servers repeat in their errors."""
    escaped = json.dumps(key)[1:-1]
    for spelling in filter(None, (escaped.replace("/", "\\/"), escaped, key)):
        text = text.replace(spelling, "[key]")
    return repr(text[:300])
