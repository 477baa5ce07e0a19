"""Capture from the real vLLM, started by the command that capture prints."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks.tiny_targets import load_oracle, save_tiny_target
from eagle3_mla.data.capture.backends.by_vllm import VllmBackend
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.model.target_spec import TargetSpec
from tests.engines.vllm_server import free_url, vllm_server
from tests.fixtures.image_capture import assert_backend_gives_transformers, job_of
from tests.fixtures.servable_targets import SERVABLE
from tests.fixtures.small_recipes import (
    AUX,
    assert_states_are_the_oracles,
    capture_with,
    random_tokens,
    small_recipe,
)
from tests.fixtures.vision_targets import add_transformers_keys, save_vision_target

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


def started(advice, url, folder, *flags):
    command = shlex.split(advice.splitlines()[-1])
    place = command.index("--kv-transfer-config") + 1
    connector = {"kv_connector": "CpuConnector", "kv_connector_module_path": "cpu_connector"}
    command[place] = json.dumps(json.loads(command[place]) | connector)
    shutil.copy(Path(__file__).with_name("cpu_connector.py"), folder)
    return vllm_server([*command, *flags], url, folder)


def test_states_from_vllm_are_those_of_transformers(tmp_path):
    target = save_tiny_target(tmp_path / "target", "v3-plain", **SETTINGS)
    url = free_url()
    recipe = small_recipe(
        target, tmp_path, {"capture.backend": "vllm", "capture.url": url, "data.max_length": 127}
    )
    with started(server_advice(recipe, TargetSpec.of_recipe(recipe).open(), AUX), url, tmp_path):
        store = capture_with(recipe, random_tokens(tmp_path), AUX)
    assert_states_are_the_oracles(store, load_oracle(target), tolerance=1e-3)
    assert not list(recipe.features_dir.glob("incoming/*"))


@pytest.mark.parametrize("name", ["kimi-k2.5", "mistral-large-3"])
def test_states_of_prompts_with_images_from_vllm_are_those_of_transformers(tmp_path, name):
    """vLLM makes the pixels and runs its own tower, so this also compares ours with them."""
    target = save_vision_target(tmp_path / "target", name, **SERVABLE)
    if name == "kimi-k2.5":
        add_transformers_keys(target)
    shutil.copy(Path(__file__).with_name("towers_on_cpu.py"), tmp_path / "sitecustomize.py")
    url = free_url()
    job = job_of(
        target.folder, tmp_path, {"capture.backend": "vllm", "capture.url": url, "data.max_length": 255}
    )
    backend = VllmBackend(job)
    with started(backend.advice(), url, tmp_path, "--skip-mm-profiling"):
        assert_backend_gives_transformers(target, backend, tolerance=2e-3)
