"""Capture from the real vLLM, started by the command that capture prints."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks.tiny_targets import load_oracle, save_tiny_target
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.model.target_spec import TargetSpec
from tests.engines.vllm_server import free_url, vllm_server
from tests.fixtures.small_recipes import (
    AUX,
    assert_states_are_the_oracles,
    capture_with,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.engines
# Sizes that vLLM's CPU kernels take. With an epsilon of 1e-6, its latent norms are those of transformers.
SETTINGS = {
    "hidden_size": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "moe_intermediate_size": 32,
    "rms_norm_eps": 1e-6,
    "initializer_range": 0.05,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}


def test_states_from_vllm_are_those_of_transformers(tmp_path):
    target = save_tiny_target(tmp_path / "target", "v3-plain", **SETTINGS)
    url = free_url()
    recipe = small_recipe(
        target, tmp_path, {"capture.backend": "vllm", "capture.url": url, "data.max_length": 127}
    )
    command = shlex.split(server_advice(recipe, TargetSpec.of_recipe(recipe).open(), AUX).splitlines()[-1])
    place = command.index("--kv-transfer-config") + 1
    connector = {"kv_connector": "CpuConnector", "kv_connector_module_path": "cpu_connector"}
    command[place] = json.dumps(json.loads(command[place]) | connector)
    shutil.copy(Path(__file__).with_name("cpu_connector.py"), tmp_path)
    with vllm_server(command, url, tmp_path):
        store = capture_with(recipe, random_tokens(tmp_path), AUX)
    assert_states_are_the_oracles(store, load_oracle(target), tolerance=1e-3)
    assert not list(recipe.features_dir.glob("incoming/*"))
