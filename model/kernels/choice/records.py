"""What is remembered about kernels: this user's verdicts, and each run's choices."""

import hashlib
import importlib.metadata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from eagle3_mla.cache_folder import cache_folder
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.kernels.choice.comparison import Verdict
from eagle3_mla.model.kernels.choice.operation import Case

VERDICTS = StoredFormat("eagle3-mla kernel verdicts", 1)
CHOICES = StoredFormat("eagle3-mla kernel choices", 1)
_MODEL_FOLDER = Path(__file__).parents[2]


def cached_verdicts(case: Case) -> dict[str, Verdict]:
    """Return the verdicts that were reached on this kind of device, with these versions of the software."""
    with suppress(UserError, KeyError, TypeError, AttributeError):  # absent or damaged
        stored = VERDICTS.read(cache_folder() / "kernels")["devices"][_setup(case)][str(case)]
        return {name: Verdict(**verdict) for name, verdict in stored.items()}
    return {}


def cache_verdicts(case: Case, verdicts: Mapping[str, Verdict]) -> None:
    # A home folder that cannot be written only costs the comparison again.
    with suppress(UserError, OSError), _editing(VERDICTS, cache_folder() / "kernels", _setup(case)) as cases:
        cases[str(case)] = {
            name: asdict(verdict) for name, verdict in verdicts.items() if verdict.is_cacheable
        }


def record_choice(folder: Path, case: Case, fastest: str, usable: Collection[str]) -> tuple[str, str | None]:
    """Return the run's choice on this kind of device, and the earlier choice that it replaces, if any.

    The first choice that any rank made holds as long as it is `usable`.
    """
    with _editing(CHOICES, folder, describe_device(case.device)) as cases:
        earlier = cases.get(str(case))
        if earlier in usable:
            return str(earlier), None
        cases[str(case)] = fastest
        return fastest, earlier


@contextmanager
def _editing(kind: StoredFormat, folder: Path, device: str) -> Iterator[dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        devices = {}
        with suppress(UserError, KeyError, TypeError, ValueError):  # absent or damaged
            devices = dict(kind.read(folder)["devices"])
        yield devices.setdefault(device, {})
        kind.write(folder, {"devices": devices})


def _setup(case: Case) -> str:
    return f"{describe_device(case.device)}; {_software()}"


@cache
def _software() -> str:
    """Name all that a verdict may depend on: every installed package, and the source of our model code.

    A list of the packages that matter would miss the compilers and libraries that those bring.
    """
    packages = sorted(f"{one.name} {one.version}" for one in importlib.metadata.distributions())
    digest = hashlib.sha256("\n".join(packages).encode())
    # A checkout's kernels change while its version number stays.
    for path in sorted(_MODEL_FOLDER.rglob("*.py")):
        digest.update(path.read_bytes())
    return f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}, {digest.hexdigest()[:16]}"
