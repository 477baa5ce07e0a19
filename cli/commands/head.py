"""`export`, `check` and `push`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from eagle3_mla.cli.commands.application import new_app
from eagle3_mla.console import human_bytes, say
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import write_json
from eagle3_mla.recipe.hub import HUB_NAME, HubSettings
from eagle3_mla.recipe.run_record import Origin, find_origin
from eagle3_mla.recipe.schema import RunFolder

app = new_app()

HeadName = Annotated[
    str, Argument(metavar="HEAD", help="A head's folder or Hub name, a checkpoint, or a run's output_dir.")
]
TargetName = Annotated[
    str | None, Option("--target", metavar="MODEL", help="The target. Default: that of the head's run.")
]
RemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow a tokenizer's own Python code to run.")
]


@app.command()
def export(
    head: HeadName,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="Default: exports/NAME, in the run if there is one."),
    ] = None,
    target: TargetName = None,
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], Option(help="Of the weights.")] = "bfloat16",
    vocab_size: Annotated[
        int | None, Option(min=1, help="Prune the vocabulary to this many tokens, the most frequent ones.")
    ] = None,
    tokens: Annotated[
        Path | None, Option(metavar="DIR", help="The tokens/ of `prepare` to count in. Default: the run's.")
    ] = None,
    aux_layers: Annotated[
        str | None, Option(metavar="2,30,58", help="Repair: the layers that the head was really trained on.")
    ] = None,
    rope_theta: Annotated[float | None, Option(min=2, max=10**12, help="Repair: its real RoPE base.")] = None,
    yarn: Annotated[
        Literal["target", "unscaled", "off"] | None,
        Option(help="Repair: it had the target's YaRN, YaRN without the attention scale, or none."),
    ] = None,
    rope_halves: Annotated[bool | None, Option(help="Repair: whether it had Llama's rotary pairing.")] = None,
    norm_output: Annotated[bool | None, Option(help="Repair: whether it was fed its normed output.")] = None,
    d2t: Annotated[Literal["auto", "offsets", "ids"], Option(help="Repair: what its d2t holds.")] = "auto",
    trust_remote_code: RemoteCode = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export.")] = False,
) -> None:
    """Write a checkpoint, or anyone's MLA head, as the head that every engine reads the same way."""
    head, origin = _locate(head, target)
    if tokens and not vocab_size:
        raise UserError("--tokens is for pruning, and needs --vocab-size.")
    tokens = tokens or (RunFolder(origin.run).tokens_dir if origin.run else None)
    if vocab_size and not tokens:
        raise UserError(
            "Pruning needs token counts. Run `eagle3-mla prepare`, and give its tokens/ as --tokens."
        )
    layers = _integers(aux_layers) if aux_layers is not None else None
    out = (out or RunFolder(origin.run or Path()).exports_dir / Path(head).absolute().name).expanduser()

    from eagle3_mla.model.devices import DTYPES
    from eagle3_mla.model.head_files.corrections import Correction
    from eagle3_mla.serving_eval.check.diagnosis import check_files
    from eagle3_mla.serving_eval.check.output import print_diagnosis
    from eagle3_mla.serving_eval.engines.findings import ENGINES
    from eagle3_mla.serving_eval.publish.export import ExportSettings, Pruning, export_head

    pruning = Pruning(vocab_size, tokens, trust_remote_code) if vocab_size and tokens else None
    correction = Correction(layers, rope_theta, yarn, rope_halves, norm_output)
    export_head(head, origin.target, out, ExportSettings(DTYPES[dtype], pruning, correction, d2t, overwrite))
    say(f"Exported {head} to {out} ({dtype}, {human_bytes(sum(f.stat().st_size for f in out.iterdir()))}).\n")
    print_diagnosis(check_files(str(out), origin.target), ENGINES)


