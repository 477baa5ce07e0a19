"""Whether engines take a head of this shape beside this target.

Sizes that kernels refuse are the head's fault only if the target's own sizes would have been taken.
"""

from collections.abc import Iterator

from eagle3_mla.model.heads.config import (
    KERNEL_CACHE,
    KERNEL_WIDTHS,
    HeadConfig,
    decode_kernels_take,
    prefill_kernels_take,
)
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.serving_eval.engines.findings import SGLANG, TENSORRT, VLLM, Finding, refused, unconfirmed

RETRAIN = "No export can change that: train a new head."
_USE_HERE = "The head still works in eval-accept."
_PARALLEL_SIZES = (2, 4, 8, 16)


def shape_findings(
    head: HeadConfig, target: TargetConfig, target_width: int | None = None
) -> Iterator[Finding]:
    """Yield the findings in a head's sizes.

    `target_width` is the width of the states that the head reads, if not its own.
    """
    sizes = {
        "hidden size": (target_width or head.hidden_size, target.hidden_size),
        "vocabulary size": (head.vocab_size, target.vocab_size),
    }
    for name, (heads, targets) in sizes.items():
        if heads != targets:
            problem = f"The head was made for a {name} of {heads}, and the target's is {targets}."
            yield Finding(problem, refused(), "Use the target that the head was trained for.")
    if isinstance(target.attention, MLAShape):
        yield from _kernels(head.attention, target.attention)
    else:
        problem = "The target has no MLA, and stock vLLM serves an MLA head only beside an MLA target."
        yield Finding(problem, refused(VLLM) | unconfirmed(SGLANG, TENSORRT), _USE_HERE, is_target_limit=True)


def _kernels(head: MLAShape, target: MLAShape) -> Iterator[Finding]:
    def finding(problem: str, takes_target: bool) -> Finding:
        effects = refused(VLLM) | unconfirmed(SGLANG, TENSORRT)
        if takes_target:
            return Finding(problem, effects, f"{RETRAIN} A head with the target's own sizes would work.")
        problem += " Those kernels cannot run the target's attention either."
        return Finding(problem, effects, _USE_HERE, is_target_limit=True)

    if not decode_kernels_take(head):
        cache = f"{head.kv_lora_rank}/{head.rope_width}"
        wanted = "/".join(map(str, KERNEL_CACHE))
        problem = (
            f"The head's kv_lora_rank/qk_rope_head_dim are {cache}, but the engines' MLA decode kernels "
            f"need {wanted}."
        )
        yield finding(problem, decode_kernels_take(target))
    if not prefill_kernels_take(head):
        widths = f"{head.nope_width}/{head.rope_width}/{head.value_width}"
        wanted = " or ".join("/".join(map(str, each)) for each in KERNEL_WIDTHS)
        problem = (
            f"The head's qk_nope_head_dim/qk_rope_head_dim/v_head_dim are {widths}, but the engines' GPU "
            f"prefill kernels need {wanted}."
        )
        yield finding(problem, prefill_kernels_take(target))
    excluded = [size for size in _PARALLEL_SIZES if head.heads % size and not target.heads % size]
    if excluded and decode_kernels_take(head):
        problem = (
            f"Its {head.heads} attention heads cannot be split over {excluded[0]} GPUs, as the target's can."
        )
        yield Finding(problem, fix=f"Keep the tensor-parallel size below {excluded[0]}.")
