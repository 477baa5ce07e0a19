"""The command that serves a head in each engine."""

import json
import shlex
from dataclasses import dataclass

from eagle3_mla.model.files import ModelFiles
from eagle3_mla.model.head_json import head_from_json
from eagle3_mla.model.target.config import TargetConfig, read_target_config

VLLM, SGLANG, TENSORRT = ENGINES = ("vLLM", "SGLang", "TensorRT-LLM")
_TENSORRT_OPTIONS = "eagle3-trtllm.yaml"


@dataclass(frozen=True)
class Launch:
    """What an engine must be told on its command line, because it does not read it from the files."""

    aux_layers: tuple[int, ...]
    remote_code: bool  # Kimi's tokenizer is code
    sparse_target: bool = False

    @classmethod
    def of(cls, target: TargetConfig, aux_layers: tuple[int, ...]) -> "Launch":
        return cls(aux_layers, target.model_type.startswith("kimi"), target.index is not None)

    @classmethod
    def read(cls, target: str, head: str) -> "Launch":
        config = read_target_config(target)
        return cls.of(config, head_from_json(ModelFiles(head).json("config.json"), config, head).aux_layers)


def serve_commands(
    target: str,
    head: str,
    depth: int = 3,
    topk: int = 1,
    tree_tokens: int | None = None,
    launch: Launch | None = None,
) -> dict[str, str]:
    """A shell command for each engine. Without a `launch`, the configs of `target` and `head` are read.

    `tree_tokens` counts the root. Only SGLang drafts the tree; the others get a chain of `depth`.
    """
    launch = launch or Launch.read(target, head)
    chain = {"method": "eagle3", "model": head, "num_speculative_tokens": depth}
    vllm = ["vllm", "serve", target, "--speculative-config", json.dumps(chain, ensure_ascii=False)]
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target]
    sglang += ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", head]
    sglang += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", str(topk)]
    sglang += ["--speculative-num-draft-tokens", str(tree_tokens or depth * topk + 1)]
    if launch.sparse_target:  # the head would inherit the target's back end, which takes no dense attention
        sglang += ["--speculative-draft-attention-backend", "triton"]
    tensorrt = ["trtllm-serve", target, "--extra_llm_api_options", _TENSORRT_OPTIONS]
    if launch.remote_code:
        vllm.append("--trust-remote-code")
        sglang.append("--trust-remote-code")
        tensorrt.append("--trust_remote_code")
    write_options = shlex.join(["printf", r"%s\n", _tensorrt_options(head, depth, launch)])
    return {
        VLLM: shlex.join(vllm),
        SGLANG: shlex.join(sglang),
        TENSORRT: f"{write_options} > {_TENSORRT_OPTIONS} && {shlex.join(tensorrt)}",
    }


def _tensorrt_options(head: str, depth: int, launch: Launch) -> str:
    """As JSON, which is YAML. It reads no layer ids from config.json, and names a layer by its output."""
    options = {
        "decoding_type": "Eagle3",
        "max_draft_len": depth,
        "speculative_model": head,
        "eagle3_layers_to_capture": [layer - 1 for layer in launch.aux_layers],
    }
    return json.dumps({"speculative_config": options}, ensure_ascii=False)
