"""Comparing a file with the hash that the Hub has for it."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

from eagle3_mla.checksums import Part, file_checksum, size_of
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.model.storage.hub_requests import ask_hub
from eagle3_mla.model.storage.model_files import ModelFiles

_SHA256_DIGITS = 64


def matches_hub_hash(content: Path | bytes, repo: str, file: str, revision: str | None) -> bool:
    """Return whether the Hub has this content. A large file goes by its SHA-256, others by their git id."""
    address = hf_hub_url(repo, file, revision=revision)
    found = ask_hub(f"The hash of {file} of {repo}", lambda: get_hf_file_metadata(address))
    if found is None or not found.etag:
        return False
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    digest = hashlib.sha256() if len(found.etag) == _SHA256_DIGITS else hashlib.sha1(b"blob %d\0" % size)
    if isinstance(content, Path):
        return file_checksum(content, lambda: digest) == found.etag
    digest.update(content)
    return digest.hexdigest() == found.etag


def download_parts(source: str) -> Iterator[Part]:
    """Yield whatever has been downloaded of a model on the Hub."""
    files = ModelFiles(source)
    if files.folder or not (config := files.on_disk("config.json") or files.on_disk("params.json")):
        return
    snapshot = config.parent
    commit = config.parent.name

    def check(name: str) -> bool:
        try:
            is_equal = matches_hub_hash(snapshot / name, files.name, name, commit)
        except UserError:  # the Hub cannot be asked
            return False
        if not is_equal:
            raise Damaged(snapshot / name, "does not have the hash that the Hub has for it")
        return True

    def download(name: str) -> str:
        ask_hub(
            f"{name} of {files.name}",
            lambda: hf_hub_download(files.name, name, revision=commit, force_download=True),
        )
        return "downloaded again"

    for path in sorted(path for path in snapshot.rglob("*") if path.is_file()):
        name = path.relative_to(snapshot).as_posix()
        yield Part(path, size_of([path]), partial(check, name), partial(download, name))
