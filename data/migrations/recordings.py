"""Recorded states of version 1, which are not shards: a file holds `lengths`, `tokens` and `states`.

A recording lasts only until capture, which writes each such file again as a shard before it reads any.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from xxhash import xxh3_64

from eagle3_mla.data.migrations.weight_digests import known_forms
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile, bytes_of


def old_recordings(
    folder: Path, settings: Mapping[str, Any]
) -> Iterator[tuple[Path, list[tuple[Tensor, Tensor]]]]:
    """Yield each old file that has these settings, with the tokens and states of its intact sequences."""
    stamps = [
        fingerprint({**settings, "target_weights": form, "tokens": {}})
        for form in known_forms(settings["target_weights"])
    ]
    for path in folder.glob("[0-9a-f]" * 32 + ".safetensors"):
        try:
            file = SafetensorsFile(path, keep_open=True)
            if file.metadata.get("settings") not in stamps:
                continue
            lengths = file.read("lengths").tolist()
            sequences = list(
                zip(file.read("tokens").split(lengths), file.read("states").split(lengths), strict=True)
            )
            if "checksums" in file.entries:
                pairs = zip(sequences, file.read("checksums").tolist(), strict=True)
                sequences = [sequence for sequence, checksum in pairs if _checksum(*sequence) == checksum]
        except (UserError, KeyError, ValueError, RuntimeError):  # the target is run for its samples
            continue
        yield path, sequences


def _checksum(tokens: Tensor, states: Tensor) -> int:
    digest = xxh3_64(bytes_of(tokens).data)
    digest.update(bytes_of(states).data)
    return digest.intdigest()
