"""Reading a row's values: JSON within size limits, keys in any letter case, text and numbers."""

import functools
import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.printed_values import parse_printed

MAX_ROW_CHARACTERS = 16_000_000
MAX_ROW_WITH_IMAGES = 4 * MAX_ROW_CHARACTERS  # characters, or bytes in Parquet and Arrow
MAX_NESTING = 64
BASE64_IMAGE = re.compile(
    r"iVBORw0KGgo|/9j\\{0,3}/|UklGR|R0lGOD|Qk[0-3][\w+/]{5}AAAA"
)  # how the formats begin
_STRUCTURE_START = re.compile(r"\s*[\[{]")


def too_large() -> BadRow:
    limits = f"{MAX_ROW_CHARACTERS:,} characters, or {MAX_ROW_WITH_IMAGES:,} with its images"
    return BadRow("too large", f"a row may hold {limits}")


def size_without_images(row: str) -> int:
    """Return how many characters of a row's JSON are no image's base64."""
    size = len(row)
    end = 0
    while image := BASE64_IMAGE.search(row, end):
        quote = row.find('"', image.end())
        end = len(row) if quote < 0 else quote
        size -= end - image.start()
    return size


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"a row may have {MAX_NESTING} levels")


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        raise BadRow("not valid JSON", f"{error.msg.removesuffix(' at')} at column {error.colno}") from None
    except ValueError:
        raise BadRow("not valid JSON", "a number has too many digits") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value)
    return value


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, (list, dict))]
        if not containers:
            return
        level = [inner for item in containers for inner in (item.values() if type(item) is dict else item)]
    raise too_deep()


def parse_structure(value: Any) -> Any:
    """Parse a list or an object that was saved as text: as JSON, or as pandas prints it.

    Anything that is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as not_json:
        try:
            return parse_printed(value, MAX_NESTING)
        except ValueError:
            raise not_json from None


def parse_embedded(value: Any) -> Any:
    """Parse a list or an object that was saved as text. Ordinary text is returned as it is."""
    if not (isinstance(value, str) and _STRUCTURE_START.match(value)):
        return value
    try:
        return parse_structure(value)
    except BadRow:
        return value


def plain_name(name: object) -> str:
    """Return a key or a speaker as it is compared: " Tool-Calls" becomes "tool_calls"."""
    return _plain_name(str(name)[:200])


@functools.lru_cache(maxsize=1024)
def _plain_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def fields(value: Any, what: str) -> dict[str, Any]:
    """Return an object's entries under lower-case keys, without those that are null or empty."""
    if not isinstance(value, dict):
        raise BadRow("wrong type", f"{what} must be an object, not {brief(value)}")
    found: dict[str, Any] = {}
    for key, entry in value.items():
        is_empty = entry in (None, "", []) or entry != entry  # pandas writes a missing value as NaN
        if not is_empty and found.setdefault(plain_name(key), entry) != entry:
            raise BadRow("ambiguous keys", f"{what} has {plain_name(key)!r} twice, with different values")
    return found


def plain_keys(value: Any) -> dict[str, Any]:
    """Return an object's entries under lower-case keys, without nulls. Anything else has none."""
    if not isinstance(value, dict):
        return {}
    return {plain_name(key): entry for key, entry in value.items() if entry is not None}


def is_true(value: Any) -> bool:
    return plain_name(value) in ("true", "1", "1.0")


def first_key(entries: Mapping[str, Any], keys: Iterable[str | None]) -> str | None:
    return next((name for key in keys if key and (name := plain_name(key)) in entries), None)


def first_value(entries: Mapping[str, Any], keys: Iterable[str | None]) -> Any:
    key = first_key(entries, keys)
    return entries[key] if key else None


def text(value: Any, what: str) -> str:
    """Return text that a tokenizer can take. A number stands for its digits."""
    if isinstance(value, (int, float)) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise BadRow("wrong type", f"{what} must be text, not {brief(value)}")
    if len(value) > MAX_ROW_CHARACTERS:
        raise too_large()
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow("not valid Unicode", "save the file as UTF-8") from None
    return value


def optional_text(value: Any, what: str) -> str | None:
    return None if value is None else text(value, what)


def json_text(value: Any, what: str) -> str:
    try:
        return text(json.dumps(value, ensure_ascii=False), what)
    except (TypeError, ValueError):
        raise BadRow("wrong type", f"{what} must be JSON, not {brief(value)}") from None


def parse_integers(value: Any, what: str) -> tuple[int, ...]:
    numbers = parse_structure(value)
    if isinstance(numbers, list) and len(numbers) == 1 and isinstance(numbers[0], list):
        numbers = numbers[0]  # saved with its batch dimension
    if isinstance(numbers, list) and all(isinstance(n, (int, float)) and n % 1 == 0 for n in numbers):
        return tuple(map(int, numbers))
    raise BadRow("wrong type", f"{what} must be a list of whole numbers, not {brief(value)}")


def brief(value: Any) -> str:
    """Return a user's value, short and with its control characters escaped, for a message."""
    return reprlib.repr(value)
