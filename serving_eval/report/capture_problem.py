"""Whether a head was trained on a capture that failed its check, or whose check is lost."""

from pathlib import Path

from eagle3_mla.data.capture.checks import check_records, recorded_figures
from eagle3_mla.recipe.capture import CaptureSettings
from eagle3_mla.recipe.run_record import find_origin

LOST_CHECK = "The record of the capture check is damaged or gone, so the head's capture may have been wrong."


def recorded_capture_problem(head: str | Path) -> str | None:
    """Return what was wrong with the capture of the head's run, in words that hold no path.

    A finished run has that on record. For a checkpoint or an earlier release's run, the store is asked, as
    it is for a run that found the check's record lost.
    """
    origin = find_origin(str(head))
    if origin is None:
        return None
    reviewed = origin.review.capture_problem if origin.review else None
    if (origin.review and reviewed != LOST_CHECK) or not (origin.features and origin.recipe):
        return reviewed
    if (figures := recorded_figures(origin.features)) is None:
        was_checked = origin.stored_features or check_records(origin.features)[0].exists()
        return LOST_CHECK if was_checked else reviewed
    if figures.exceeded_limit(CaptureSettings.model_construct(**origin.recipe.get("capture", {}))):
        return f"The head was trained on a capture that failed its check. THE CAPTURE LOOKS WRONG: {figures}."
    return None
