"""Checkpoints of versions 1 and 2, and those that are older than a setting.

Their manifests carry a `fingerprint` in place of a checksum, and version 1 lists a CRC-32 for each file.
A run that resumes rewrites its manifests. The other files never change.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle3_mla.checksums import CHANGED, file_checksum
from eagle3_mla.errors import Damaged
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT, STARTING_HEAD

# An old checkpoint has no default for these. Its features decide the first, and the second is not known.
_TAKEN_AS_GIVEN = ("target.latent_norm_eps", STARTING_HEAD)


def migrate_settings(
    stored: Mapping[str, Any], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's settings with those that came after it, to be compared with the `given` ones."""
    return {**defaults, **{key: given[key] for key in _TAKEN_AS_GIVEN if key in given}, **stored}


def migrate_manifest(folder: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the current view of a checkpoint's manifest.

    The figure of a starting head that has no checksum may be another head's by now. A run that goes on does
    without it, and so measures its start again.
    """
    if "checksum" in stored:
        return stored
    manifest: dict[str, Any] = {
        section: stored.get(section) for section in ("progress", "meaning", "checksums")
    }
    if stored.get("fingerprint") != fingerprint(manifest):
        raise Damaged(CHECKPOINT.path(folder), CHANGED)
    progress: dict[str, Any] = {"start": None, "peak_learning_rate": None, **manifest["progress"]}
    settings = manifest["meaning"].get("settings", {})
    goes_on = progress["step"] < progress["total_steps"] or progress["evaluation_due"]
    if goes_on and STARTING_HEAD not in settings:
        progress["start"] = None
    return manifest | {"progress": progress}


def upgrade_checkpoint(folder: Path) -> None:
    """Store the migration of a checkpoint that has just been verified. Call it with the run's lock held."""
    stored = CHECKPOINT.read(folder)
    if (manifest := migrate_manifest(folder, stored)) is not stored:
        checksums = {name: file_checksum(folder / name) for name in manifest["checksums"]}
        CHECKPOINT.write(folder, manifest | {"checksums": checksums})
