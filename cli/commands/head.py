"""`export`, `check` and `push`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from eagle3_mla.cli.commands.application import JsonFile, RemoteCode, TargetName, new_app
from eagle3_mla.cli.commands.eval_accept import ImageFolders, ImageHosts
from eagle3_mla.cli.pipeline import heads
from eagle3_mla.manifest import write_json

app = new_app()

HeadName = Annotated[
    str, Argument(metavar="HEAD", help="A head's folder or Hub name, a checkpoint, or a run's output_dir.")
]


@app.command()
def export(
    head: HeadName,
    out: Annotated[
        Path | None,
        Option(
            "--out",
            "-o",
            metavar="DIR",
            help="The folder to write. Default: exports/NAME, in the head's run if any.",
        ),
    ] = None,
    target: TargetName = None,
    engine: Annotated[
        heads.EngineName | None,
        Option(
            help="The engine to write a DSpark or DFlash2 head for. Default: vllm if it can serve the head."
        ),
    ] = None,
    dtype: Annotated[heads.ExportType, Option(help="The dtype of the weights.")] = "bfloat16",
    vocab_size: Annotated[
        int | None, Option(min=1, help="Prune the vocabulary to this many tokens, the most frequent ones.")
    ] = None,
    tokens: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="With --vocab-size: the tokens/ folder to count tokens in. Default: the run's.",
        ),
    ] = None,
    aux_layers: Annotated[
        str | None, Option(metavar="2,30,58", help="Repair: the layers that the head was really trained on.")
    ] = None,
    rope_theta: Annotated[
        float | None, Option(min=2, max=10**12, help="Repair: the RoPE base that it was trained with.")
    ] = None,
    yarn: Annotated[
        heads.YarnReading | None,
        Option(
            help="Repair: it was trained with the target's YaRN, YaRN without the attention scale, or none."
        ),
    ] = None,
    rope_halves: Annotated[
        bool | None, Option(help="Repair: whether it was trained with Llama's rotary pairing.")
    ] = None,
    norm_output: Annotated[
        bool | None, Option(help="Repair: whether later draft steps got its normalized output in training.")
    ] = None,
    d2t: Annotated[
        heads.D2tReading, Option(help="Repair: whether its d2t tensor holds token ids or offsets.")
    ] = "auto",
    trust_remote_code: RemoteCode = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Convert a checkpoint or any MLA head for the engines.

    The repair options correct a config that misstates how the head was trained. `check` finds their values.
    """
    heads.export(
        head,
        out,
        target=target,
        engine=engine,
        dtype=dtype,
        vocab_size=vocab_size,
        tokens=tokens,
        aux_layers=aux_layers,
        rope_theta=rope_theta,
        yarn=yarn,
        rope_halves=rope_halves,
        norm_output=norm_output,
        d2t=d2t,
        trust_remote_code=trust_remote_code,
        overwrite=overwrite,
    )


@app.command()
def check(
    head: HeadName,
    target: TargetName = None,
    engine: Annotated[heads.EngineName | None, Option(help="Count only faults in this engine.")] = None,
    measure: Annotated[
        bool | None,
        Option(
            help="Measure whether other layer ids or RoPE settings fit the weights better than the "
            "config's. Default: only if that is quick."
        ),
    ] = None,
    features: Annotated[
        Path | None, Option(metavar="DIR", help="Captured features to measure on. Default: the run's.")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Measure on the target's answers to these questions instead.")
    ] = None,
    limit: Annotated[int, Option(min=8, help="The number of samples to measure on.")] = 24,
    image_folders: ImageFolders = None,
    image_hosts: ImageHosts = None,
    trust_remote_code: RemoteCode = False,
    json_file: JsonFile = None,
) -> None:
    """Check whether each engine can serve a head.

    It prints the serve commands for vLLM, SGLang and TensorRT-LLM, or each fault with its fix. It starts no
    engine. The exit status is 1 if the head has a fault.
    """
    result = heads.check(
        head,
        target=target,
        engine=engine,
        measure=measure,
        features=features,
        prompts=prompts,
        limit=limit,
        image_folders=image_folders or (),
        image_hosts=image_hosts or (),
        trust_remote_code=trust_remote_code,
    )
    if json_file:
        write_json(json_file, {"format": "eagle3-mla check", "version": 1, **asdict(result)})
    raise typer.Exit(0 if result.sound else 1)


@app.command()
def push(
    head: Annotated[
        str, Argument(metavar="HEAD", help="A head's folder, a checkpoint, or a run's output_dir.")
    ],
    repo: Annotated[str, Argument(metavar="REPO", help="The Hub repository, as ORG/NAME.")],
    target: TargetName = None,
    public: Annotated[bool, Option("--public", help="Create a public repository, or push to one.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Write the card and list the files; send nothing.")
    ] = False,
    report: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The card's results, from `eval-accept --json`. Default: the run's report."
        ),
    ] = None,
    base_model: Annotated[
        str | None, Option(metavar="ORG/NAME", help="The target's Hub name, if the target is a folder.")
    ] = None,
    license: Annotated[str | None, Option(help="The licence as the Hub spells it: mit, apache-2.0.")] = None,
    allow_faults: Annotated[bool, Option("--allow-faults", help="Push a head that `check` fails.")] = False,
    any_verdict: Annotated[
        bool, Option("--any-verdict", help="Push a fine-tune that is not shown to beat its starting head.")
    ] = False,
) -> None:
    """Upload a head and its model card to the Hugging Face Hub.

    The repository is private unless you pass --public.
    """
    heads.push(
        head,
        repo,
        target=target,
        public=public,
        dry_run=dry_run,
        report=report,
        base_model=base_model,
        license=license,
        allow_faults=allow_faults,
        any_verdict=any_verdict,
    )
