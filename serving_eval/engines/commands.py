"""The command that serves a head in each engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.head_files.eagle_and_mtp import is_targets_own
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import KINDS, kind_of
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.engine_settings import (
    TENSORRT_MIXTURE,
    VLLM_MIXTURE,
    vllm_generic_class,
    with_aux_state,
)
from eagle3_mla.model.target.tokenizer import has_own_tokenizer_code
from eagle3_mla.recipe.draft import KindName
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.target import AuxState
from eagle3_mla.revision import split_revision
from eagle3_mla.serving_eval.engines.drafting_flags import Drafting, writing
from eagle3_mla.serving_eval.engines.findings import ENGINES, SGLANG, TENSORRT, VLLM, Effect, verdict
from eagle3_mla.serving_eval.engines.rules import RULES
from eagle3_mla.serving_eval.engines.target_rules import target_findings

_TENSORRT_OPTIONS = "eagle3-trtllm.yaml"


@dataclass(frozen=True)
class ServeOptions:
    """What an engine must be told on its command line, because it does not read it from the files."""

    aux_layers: tuple[int, ...]
    remote_code: bool  # the tokenizers of Kimi and Moonlight are code
    sparse_target: bool = False
    kind: KindName = "eagle3"
    overrides: str = ""  # JSON for the target's config: the IndexCache that the head was trained with
    drafting: Drafting = Drafting()  # noqa: RUF009 (frozen)
    block_drafts: int | None = None  # of a block head
    aux_state: AuxState | None = None
    vllm_flags: tuple[str, ...] = ()  # that this target needs beside this kind of head
    not_in: tuple[str, ...] = ()  # the engines that refuse this kind of head beside this target

    @classmethod
    def of(cls, target: ModelWeights, head: HeadConfig) -> "ServeOptions":
        config, overrides = target.config, target.engine_overrides()
        own_code = config.model_type.startswith("kimi") or has_own_tokenizer_code(target.files)
        return cls(
            head.aux_layers,
            own_code,
            config.index is not None,
            head.kind,
            json.dumps(overrides) if overrides else "",
            block_drafts=head.block.drafts if head.block else None,
            aux_state=config.aux_state and (head.aux_state or "mixture"),
            vllm_flags=tuple(vllm_generic_class(config) * kind_of(head).reads_aux_states),
            not_in=tuple(e for e in ENGINES if verdict(target_findings(head, config), e) == Effect.REFUSES),
        )

    @classmethod
    def read(cls, target: str, head: str) -> "ServeOptions":
        weights = target_as_trained(target, head)
        return cls.of(weights, read_head_config(head, weights))


def target_as_trained(target: str, head: str) -> ModelWeights:
    """The target, with the commit and IndexCache settings of the head's run if known. No weight is opened."""
    origin = find_origin(head)
    settings = (origin.recipe or {}).get("target", {}) if origin else {}
    overrides = {key: value for key, value in settings.items() if key.startswith("index_topk")}
    is_the_runs = origin is not None and split_revision(origin.target)[0] == target
    return ModelWeights(origin.target if origin and is_the_runs else target, overrides, config_only=True)


def serve_commands(
    target: str,
    head: str,
    depth: int | None = None,
    topk: int = 1,
    tree_tokens: int | None = None,
    launch: ServeOptions | None = None,
) -> dict[str, str]:
    """A shell command for each engine. Without a `launch`, the configs of `target` and `head` are read.

    `tree_tokens` counts the root. Only SGLang drafts the tree; the others get a chain of `depth`.
    That is 3 by default, or a block head's own. An engine with no command for this kind of head is left out.
    """
    launch = launch or ServeOptions.read(target, head)
    target, revision = split_revision(target)
    depth = depth or launch.block_drafts or 3
    rules, own = RULES[launch.kind], KINDS[launch.kind].part_of_target and is_targets_own(head)
    chain = {"method": rules.vllm_method, **({} if own else {"model": head}), "num_speculative_tokens": depth}
    chain |= launch.drafting.for_vllm()
    if launch.sparse_target and launch.block_drafts:
        # The head would inherit the cache type of a sparse target, which only sparse attention reads.
        chain["kv_cache_dtype"] = "auto"
    vllm = ["vllm", "serve", target, "--speculative-config", json.dumps(chain, ensure_ascii=False)]
    renaming, name = _under_sglangs_name(head) if rules.sglang_reads_the_path else ("", head)
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target]
    sglang += ["--speculative-algorithm", rules.sglang_algorithm]
    sglang += [] if own else ["--speculative-draft-model-path", name]
    if not launch.block_drafts:
        sglang += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", str(topk)]
    elif rules.sglang_length_flag and depth != launch.block_drafts:
        sglang += [rules.sglang_length_flag, str(depth)]
    sglang += ["--speculative-num-draft-tokens", str(tree_tokens or depth * topk + 1)]
    write_steps, drafting_flags = launch.drafting.for_sglang()
    sglang += [] if launch.block_drafts else drafting_flags  # it samples a block's drafts by itself
    if launch.block_drafts or (launch.sparse_target and not KINDS[launch.kind].part_of_target):
        # A target's back end may run no dense attention, no window, or no block that sees both ways.
        sglang += ["--speculative-draft-attention-backend", "triton"]
    tensorrt = ["trtllm-serve", target, "--extra_llm_api_options", _TENSORRT_OPTIONS]
    if launch.overrides:
        vllm += ["--hf-overrides", launch.overrides]
        sglang += ["--json-model-override-args", launch.overrides]
    for command in (vllm, sglang, tensorrt):
        command += ["--revision", revision] if revision else []
    if launch.remote_code:
        vllm.append("--trust-remote-code")
        sglang.append("--trust-remote-code")
        tensorrt.append("--trust_remote_code")
    vllm += launch.vllm_flags
    commands = {VLLM: with_aux_state(VLLM_MIXTURE, launch.aux_state, vllm)} if rules.vllm_method else {}
    commands[SGLANG] = renaming + write_steps + shlex.join(sglang)
    if rules.tensorrt_type:
        options = writing(_TENSORRT_OPTIONS, _tensorrt_options(head, depth, launch))
        commands[TENSORRT] = options + with_aux_state(TENSORRT_MIXTURE, launch.aux_state, tensorrt)
    return {engine: command for engine, command in commands.items() if engine not in launch.not_in}


def _under_sglangs_name(head: str) -> tuple[str, str]:
    """SGLang knows Mistral's EAGLE head by the word in its path. Returns a first command and the path."""
    if "eagle" in head.lower():
        return "", head
    folder = Path(head).expanduser().absolute()
    # Each head has a name of its own, or a download could write through the link to another.
    name = f"eagle-head-{fingerprint(str(folder) if folder.is_dir() else head)[:8]}"
    first = (
        ["ln", "-sfn", str(folder), name]
        if folder.is_dir()
        else ["hf", "download", head, "--local-dir", name]
    )
    return f"{shlex.join(first)} && ", name


def _tensorrt_options(head: str, depth: int, launch: ServeOptions) -> dict[str, object]:
    """For EAGLE-3 it reads no layer ids from config.json, and names a layer by its output."""
    options: dict[str, object] = {
        "decoding_type": RULES[launch.kind].tensorrt_type,
        "max_draft_len": depth,
        "speculative_model": head,
    }
    if not launch.block_drafts:
        options["eagle3_layers_to_capture"] = [layer - 1 for layer in launch.aux_layers]
    return {"speculative_config": options | launch.drafting.for_tensorrt()}
