"""A fine-tune's verdict against the head that it started from."""

from dataclasses import dataclass

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import read_head_config, starting_checksum
from eagle3_mla.model.heads.kinds import KINDS
from eagle3_mla.model.storage.checksums.checkpoint import recorded_start
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import TARGETS_OWN
from eagle3_mla.recipe.run_record import find_origin, head_in
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.compare.comparison import Comparison, Verdict
from eagle3_mla.serving_eval.compare.on_features import compare_on_features
from eagle3_mla.serving_eval.compare.output import describe_verdict
from eagle3_mla.serving_eval.evaluate.from_features import OTHER_MODELS_TEXT
from eagle3_mla.serving_eval.speculation.drafters import shape_for


@dataclass(frozen=True)
class StartVerdict:
    verdict: Verdict
    reason: str  # it names local paths and data sources, so it is not for publishing
    comparison: Comparison | None = None  # None if the heads were not measured


def verdict_against_start(head: str) -> StartVerdict | None:
    """Judge a head as `eagle3-mla compare START HEAD` does, on its run's held-out samples and temperature.

    Returns None unless the head's run is on record as a fine-tune, of a head or of the target's own MTP
    layer. Missing evidence gives `unclear`.
    """
    head = head_in(head)
    origin = find_origin(head)
    if origin is None:
        return None
    draft = (origin.recipe or {}).get("draft", {})
    start = origin.inputs.get("draft.init_from")
    if not draft.get("init_from") and KINDS[draft.get("kind", "eagle3")].part_of_target:
        start = TARGETS_OWN
    if not (start or draft.get("init_from")):
        return None
    if origin.untrained:
        return StartVerdict("unclear", "No checkpoint beat the starting head, so this is that head.")
    if not (start and origin.run and origin.run.is_dir()):
        return StartVerdict("unclear", "The run, or its record of the starting head, is not at hand.")
    checkpoints = RunFolder(origin.run).checkpoints_dir
    if not any(checkpoints.glob("step-*")):
        return StartVerdict("unclear", "The run has no checkpoint left to say which head it started from.")
    try:
        heads = [head_in(start), head]
        weights = TargetSpec.of_head(head).open()
        recorded = recorded_start(checkpoints)
        if recorded and recorded != starting_checksum(heads[0], weights):
            return StartVerdict("unclear", f"Its starting head, {start}, has been replaced. Put it back.")
        shape = shape_for([read_head_config(name, weights) for name in heads])
        comparison = compare_on_features(weights, heads, [origin.run], shape.depth, None, origin.temperature)
    except UserError as error:
        return StartVerdict("unclear", f"It could not be compared with its starting head. {error}")
    (candidate,) = comparison.candidates
    sampling = f"Both were measured at temperature {origin.temperature:g}."
    caveats = [note for note in comparison.notes if note == OTHER_MODELS_TEXT]
    reason = " ".join([describe_verdict(candidate, comparison), sampling, *candidate.doubts, *caveats])
    return StartVerdict(candidate.verdict, reason, comparison)
