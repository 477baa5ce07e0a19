"""A model's config as JSON, and the model types that our runtime knows. It needs no torch."""

from collections.abc import Mapping
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage import kimi_k3, mistral
from eagle3_mla.model.storage.config_limits import check_limits
from eagle3_mla.model.storage.model_files import ModelFiles

SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")
DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", mistral.TYPE, *SPARSE_TYPES)
LLAMA_TYPES = ("llama",)
MLA_TYPES = (*DEEPSEEK_TYPES, kimi_k3.TYPE)
RUNTIME_TYPES = (*MLA_TYPES, *LLAMA_TYPES)
# Releases that nest a language model beside a vision tower, each with the model_type that it runs as.
LANGUAGE_TYPES = {"kimi_k25": "kimi_k2", "idefics3": "llama"}
# How the names of a tower's and its projector's tensors begin.
TOWER_TENSORS = (
    *("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."),
    *("model.vision_model.", "model.connector."),
    *mistral.VISION,
)
_KIMI_IMAGE_TOKEN = 163605
# Training rebuilds a target's logits from its last state. For these families no back end is known to give
# a state from which that can be done, so they are refused even with a server.
_STREAMS = "has several residual streams, and an engine's last state is not what its output head reads"
_REFUSED = {
    "deepseek_v4": f"DeepSeek-V4 is no MLA model, {_STREAMS}",
    "deepseek_v41": f"DeepSeek-V4.1 is no MLA model, {_STREAMS}",
    "glm5_next": f"GLM-5.3-Flash {_STREAMS}",
    "hy_v4": f"Hy4 {_STREAMS}",
    "kimi_k31": "Kimi-K3.1 adds sparse attention to Kimi-K3, and its states have not been compared",
    "mistral_large4": "Mistral Large 4 caps its logits after the output head",
}
# Settings that change the logits after the output head, each with the value that changes nothing.
LOGIT_SETTINGS = {
    "final_logit_softcapping": 0,
    **dict.fromkeys(("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier_scale"), 1),
}


def config_json(files: ModelFiles) -> dict[str, Any]:
    """Return config.json, or Mistral's params.json under the same keys."""
    config = files.optional_json("config.json")
    if config.get("model_type") in (*RUNTIME_TYPES, *LANGUAGE_TYPES):
        return config
    params = files.optional_json(mistral.PARAMS)
    if params.get("kv_lora_rank") or (params and not config):
        return mistral.params_as_config(params, files.name)
    return files.json("config.json")


def image_token(config: Mapping[str, Any]) -> int | None:
    """Return the id that engines have at an image's positions, or None if the target takes no images here."""
    vision = config.get("vision_config")
    if not isinstance(vision, dict):
        return None
    if config.get("model_type") in ("kimi_k25", kimi_k3.TYPE):
        return config.get("media_placeholder_token_id", config.get("image_token_id", _KIMI_IMAGE_TOKEN))
    holders = {"idefics3": config, mistral.TYPE: vision}
    return holders.get(str(config.get("model_type")), {}).get("image_token_id")


def refuse_untrainable(config: Mapping[str, Any], name: str) -> None:
    """Refuse a family for which no back end gives the states that training needs, and absurd sizes."""
    try:
        check_limits(config)
    except UserError as error:
        raise UserError(f"The config of {name} cannot be used: {error}.") from error
    model_type = str(config.get("model_type"))
    text = config.get("text_config") or config
    reason = _REFUSED.get(model_type)
    if not reason and isinstance(text, dict):
        if text.get("hc_mult") not in (None, 1):
            reason = f"It {_STREAMS}"
        elif text.get("attn_res_block_size") and model_type != kimi_k3.TYPE:
            reason = "It has attention residuals, whose states are known for Kimi-K3 alone"
        elif changed := [key for key, same in LOGIT_SETTINGS.items() if text.get(key) not in (None, same)]:
            reason = f"Its logits are scaled or capped after the output head ({changed[0]})"
    if reason:
        raise UserError(
            f"The target {name} (model_type {model_type}) is not supported, with any capture.backend. "
            f"{reason}. docs/targets.md lists the targets that are."
        )
