"""The command that serves a head in each engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.draft_methods import method_of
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
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import KindName
from eagle3_mla.recipe.target import AuxState
from eagle3_mla.revision import split_revision
from eagle3_mla.serving_eval.engines.drafting_flags import DraftingOptions, write_json_command
from eagle3_mla.serving_eval.engines.findings import ENGINES, SGLANG, TENSORRT, VLLM, Effect, verdict
from eagle3_mla.serving_eval.engines.rules import RULES
from eagle3_mla.serving_eval.engines.target_rules import target_findings

_TENSORRT_OPTIONS = "eagle3-trtllm.yaml"
SGLANG_REQUESTS = 48  # with any head SGLang runs no more at once, unless it is told to
PARALLELISM = (
    "Add to a command what the target itself needs, such as tensor or expert parallelism. Pipeline "
    "parallelism is refused with a head that reads aux states."
)


@dataclass(frozen=True)
class ServeOptions:
    """What an engine must be told on its command line, because it does not read it from the files."""

    aux_layers: tuple[int, ...]
    remote_code: bool  # the tokenizers of Kimi and Moonlight are code
    sparse_target: bool = False
    kind: KindName = "eagle3"
    overrides: str = ""  # JSON for the target's config: the IndexCache that the head was trained with
    drafting: DraftingOptions = DraftingOptions()  # noqa: RUF009 (frozen)
    block_drafts: int | None = None  # of a block head
    aux_state: AuxState | None = None
    vllm_flags: tuple[str, ...] = ()  # that this target needs beside this kind of head
    excluded_engines: tuple[str, ...] = ()  # the engines that refuse this kind of head beside this target
    mask_token: int | None = None  # of a block head
    markov_rank: int | None = None
    largest_batch: int = 1  # that the server must be able to run
    data_parallel: bool = False  # of attention
    image_options: str = ""  # JSON for the target's image processor

    @classmethod
    def of(cls, target: ModelWeights, head: HeadConfig) -> "ServeOptions":
        config = target.config
        overrides = target.engine_overrides()
        image_options = target.processor and target.processor.options
        method = method_of(head)
        own_code = config.model_type.startswith("kimi") or has_own_tokenizer_code(target.files)
        return cls(
            head.aux_layers,
            own_code,
            config.index is not None,
            head.kind,
            json.dumps(overrides) if overrides else "",
            block_drafts=method.depth,
            aux_state=config.aux_state and (head.aux_state or "mixture"),
            vllm_flags=tuple(vllm_generic_class(config)) if kind_of(head).reads_aux_states else (),
            excluded_engines=tuple(
                e for e in ENGINES if verdict(target_findings(head, config), e) == Effect.REFUSES
            ),
            mask_token=method.mask_token,
            markov_rank=method.markov_rank,
            image_options=json.dumps(image_options) if image_options else "",
        )

    @classmethod
    def read(cls, target: str, head: str) -> "ServeOptions":
        weights = TargetSpec.of_head(head, target).open(config_only=True)
        return cls.of(weights, read_head_config(head, weights))

    @property
    def takes_trees(self) -> bool:
        """Whether SGLang can draft a tree. None of its back ends for sparse attention can."""
        return not (self.sparse_target or self.block_drafts)

    @property
    def is_dense_beside_sparse(self) -> bool:
        """Whether the head must not inherit the target's attention back end and cache type."""
        return self.sparse_target and not KINDS[self.kind].part_of_target


def serve_commands(
    target: str,
    head: str,
    depth: int | None = None,
    topk: int = 1,
    tree_tokens: int | None = None,
    launch: ServeOptions | None = None,
) -> dict[str, str]:
    """Return a shell command for each engine. Without a `launch`, the two configs are read.

    `tree_tokens` counts the root. Only SGLang drafts the tree, if it can; the others get a chain of `depth`.
    That is 3 by default, or a block head's own. An engine with no command for this kind of head is left out.
    """
    if launch is None:
        launch = ServeOptions.read(target, head)
        target = TargetSpec.of_head(head, target).source
    depth = depth or launch.block_drafts or 3
    if not launch.takes_trees:
        topk = 1
        tree_tokens = None
    rules = RULES[launch.kind]
    separate_head = None if KINDS[launch.kind].part_of_target and is_targets_own(head) else head
    commands = {VLLM: _vllm_command(target, separate_head, depth, launch)} if rules.vllm_method else {}
    commands[SGLANG] = _sglang_command(
        target, separate_head, depth, topk, tree_tokens or depth * topk + 1, launch
    )
    if rules.tensorrt_type:
        commands[TENSORRT] = _tensorrt_command(target, head, depth, launch)
    return {engine: command for engine, command in commands.items() if engine not in launch.excluded_engines}


