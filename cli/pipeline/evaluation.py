"""Evaluating and comparing heads, for `compare` and the Python interface."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.run_record import find_origin, head_in
from eagle3_mla.revision import split_revision
from eagle3_mla.serving_eval.compare.comparison import Comparison, compare_heads
from eagle3_mla.serving_eval.compare.output import print_comparison
from eagle3_mla.serving_eval.engines.commands import target_as_trained
from eagle3_mla.serving_eval.estimate.hardware import Parallelism
from eagle3_mla.serving_eval.evaluate import from_decoder
from eagle3_mla.serving_eval.evaluate.conversations import prompt_of, prompts_in
from eagle3_mla.serving_eval.evaluate.from_features import (
    Estimation,
    evaluate_features,
    evaluate_text,
    stored_text,
)
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings, batch_sizes_in
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.report.terminal import print_report
from eagle3_mla.serving_eval.speculation.drafters import shape_for

Name = str | Path
_COMPARED_AT_ONCE = 8  # prompts in a batch: a comparison times nothing


def evaluate(
    *heads: Name,
    target: Name | None = None,
    features: Sequence[Name] = (),
    prompts: Name | None = None,
    limit: int | None = None,
    turns: int | None = None,
    max_new_tokens: int = WorkloadSettings.max_new_tokens,
    depth: int | None = None,
    topk: int = 1,
    tree_tokens: int | None = None,
    verify_drafts: float | None = None,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    sample_drafts: bool = False,
    batch_size: int | Sequence[int] | None = None,
    tune: bool = False,
    hardware: str | None = None,
    parallelism: Parallelism | None = None,
    context: int | None = None,
    timed: int | None = None,
    dtype: str = "auto",
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Acceptance and speedup. The arguments are those of `eval-accept`."""
    names, weights = _resolve(heads, target, fewest=1)
    _require_counts(limit=limit, turns=turns, max_new_tokens=max_new_tokens, context=context)
    configs, device = [read_head_config(name, weights) for name in names], default_device()
    shape = shape_for(configs, depth, topk, tree_tokens, verify_drafts)
    shape.require_chain_if(sample_drafts)
    sizes, sampling = batch_sizes_in(batch_size), Sampling(temperature, top_p, 0, seed, sample_drafts)
    if features and (prompts or topk > 1 or verify_drafts):
        raise UserError("features measure a chain on stored text, with no prompts, topk or verify_drafts.")
    if not features and (hardware or parallelism or context):
        raise UserError("hardware, parallelism and context are for an estimate, which needs features.")
    if tune and shape != shape_for(configs):
        raise UserError("tune chooses the shape, so it takes no depth, topk, tree_tokens or verify_drafts.")
    with use_kernels("auto"):
        if features:
            folders, compute = [Path(folder) for folder in features], inference_dtype(dtype, device)
            asked = None if batch_size is None else WorkloadSettings(batch_size=sizes).batch_sizes
            estimation = Estimation.asked_for(hardware, parallelism, context, asked, tune)
            inputs = weights, names, folders, shape.depth, limit, device, compute
            report = evaluate_features(*inputs, sampling, estimation)
        else:
            settings = WorkloadSettings(
                prompts=str(prompts or WorkloadSettings.prompts),
                limit=limit,
                turns=turns,
                max_new_tokens=max_new_tokens,
                batch_size=sizes,
                timed=timed,
                sampling=sampling,
                chat_template=chat_template,
                template_options=template_options,
                trust_remote_code=trust_remote_code,
            )
            execution = from_decoder.Execution(dtype)
            report = from_decoder.evaluate(weights, names, None if tune else shape, settings, execution)
    print_report(report)
    return report


def compare(
    *heads: Name,
    target: Name | None = None,
    features: Sequence[Name] = (),
    prompts: Name | None = None,
    limit: int | None = None,
    depth: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Comparison:
    """Compare each head with the first. The arguments are those of `eagle3-mla compare`."""
    if features and prompts:
        raise UserError("Give --features or --prompts, not both.")
    if not prompts and (max_new_tokens or batch_size or chat_template or template_options):
        raise UserError("--max-new-tokens, --batch-size and the template's options need --prompts.")
    _require_counts(limit=limit, max_new_tokens=max_new_tokens, batch_size=batch_size)
    names, weights = _resolve(heads, target, fewest=2)
    shape = shape_for([read_head_config(name, weights) for name in names], depth)
    with use_kernels("auto"):
        if prompts:
            settings = WorkloadSettings(
                prompts=str(prompts),
                limit=limit,
                max_new_tokens=max_new_tokens or WorkloadSettings.max_new_tokens,
                batch_size=batch_size or _COMPARED_AT_ONCE,
                timed=0,
                chat_template=chat_template,
                template_options=template_options,
                trust_remote_code=trust_remote_code,
            )
            workload = Workload.load(weights.files.source, weights.config.max_positions, settings)
            report = from_decoder.evaluate(weights, names, shape, workload, from_decoder.Execution())
            asked = {n: [prompt_of(request.prompt)] for n, request in workload.first_turns.items()}
            result = compare_heads(report, asked)
        else:
            result = _compare_on_features(weights, names, features or _last_run(names), limit, shape.depth)
    print_comparison(result)
    return result


def _compare_on_features(
    weights: ModelWeights, names: Sequence[str], folders: Sequence[Name], limit: int | None, depth: int
) -> Comparison:
    text, device = stored_text(weights, names, [Path(folder) for folder in folders]), default_device()
    if text.split != "held_out":
        raise UserError(
            f"{text.origin} holds nothing out, and training samples prove nothing. Give --prompts FILE or "
            "the --features of another run, or train with a larger data.held_out."
        )
    text = replace(text, indices=text.indices[:limit])
    report = evaluate_text(weights, text, depth, device, inference_dtype("auto", device))
    seen = {name: samples.intersection(text.indices) for name, samples in text.seen.items()}
    return compare_heads(report, {index: prompts_in(text.sample(index)) for index in text.indices}, seen)


def _resolve(heads: Sequence[Name], target: Name | None, fewest: int) -> tuple[list[str], ModelWeights]:
    """The heads' folders or names, and their target with the settings of the last head's run."""
    names = [head_in(head) for head in heads]
    if len(names) < fewest:
        raise UserError("Name a head." if fewest == 1 else "Name two heads or runs: the served one first.")
    if len({Path(name).expanduser().resolve() for name in names}) < len(names):
        raise UserError("The same head is named twice.")
    known = {name: origin.target for name in names if (origin := find_origin(name))}
    if not target and len({split_revision(source)[0] for source in known.values()}) != 1:
        listed = "; ".join(f"{name} is for {model}" for name, model in known.items())
        raise UserError(f"Pass --target: {listed or 'no head here comes from a run that names it'}.")
    last = next(reversed(known), names[-1])
    weights = target_as_trained(str(target or known[last]), last)
    weights.require_weights()
    return names, weights


def _last_run(names: Sequence[str]) -> list[Path]:
    for name in reversed(names):
        if (origin := find_origin(name)) and origin.run and origin.run.is_dir():
            return [origin.run]
    raise UserError("No head here has a run with held-out samples. Give --features RUN or --prompts FILE.")


def _require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UserError(f"{name} is {count}, but must be at least 1.")
