"""Capture from the real vLLM, started by the command that capture prints."""

import json
import shlex
import shutil
import socket
from pathlib import Path

import httpx
import pytest

from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.data.capture.stage import capture
from eagle3_mla.model.target.checkpoint import open_target
from tests.engines.processes import MLA_BACKEND, engine_python, running, wait_until
from tests.fixtures.small_recipes import AUX, assert_states_are_the_oracles, random_tokens, small_recipe
from tests.fixtures.tiny_targets import load_oracle, save_tiny_target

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
    python, log = engine_python(), tmp_path / "log"
    target = save_tiny_target(tmp_path / "target", "v3-plain", **SETTINGS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    recipe = small_recipe(
        target, tmp_path, {"capture.backend": "vllm", "capture.url": url, "data.max_length": 127}
    )
    program, *arguments = shlex.split(server_advice(recipe, open_target(recipe), AUX).splitlines()[-1])
    place = arguments.index("--kv-transfer-config") + 1
    connector = {"kv_connector": "CpuConnector", "kv_connector_module_path": "cpu_connector"}
    arguments[place] = json.dumps(json.loads(arguments[place]) | connector)
    arguments += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--enforce-eager"]
    arguments += ["--compilation-config", '{"custom_ops": ["none"]}', "--max-num-seqs", 4]
    arguments += ["--kv-cache-memory-bytes", 64 << 20, "--attention-backend", MLA_BACKEND]

    def is_up():
        try:
            return httpx.get(f"{url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    # The `vllm` program of the CPU build asks for the version of a package named vllm.
    (metadata := tmp_path / "site" / "vllm-0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
    shutil.copy(Path(__file__).with_name("cpu_connector.py"), metadata.parent)
    with running([python.with_name(program), *arguments], log, PYTHONPATH=tmp_path / "site") as server:
        wait_until(is_up, server, log)
        store = capture(recipe, random_tokens(tmp_path), AUX)
    assert_states_are_the_oracles(store, load_oracle(target), tolerance=1e-3)
    assert not list(recipe.features_dir.glob("incoming/*"))
