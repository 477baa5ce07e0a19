"""The files of recorded states. Finding and deleting them needs no torch."""

import re
from contextlib import suppress
from pathlib import Path

from eagle3_mla.manifest import StoredFormat

RECORDING = StoredFormat("eagle3-mla recorded states", 2)
_NAME = re.compile(r"\.?(shard-)?[0-9a-f]{32}\.safetensors(\.\d+\.partial)?|\.tmp\w+")


def discard_recording(folder: Path) -> None:
    """Delete the recorded states. Several ranks may do this at once."""
    with suppress(OSError):
        for path in (
            *(path for path in folder.iterdir() if _NAME.fullmatch(path.name)),
            RECORDING.path(folder),
        ):
            path.unlink(missing_ok=True)
        folder.rmdir()
