"""A target's digest is the one that format 1 stored, for every class of setting."""

import json

import pytest

from benchmarks.generated_target import NVFP4
from benchmarks.real_configs import REAL, config_folder
from benchmarks.tiny_targets import LLAMA3, LONGROPE
from eagle3_mla.data.stores.feature_identity import config_digest
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.fixtures.release_layouts import FP8_ATTENTION_GROUP, INT4

LITE = REAL["deepseek-v2-lite"][0]
MIXED = {
    "quant_method": "modelopt_mixed",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"model.layers.1.self_attn.o_proj": {"quant_algo": "FP8_PB_WO"}},
}
GROUPS = INT4 | {
    "format": "mixed-precision",
    "config_groups": INT4["config_groups"] | {"group_1": FP8_ATTENTION_GROUP},
}
EDITED = {
    "llama3": LITE | {"model_type": "llama", "kv_lora_rank": None, "rope_scaling": LLAMA3},
    "longrope": LITE | {"rope_scaling": LONGROPE},
    "nvfp4": LITE | {"quantization_config": NVFP4},
    "mixed": LITE | {"quantization_config": MIXED},
    "modelopt-fp8": LITE | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
    "groups": LITE | {"quantization_config": GROUPS},
    "unsupported": LITE | {"hidden_act": "gelu"},
}
STORED = {
    "deepseek-v2": "2a499e96a5db6c0b",
    "deepseek-v2-lite": "066d7c4b57fca038",
    "deepseek-v3": "9d8712db5e5c7769",
    "deepseek-v3.2": "ea2215b3e084966d",
    "kimi-k2": "341c45a471592e0d",
    "kimi-k2.5": "ee567669a7b523db",
    "moonlight": "158067065d7e811e",
    "glm-5": "23cf3e361e430775",
    "mistral-large-3-eagle": "9d93979ddfcffe27",
    "llama3": "a6fa5e94854c8163",
    "longrope": "df8a00f609489f98",
    "nvfp4": "8b9d896515317a7c",
    "mixed": "8b9d896515317a7c",
    "modelopt-fp8": "8b9d896515317a7c",
    "groups": "8b9d896515317a7c",
    "unsupported": "8b9d896515317a7c",
}


def digest_of(folder, name):
    if name in EDITED:
        (folder / "config.json").write_text(json.dumps(EDITED[name]))
    else:
        config_folder(folder, name)
    return config_digest(ModelWeights(str(folder), config_only=True))


@pytest.mark.parametrize("name", STORED)
def test_the_digest_is_the_one_that_stored_runs_hold(tmp_path, name):
    assert digest_of(tmp_path, name) == STORED[name]


def test_a_quantisation_that_is_named_beside_the_config_leaves_the_digest_alone(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": NVFP4}))
    assert digest_of(tmp_path, "deepseek-v2-lite") == STORED["deepseek-v2-lite"]
