"""Whether a head was trained on a capture that failed its check."""

from contextlib import suppress
from pathlib import Path

from eagle3_mla.data.capture.checks import CHECK, CHECK_FOLDER
from eagle3_mla.data.capture.perplexity import Plausibility
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.capture import CaptureSettings
from eagle3_mla.recipe.run_record import find_origin


def recorded_capture_problem(head: str | Path) -> str | None:
    """Return what was wrong with the capture of the head's run, in words that hold no path.

    A finished run has that on record. For a checkpoint or an earlier release's run, the store is asked.
    """
    origin = find_origin(str(head))
    if origin is None:
        return None
    if origin.review:
        return origin.review.capture_problem
    if not (origin.features and origin.recipe):
        return None
    limits = CaptureSettings.model_construct(**origin.recipe.get("capture", {}))
    if problem := _stored_problem(origin.features, limits):
        return f"The head was trained on a capture that failed its check. {problem}"
    return None


def _stored_problem(store: Path, limits: CaptureSettings) -> str | None:
    with suppress(UserError, KeyError, TypeError):
        figures = Plausibility(**CHECK.read(store / CHECK_FOLDER)["figures"])
        if figures.exceeded_limit(limits):
            return f"THE CAPTURE LOOKS WRONG: {figures}."
    return None
