"""An evaluation on captured features. Of the target it reads only the embedding and the output head."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.console import progress
from eagle3_mla.data.batches.foreign_text import foreign_sources
from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.offline_acceptance import StoredDrafts, stored_drafts
from eagle3_mla.data.features.sample import AuxSubset, Features, FeatureSource
from eagle3_mla.data.lineage import Lineage
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import Parallelism
from eagle3_mla.model.decoding.not_finite import NotFinite
from eagle3_mla.model.decoding.sampling import GREEDY, Sampling
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.draft_methods import drafting_pass, method_of
from eagle3_mla.model.head_files.folder import load_head, read_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_fingerprint import target_fingerprint
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.load_curve import (
    DEFAULT_BATCH_SIZES,
    EstimatedServer,
    resolve_deployment,
)
from eagle3_mla.serving_eval.evaluate.conversations import conversations, prompts_in
from eagle3_mla.serving_eval.evaluate.recommendation import recommend
from eagle3_mla.serving_eval.evaluate.stored_text import StoredText, stored_text
from eagle3_mla.serving_eval.evaluate.tuning import chains_for, choosing_part
from eagle3_mla.serving_eval.report.results import (
    Conditions,
    HeadResult,
    LoadPoint,
    QuestionRounds,
    Report,
    context_bucket,
)
from eagle3_mla.serving_eval.speculation.image_input import image_input_notes, image_inputs_for
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

OTHER_MODELS_TEXT = (
    "If another model wrote this text, it can favour the heads that were trained on that model's answers, "
    "and decoding may rank them the other way round. `eagle3-mla compare --prompts FILE` decodes."
)
_FOREIGN_SPEEDUP = (
    "The estimated speedup rests on replies that are not the target's own, so it may be far too high."
)


@dataclass(frozen=True)
class EstimateSettings:
    """What a speedup is to be estimated for."""

    deployment: Deployment = Deployment()  # noqa: RUF009 (frozen)
    batch_sizes: tuple[int, ...] = DEFAULT_BATCH_SIZES
    tune: bool = False  # choose each batch size's depth

    @classmethod
    def from_options(
        cls,
        hardware: str | None,
        parallelism: Parallelism | None,
        context: int | None,
        batch_sizes: tuple[int, ...] | None,
        tune: bool,
    ) -> "EstimateSettings | None":
        """Parse the options of `eval-accept`. Return None if none of them asks for an estimate."""
        if hardware is None and not (parallelism or context or batch_sizes or tune):
            return None
        return cls(Deployment.parse(hardware, parallelism, context), batch_sizes or DEFAULT_BATCH_SIZES, tune)


def evaluate_features(
    weights: ModelWeights,
    heads: Sequence[str],
    folders: Sequence[Path],
    depth: int,
    limit: int | None,
    device: torch.device,
    dtype: torch.dtype,
    sampling: Sampling = GREEDY,
    estimation: EstimateSettings | None = None,
    image_input: ImageInput | None = None,
) -> Report:
    """Evaluate a chain of `depth` on the held-out samples that no head trained on."""
    if estimation:
        resolve_deployment(estimation.deployment, weights.config)  # refused before the long work
    text = stored_text(weights, heads, folders)
    count = len(text.indices)
    seen = set().union(*text.seen.values())
    if len(seen) == count:
        raise UserError(
            f"The heads trained on all {count:,} samples that {text.origin} holds out, so those would prove "
            "nothing. Give --features the folder of a run that holds out other samples."
        )
    fair = [index for index in text.indices if index not in seen][:limit]
    report = evaluate_text(
        weights, replace(text, indices=fair), depth, device, dtype, sampling, estimation, image_input
    )
    left_out = [
        f"{len(samples):,} of {count:,} samples are left out: {head} trained on them."
        for head, samples in text.seen.items()
        if samples
    ]
    if not estimation:
        report.notes.append("No target was run, so there is no speedup. --hardware gives an estimate.")
    report.notes.extend([*left_out, *text.doubts])
    lineages = {head: Lineage(head) for head in text.seen}
    store = text.features[heads[0]].store
    known = [head for head, each in lineages.items() if each.selections(store).keys() == each.runs.keys()]
    return replace(report, trained_on=dict.fromkeys(known, 0), target_fingerprint=target_fingerprint(weights))


def evaluate_text(
    weights: ModelWeights,
    text: StoredText,
    depth: int,
    device: torch.device,
    dtype: torch.dtype,
    sampling: Sampling = GREEDY,
    estimation: EstimateSettings | None = None,
    image_input: ImageInput | None = None,
) -> Report:
    configs = {name: read_head_config(name, weights) for name in text.features}
    image_inputs = dict(zip(configs, image_inputs_for(list(configs.values()), image_input), strict=True))
    tuned = bool(estimation and estimation.tune)
    shapes = {
        name: chains_for(config) if tuned else [TreeShape.of(depth)] for name, config in configs.items()
    }
    # A chain is the beginning of a longer one. A block is not, since its rows see the later ones.
    drafted = {name: shapes[name] if method_of(configs[name]).depth else shapes[name][-1:] for name in shapes}
    drafts: dict[str, dict[int, list[StoredDrafts]]] = {name: {} for name in text.features}  # by depth
    foreign: list[str] | None = None
    with progress("Evaluation", sum(map(len, drafted.values())) * len(text.indices), "samples") as bar:
        for name, features in text.features.items():
            head = load_head(name, weights, experts_dtype=dtype).to(device)
            teacher = Teacher(weights.shared_tensors().lm_head, head.vocabulary, dtype).to(device)
            unroll = drafting_pass(head)
            source = AuxSubset(features[text.split], features.settings.aux_layers, head.config.aux_layers)
            _require_finite(teacher, source, text.indices, dtype)
            if foreign is None:
                sources = {index: text.sources[index] for index in text.indices}
                foreign = foreign_sources(teacher, features[text.split], sources, text.written_at)
            images = ImageInputs.of(weights.config, head.config, image_inputs[name] or "auto")
            for shape in drafted[name]:
                samples = []
                for found in stored_drafts(
                    unroll, teacher, source, text.indices, shape.depth, sampling=sampling, images=images
                ):
                    samples.append(found)
                    bar.advance()
                drafts[name][shape.depth] = samples
            del head, teacher, unroll  # the device may not hold two heads

    labels = sum(one.labels for one in samples)
    greedy = sum(one.greedy for one in samples)
    notes = _doubts(text, sampling, labels, greedy, foreign or ())
    choose_on, reported = _split_for_tuning(text, notes) if tuned else (text.indices, text.indices)

    def results(name: str, indices: Sequence[int]) -> list[HeadResult]:
        """Return the head's result for each of its shapes."""
        wanted = set(indices)
        found = {
            depth: [one for one in every if one.sample in wanted] for depth, every in drafts[name].items()
        }
        deepest = found[max(found)]
        return [
            _result(name, shape, found.get(shape.depth, deepest), text, sampling) for shape in shapes[name]
        ]

    by_head = {name: results(name, reported) for name in drafts}
    heads = [by_shape[0] for by_shape in by_head.values()]
    if estimation and labels:
        context = sum(int(one.positions.sum()) for one in samples) / labels
        server = EstimatedServer(estimation.deployment, weights.config, context)
        heads = [
            _with_load_curve(by_shape, results(name, choose_on), server, estimation, weights, sampling)
            for name, by_shape in by_head.items()
        ]
        notes += server.notes(estimation.batch_sizes)
        for result in heads if foreign else ():
            result.advice[:1] = [" ".join([*result.advice[:1], _FOREIGN_SPEEDUP])]
    with_images = {one.sample for one in samples if one.after_image.any()}.intersection(reported)
    if with_images:
        heads = [replace(result, image_input=image_inputs[result.name]) for result in heads]
        notes += image_input_notes(list(configs.values()), list(image_inputs.values()))
    hardware = describe_device(device), dtype_name(dtype)
    conditions = Conditions(
        weights.files.name,
        "features",
        text.origin,
        len(reported),
        *hardware,
        with_images=len(with_images),
        **asdict(sampling),
    )
    paired = reported if len(heads) > 1 else ()  # one head has nothing to be paired with
    prompts = [prompts_in(text.sample(index)) for index in paired]
    numbers = conversations(prompts, list(map(text.conversation, paired)))
    is_estimate = greedy < labels or not sampling.is_greedy
    modes = {index: text.modes[index] for index in reported if index in text.modes}
    conversation_of = dict(zip(paired, numbers, strict=True))
    return Report(
        conditions, heads, None, notes, is_estimate, conversation_of, modes, foreign_sources=foreign or ()
    )


