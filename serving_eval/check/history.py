"""What a head's records add to a check of its files: its target, and its run's capture."""

from contextlib import suppress

from eagle3_mla.model.head_files.eagle_and_mtp import is_targets_own
from eagle3_mla.model.storage.tensor_files import DamagedWeights
from eagle3_mla.model.target_fingerprint import target_difference
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.serving_eval.check.diagnosis import Diagnosis, HeadFault, check_files
from eagle3_mla.serving_eval.engines.findings import Finding
from eagle3_mla.serving_eval.report.capture_problem import LOST_CHECK, recorded_capture_problem


def check_files_and_history(head: str, target: str) -> Diagnosis:
    """Check a head's files, then whether it was trained for this target and on a plausible capture."""
    diagnosis = check_files(head, target)
    if is_targets_own(head):
        return diagnosis
    if problem := recorded_capture_problem(head):
        fix = "Fix the capture, and train again."
        if problem == LOST_CHECK:
            fix = "`eagle3-mla capture` on the run's recipe checks the features again."
        diagnosis.findings.append(HeadFault(problem, fix=fix))
    with suppress(DamagedWeights):  # the check of the files has reported it
        difference = target_difference(head, TargetSpec.of_head(head, target).open(config_only=True))
        if difference and difference.is_other_model:
            fix = "Use its own target, or fine-tune it for this one with draft.init_from."
            diagnosis.findings.append(HeadFault(str(difference), fix=fix))
        elif difference:
            diagnosis.findings.append(Finding(str(difference), fix="`eval-accept` measures what that costs."))
    return diagnosis
