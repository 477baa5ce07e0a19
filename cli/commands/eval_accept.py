"""The `eval-accept` command."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from eagle3_mla.cli.commands.application import Version, new_app, run_app
from eagle3_mla.cli.pipeline.eval_request import EvalRequest
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import Parallelism
from eagle3_mla.recipe.section import KernelSetting
from eagle3_mla.recipe.train import ImageInput

app = new_app()

ImageInputOption = Annotated[
    ImageInput | None,
    Option(help="The head's token input at an image's positions. Default: what vLLM gives such a head."),
]
ImageOptions = Annotated[
    str | None,
    Option(metavar="JSON", help="The image processor's options. Default: those of the head's run."),
]
ImageFolders = Annotated[
    list[Path] | None,
    Option(metavar="DIR", help="Allow images from this folder, besides the prompt file's own. Repeatable."),
]
ImageHosts = Annotated[
    list[str] | None, Option(metavar="HOST", help="Fetch the prompts' image URLs from this host. Repeatable.")
]


@app.command()
def eval_accept(
    target: Annotated[
        str | None,
        Option(metavar="MODEL", help="The target: a folder or a Hub name. Default: that of the head's run."),
    ] = None,
    draft: Annotated[
        list[str] | None,
        Option(
            metavar="HEAD",
            help="A head's folder or Hub name, a run's output_dir, or mtp for the target's own MTP layer. "
            "Repeat it to compare heads.",
        ),
    ] = None,
    prompts: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="MT-Bench questions, conversations, or one prompt a line. Default: 12 built-in questions.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many questions or samples.")] = None,
    turns: Annotated[int | None, Option(min=1, help="Use only this many turns of each question.")] = None,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest reply, in tokens. Default: 96.")
    ] = None,
    depth: Annotated[
        int | None,
        Option(help="The depth of the draft chain or tree. Default: 3, or a DSpark or DFlash2 head's block."),
    ] = None,
    topk: Annotated[int, Option(help="Children of each tree node; 1 is a chain.")] = 1,
    tree_tokens: Annotated[
        int | None, Option(help="Tokens verified in a round, the root included. Default: depth x topk + 1.")
    ] = None,
    verify_drafts: Annotated[
        float | None,
        Option(
            metavar="N",
            help="DSpark: verify only a batch's most confident drafts, on average N for each request.",
        ),
    ] = None,
    tune: Annotated[
        bool,
        Option("--tune", help="Find the fastest chain or tree at each batch size, and print serve commands."),
    ] = False,
    temperature: Annotated[
        float | None,
        Option(
            help="The target's temperature. Default: 0, which is greedy, or with --features that run's "
            "serving temperature."
        ),
    ] = None,
    top_p: Annotated[float, Option(help="The target's nucleus sampling.")] = 1.0,
    target_top_k: Annotated[int, Option(help="The target's top-k sampling; 0 keeps all tokens.")] = 0,
    seed: Annotated[int, Option(help="Seeds the sampling.")] = 0,
    sample_drafts: Annotated[
        bool, Option("--sample-drafts", help="Sample a chain's drafts, and verify by rejection sampling.")
    ] = False,
    batch_size: Annotated[
        str | None,
        Option(
            metavar="N[,N...]",
            help="Concurrent requests. A list such as 1,4,16 measures each size. Default: 1, or 1,4,16,64 "
            "for an estimate.",
        ),
    ] = None,
    timed: Annotated[
        int | None, Option(min=0, help="Questions timed with and without the head. Default: 8; 0 times none.")
    ] = None,
    dtype: Annotated[
        str, Option(help="float32, bfloat16 or float16. auto is bfloat16 on a GPU, and float32 on a CPU.")
    ] = "auto",
    devices: Annotated[
        str | None,
        Option(help="Where the target runs: cpu, cuda:1, a list such as cuda:0,cuda:1, or all (GPUs)."),
    ] = None,
    eager: Annotated[bool, Option("--eager", help="Do not record rounds as CUDA graphs.")] = False,
    compile: Annotated[bool, Option("--compile", help="Run rounds through torch.compile.")] = False,
    kernels: Annotated[
        KernelSetting,
        Option(
            help="auto picks the fastest kernels that agree with plain PyTorch. triton forces the Triton "
            "kernels, and torch uses none of them."
        ),
    ] = "auto",
    features: Annotated[
        list[Path] | None,
        Option(
            metavar="DIR",
            help="Measure a chain on the hidden states in this run or feature store, without running the "
            "target. Repeatable.",
        ),
    ] = None,
    hardware: Annotated[
        str | None,
        Option(
            metavar="[Nx]GPU",
            help="With --features: estimate the speedup on these GPUs, as in 8xB200. If only another option "
            "asks for an estimate, it is for the fewest H200s that hold the target.",
        ),
    ] = None,
    parallelism: Annotated[
        Parallelism | None,
        Option(
            help="With --features: estimate for tensor parallelism (default), or for data-parallel "
            "attention with expert parallelism."
        ),
    ] = None,
    context: Annotated[
        int | None,
        Option(
            min=1, help="With --features: estimate for this context length. Default: the stored text's mean."
        ),
    ] = None,
    server: Annotated[
        str | None, Option(metavar="URL", help="Measure a vLLM or SGLang server that serves a head.")
    ] = None,
    baseline_server: Annotated[
        str | None, Option(metavar="URL", help="The same target without a head, for the speedup of --server.")
    ] = None,
    index_topk_freq: Annotated[
        int | None,
        Option(min=1, help="IndexCache: one layer in this many runs its indexer. Default: the run's."),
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
    image_input: ImageInputOption = None,
    image_options: ImageOptions = None,
    image_folders: ImageFolders = None,
    image_hosts: ImageHosts = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Allow a tokenizer's own Python code to run.")
    ] = False,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Write the report as JSON.")
    ] = None,
    html_file: Annotated[
        Path | None, Option("--html", metavar="FILE", help="Write the report as a web page.")
    ] = None,
    version: Version = False,
) -> None:
    """Measure the acceptance length and the speedup of draft heads.

    By default, it loads the target and decodes prompts with and without the head, as in `eval-accept --draft
    runs/quickstart`. If the target is too large for that, use --features or --server.
    """
    request = EvalRequest(
        heads=draft or (),
        target=target,
        index_topk_freq=index_topk_freq,
        index_topk_pattern=index_topk_pattern,
        prompts=prompts,
        limit=limit,
        turns=turns,
        max_new_tokens=max_new_tokens,
        chat_template=chat_template,
        template_options=json_object(template_options),
        trust_remote_code=trust_remote_code,
        image_input=image_input,
        image_options=image_options_in(image_options),
        image_folders=image_folders or (),
        image_hosts=image_hosts or (),
        depth=depth,
        topk=topk,
        tree_tokens=tree_tokens,
        verify_drafts=verify_drafts,
        tune=tune,
        temperature=temperature,
        top_p=top_p,
        target_top_k=target_top_k,
        seed=seed,
        sample_drafts=sample_drafts,
        batch_size=batch_size,
        timed=timed,
        dtype=dtype,
        devices=devices,
        eager=eager,
        compile=compile,
        kernels=kernels,
        features=features or (),
        hardware=hardware,
        parallelism=parallelism,
        context=context,
        server=server,
        baseline_server=baseline_server,
        json_file=json_file,
        html_file=html_file,
    )
    from eagle3_mla.cli.pipeline.evaluation import run_evaluation

    run_evaluation(request)


def json_object(
    text: str | None, flag: str = "--template-options", example: str = '{"thinking": true}'
) -> dict[str, Any]:
    try:
        options = json.loads(text or "{}")
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise UserError(f"{flag} must be a JSON object such as '{example}', not {text}.")
    return options


def image_options_in(text: str | None) -> dict[str, Any] | None:
    """Parse `--image-options`. An empty object means the processor's defaults, and None the run's."""
    return None if text is None else json_object(text, "--image-options", '{"do_image_splitting": false}')


def main() -> None:
    run_app(app)