def _split_for_tuning(text: StoredText, notes: list[str]) -> tuple[Sequence[int], Sequence[int]]:
    """Return the samples that choose the shapes, and those of other conversations, which are reported."""
    numbers = list(dict.fromkeys(map(text.conversation, text.indices)))
    if len(numbers) < 2:
        notes.append("The shapes were chosen on the one conversation that is reported.")
        return text.indices, text.indices
    choosing = {numbers[place] for place in choosing_part(len(numbers))}
    notes.append(f"Shapes were chosen on {len(choosing)} other conversations.")
    return (
        [index for index in text.indices if text.conversation(index) in choosing],
        [index for index in text.indices if text.conversation(index) not in choosing],
    )


def _require_finite(
    teacher: Teacher, source: FeatureSource, indices: Sequence[int], dtype: torch.dtype
) -> None:
    """Refuse what is not finite in `dtype`. A store leaves out the samples that were not finite as stored."""
    if not (teacher.inside.isfinite().all() and teacher.outside.isfinite().all()):
        raise NotFinite(f"The target's output head holds a NaN or an infinity in {dtype_name(dtype)}.")
    if dtype == torch.float16:
        for item in map(source.__getitem__, indices):
            if not Features(item.sample, item.aux.to(dtype), item.final.to(dtype)).is_finite():
                raise NotFinite.of_stored_states()


