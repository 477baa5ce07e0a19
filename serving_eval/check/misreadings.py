"""Whether a head was trained otherwise than its config says.

A reading is one way to run the weights: a choice of aux layers, RoPE settings and `norm_output`. The reading
that the head was trained with has the best acceptance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.console import progress
from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.features.sample import AuxSubset, Features
from eagle3_mla.model.draft_methods import drafting_pass
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig, aux_layers_exist, default_aux_layers
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.serving_eval.speculation.drafters import shape_for

_USUAL_BASES = (10000.0, 50000.0)  # the default of most code, and Kimi's
# A reading fits better if it gains this share of acceptance length, and chance rarely gains as much.
_MIN_GAIN = 0.03
_MAX_P_VALUE = 0.01
_PERMUTATIONS = 4000


@dataclass(frozen=True)
class Reading:
    name: str
    correction: Correction


AS_CONFIGURED = Reading("as the config says", Correction())


@dataclass(frozen=True)
class SampleStates:
    """Samples with the target's states at more layers than one reading needs."""

    samples: Sequence[Features]
    layers: tuple[int, ...]
    aux_state: str | None = None

    def holds(self, layers: Iterable[int]) -> bool:
        return set(layers) <= set(self.layers)

    def at(self, layers: Sequence[int]) -> list[Features]:
        subset = AuxSubset(self.samples, self.layers, layers)
        return [subset[index] for index in range(len(self.samples))]


@dataclass(frozen=True)
class Fit:
    """The rounds that a greedy chain needs for each sample under one reading."""

    reading: Reading
    tokens: tuple[int, ...]
    rounds: tuple[int, ...]

    @property
    def length(self) -> float:
        return sum(self.tokens) / sum(self.rounds)

    def leads(self, other: "Fit") -> bool:
        return self.length >= other.length * (1 + _MIN_GAIN)

    def beats(self, other: "Fit") -> bool:
        """Return whether the lead is significant.

        The test is paired, as samples differ more than readings.
        """
        if not self.leads(other):
            return False
        saved = np.array(other.rounds) - np.array(self.rounds)
        saved = np.sign(saved) * np.sqrt(np.abs(saved))  # so that one looping reply does not drown the rest
        swaps = np.random.default_rng(0).choice([-1, 1], (_PERMUTATIONS, len(saved)))
        return bool((swaps @ saved >= saved.sum()).mean() < _MAX_P_VALUE)


def likely_readings(
    head: HeadConfig, target: TargetConfig, other_layers: Iterable[tuple[int, ...]], halves: bool
) -> list[Reading]:
    """Return the config's own reading, then the ways in which trainers have differed from their configs.

    `halves` is the config's rotary pairing.
    """
    readings = {head: AS_CONFIGURED}
    for reading in _candidates(head, target, other_layers):
        readings.setdefault(reading.correction.config(head, target), reading)  # each distinct one once
    pairing = "DeepSeek's RoPE pairing" if halves else "Llama's RoPE pairing"
    return [*readings.values(), Reading(pairing, Correction(halves=not halves))]


def _candidates(
    head: HeadConfig, target: TargetConfig, other_layers: Iterable[tuple[int, ...]]
) -> Iterator[Reading]:
    shifted = [tuple(layer + shift for layer in head.aux_layers) for shift in (-1, 1)]
    for layers in (*shifted, *other_layers, default_aux_layers(target.layers)):
        if len(layers) == len(head.aux_layers) and aux_layers_exist(layers, target):
            yield Reading(f"aux layers {list(layers)}", Correction(aux_layers=layers))
    for theta in (target.rope.theta, *_USUAL_BASES):
        yield Reading(f"RoPE base {theta:,.0f}", Correction(rope_theta=theta))
    yield Reading("no YaRN", Correction(yarn="off"))
    yield Reading("the target's YaRN", Correction(yarn="target"))
    yield Reading("YaRN without its attention scale", Correction(yarn="unscaled"))
    if kind_of(head).takes("norm_output"):
        other = not head.norm_output
        yield Reading(f"norm_output {str(other).lower()}", Correction(norm_output=other))


def measured_depth(head: HeadConfig) -> int:
    return shape_for([head]).depth


def measure_fits(
    head: Head,
    readings: Sequence[Reading],
    states: SampleStates,
    target: TargetConfig,
    target_rows: Tensor,
    dtype: torch.dtype,
    images: ImageInputs | None = None,
) -> list[Fit]:
    """Measure each reading on the head's device. `target_rows` is the target's output head."""
    device = head.fc.weight.device
    fits = []
    teacher = Teacher(target_rows, head.vocabulary, dtype).to(device)
    with progress("Measuring acceptance", len(readings), "settings") as bar:
        for reading in readings:
            read = reading.correction.apply(head, target).to(device)
            samples = states.at(read.config.aux_layers)
            unroll = drafting_pass(read)
            depth = measured_depth(head.config)
            found = list(stored_drafts(unroll, teacher, samples, range(len(samples)), depth, images=images))
            fits.append(Fit(reading, tuple(sum(f.gains) for f in found), tuple(len(f.gains) for f in found)))
            bar.advance()
    return fits
