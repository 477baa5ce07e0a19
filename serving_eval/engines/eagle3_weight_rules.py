"""What each engine makes of a head's tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.d2t import MapHoldsIds, read_vocabulary
from eagle3_mla.model.head_files.eagle3_config import head_layers
from eagle3_mla.model.head_files.eagle3_weights import HeadWeights, is_copy, weight_shapes
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import EMBEDDING, LM_HEAD
from eagle3_mla.model.target.checkpoint import SharedTensors
from eagle3_mla.serving_eval.engines.findings import (
    EXPORT,
    SGLANG,
    TENSORRT,
    VLLM,
    Finding,
    misread,
    refused,
    unconfirmed,
)

FROM_SOURCE = "Export it from its training checkpoint, or correct config.json if that is what is wrong."
_MAX_LISTED = 6


def weight_findings(
    given: Mapping[str, Any], head: HeadConfig, weights: HeadWeights, shared: SharedTensors | None
) -> Iterator[Finding]:
    """Yield the findings in a head's tensors.

    Without `shared`, the embedding and the output head are not compared with the target's.
    """
    has_size = given.get("draft_vocab_size") is not None
    if not has_size:
        head = replace(head, draft_vocab_size=weights.map_length or head.vocab_size)
        yield from _without_vocabulary_size(head, weights, shared)
    if weights.prefixed:
        problem = "The tensors' names begin with `model.`, which the engines add themselves."
        yield Finding(problem, refused(VLLM, TENSORRT) | misread(SGLANG))
    if has_size and not head.pruned and LM_HEAD not in weights.parameters:
        problem = f"It has no {LM_HEAD}. With a draft_vocab_size, SGLang does not take the target's."
        yield Finding(problem, misread(SGLANG))
    yield from _tensors(given, head, weights, shares_output=not head.pruned)
    yield from _vocabulary(head, weights)
    if given.get("target_hidden_size") not in (None, head.hidden_size):
        if weights.embedding is None:
            problem = f"{EMBEDDING} is missing, and the target's has another width."
            yield Finding(problem, refused(), FROM_SOURCE)
    elif shared and weights.has_other_embedding(shared.embedding):
        problem = "The embedding is not the target's. vLLM drafts with it, and the others with the target's."
        fix = f"{EXPORT} That ships the target's embedding, which is right if it was trained for this target."
        yield Finding(problem, misread(VLLM) | unconfirmed(SGLANG, TENSORRT), fix)


def _without_vocabulary_size(
    head: HeadConfig, weights: HeadWeights, shared: SharedTensors | None
) -> Iterator[Finding]:
    rows = weights.parameters.get(LM_HEAD)
    if head.pruned:
        yield Finding("draft_vocab_size is absent, so the engines expect a full vocabulary.", refused())
    elif rows is not None and shared and not is_copy(rows, shared.lm_head):
        yield Finding("draft_vocab_size is absent, so SGLang uses the target's output head.", misread(SGLANG))


def _tensors(
    given: Mapping[str, Any], head: HeadConfig, weights: HeadWeights, shares_output: bool
) -> Iterator[Finding]:
    shapes = weight_shapes(head, head_layers(given), given.get("target_hidden_size"))
    mismatch = shapes.compare(weights.parameters)
    missing = [phrase for phrase in mismatch.missing if not (shares_output and phrase.startswith(LM_HEAD))]
    biases = [phrase for phrase in mismatch.unknown if ".bias " in phrase]
    for phrases, effects in (
        (missing, misread(VLLM, SGLANG) | refused(TENSORRT)),  # vLLM and SGLang give no error
        (mismatch.misshapen, refused()),
        (biases, misread()),  # vLLM skips these, and no other unknown tensor
        ([phrase for phrase in mismatch.unknown if phrase not in biases], misread() | refused(VLLM)),
        (non_finite_tensors(weights), misread()),
    ):
        if phrases:
            yield Finding(join_phrases(phrases), effects, FROM_SOURCE)


def non_finite_tensors(weights: HeadWeights) -> list[str]:
    broken = [name for name, weight in weights.parameters.items() if not weight.isfinite().all()]
    return [f"{name} holds NaN or infinite values" for name in broken]


def _vocabulary(head: HeadConfig, weights: HeadWeights) -> Iterator[Finding]:
    try:
        read_vocabulary(weights.d2t, weights.t2d, head)
    except MapHoldsIds as error:
        yield Finding(str(error), misread(), export_options=("--d2t", "ids"))
    except UserError as error:
        yield Finding(str(error), misread(), FROM_SOURCE)
    if weights.d2t is not None and not head.pruned:
        effects = refused(VLLM) | (misread(TENSORRT) if weights.d2t.any() else {})
        yield Finding("The head has a d2t, for which there is no place with a full vocabulary.", effects)


def join_phrases(phrases: Sequence[str]) -> str:
    more = f"; and {len(phrases) - _MAX_LISTED} more" if len(phrases) > _MAX_LISTED else ""
    return f"{'; '.join(phrases[:_MAX_LISTED])}{more}."
