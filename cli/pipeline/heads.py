"""Exporting, checking and pushing a head, for the commands and the Python interface alike.

Each function refuses its arguments before it imports torch, so that a mistake is named at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from eagle3_mla.cli.pipeline.eval_request import check_image_sources
from eagle3_mla.console import human_bytes, say
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.draft import EngineName
from eagle3_mla.recipe.hub import HUB_NAME, HubSettings
from eagle3_mla.recipe.run_record import Origin, find_origin, head_in
from eagle3_mla.recipe.schema import RunFolder

if TYPE_CHECKING:
    from eagle3_mla.serving_eval.check.diagnosis import Diagnosis
    from eagle3_mla.serving_eval.publish.push import PushResult

ExportType = Literal["bfloat16", "float16", "float32"]
YarnReading = Literal["target", "unscaled", "off"]
D2tReading = Literal["auto", "offsets", "ids"]


@dataclass(frozen=True)
class CheckFinding:
    kind: str  # fault, limit or note
    problem: str
    effects: Mapping[str, str]  # by engine
    fix: str


@dataclass(frozen=True)
class CheckResult:
    sound: bool
    verdicts: Mapping[str, str]  # by engine
    findings: list[CheckFinding]
    repair: str | None  # the command that repairs the faults
    acceptance_by_reading: Mapping[str, float]
    skipped: list[str]
    images: Mapping[str, Any] | None  # its training on them and its acceptance, if the target takes any
    lengths: Mapping[str, Any] | None  # the context lengths that it was trained on, if it records them


@dataclass(frozen=True)
class ExportResult:
    folder: Path
    check: CheckResult  # of the files that were written


def export(
    head: str | Path,
    out: str | Path | None = None,
    *,
    target: str | Path | None = None,
    engine: EngineName | None = None,
    dtype: ExportType = "bfloat16",
    vocab_size: int | None = None,
    tokens: Path | None = None,
    aux_layers: str | Sequence[int] | None = None,
    rope_theta: float | None = None,
    yarn: YarnReading | None = None,
    rope_halves: bool | None = None,
    norm_output: bool | None = None,
    d2t: D2tReading = "auto",
    trust_remote_code: bool = False,
    overwrite: bool = False,
) -> ExportResult:
    """Write a head in the form that the engines read. The arguments are those of `eagle3-mla export`."""
    _require_choices(
        engine=(engine, EngineName),
        dtype=(dtype, ExportType),
        yarn=(yarn, YarnReading),
        d2t=(d2t, D2tReading),
    )
    layers = None if aux_layers is None else _layer_ids(aux_layers)
    name, origin = resolve_head(head, target)
    if tokens and not vocab_size:
        raise UserError("--tokens is for pruning, and needs --vocab-size.")
    tokens = tokens or (RunFolder(origin.run).tokens_dir if origin.run else None)
    if vocab_size and not tokens:
        raise UserError(
            "Pruning needs token counts. Run `eagle3-mla prepare`, and give its tokens/ as --tokens."
        )
    default_name = Path(name).absolute().name + (f"-{engine}" if engine else "")
    folder = Path(out or RunFolder(origin.run or Path()).exports_dir / default_name).expanduser()

    from eagle3_mla.model.devices import DTYPES
    from eagle3_mla.model.head_files.corrections import Correction
    from eagle3_mla.serving_eval.check.history import check_files_and_history
    from eagle3_mla.serving_eval.publish.export import ExportSettings, Pruning, export_head

    pruning = Pruning(vocab_size, Path(tokens), trust_remote_code) if vocab_size and tokens else None
    correction = Correction(layers, rope_theta, yarn, rope_halves, norm_output)
    export_head(
        name,
        origin.target,
        folder,
        ExportSettings(DTYPES[dtype], pruning, correction, d2t, overwrite, engine),
    )
    size = human_bytes(sum(file.stat().st_size for file in folder.iterdir()))
    say(f"Exported {name} to {folder} ({dtype}, {size}).\n")
    return ExportResult(
        folder, _output_diagnosis(check_files_and_history(str(folder), origin.target), engine)
    )


def check(
    head: str | Path,
    *,
    target: str | Path | None = None,
    engine: EngineName | None = None,
    measure: bool | None = None,
    features: str | Path | None = None,
    prompts: str | Path | None = None,
    limit: int = 24,
    image_folders: Sequence[str | Path] = (),
    image_hosts: Sequence[str] = (),
    trust_remote_code: bool = False,
) -> CheckResult:
    """Return what each engine makes of a head. The arguments are those of `eagle3-mla check`."""
    _require_choices(engine=(engine, EngineName))
    name, origin = resolve_head(head, target)
    if features and prompts:
        raise UserError("Give --features or --prompts, not both.")
    if measure is False and (features or prompts):
        raise UserError("--features and --prompts cannot be used with --no-measure.")
    if (image_folders or image_hosts) and not prompts:
        raise UserError("--image-folders and --image-hosts need --prompts.")
    check_image_sources(image_folders, image_hosts)

    from eagle3_mla.serving_eval.check.diagnosis import check_acceptance
    from eagle3_mla.serving_eval.check.history import check_files_and_history
    from eagle3_mla.serving_eval.check.sample_states import Probe

    diagnosis = check_files_and_history(name, origin.target)
    if measure is not False:
        store = Path(features) if features else None if prompts else origin.stored_features
        force = bool(measure or features or prompts)
        questions = str(prompts) if prompts else None
        folders = [Path(folder) for folder in image_folders]
        probe = Probe(store, questions, limit, trust_remote_code, force, name, folders, image_hosts)
        check_acceptance(diagnosis, probe)
    return _output_diagnosis(diagnosis, engine)


def push(
    head: str | Path,
    repo: str,
    *,
    target: str | Path | None = None,
    public: bool = False,
    dry_run: bool = False,
    report: str | Path | None = None,
    base_model: str | None = None,
    license: str | None = None,
    allow_faults: bool = False,
    any_verdict: bool = False,
) -> "PushResult":
    """Upload a head with its model card. The arguments are those of `eagle3-mla push`."""
    for given in (repo, base_model):
        if given is not None and not HUB_NAME.fullmatch(given):
            raise UserError(f"{given} is not a Hub name of the form ORG/NAME.")
    if not Path(head).expanduser().is_dir():
        raise UserError(f"There is no folder {head}.")
    name, origin = resolve_head(head, target)
    from eagle3_mla.serving_eval.publish import push as publish

    settings = HubSettings(
        repo=repo,
        private=not public,
        dry_run=dry_run,
        base_model=base_model,
        license=license,
        allow_faults=allow_faults,
        any_verdict=any_verdict,
    )
    results = Path(report) if report else None
    return publish.push(publish.Upload(Path(name).expanduser(), origin, settings, results))


def resolve_head(head: str | Path, target: str | Path | None) -> tuple[str, Origin]:
    """Return the head that an argument names, and its origin."""
    name = head_in(head)
    origin = find_origin(name)
    if target:
        return name, replace(origin, target=str(target)) if origin else Origin(str(target))
    if origin is None:
        exists = Path(name).expanduser().exists()
        reason = f"Nothing in {name} names its target" if exists else f"There is no folder {name}"
        raise UserError(f"{reason}. For a head from the Hub or from elsewhere, pass --target.")
    return name, origin


def _output_diagnosis(diagnosis: "Diagnosis", engine: EngineName | None) -> CheckResult:
    from eagle3_mla.serving_eval.check.output import diagnosis_json, print_diagnosis
    from eagle3_mla.serving_eval.engines.findings import ENGINES

    engines = [name for name in ENGINES if engine in (None, name.lower())]
    print_diagnosis(diagnosis, engines)
    found = diagnosis_json(diagnosis, engines)
    findings = [CheckFinding(**finding) for finding in found.pop("findings")]
    return CheckResult(findings=findings, **found)


def _layer_ids(given: str | Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(int, given.strip("[]").split(",") if isinstance(given, str) else given))
    except ValueError:
        raise UserError(
            f"--aux-layers is {given}, but must be layer ids with commas, as in 2,30,58."
        ) from None


def _require_choices(**arguments: tuple[str | None, Any]) -> None:
    for name, (value, choices) in arguments.items():
        if value is not None and value not in get_args(choices):
            raise UserError(f"{name} is {value}, but must be one of {', '.join(get_args(choices))}.")