def _result(
    name: str, shape: TreeShape, drafts: Sequence[StoredDrafts], text: StoredText, sampling: Sampling
) -> HeadResult:
    def by_context(found: StoredDrafts) -> Iterator[QuestionRounds]:
        rounds = found.rounds(shape.depth).astype(int if sampling.is_greedy else float)
        buckets = np.array([context_bucket(position) for position in found.positions.tolist()])
        source = text.sources[found.sample]
        conversation = text.conversation(found.sample)
        for with_images in (False, True):
            chosen = (found.after_image == with_images) & rounds.any(1)
            for bucket in np.unique(buckets[chosen]).tolist():
                acceptance = Acceptance(tuple(rounds[chosen & (buckets == bucket)].sum(0).tolist()))
                yield QuestionRounds(found.sample, source, bucket, acceptance, with_images, conversation)

    labels = sum(one.labels for one in drafts)
    parts = [part for one in drafts for part in by_context(one)]
    outside = sum(one.outside for one in drafts) / labels if labels else None
    return HeadResult(name, shape, parts, outside_vocabulary=outside)


def _with_load_curve(
    by_shape: Sequence[HeadResult],
    choosing: Sequence[HeadResult],
    server: EstimatedServer,
    estimation: EstimateSettings,
    weights: ModelWeights,
    sampling: Sampling,
) -> HeadResult:
    """Return the result of the shape that is best at the smallest batch size, with the whole load curve.

    The results in `choosing` choose each batch size's shape, and those in `by_shape` give its speed.
    """
    config = read_head_config(by_shape[0].name, weights)

    def curve_of(results: Sequence[HeadResult], sizes: Sequence[int]) -> list[LoadPoint]:
        lengths = {one.shape: one.overall.acceptance.length or 1 for one in results if one.shape}
        return server.load_curve(config, lengths, sizes, estimation.tune)

    curve = []
    for chosen in curve_of(choosing, estimation.batch_sizes):
        (point,) = curve_of([one for one in by_shape if one.shape == chosen.shape], [chosen.batch_size])
        curve.append(replace(point, trials=chosen.trials))
    result = next(replace(one, load_curve=curve) for one in by_shape if one.shape == curve[0].shape)
    if estimation.tune:
        recommend(result, weights, sampling.sample_drafts, estimation.deployment.parallelism == "dp")
        ranges = {point.batch_size: point.speedup_range for point in curve}
        if open_at := [str(size) for size, found in ranges.items() if found and found.low < 1 < found.high]:
            result.advice.insert(
                1, f"The range includes 1.00x at batch size {', '.join(open_at)}: measure it there."
            )
    return result


def describe_foreign(text: StoredText, sources: Sequence[str]) -> str:
    """State that the replies of these sources are not the target's, and what follows from that."""
    replies = "The stored replies" + ("" if _is_all(text, sources) else f" of {' and '.join(sources)}")
    return (
        f"{replies} are not the target's own: it finds them too unlikely to have written them at a "
        f"temperature of up to {text.written_at:g}. Decoding may give a far lower acceptance length than "
        "this estimate. `eval-accept --prompts FILE` decodes, and data.regenerate replaces the replies."
    )


def _is_all(text: StoredText, sources: Sequence[str]) -> bool:
    return all(text.sources[index] in sources for index in text.indices)


def _doubts(
    text: StoredText, sampling: Sampling, labels: int, greedy: int, foreign: Sequence[str]
) -> list[str]:
    notes = []
    if foreign:
        notes.append(describe_foreign(text, foreign))
    if not sampling.is_greedy:
        notes.append(
            "This is an estimate: each draft counts with the target's probability of it, but the next draft "
            "continues the stored text. It is closest on text that the target wrote at this temperature."
        )
    elif greedy < labels:
        notes.append(
            f"This is an estimate: the text leaves the target's greedy choice at {labels - greedy:,} of "
            f"{labels:,} tokens ({1 - greedy / labels:.1%}). It is exact on the target's own greedy text."
        )
    if greedy < labels and len(text.features) > 1 and not _is_all(text, foreign):
        notes.append(OTHER_MODELS_TEXT)
    if text.split == "train":
        notes.append("The store has no held-out samples. A head that was trained on it scores too well here.")
    return notes
