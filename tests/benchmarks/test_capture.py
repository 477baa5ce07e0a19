"""The parts of `benchmarks.capture` that run a script in other processes, at a small width."""

import re

import pytest

from benchmarks import capture
from benchmarks.generated_target import SMALL

pytestmark = pytest.mark.slow
NARROW = SMALL | {"hidden_size": 128, "intermediate_size": 128, "n_routed_experts": 8, "q_lora_rank": 64}


def test_the_peak_memory_is_measured_for_each_depth(tmp_path):
    _, *peaks = capture.memory(tmp_path, tokens=512, shape=NARROW | {"moe_intermediate_size": 64})
    gigabytes = [float(value.split()[0]) for _, value in peaks]
    assert len(gigabytes) == 3 and all(0.1 < peak < 2 for peak in gigabytes)


def test_two_ranks_together_read_the_layers_once(tmp_path):
    *_, (label, value) = capture.node(tmp_path, shape=NARROW)
    assert "2 rank" in label
    assert float(re.match(r"[\d.]+", value)[0]) == pytest.approx(1, abs=0.5)