@app.command()
def check(
    head: HeadName,
    target: TargetName = None,
    engine: Annotated[
        Literal["vllm", "sglang", "tensorrt-llm"] | None, Option(help="Count only faults in this engine.")
    ] = None,
    measure: Annotated[
        bool | None, Option(help="Measure acceptance under likely misreadings. Default: if it is quick.")
    ] = None,
    features: Annotated[
        Path | None, Option(metavar="DIR", help="Captured features to measure on. Default: the run's.")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Or measure on the target's answers to these questions.")
    ] = None,
    limit: Annotated[int, Option(min=8, help="Samples to measure on.")] = 24,
    trust_remote_code: RemoteCode = False,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write the findings to this file.")
    ] = None,
) -> None:
    """Say what each engine makes of a head, and how to fix it. Exits with 1 if the head has a fault."""
    head, origin = _locate(head, target)
    if features and prompts:
        raise UserError("Give --features or --prompts, not both.")
    if measure is False and (features or prompts):
        raise UserError("--features and --prompts cannot be used with --no-measure.")

    from eagle3_mla.serving_eval.check.diagnosis import check_acceptance, check_files
    from eagle3_mla.serving_eval.check.output import diagnosis_json, faults, print_diagnosis
    from eagle3_mla.serving_eval.check.sample_states import Probe
    from eagle3_mla.serving_eval.engines.findings import ENGINES

    engines = [name for name in ENGINES if engine in (None, name.lower())]
    diagnosis = check_files(head, origin.target)
    if measure is not False:
        run_has_features = not prompts and origin.features and any(origin.features.glob("*.safetensors"))
        store = features or (origin.features if run_has_features else None)
        insist = bool(measure or features or prompts)
        check_acceptance(diagnosis, Probe(store, prompts, limit, trust_remote_code, insist, head))
    print_diagnosis(diagnosis, engines)
    if json_file:
        write_json(json_file, diagnosis_json(diagnosis, engines))
    raise typer.Exit(1 if faults(diagnosis, engines) else 0)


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
        Option(metavar="FILE", help="Results of `eval-accept --json`. Default: the run's report."),
    ] = None,
    base_model: Annotated[
        str | None, Option(metavar="ORG/NAME", help="The target's Hub name, if the target is a folder.")
    ] = None,
    license: Annotated[str | None, Option(help="The licence as the Hub spells it: mit, apache-2.0.")] = None,
    allow_faults: Annotated[bool, Option("--allow-faults", help="Push a head that `check` fails.")] = False,
) -> None:
    """Upload a head with its model card to the Hub, privately and in one commit."""
    for name in (repo, base_model):
        if name is not None and not HUB_NAME.fullmatch(name):
            raise UserError(f"{name} is not a Hub name of the form ORG/NAME.")
    if not Path(head).expanduser().is_dir():
        raise UserError(f"There is no folder {head}.")
    head, origin = _locate(head, target)
    from eagle3_mla.serving_eval.publish import push as publish

    settings = HubSettings(
        repo=repo, private=not public, dry_run=dry_run, base_model=base_model, license=license
    )
    publish.push(publish.Upload(Path(head).expanduser(), origin, settings, report, allow_faults))


def _locate(head: str, target: str | None) -> tuple[str, Origin]:
    """The head that an argument names, and where it comes from. A run's output_dir means its head/."""
    folder, origin = Path(head).expanduser(), find_origin(head)
    run, is_head = RunFolder(folder), any((folder / name).exists() for name in ("config.json", "params.json"))
    if run.checkpoints_dir.is_dir() and not is_head:
        if not run.head_dir.is_dir():
            raise UserError(f"The run in {head} has no head/ yet. Name a folder in {run.checkpoints_dir}.")
        head = str(run.head_dir)
    if target:
        return head, replace(origin, target=target) if origin else Origin(target)
    if origin is None:
        reason = f"Nothing in {head} names its target" if folder.exists() else f"There is no folder {head}"
        raise UserError(f"{reason}. For a head from the Hub or from elsewhere, pass --target.")
    return head, origin


def _integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.strip("[]").split(","))
    except ValueError:
        raise UserError(
            f"--aux-layers is {text}, but must be layer ids with commas, as in 2,30,58."
        ) from None
