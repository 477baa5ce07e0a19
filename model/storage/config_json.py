"""A model's config as JSON, and the model types that our runtime knows. It needs no torch."""

from typing import Any

from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.model_files import ModelFiles

SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")
DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", mistral.TYPE, *SPARSE_TYPES)
LLAMA_TYPES = ("llama",)


def config_json(files: ModelFiles) -> dict[str, Any]:
    """config.json, or Mistral's params.json under the same keys."""
    config = files.optional_json("config.json")
    if config.get("model_type") in (*DEEPSEEK_TYPES, "kimi_k25", *LLAMA_TYPES):
        return config
    params = files.optional_json(mistral.PARAMS)
    if params.get("kv_lora_rank") or (params and not config):
        return mistral.params_as_config(params, files.name)
    return files.json("config.json")
