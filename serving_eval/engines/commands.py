"""The command that serves a head in each engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from eagle3_mla.model.final_state_files import is_targets_own
from eagle3_mla.model.head_config import HeadConfig
from eagle3_mla.model.head_files import read_head_config
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.draft import HeadKind

VLLM, SGLANG, TENSORRT = ENGINES = ("vLLM", "SGLang", "TensorRT-LLM")
_TENSORRT_OPTIONS = "eagle3-trtllm.yaml"
_EAGLE_FOLDER = "eagle-head"


@dataclass(frozen=True)
class Launch:
    """What an engine must be told on its command line, because it does not read it from the files."""

    aux_layers: tuple[int, ...]
    remote_code: bool  # Kimi's tokenizer is code
    sparse_target: bool = False
    kind: HeadKind = "eagle3"

    @classmethod
    def of(cls, target: TargetConfig, head: HeadConfig) -> "Launch":
        return cls(head.aux_layers, target.model_type.startswith("kimi"), target.index is not None, head.kind)

    @classmethod
    def read(cls, target: str, head: str) -> "Launch":
        checkpoint = Checkpoint(target, config_only=True)
        return cls.of(checkpoint.config, read_head_config(head, checkpoint))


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
    TensorRT-LLM gets a command for EAGLE-3 heads only.
    """
    launch = launch or Launch.read(target, head)
    own = launch.kind == "mtp" and is_targets_own(head)
    chain = {"method": launch.kind, **({} if own else {"model": head}), "num_speculative_tokens": depth}
    vllm = ["vllm", "serve", target, "--speculative-config", json.dumps(chain, ensure_ascii=False)]
    renaming, name = _under_sglangs_name(head) if launch.kind == "eagle" else ("", head)
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target]
    sglang += ["--speculative-algorithm", "EAGLE3" if launch.kind == "eagle3" else "EAGLE"]
    sglang += [] if own else ["--speculative-draft-model-path", name]
    sglang += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", str(topk)]
    sglang += ["--speculative-num-draft-tokens", str(tree_tokens or depth * topk + 1)]
    if launch.sparse_target and launch.kind != "mtp":  # the target's back end takes no dense attention
        sglang += ["--speculative-draft-attention-backend", "triton"]
    tensorrt = ["trtllm-serve", target, "--extra_llm_api_options", _TENSORRT_OPTIONS]
    if launch.remote_code:
        vllm.append("--trust-remote-code")
        sglang.append("--trust-remote-code")
        tensorrt.append("--trust_remote_code")
    commands = {VLLM: shlex.join(vllm), SGLANG: renaming + shlex.join(sglang)}
    if launch.kind == "eagle3":
        write_options = shlex.join(["printf", r"%s\n", _tensorrt_options(head, depth, launch)])
        commands[TENSORRT] = f"{write_options} > {_TENSORRT_OPTIONS} && {shlex.join(tensorrt)}"
    return commands


def _under_sglangs_name(head: str) -> tuple[str, str]:
    """SGLang knows Mistral's EAGLE head by the word in its path. Returns a first command and the path."""
    if "eagle" in head.lower():
        return "", head
    first = ["hf", "download", head, "--local-dir", _EAGLE_FOLDER]
    if Path(head).expanduser().is_dir():
        first = ["ln", "-sfn", str(Path(head).expanduser().absolute()), _EAGLE_FOLDER]
    return f"{shlex.join(first)} && ", _EAGLE_FOLDER


def _tensorrt_options(head: str, depth: int, launch: Launch) -> str:
    """As JSON, which is YAML. It reads no layer ids from config.json, and names a layer by its output."""
    options = {
        "decoding_type": "Eagle3",
        "max_draft_len": depth,
        "speculative_model": head,
        "eagle3_layers_to_capture": [layer - 1 for layer in launch.aux_layers],
    }
    return json.dumps({"speculative_config": options}, ensure_ascii=False)