def _vllm_command(target: str, head: str | None, depth: int, launch: ServeOptions) -> str:
    """Return vLLM's command. With no `head`, the target's own MTP layer drafts."""
    target, revision = split_revision(target)
    chain: dict[str, object] = {"method": RULES[launch.kind].vllm_method}
    if head:
        chain["model"] = head
    elif revision:  # --revision does not reach the draft, which would come from the main branch
        chain["revision"] = revision
    chain |= {"num_speculative_tokens": depth, **launch.drafting.for_vllm()}
    if launch.is_dense_beside_sparse:
        chain["kv_cache_dtype"] = "auto"
    command = ["vllm", "serve", target, "--speculative-config", json.dumps(chain, ensure_ascii=False)]
    command += ["--hf-overrides", launch.overrides] if launch.overrides else []
    command += ["--mm-processor-kwargs", launch.image_options] if launch.image_options else []
    command += ["--revision", revision] if revision else []
    command += ["--trust-remote-code"] if launch.remote_code else []
    return with_aux_state(VLLM_MIXTURE, launch.aux_state, [*command, *launch.vllm_flags])


def _sglang_command(
    target: str, head: str | None, depth: int, topk: int, tokens: int, launch: ServeOptions
) -> str:
    """Return SGLang's command. With no `head`, the target's own MTP layer drafts."""
    target, revision = split_revision(target)
    rules = RULES[launch.kind]
    renaming = ""
    if head and rules.sglang_reads_the_path:
        renaming, head = _sglang_alias(head)
    command = ["python", "-m", "sglang.launch_server", "--model-path", target]
    command += ["--max-running-requests", str(max(launch.largest_batch, SGLANG_REQUESTS))]
    if topk > 1:  # its default on Blackwell refuses a tree, and so does FlashInfer with MLA
        command += ["--attention-backend", "triton"]
    if launch.data_parallel and launch.block_drafts:
        command.append("--enable-dp-lm-head")
    command += ["--speculative-algorithm", rules.sglang_algorithm]
    command += ["--speculative-draft-model-path", head] if head else []
    if KINDS[launch.kind].reads_aux_states:  # or a --quantization for the target would apply to the head too
        command += ["--speculative-draft-model-quantization", "unquant"]
    if not launch.block_drafts:
        command += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", str(topk)]
    elif rules.sglang_length_flag and depth != launch.block_drafts:
        command += [rules.sglang_length_flag, str(depth)]
    command += ["--speculative-num-draft-tokens", str(tokens)]
    write_steps, drafting_flags = launch.drafting.for_sglang()
    command += [] if launch.block_drafts else drafting_flags  # it samples a block's drafts by itself
    if launch.block_drafts or launch.is_dense_beside_sparse:
        # A target's back end may run no dense attention, no window, or no block that sees both ways.
        command += ["--speculative-draft-attention-backend", "triton"]
    command += ["--json-model-override-args", launch.overrides] if launch.overrides else []
    if launch.image_options:
        command += ["--mm-process-config", json.dumps({"image": json.loads(launch.image_options)})]
    command += ["--revision", revision] if revision else []
    command += ["--trust-remote-code"] if launch.remote_code else []
    return renaming + write_steps + shlex.join(command)


def _sglang_alias(head: str) -> tuple[str, str]:
    """Return a command that gives the head a path with "eagle" in it, and that path.

    SGLang recognises Mistral's EAGLE head by that word.
    """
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


def _tensorrt_command(target: str, head: str, depth: int, launch: ServeOptions) -> str:
    target, revision = split_revision(target)
    command = ["trtllm-serve", target, "--extra_llm_api_options", _TENSORRT_OPTIONS]
    command += ["--hf_revision", revision] if revision else []
    command += ["--trust_remote_code"] if launch.remote_code else []
    options = write_json_command(_TENSORRT_OPTIONS, _tensorrt_options(head, depth, launch))
    return options + with_aux_state(TENSORRT_MIXTURE, launch.aux_state, command)


def _tensorrt_options(head: str, depth: int, launch: ServeOptions) -> dict[str, object]:
    """Return TensorRT-LLM's options.

    It reads no layer ids from an EAGLE-3 head's config, and nothing from a DSpark head's on the Hub.
    """
    options: dict[str, object] = {
        "decoding_type": RULES[launch.kind].tensorrt_type,
        "max_draft_len": depth,
        "speculative_model": head,
    }
    outputs = [layer - 1 for layer in launch.aux_layers]  # it names a layer by its output
    if launch.block_drafts:
        options["block_size"] = depth  # it must equal max_draft_len, and this one wins over the config's
        options["target_layer_ids"] = outputs
        options["mask_token_id"] = launch.mask_token
        options["markov_rank"] = launch.markov_rank
    else:
        options["eagle3_layers_to_capture"] = outputs
    return {"speculative_config": options | launch.drafting.for_tensorrt()}
