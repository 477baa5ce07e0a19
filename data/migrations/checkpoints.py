"""Checkpoints that are older than a setting, or than a field of the run's progress.

A checkpoint is never rewritten: the run's next one is in the current version, and takes its place.
"""

from collections.abc import Mapping
from typing import Any

STARTING_HEAD = "the checksum of the starting head"  # among a checkpoint's settings
# An old checkpoint has no default for these. Its features decide the first, and the second is not known.
_TAKEN_AS_GIVEN = ("target.latent_norm_eps", STARTING_HEAD)


def migrate_settings(
    stored: Mapping[str, Any], defaults: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checkpoint's settings with those that came after it, to be compared with the `given` ones."""
    return {**defaults, **{key: given[key] for key in _TAKEN_AS_GIVEN if key in given}, **stored}


def migrate_progress(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `progress` of a checkpoint's manifest with every current field.

    The figure of a starting head that has no checksum may be another head's by now. A run that goes on does
    without it, and so measures its start again.
    """
    progress: dict[str, Any] = {"start": None, "peak_learning_rate": None, **manifest["progress"]}
    settings = manifest["meaning"].get("settings", {})
    goes_on = progress["step"] < progress["total_steps"] or progress["evaluation_due"]
    if goes_on and settings.get("draft.init_from") and STARTING_HEAD not in settings:
        progress["start"] = None
    return progress
