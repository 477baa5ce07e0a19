"""JSON files, and the versioned manifests that say how a stage's output was made."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import write_text
from eagle3_mla.checksums import Part
from eagle3_mla.errors import Damaged, UserError, raise_if_limit

_CHECKSUM = "checksum"


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise_if_limit(error)
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


class LaterVersion(UserError):
    """A file was written by a later release. That is no damage, and nothing may repair it."""


@dataclass(frozen=True)
class StoredFormat:
    """The format of a folder that we write. Its manifest.json carries the format's name and version."""

    name: str
    version: int
    checked: bool = False  # the manifest carries a checksum of itself
    copied: bool = False  # it has a spare copy, because days of work cannot be read without it

    def path(self, folder: Path) -> Path:
        return folder / "manifest.json"

    def write(self, folder: Path, content: Mapping[str, Any]) -> None:
        """Write the manifest. If `content` came from `read`, it keeps its version."""
        whole = _without_checksum({"format": self.name, "version": self.version, **content})
        whole |= {_CHECKSUM: fingerprint(json.loads(json.dumps(whole)))} if self.checked else {}
        if self.copied:
            write_json(self.copy_path(folder), whole)
        write_json(self.path(folder), whole)

    def copy_path(self, folder: Path) -> Path:
        return folder / ".manifest-copy.json"

    def restore(self, folder: Path) -> str:
        """Put the spare copy in the place of a manifest that is damaged or gone, and say so."""
        write_json(self.path(folder), self._read(self.copy_path(folder)))
        return "restored from its copy"

    def parts(self, folder: Path) -> Iterator[Part]:
        def write_again() -> None:
            self.write(folder, self.read(folder))

        if self.path(folder).exists() or self.is_lost(folder):
            check = partial(self.is_verified, folder)
            yield Part(self.path(folder), 0, check, partial(self.restore, folder), write_again)

    def is_lost(self, folder: Path) -> bool:
        return self.copied and not self.path(folder).exists() and self.copy_path(folder).exists()

    def is_verified(self, folder: Path) -> bool:
        return _CHECKSUM in self.read(folder)

    def read(self, folder: Path) -> dict[str, Any]:
        if not (self.path(folder).is_file() or self.is_lost(folder)):
            raise UserError(f"{folder} holds no {self.name}: it has no manifest.json.")
        try:
            return self._read(self.path(folder))
        except UserError as error:
            if isinstance(error, LaterVersion) or not (self.copied and self.copy_path(folder).exists()):
                raise
            fault = "is missing" if self.is_lost(folder) else "is not as it was written"
            advice = "`eagle3-mla verify --repair` on the run or the store restores it from its copy."
            raise Damaged(self.path(folder), fault, advice) from error

    def _read(self, path: Path) -> dict[str, Any]:
        content = read_json(path)
        if content.get("format") != self.name or not isinstance(content.get("version"), int):
            raise UserError(f"{path} does not describe {self.name}.")
        if content["version"] > self.version:
            raise LaterVersion(
                f"{path.parent} holds {self.name} of version {content['version']}, and this release reads "
                f"up to version {self.version}. Upgrade eagle3-mla."
            )
        if self.checked and content.get(_CHECKSUM) not in (None, fingerprint(_without_checksum(content))):
            raise Damaged(path, "is not as it was written")
        return content


def _without_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != _CHECKSUM}


def fingerprint(value: Any) -> str:
    """Return a short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
