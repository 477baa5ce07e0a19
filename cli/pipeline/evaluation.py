"""Evaluating and comparing heads, for the commands and the Python interface alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from eagle3_mla.cli.pipeline.eval_request import EvalRequest, Name, folders_in, recorded_temperature
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.devices import inference_dtype, parse_devices
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.compare.comparison import Comparison, compare_heads
from eagle3_mla.serving_eval.compare.on_features import compare_on_features
from eagle3_mla.serving_eval.compare.output import print_comparison
from eagle3_mla.serving_eval.evaluate import from_decoder
from eagle3_mla.serving_eval.evaluate.conversations import prompt_of
from eagle3_mla.serving_eval.evaluate.from_features import (
    EstimateSettings,
    evaluate_features,
)
from eagle3_mla.serving_eval.evaluate.from_server import evaluate_server
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings, batch_sizes_in
from eagle3_mla.serving_eval.report.output import output_report
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.speculation.drafters import shape_for

_COMPARISON_BATCH_SIZE = 8  # prompts in a batch: a comparison times nothing


def run_evaluation(request: EvalRequest) -> Report:
    """Measure acceptance and speedup, print the report, and write the files that the request names."""
    spec = request.target_spec()
    if request.server:
        report = evaluate_server(
            spec.source, request.server, request.baseline_server, _settings(request), spec.image_options
        )
    else:
        report = _evaluate_here(request, spec)
        report.notes.extend(_target_notes(spec, request.head_names))
        temperature = request.target_temperature
        if temperature and request.temperature is None:
            report.notes.append(
                f"Measured at the run's serving temperature, {temperature:g}. --temperature sets another."
            )
        report.notes.extend(_temperature_notes(request.head_names, temperature))
    json_file, html_file = (Path(file) if file else None for file in (request.json_file, request.html_file))
    output_report(report, json_file, html_file)
    return report


def _evaluate_here(request: EvalRequest, spec: TargetSpec) -> Report:
    settings = _settings(request)
    devices = parse_devices(request.devices)
    dtype = inference_dtype(request.dtype, devices[0])
    weights = spec.open()
    heads = request.head_names
    configs = [read_head_config(head, weights) for head in heads]
    shape = shape_for(configs, request.depth, request.topk, request.tree_tokens, request.verify_drafts)
    with use_kernels(request.kernels):
        if not request.features:
            execution = from_decoder.Execution(request.dtype, devices, request.eager, request.compile)
            return from_decoder.evaluate(weights, heads, None if request.tune else shape, settings, execution)
        sizes = None if request.batch_size is None else settings.batch_sizes
        estimation = EstimateSettings.from_options(
            request.hardware, request.parallelism, request.context, sizes, request.tune
        )
        return evaluate_features(
            weights,
            heads,
            folders_in(request.features),
            shape.depth,
            request.limit,
            devices[0],
            dtype,
            settings.sampling,
            estimation,
            request.image_input,
        )


def _settings(request: EvalRequest) -> WorkloadSettings:
    return WorkloadSettings(
        prompts=str(request.prompts or WorkloadSettings.prompts),
        limit=request.limit,
        turns=request.turns,
        max_new_tokens=request.max_new_tokens or WorkloadSettings.max_new_tokens,
        batch_size=batch_sizes_in(request.batch_size),
        timed=request.timed,
        sampling=Sampling(
            request.target_temperature,
            request.top_p,
            request.target_top_k,
            request.seed,
            request.sample_drafts,
        ),
        chat_template=request.chat_template,
        template_options=request.template_options,
        trust_remote_code=request.trust_remote_code,
        image_folders=[Path(folder) for folder in request.image_folders],
        image_hosts=request.image_hosts,
        image_input=request.image_input,
    )


def _target_notes(spec: TargetSpec, heads: Sequence[str]) -> list[str]:
    """Say which settings the target was given, and which heads were trained with others."""

    def describe(spec: TargetSpec) -> str:
        return (
            ", ".join(f"{key}={value}" for key, value in spec.settings.items()) or "the target's own config"
        )

    notes = [f"The target is taken with {describe(spec)}."] if spec.settings else []
    if spec.latent_norm_eps:
        notes.append("The engines have no such epsilon: they always use the config's rms_norm_eps.")
    for head in filter(find_origin, heads):
        trained = TargetSpec.of_head(head)
        if trained.settings != spec.settings:
            notes.append(
                f"{head} was trained with {describe(trained)}, and is measured with {describe(spec)}."
            )
    return notes


def _temperature_notes(heads: Sequence[str], temperature: float) -> list[str]:
    return [
        f"These figures are at temperature {temperature:g}. The run of {head} serves at temperature "
        f"{origin.temperature:g}, so the figures from its training are not comparable."
        for head in heads
        if (origin := find_origin(head)) and origin.recipe and origin.temperature != temperature
    ]


def compare(
    *heads: Name,
    target: Name | None = None,
    features: Name | Sequence[Name] = (),
    prompts: Name | None = None,
    limit: int | None = None,
    depth: int | None = None,
    temperature: float | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    image_input: ImageInput | None = None,
    image_options: Mapping[str, Any] | None = None,
    image_folders: Sequence[Name] = (),
    image_hosts: Sequence[str] = (),
) -> Comparison:
    """Compare each head with the first. The arguments are those of `eagle3-mla compare`."""
    if features and prompts:
        raise UserError("Give --features or --prompts, not both.")
    if not prompts and (max_new_tokens or batch_size or chat_template or template_options):
        raise UserError("--max-new-tokens, --batch-size and the template's options need --prompts.")
    if not prompts and (image_options is not None or image_folders or image_hosts):
        raise UserError("--image-options, --image-folders and --image-hosts need --prompts.")
    if len(heads) < 2:
        raise UserError("Name two heads or runs: the served one first.")
    if temperature is None:
        temperature = recorded_temperature(heads, features)
    request = EvalRequest(
        heads,
        target,
        prompts=prompts,
        limit=limit,
        depth=depth,
        temperature=temperature,
        max_new_tokens=max_new_tokens,
        batch_size=_COMPARISON_BATCH_SIZE if batch_size is None else batch_size,
        timed=0,
        chat_template=chat_template,
        template_options=template_options,
        trust_remote_code=trust_remote_code,
        image_input=image_input,
        image_options=image_options,
        image_folders=image_folders,
        image_hosts=image_hosts,
    )
    settings = _settings(request)
    names = request.head_names
    spec = request.target_spec()
    weights = spec.open()
    shape = shape_for([read_head_config(name, weights) for name in names], depth)
    with use_kernels("auto"):
        if prompts:
            workload = Workload.for_decoder(weights, settings)
            report = from_decoder.evaluate(weights, names, shape, workload, from_decoder.Execution())
            asked = {n: [prompt_of(turn.prompt)] for n, turn in workload.first_turns.items()}
            result = compare_heads(report, asked)
        else:
            folders = folders_in(features) or _last_run(names)
            result = compare_on_features(
                weights, names, folders, shape.depth, limit, temperature, image_input
            )
    result.notes.extend([*_target_notes(spec, names), *_temperature_notes(names, temperature)])
    print_comparison(result)
    return result


def _last_run(names: Sequence[str]) -> list[Path]:
    for name in reversed(names):
        if (origin := find_origin(name)) and origin.run and origin.run.is_dir():
            return [origin.run]
    raise UserError("No head here has a run with held-out samples. Give --features RUN or --prompts FILE.")
