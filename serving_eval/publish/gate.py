"""The one decision on whether a head may ship. `push`, `hub.repo`, a run's report and the card all ask it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from eagle3_mla.checksums import CHANGED
from eagle3_mla.console import say
from eagle3_mla.errors import Damaged
from eagle3_mla.model.head_files.folder import head_kind
from eagle3_mla.model.storage.checksums.head import (
    OUR_METADATA_KEYS,
    EditedConfig,
    head_checksum,
    verify_head,
)
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.tensor_files import TensorFiles, config_file
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.run_record import Origin, Review, find_origin, has_lost_record, hub_name
from eagle3_mla.serving_eval.check.diagnosis import (
    Diagnosis,
    HeadFault,
    check_acceptance,
)
from eagle3_mla.serving_eval.check.history import check_files_and_history
from eagle3_mla.serving_eval.check.sample_states import Probe
from eagle3_mla.serving_eval.compare.against_start import verdict_against_start
from eagle3_mla.serving_eval.engines.findings import Finding
from eagle3_mla.serving_eval.report.capture_problem import recorded_capture_problem

_LOCAL_PATH = re.compile(r"[/~]|\.\.?/|[A-Za-z]:\\")


@dataclass(frozen=True)
class Decision:
    """The evidence against shipping a head. The texts may hold local paths."""

    diagnosis: Diagnosis
    verdict: str | None  # against the starting head; None for a head that is no fine-tune
    reason: str | None  # for the verdict
    is_unmeasured: bool  # it is repaired or not our run's, and `check` has not measured it
    temperature: float | None = None  # at which the verdict was reached, if the heads were measured

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.diagnosis.findings if finding.is_fault()]

    def objections(self, settings: HubSettings) -> list[str]:
        """Return each reason not to ship that the user has not waived, with the way to waive it."""
        found = []
        if self.faults and not settings.allow_faults:
            found += [f"{fault.problem} {fault.fix}".rstrip() for fault in self.faults]
            found[-1] += " `push --allow-faults`, or hub.allow_faults=true, pushes it as it is."
        if self.verdict not in (None, "better") and not settings.any_verdict:
            found.append(
                f"Its verdict against the head that it started from is `{self.verdict}`. {self.reason} "
                "`push --any-verdict`, or hub.any_verdict=true, pushes it all the same."
            )
        return found

    def as_json(self) -> dict[str, Any]:
        objections = self.objections(HubSettings())
        verdict = {"verdict": self.verdict, "temperature": self.temperature}
        return {"may_ship": not objections, **verdict, "objections": objections}


def decide(head: Path, target: str, exported_from: Path | None = None) -> Decision:
    """Judge a head by its checksums, `check`, its run's capture and its verdict against its start.

    Damaged weights raise, since no option may ship them. `exported_from` is the checkpoint behind `head`.
    """
    edits = list(_edited_config(head))
    origin = find_origin(str(head))
    diagnosis = check_files_and_history(str(head), target)
    diagnosis.findings += [*edits, *_private_text(head)]
    # A head as its run wrote it is read as it was trained. Any other may fit another reading of its config.
    is_as_trained = origin is not None and origin.run is not None and not origin.repairs
    if not is_as_trained and not any(finding.is_fault() for finding in diagnosis.findings):
        check_acceptance(diagnosis, Probe(origin.stored_features if origin else None, head=str(head)))
    if has_lost_record(exported_from or head):
        review = Review(reason="Its run's record is gone. The run's command writes it again.")
    else:
        review = _review(head, origin) if origin else Review()
    verdict = review.verdict or ("unclear" if review.reason else None)
    temperature = review.temperature if review.verdict else None
    return Decision(diagnosis, verdict, review.reason, not (is_as_trained or diagnosis.fits), temperature)


def record_review(head: Path) -> None:
    """Write into the run's record what its features say of its head, since they may be deleted afterwards."""
    origin = find_origin(str(head))
    if origin and origin.run and (review := _review(head, origin)) != origin.review:
        replace(origin, review=review).write(origin.run)
        if review.reason:
            say(f"Against its starting head, the verdict is `{review.verdict or 'unclear'}`. {review.reason}")


def _review(head: Path, origin: Origin) -> Review:
    """Return the recorded review.

    A fine-tune is measured unless a verdict on these very files, at its serving temperature, is on record.
    """
    problem = recorded_capture_problem(head)
    is_fine_tune = origin.has_starting_head or (origin.recipe and head_kind(head).part_of_target)
    if not is_fine_tune:  # a reason on record then says that the head was exported without its run's record
        return Review(problem, reason=origin.review.reason if origin.review else None)
    digest = head_checksum(head)
    known = origin.review
    grounds = digest, problem, origin.temperature
    if known and known.verdict and (known.digest, known.capture_problem, known.temperature) == grounds:
        return known
    found = verdict_against_start(str(head))
    if found is None or found.comparison is None:  # missing evidence is no verdict, and is asked for again
        return Review(problem, reason=found.reason if found else "It was not compared with that head.")
    return Review(problem, found.verdict, found.reason, digest, origin.temperature)


def _edited_config(head: Path) -> Iterator[Finding]:
    try:
        verify_head(head)
    except EditedConfig as edited:
        fix = "Undo that, and use the repair options of `export`."
        yield HeadFault(f"{edited.path.name} was edited after the weights were written.", fix=fix)
    except Damaged as damage:
        is_edit_in_a_run = damage.path.suffix == ".json" and damage.fault == CHANGED  # a fault to `check`
        if not is_edit_in_a_run:
            raise


def _private_text(head: Path) -> Iterator[Finding]:
    """Find what another program may have left in the files that `push` sends as they are."""
    files = ModelFiles(head)
    weights = TensorFiles.of(files)
    names = [config_file(files)]
    if weights.names != [weights.single]:
        names.append(weights.index)
    places = [f"{key} in {name}" for name in names for key in _path_keys(files.optional_json(name))]
    if any(key not in OUR_METADATA_KEYS for file in weights.names for key in weights.open(file).metadata):
        places.append("the metadata of the weights")
    if places:
        yield HeadFault(f"Text that may be private would be published: {', '.join(places)}.")


def _path_keys(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _path_keys(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from _path_keys(item, key)
    elif isinstance(value, str) and value:
        is_local_name = key.endswith("name_or_path") and not hub_name(value)
        if is_local_name or _LOCAL_PATH.match(value):
            yield key
