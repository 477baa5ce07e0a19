"""JSON files, and the versioned manifests that say how a stage's output was made."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import write_text
from eagle3_mla.errors import UserError


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


@dataclass(frozen=True)
class StoredFormat:
    """The format of a folder that we write. Its manifest.json carries the format's name and version."""

    name: str
    version: int

    def path(self, folder: Path) -> Path:
        return folder / "manifest.json"

    def write(self, folder: Path, content: Mapping[str, Any]) -> None:
        write_json(self.path(folder), {"format": self.name, "version": self.version, **content})

    def read(self, folder: Path) -> dict[str, Any]:
        if not self.path(folder).is_file():
            raise UserError(f"{folder} holds no {self.name}: it has no manifest.json.")
        content = read_json(self.path(folder))
        if content.get("format") != self.name or not isinstance(content.get("version"), int):
            raise UserError(f"{self.path(folder)} does not describe {self.name}.")
        if content["version"] > self.version:
            raise UserError(
                f"{folder} holds {self.name} of version {content['version']}, and this release reads up to "
                f"version {self.version}. Upgrade eagle3-mla."
            )
        return content


def fingerprint(value: Any) -> str:
    """A short digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
