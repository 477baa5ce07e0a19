"""Reports of 219603e, which name a head by the SHA-256 of its files."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from eagle3_mla.checksums import file_checksum
from eagle3_mla.manifest import fingerprint


def digest_in_report(head: Path, checksum: str, digests: Collection[str | None]) -> str:
    """Return the name that the head with this `checksum` has in a report that holds these `digests`."""
    if checksum in digests or not any(digests):
        return checksum
    files = (
        path for pattern in ("config.json", "params.json", "*.safetensors") for path in head.glob(pattern)
    )
    return fingerprint({path.name: file_checksum(path, hashlib.sha256) for path in files})
