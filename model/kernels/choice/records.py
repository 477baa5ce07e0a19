"""What is remembered about kernels: this user's verdicts, and each run's choices."""

import hashlib
import importlib.metadata
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.kernels.choice.comparison import Verdict
from eagle3_mla.model.kernels.choice.operation import Case

VERDICTS = StoredFormat("eagle3-mla kernel verdicts", 1)
CHOICES = StoredFormat("eagle3-mla kernel choices", 1)


def cache_folder() -> Path:
    return Path(os.environ.get("EAGLE3_MLA_CACHE") or "~/.cache/eagle3-mla").expanduser()


def cached_verdicts(case: Case) -> dict[str, Verdict]:
    """Those reached on this kind of device, with these versions of the software."""
    with suppress(UserError, KeyError, TypeError, AttributeError):  # absent or damaged
        stored = VERDICTS.read(cache_folder() / "kernels")["devices"][_setup(case)][str(case)]
        return {name: Verdict(**verdict) for name, verdict in stored.items()}
    return {}


def cache_verdicts(case: Case, verdicts: Mapping[str, Verdict]) -> None:
    # A home folder that cannot be written only costs the comparison again.
    with suppress(UserError, OSError), _editing(VERDICTS, cache_folder() / "kernels", _setup(case)) as cases:
        cases[str(case)] = {name: asdict(verdict) for name, verdict in verdicts.items() if verdict.is_lasting}


def settle_choice(folder: Path, case: Case, fastest: str, usable: Collection[str]) -> str:
    """The run's choice on this kind of device: the first that any rank made, as long as it is `usable`."""
    with _editing(CHOICES, folder, describe_device(case.device)) as cases:
        if cases.get(str(case)) not in usable:
            cases[str(case)] = fastest
        return str(cases[str(case)])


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
    versions = [f"torch {torch.__version__}", f"cuDNN {torch.backends.cudnn.version()}"]
    for package in ("triton", "flash-attn"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    # A checkout's kernels change while its version number stays.
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    return ", ".join([*versions, f"kernels {digest}"])
