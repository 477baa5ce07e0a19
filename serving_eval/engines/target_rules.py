"""What an engine cannot do beside a target, whichever head of that kind is given to it."""

import shlex
from collections.abc import Iterator

from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.engine_settings import VLLM_MIXTURE, vllm_generic_class
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.serving_eval.engines.findings import (
    SGLANG,
    TENSORRT,
    VLLM,
    Finding,
    misread,
    refused,
    unconfirmed,
)

_NOT_IN_TENSORRT = ("deepseek_v2", "glm4_moe_lite")


def target_findings(head: HeadConfig, target: TargetConfig) -> Iterator[Finding]:
    reads_aux_states = kind_of(head).reads_aux_states
    if target.model_type in _NOT_IN_TENSORRT:
        problem = f"TensorRT-LLM has no class for a {target.model_type} target."
        yield Finding(problem, refused(TENSORRT), "Use another engine.", is_target_limit=True)
    if reads_aux_states and (generic_class := vllm_generic_class(target)):
        yield Finding(
            "With a tensor-parallel size above 1, vLLM's own class for this target takes aux states before "
            "they are summed over the GPUs, so the head gets wrong ones and no error is raised.",
            misread(VLLM),
            "Serve it with SGLang, which takes them after the sum. By its source, vLLM does too with "
            f"{shlex.join(generic_class)}, at the cost of its fused kernels.",
            is_target_limit=True,
        )
    if family_of(target).needs_block_head and method_of(head).name != "block":
        effects = refused(SGLANG, TENSORRT) | ({} if reads_aux_states else unconfirmed(VLLM))
        problem = "Beside Kimi-K3, SGLang and TensorRT-LLM take block heads only."
        yield Finding(problem, effects, "draft.kind=dspark serves all three.", is_target_limit=True)
    if target.aux_state and reads_aux_states:
        yield from _aux_state(head)


def _aux_state(head: HeadConfig) -> Iterator[Finding]:
    if head.aux_state == "block_sum":
        problem = "It was trained on Kimi-K3's block sums, and SGLang always gives the mixture."
        yield Finding(
            problem, misread(SGLANG), "For SGLang, train with target.aux_state=mixture.", is_format_limit=True
        )
    elif head.aux_state == "mixture":
        problem = f"It was trained on Kimi-K3's mixtures, which vLLM gives only with {VLLM_MIXTURE}=1."
        yield Finding(problem, fix="The command below sets it. On ROCm vLLM ignores it: use SGLang there.")
    else:
        yield Finding(
            "Kimi-K3's aux states have two definitions, and the head does not say which it was trained on. "
            "With the wrong one, an engine only accepts fewer drafts.",
            unconfirmed(),
            "Ask its publisher, or measure it with `eval-accept --features` on features of each "
            "target.aux_state. The commands below give the mixture.",
        )
