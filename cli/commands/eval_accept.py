"""The `eval-accept` command."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from eagle3_mla.atomic import write_text
from eagle3_mla.cli.commands.application import Version, new_app, run_app
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.run_record import head_in
from eagle3_mla.recipe.section import KernelSetting
from eagle3_mla.serving_eval.estimate.hardware import Parallelism
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

app = new_app()


@app.command()
def eval_accept(
    target: Annotated[str, Option(metavar="MODEL", help="The target: a folder or a Hub name.")],
    draft: Annotated[
        list[str] | None,
        Option(
            metavar="HEAD",
            help="A head's folder or Hub name, a run, or mtp for the target's own. Repeat it to compare.",
        ),
    ] = None,
    prompts: Annotated[
        str | None,
        Option(metavar="FILE", help="Questions, MT-Bench style or others. Default: 12 built-in ones."),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first questions.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Use only the first turns of each question.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, help="The longest reply. Default: 96.")] = None,
    depth: Annotated[
        int | None, Option(help="Drafts in a round, one after the other. Default: 3, or a block head's own.")
    ] = None,
    topk: Annotated[int | None, Option(help="Children of each tree node. Default: 1, a chain.")] = None,
    tree_tokens: Annotated[
        int | None, Option(help="Tokens verified in a round, the root included. Default: depth x topk + 1.")
    ] = None,
    verify_drafts: Annotated[
        float | None,
        Option(
            metavar="N", help="DSpark: verify only the most confident drafts of a batch, N for each request."
        ),
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Find the fastest shape for each batch size, and print engine flags.")
    ] = False,
    temperature: Annotated[float, Option(help="The target's temperature; 0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(help="The target's nucleus sampling.")] = 1.0,
    target_top_k: Annotated[int, Option(help="Sample among the target's best tokens; 0 keeps all.")] = 0,
    seed: Annotated[int, Option(help="Seeds the sampling.")] = 0,
    sample_drafts: Annotated[
        bool, Option("--sample-drafts", help="Sample a chain's drafts, and verify by rejection sampling.")
    ] = False,
    batch_size: Annotated[
        str | None,
        Option(
            metavar="N[,N...]", help="Requests at once. Default: 1. A list, as 1,4,16, gives a load curve."
        ),
    ] = None,
    timed: Annotated[
        int | None, Option(min=0, help="Questions timed with and without the head. Default: 8; 0 times none.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float32, bfloat16 or float16. Default: bfloat16 on a GPU, float32 on a CPU.")
    ] = None,
    devices: Annotated[
        str | None,
        Option(help="Where the target runs: cpu, cuda:1, a list such as cuda:0,cuda:1, or all (GPUs)."),
    ] = None,
    eager: Annotated[bool, Option("--eager", help="Do not record rounds as CUDA graphs.")] = False,
    compile: Annotated[bool, Option("--compile", help="Run rounds through torch.compile.")] = False,
    kernels: Annotated[
        KernelSetting | None,
        Option(help="Default: auto, the fastest that agree with plain PyTorch. triton forces ours."),
    ] = None,
    features: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="Take a chain's acceptance from captured features. Repeatable.",
        ),
    ] = None,
    hardware: Annotated[
        str | None,
        Option(metavar="8xH200", help="With --features: estimate the speedup on these GPUs. Default: H200s."),
    ] = None,
    parallelism: Annotated[
        Parallelism | None,
        Option(help="For that estimate: tensor-parallel (default), or data-parallel with parallel experts."),
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="For that estimate: tokens in a request's cache. Default: as stored.")
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Measure a vLLM or SGLang server that serves a head.")
    ] = None,
    baseline_server: Annotated[
        str | None, Option(metavar="URL", help="The same target without a head, for the speedup of --server.")
    ] = None,
    index_topk_freq: Annotated[
        int | None, Option(min=1, help="IndexCache: one layer in this many runs its indexer.")
    ] = None,
    index_topk_pattern: Annotated[
        str | None, Option(help="IndexCache: F (runs its indexer) or S (reuses) for each layer.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja file to use in place of the target's chat template.")
    ] = None,
    template_options: Annotated[
        str | None,
        Option(metavar="JSON", help="""Options of the chat template, as in '{"thinking": true}'."""),
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Allow a tokenizer's own Python code to run.")
    ] = False,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")
    ] = None,
    html_file: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Write it as a web page.")
    ] = None,
    version: Version = False,
) -> None:
    """Measure the acceptance length and the speedup of draft heads."""
    draft = draft and [head_in(name) for name in draft]
    shape_options = {
        "--depth": depth,
        "--topk": topk,
        "--tree-tokens": tree_tokens,
        "--verify-drafts": verify_drafts,
    }
    index_cache = {"--index-topk-freq": index_topk_freq, "--index-topk-pattern": index_topk_pattern}
    decoder_options = {"--eager": eager, "--compile": compile, **index_cache}
    if index_topk_freq:
        _refuse("--index-topk-freq", {"--index-topk-pattern": index_topk_pattern})
    unused: dict[str, Any]
    if server:
        unused = {"--draft": draft, "--features": features or None, "--dtype": dtype, "--devices": devices}
        unused |= {"--kernels": kernels, "--tune": tune, "--sample-drafts": sample_drafts}
        _refuse("--server, which has its own head and settings", unused | shape_options | decoder_options)
    elif baseline_server:
        raise UserError("--baseline-server needs --server.")
    elif not draft:
        raise UserError("Name a head with --draft, or a server with --server.")
    elif len(set(draft)) < len(draft):
        raise UserError("--draft names the same head twice.")
    if features:
        unused = {
            "--prompts": prompts,
            "--turns": turns,
            "--max-new-tokens": max_new_tokens,
            "--timed": timed,
        }
        unused |= {"--topk": None if topk == 1 else topk, "--template-options": template_options}
        unused |= {"--chat-template": chat_template, "--verify-drafts": verify_drafts}
        _refuse("--features, which measures a chain on stored text", unused | decoder_options)
    elif hardware is not None or parallelism or context:
        raise UserError(
            "--hardware, --parallelism and --context are for an estimate, which needs --features."
        )
    if tune:
        _refuse("--tune, which chooses the shape", shape_options)
    topk = 1 if topk is None else topk
    if depth is not None or topk != 1:  # otherwise the heads have a say in the shape
        TreeShape.of(3 if depth is None else depth, topk, tree_tokens, verify_drafts).require_chain_if(
            sample_drafts
        )
    if not temperature and (top_p < 1 or target_top_k or sample_drafts):
        raise UserError("--top-p, --target-top-k and --sample-drafts need a --temperature above 0.")
    check_files(prompts, [file for file in (json_file, html_file) if file])

    from eagle3_mla.model.decoding.sampling import Sampling
    from eagle3_mla.model.devices import inference_dtype, parse_devices
    from eagle3_mla.model.head_files.folder import read_head_config
    from eagle3_mla.model.kernels.choice.chooser import use_kernels
    from eagle3_mla.model.target.checkpoint import ModelWeights
    from eagle3_mla.serving_eval.evaluate.from_decoder import Execution, evaluate
    from eagle3_mla.serving_eval.evaluate.from_features import Estimation, evaluate_features
    from eagle3_mla.serving_eval.evaluate.from_server import evaluate_server
    from eagle3_mla.serving_eval.evaluate.workload import WorkloadSettings, batch_sizes_in
    from eagle3_mla.serving_eval.report.output import deliver
    from eagle3_mla.serving_eval.speculation.drafters import shape_for

    settings = WorkloadSettings(
        prompts=WorkloadSettings.prompts if prompts is None else prompts,
        limit=limit,
        turns=turns,
        max_new_tokens=max_new_tokens or WorkloadSettings.max_new_tokens,
        chat_template=chat_template,
        batch_size=batch_sizes_in(batch_size),
        timed=timed,
        sampling=Sampling(temperature, top_p, target_top_k, seed, sample_drafts),
        template_options=json_object(template_options),
        trust_remote_code=trust_remote_code,
    )
    places = parse_devices(devices)
    compute = inference_dtype(dtype or "auto", places[0])
    if server:
        deliver(evaluate_server(target, server, baseline_server, settings), json_file, html_file)
        return
    overrides = {name[2:].replace("-", "_"): value for name, value in index_cache.items() if value}
    weights, heads = ModelWeights(target, overrides), draft or []
    shape = shape_for(
        [read_head_config(name, weights) for name in heads], depth, topk, tree_tokens, verify_drafts
    )
    with use_kernels(kernels or "auto"):
        if features:
            sizes = None if batch_size is None else settings.batch_sizes
            estimation = Estimation.asked_for(hardware, parallelism, context, sizes, tune)
            inputs = weights, heads, features, shape.depth, limit, places[0], compute
            report = evaluate_features(*inputs, settings.sampling, estimation)
        else:
            execution = Execution(dtype or "auto", places, eager, compile)
            report = evaluate(weights, heads, None if tune else shape, settings, execution)
    deliver(report, json_file, html_file)


def _refuse(mode: str, options: Mapping[str, Any]) -> None:
    given = [name for name, value in options.items() if value is not None and value is not False]
    if given:
        raise UserError(f"{' and '.join(given)} cannot be used with {mode}.")


def check_files(prompts: str | None, reports: Sequence[Path]) -> None:
    """Refuse a wrong prompts or report path now, not after the long evaluation."""
    if prompts is not None and not prompts.strip():
        raise UserError("--prompts is empty. Name a file, or leave it out for the built-in questions.")
    paths = [path.resolve() for path in (*reports, Path(prompts or ".").expanduser())]
    for file in reports:
        if file.is_dir():
            raise UserError(f"{file} is a folder. Name a file for the report.")
        if paths.count(file.resolve()) > 1:
            raise UserError(f"{file} is named twice among --prompts, --json and --html, and would be lost.")
        probe = file.with_name(f".{file.name}.probe")
        write_text(probe, "")
        probe.unlink()


def json_object(text: str | None) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise UserError(
            f"""--template-options must be a JSON object such as '{{"thinking": true}}', not {text}."""
        )
    return options


def main() -> None:
    run_app(app)
