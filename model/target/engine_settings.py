"""What an engine must be told so that it gives a target's aux states as they are defined here."""

import json
import shlex
from collections.abc import Sequence

from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.target import AuxState

VLLM_MIXTURE = "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"
TENSORRT_MIXTURE = "KIMI_K3_AUX_ATTN_RES_STREAM"
_GENERIC = "vllm.model_executor.models.deepseek_v2"
_GENERIC_CLASSES = {
    "deepseek_v32": {"DeepseekV32ForCausalLM": f"{_GENERIC}:DeepseekV3ForCausalLM"},
    "glm_moe_dsa": {"GlmMoeDsaForCausalLM": f"{_GENERIC}:GlmMoeDsaForCausalLM"},
}


def vllm_generic_class(config: TargetConfig) -> list[str]:
    """Return the flag with which vLLM runs a target with sparse attention in its generic DeepSeek class.

    The class that it takes on a GPU never gives the last layer's state. It also takes aux states before the
    sum over tensor-parallel ranks.
    """
    classes = _GENERIC_CLASSES.get(config.model_type)
    return ["--model-class-overrides", json.dumps(classes)] if classes else []


def with_aux_state(variable: str, aux_state: AuxState | None, command: Sequence[str]) -> str:
    """Return a shell command that sets the engine's `variable`, if the aux states have two definitions."""
    setting = [f"{variable}={int(aux_state == 'mixture')}"] if aux_state else []
    return shlex.join([*setting, *command])
