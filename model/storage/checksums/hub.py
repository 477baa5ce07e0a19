"""Comparing a file with the hash that the Hub has for it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_url

from eagle3_mla.checksums import blocks_of
from eagle3_mla.model.storage.hub_requests import ask_hub

_SHA256_DIGITS = 64


def matches_hub_hash(content: Path | bytes, repo: str, file: str, revision: str | None) -> bool:
    """False also if the Hub has no such file. A large file goes by its SHA-256, others by their git id."""
    address = hf_hub_url(repo, file, revision=revision)
    found = ask_hub(f"The hash of {file} of {repo}", lambda: get_hf_file_metadata(address))
    if found is None or not found.etag:
        return False
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    digest = hashlib.sha256() if len(found.etag) == _SHA256_DIGITS else hashlib.sha1(b"blob %d\0" % size)
    blocks: Iterable[bytes] = [content] if isinstance(content, bytes) else blocks_of(content)
    for block in blocks:
        digest.update(block)
    return digest.hexdigest() == found.etag
