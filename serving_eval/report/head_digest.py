"""What ties a report's figures to the files that they were measured on."""

import hashlib
from pathlib import Path

from eagle3_mla.manifest import fingerprint

_FILES = ("config.json", "params.json", "*.safetensors")


def head_digest(head: str | Path) -> str | None:
    """Of the config and the weights in a folder. None for a head that is no folder."""
    folder, digests = Path(head).expanduser(), {}
    for path in (path for pattern in _FILES for path in folder.glob(pattern)):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return fingerprint(digests) if digests else None
