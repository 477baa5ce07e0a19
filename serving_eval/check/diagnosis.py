"""Checking any MLA head against its target: first its files, then how well its weights fit its config."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.not_finite import NotFinite
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.head_files import eagle3_config as head_json
from eagle3_mla.model.head_files.eagle3_layer_ids import sglang_layers, vllm_layers
from eagle3_mla.model.head_files.folder import head_kind, load_head
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of, stored_shapes
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.check.images import describe_image_training
from eagle3_mla.serving_eval.check.lengths import describe_lengths
from eagle3_mla.serving_eval.check.misreadings import (
    AS_CONFIGURED,
    Fit,
    Reading,
    likely_readings,
    measure_fits,
    measured_depth,
)
from eagle3_mla.serving_eval.check.sample_states import LABELS, Probe, probe_states
from eagle3_mla.serving_eval.engines.commands import ServeOptions
from eagle3_mla.serving_eval.engines.findings import ENGINES, Effect, Finding, misread, verdict
from eagle3_mla.serving_eval.engines.rules import inspect_head

_CPU_FLOPS = 2e13  # a few minutes of a CPU; a longer measurement needs --measure
_MIN_ACCEPTANCE_LENGTH = 1.05  # below it, a head only slows its target down


class HeadFault(Finding):
    """A fault in how the head was made. Every engine loads such a head, so it is a fault for all of them."""

    def is_fault(self, engines: Iterable[str] = ENGINES) -> bool:
        return True


@dataclass
class Diagnosis:
    head: str
    target: str
    config: HeadConfig
    launch: ServeOptions
    findings: list[Finding]
    trained_lengths: str  # what is known of the context lengths that the head was trained on
    fits: list[Fit] = field(default_factory=list)
    measured_on: str | None = None
    skipped: list[str] = field(default_factory=list)  # what could not be checked, and why
    export_options: tuple[str, ...] = ()  # with which an export keeps the head's spelling
    image_training: str | None = None  # what the head was trained for, if the target takes images
    # On the measured samples that have images, under each input that an engine gives the head.
    image_fits: dict[ImageInput, Fit] = field(default_factory=dict)

    def is_served(self) -> bool:
        return any(verdict(self.findings, engine) == Effect.SERVES for engine in ENGINES)


def check_files(head: str, target: str) -> Diagnosis:
    """Check a head's files. The target's config is enough; with its weights, embeddings are compared too."""
    head_kind(head)  # a head of no known kind is refused before the target is opened
    spec = TargetSpec.of_head(head, target)
    target_weights = spec.open(config_only=True)
    found = inspect_head(head, target_weights)
    launch = ServeOptions.of(target_weights, found.config)
    return Diagnosis(
        head,
        spec.source,
        found.config,
        launch,
        found.findings,
        describe_lengths(found.config.lengths, target_weights.config.max_positions),
        skipped=found.skipped,
        export_options=found.export_options,
        image_training=_image_training(head, found.config, target_weights),
    )


def _image_training(head: str, config: HeadConfig, target: ModelWeights) -> str | None:
    if target.config.image_token is None:
        return None
    origin = find_origin(head)
    is_new = bool(origin and origin.recipe and not origin.has_starting_head)
    return describe_image_training(config, is_new and not kind_of(config).part_of_target)


def check_acceptance(diagnosis: Diagnosis, probe: Probe) -> None:
    """Measure acceptance under each reading. If that fails: an error with `probe.force`, else a note."""
    has_faults = any(finding.is_fault() for finding in diagnosis.findings)
    head = None
    try:
        target_weights = TargetSpec.of_head(diagnosis.head, diagnosis.target).open(config_only=True)
        _require_quick(diagnosis.config, probe, 1)  # before the load: a head with experts is large
        head = load_head(
            diagnosis.head,
            target_weights,
            quiet=True,
            experts_dtype=inference_dtype("auto", default_device()),
        )
        _measure(diagnosis, head, target_weights, probe)
    except NotFinite:
        raise  # a broken target is no reason to skip the measurement and call the head valid
    except UserError as error:
        explained = head is None and has_faults
        reason = "the head does not run here as it is" if explained else str(error).rstrip(".")
        if probe.force and not explained:
            raise UserError(f"Acceptance was not measured: {reason}.") from error
        diagnosis.skipped.append(f"Acceptance was not measured: {reason}.")


def _measure(diagnosis: Diagnosis, head: Head, target_weights: ModelWeights, probe: Probe) -> None:
    target = target_weights.config
    device = default_device()
    readings = [AS_CONFIGURED]
    if kind_of(head.config).takes_corrections:
        given = ModelFiles(diagnosis.head).json("config.json")
        engines_read = []
        if method_of(head.config).name == "autoregressive":  # the engines differ on EAGLE-3's layer ids alone
            engines_read = [vllm_layers(given, target), sglang_layers(given, target)]
        readings = likely_readings(head.config, target, engines_read, head_json.uses_neox_rope(given))
    _require_quick(head.config, probe, len(readings))

    def layers_of(reading: Reading) -> tuple[int, ...]:
        return reading.correction.aux_layers or head.config.aux_layers

    layers = sorted({layer for reading in readings for layer in layers_of(reading)})
    states, diagnosis.measured_on = probe_states(target_weights, probe, layers)
    if head.config.aux_state not in (None, states.aux_state):
        raise UserError(f"it reads {head.config.aux_state} states, and the features hold {states.aux_state}")
    if not states.samples:
        raise UserError("every reply ended at once")
    if not states.holds(head.config.aux_layers):
        raise UserError(
            f"the features hold the layers {list(states.layers)}, not {list(layers_of(readings[0]))}"
        )
    readings = [reading for reading in readings if states.holds(layers_of(reading))]
    dtype = inference_dtype("auto", device)
    head.to(device)
    lm_head = target_weights.shared_tensors().lm_head
    images = ImageInputs.of(target, head.config)
    diagnosis.fits = measure_fits(head, readings, states, target, lm_head, dtype, images)
    diagnosis.findings += _fit_findings(diagnosis.fits)
    with_images = replace(states, samples=[item for item in states.samples if item.image_vectors is not None])
    if images and with_images.samples:
        for choice in images.choices:
            only = replace(images, choices=(choice,))
            (fit,) = measure_fits(head, [AS_CONFIGURED], with_images, target, lm_head, dtype, only)
            diagnosis.image_fits[choice] = fit


def _require_quick(config: HeadConfig, probe: Probe, readings: int) -> None:
    weights = (
        measured_depth(config) * sum(map(math.prod, stored_shapes(config).values()))
        + config.vocab_size * config.hidden_size
    )
    if (
        default_device().type == "cpu"
        and not probe.force
        and 2 * weights * LABELS * probe.limit * readings > _CPU_FLOPS
    ):
        raise UserError("it would take long on a CPU. Pass --measure, perhaps with a smaller --limit")


def low_acceptance(fits: list[Fit]) -> list[Finding]:
    """Return a note if the head was measured, and hardly any of its drafts was accepted."""
    if not fits or fits[0].length >= _MIN_ACCEPTANCE_LENGTH:
        return []
    problem = f"Hardly any draft is accepted: the acceptance length is {fits[0].length:.2f}."
    return [
        Finding(problem, fix="Check that this is the head's target, and that it was trained on such text.")
    ]


def _fit_findings(fits: list[Fit]) -> list[Finding]:
    own = fits[0]
    best = max((fit for fit in fits if fit.beats(own)), key=lambda fit: fit.length, default=None)
    if best:
        problem = (
            f"The weights fit other settings better than the config's: {best.reading.name} gives an "
            f"acceptance length of {best.length:.2f}, against {own.length:.2f}."
        )
        return [Finding(problem, misread(), export_options=tuple(best.reading.correction.options()))]
    findings = low_acceptance(fits)
    leader = max(fits, key=lambda fit: fit.length)
    if leader.leads(own):
        problem = f"The head does better with {leader.reading.name}, but on these samples that may be chance."
        findings.append(Finding(problem, fix="Measure on more, with --limit and --prompts or --features."))
    return findings
