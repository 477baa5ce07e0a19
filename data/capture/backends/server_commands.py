"""The command that starts a vLLM or SGLang server so that it gives the states that capture needs."""

import json
from collections.abc import Sequence
from pathlib import Path

from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.engine_settings import VLLM_MIXTURE, vllm_generic_class, with_aux_state
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.recipe import Recipe

_NO_LAST_STATE_IN_SGLANG = (mistral.TYPE, "glm4_moe_lite")
STATES_PREFIX = "eagle3-states-"
_NOT_ON_ROCM = (
    f"vLLM on ROCm ignores {VLLM_MIXTURE}, and gives wrong states: use capture.backend=sglang there. "
)


def server_advice(
    recipe: Recipe, weights: ModelWeights, aux_layers: Sequence[int], has_images: bool = False
) -> str:
    """Return how to start the recipe's server. The last line is the command. No tensor is read."""
    is_vllm = recipe.capture.backend == "vllm"
    revision = weights.files.revision
    if is_vllm:
        command = _vllm_command(recipe, weights, aux_layers, has_images)
    else:
        command = _sglang_command(recipe, weights, aux_layers)
    command += ["--revision", revision] if revision else []
    command += ["--trust-remote-code"] if recipe.target.trust_remote_code else []
    aux_state = weights.config.aux_state if is_vllm else None
    return (
        f"{_NOT_ON_ROCM if aux_state else ''}Start the server like this, and add the flags that the target "
        "needs. Its parallelism may be tensor or expert, not pipeline:\n"
        + with_aux_state(VLLM_MIXTURE, aux_state, command)
    )


def needed_states(target: ModelWeights, aux_layers: Sequence[int], has_images: bool) -> list[int]:
    """Return the aux layer ids, and the id of the last layer's output before the final norm.

    Image vectors are the state 0. vLLM's DeepSeek class fails on that id, so it is asked for only where we
    cannot run the tower, which is for Kimi-K3.
    """
    vectors = [0] if has_images and target.tower and not target.tower.is_in_transformers else []
    return sorted({*vectors, *aux_layers, target.config.layers})


def states_name(states: Sequence[int]) -> str:
    """Return a second name for vLLM's model. It tells capture the layer ids, which vLLM does not report."""
    return STATES_PREFIX + "-".join(map(str, states))


def vllm_folder(recipe: Recipe) -> Path:
    """Return where vLLM leaves a file of states for each request."""
    return (recipe.capture.server_dir or recipe.features_dir / "incoming").expanduser().resolve()


def sglang_layer_ids(config: TargetConfig, aux_layers: Sequence[int]) -> list[int]:
    """Return the layer ids to give SGLang.

    For N layers SGLang takes no id above N - 1, and it adds 1 to all ids only if the first is 1.
    So state N, the last layer's output, can be had only together with state 2, wanted or not.
    Kimi-K3's ids always name a layer's output.
    """
    states = sorted({*aux_layers, config.layers})
    if family_of(config).sglang_ids_name_outputs and states[0] > 0:
        return [state - 1 for state in states]
    is_deepseek = isinstance(config.attention, MLAShape) and config.model_type not in _NO_LAST_STATE_IN_SGLANG
    if not is_deepseek or states[0] < 2:
        raise UserError(
            "SGLang gives the last layer's state only for DeepSeek, Kimi and GLM-5, with aux layers from "
            "2 on. Choose another capture.backend."
        )
    return [state - 1 for state in sorted({2, *states})]


def _vllm_command(
    recipe: Recipe, weights: ModelWeights, aux_layers: Sequence[int], has_images: bool
) -> list[str]:
    states = needed_states(weights, aux_layers, has_images)
    longest = recipe.data.max_length + 1
    if has_images and weights.processor:  # a sample may end inside an image, which is sent whole
        longest += 2 * weights.processor.most_vectors
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": states}},
    }
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(vllm_folder(recipe))},
    }
    command = ["vllm", "serve", recipe.target.model, "--no-enable-prefix-caching"]
    command += ["--served-model-name", recipe.capture.model or recipe.target.model, states_name(states)]
    command += ["--max-model-len", str(min(longest, weights.config.max_positions))]
    command += ["--speculative-config", json.dumps(speculation)]
    command += ["--kv-transfer-config", json.dumps(transfer), *vllm_generic_class(weights.config)]
    if overrides := weights.engine_overrides():
        command += ["--hf-overrides", json.dumps(overrides)]
    if has_images:
        options = recipe.target.image_options
        command += [
            "--enable-scale-out",
            *(["--mm-processor-kwargs", json.dumps(options)] if options else []),
        ]
    return command


def _sglang_command(recipe: Recipe, weights: ModelWeights, aux_layers: Sequence[int]) -> list[str]:
    command = ["python", "-m", "sglang.launch_server", "--model-path", recipe.target.model]
    # The algorithm only names the hook that takes the states.
    algorithm = "DSPARK" if family_of(weights.config).needs_block_head else "EAGLE3"
    command += ["--enable-return-aux-hidden-states", "--speculative-algorithm", algorithm]
    command += [
        "--return-aux-hidden-state-layer-ids",
        *map(str, sglang_layer_ids(weights.config, aux_layers)),
    ]
    # SGLang returns states only for the tokens of a request's last prefill pass, so there must be just one.
    command += ["--disable-radix-cache", "--chunked-prefill-size", "-1"]
    if overrides := weights.engine_overrides():
        command += ["--json-model-override-args", json.dumps(overrides)]
    return command
