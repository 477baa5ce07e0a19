"""What each engine makes of an EAGLE head or an MTP layer."""

from collections.abc import Iterator

from eagle3_mla.model.head_files.eagle_and_mtp import EagleOrMtpFiles
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.serving_eval.engines.findings import (
    SGLANG,
    TENSORRT,
    VLLM,
    Finding,
    misread,
    refused,
    unconfirmed,
)
from eagle3_mla.serving_eval.engines.shape_rules import RETRAIN, shape_findings

_MAX_LISTED_FAULTS = 8
_SGLANG_LENGTH = 128_000  # what SGLang assumes if params.json has no max_seq_len
_FETCH = "Fetch the head again, or export it from its training checkpoint."


def eagle_findings(head: HeadConfig, target: TargetConfig) -> Iterator[Finding]:
    yield from _either_kind(head, target)
    yield Finding("vLLM 0.32 fails to load any head of this kind.", fix="Use vLLM 0.35 or later.")
    if target.model_type != mistral.TYPE:
        problem = "The engines' class for this head is meant for Mistral Large 3."
        yield Finding(problem, unconfirmed(), "draft.kind=eagle3 suits this target.", is_target_limit=True)
    if head.experts and not head.experts.shared:
        yield Finding("Without a shared expert, the engines take the head for a Mixtral.", refused(), RETRAIN)


def mtp_findings(head: HeadConfig, target: TargetConfig) -> Iterator[Finding]:
    yield from _either_kind(head, target)
    if target.model_type == "glm4_moe_lite":
        problem = "For this target, vLLM feeds later draft steps the state before the final norm, not after."
        fix = "Its first draft is the trained one. SGLang drafts as it was trained throughout."
        yield Finding(problem, misread(VLLM), fix, is_target_limit=True)


def _either_kind(head: HeadConfig, target: TargetConfig) -> Iterator[Finding]:
    yield from shape_findings(head, target)
    yield Finding(f"No {head.kind} head has been checked against TensorRT-LLM.", unconfirmed(TENSORRT), "")


def _tensors(head: EagleOrMtpFiles) -> Iterator[Finding]:
    faults = head.faults()
    yield from (Finding(f"{fault}.", misread(), _FETCH) for fault in faults[:_MAX_LISTED_FAULTS])
    if len(faults) > _MAX_LISTED_FAULTS:
        yield Finding(f"{len(faults) - _MAX_LISTED_FAULTS} more tensors are wrong.", misread(), _FETCH)


def stored_eagle_findings(head: EagleOrMtpFiles, target: ModelWeights) -> Iterator[Finding]:
    yield from _tensors(head)
    yield from eagle_findings(head.config, target.config)
    own, targets = (
        each.files.optional_json(mistral.PARAMS).get("max_seq_len") or _SGLANG_LENGTH
        for each in (head.source, target)
    )
    if isinstance(own, int) and isinstance(targets, int) and own < min(targets, target.config.max_positions):
        yield Finding(f"Its max_seq_len is {own:,}, and the target's is {targets:,}.", refused(SGLANG))
    if not head.source.json["llama_4_scaling"]:
        effects = refused(VLLM, SGLANG) if head.config.experts else refused(VLLM)
        yield Finding(f"{mistral.PARAMS} has no llama_4_scaling, which is required.", effects)


def stored_mtp_findings(head: EagleOrMtpFiles, target: ModelWeights) -> Iterator[Finding]:
    yield from _tensors(head)
    yield from mtp_findings(head.config, target.config)
    ours = head.source.config.quantization
    theirs = target.config.quantization
    if ours != theirs:
        stored, wanted = (each.name if each else "16 or 32 bits" for each in (ours, theirs))
        problem = f"The layer is stored in {stored}, and vLLM builds it in the target's {wanted}."
        yield Finding(problem, misread(VLLM) | unconfirmed(SGLANG))
    if head.prefix != f"model.layers.{target.config.layers}.":
        yield Finding("The layer is stored as layer 0, which only SGLang looks for.", refused(VLLM))
    if head.source.json.get("index_share_for_mtp_iteration"):
        problem = (
            "The engines let later draft steps reuse the first step's selection, and eval-accept does not."
        )
        yield Finding(problem, fix="Past index_topk tokens, their acceptance may differ from ours.")
