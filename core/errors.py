"""The errors that end in a message: a user's mistake, a damaged file, and a limit of the process."""

import difflib
import errno
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# How the system, the loader of libraries, PyTorch, C++ and Python say that there is no more.
_NO_MEMORY = (
    os.strerror(errno.ENOMEM),
    "failed to map segment",
    "can't allocate memory",
    "ThreadPoolBuildError",
    "bad_alloc",
    "can't start new thread",
)


class UserError(Exception):
    """A mistake that the user can correct. The message names the file, row or key, and the fix.

    Commands print it without a traceback and exit with status 2.
    """


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, with a leading space, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def install_hint(extra: str) -> str:
    # flash-attn compiles against the torch that is installed, which an isolated build would not see.
    build = "setuptools ninja && pip install --no-build-isolation " if extra == "flash" else ""
    return f"Install the extra `{extra}`: in a checkout, pip install {build}-e '.[{extra}]'"


class Damaged(UserError):
    """A stored file is not as it was written."""

    def __init__(self, path: Path, fault: str, advice: str = "") -> None:
        super().__init__(f"{path} {fault}. {advice}".rstrip())
        self.path = path
        self.fault = fault
        self.advice = advice

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, so that one rank can send the error to the others."""
        return Damaged, (self.path, self.fault, self.advice)


def limit_reached(error: BaseException) -> str | None:
    """Return a message if `error`, or its cause, is a limit of this process.

    Such an error is never damage.
    """
    cause: BaseException | None = error
    while cause is not None:
        text = "" if isinstance(cause, UserError) else str(cause)
        if any(os.strerror(code) in text for code in (errno.EMFILE, errno.ENFILE)):
            return "This process may not open more files. Raise its limit with `ulimit -n`, and run it again."
        if isinstance(cause, MemoryError) or any(words in text for words in _NO_MEMORY):
            return (
                "This process ran out of memory or threads. Raise its limits (`ulimit -v`, `ulimit -u`, or "
                "the job's), and run it again. `eagle3-mla plan` says how much memory a recipe needs."
            )
        cause = cause.__cause__ or cause.__context__
    return None


def raise_if_limit(error: BaseException) -> None:
    """Raise `LimitReached` if the error is one. Call it before treating a failed read as damage."""
    if message := limit_reached(error):
        raise LimitReached(message) from error


class LimitReached(Exception):
    """A limit of the process, which commands print like a `UserError`.

    It is not a subclass, since code that skips a bad file would catch it.
    """
