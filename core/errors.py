"""The error that stands for a user's mistake."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the file, row or key, and the fix.

    Commands print it without a traceback and exit with status 2.
    """


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest choice; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def install_hint(extra: str) -> str:
    # flash-attn compiles against the torch that is installed, which an isolated build would not see.
    build = "setuptools ninja && pip install --no-build-isolation " * (extra == "flash")
    return f"Install the extra `{extra}`: in a checkout, pip install {build}-e '.[{extra}]'"
