"""The cost model of an engine, against arithmetic by hand and against measured speedups."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from benchmarks import speedup_estimate
from benchmarks.decode import V2_LITE
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.decoding import Stack
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.serving_eval.estimate import load_curve
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.round_cost import RoundCost
from tests.fixtures.real_configs import REAL

ONLY_READING = Rates(1.0, 1e30, operation_seconds=0, exchange_seconds=0)  # so seconds are bytes
LITE = Stack.of_target(parse_target_config(V2_LITE, "lite"))


def real(name):
    return parse_target_config(REAL[name][0], name)


def test_a_step_reads_the_active_weights_and_the_cache_once():
    def read(batch_size, context=0, gpus=1, parallelism="tp"):
        return RoundCost(ONLY_READING, gpus, parallelism, context).step_seconds(LITE, batch_size)

    assert read(1) == pytest.approx(2 * 2.45e9, rel=0.01)  # its active parameters, without the embedding
    assert read(1000) == pytest.approx(2 * 15.5e9, rel=0.01)
    assert read(2) - read(1) == pytest.approx(26 * 6 * (1 - 6 / 64) * 3 * 2048 * 1408 * 2)
    cache = 8 * 100 * 27 * 576 * 2
    assert read(8, 100) - read(8) == pytest.approx(cache)
    # Every tensor-parallel GPU reads the whole latent cache. Data-parallel ones each read their requests'.
    assert read(8, 100, 4) == pytest.approx(read(8) / 4 + cache)
    assert read(8, 100, 4, "dp") - read(8, 0, 4, "dp") == pytest.approx(cache / 4)


def test_sparse_attention_reads_only_the_index_keys_of_a_longer_context():
    stack = Stack.of_target(real("deepseek-v3.2"))
    long, short = (RoundCost(ONLY_READING, 1, "tp", n).step_seconds(stack, 1) for n in (50_000, 40_000))
    assert long - short == pytest.approx(10_000 * 61 * 128 * 2)


def test_the_error_that_reports_state_is_the_one_on_the_published_pairs():
    """If not, run `python -m benchmarks.speedup_estimate`."""
    stored = Path(load_curve.__file__).with_name(load_curve.PUBLISHED_ERRORS)
    assert yaml.safe_load(stored.read_bytes()) == speedup_estimate.published_errors()
    assert abs(speedup_estimate.errors(speedup_estimate.our_h200())[0]) < 0.1


@pytest.mark.parametrize(
    ("text", "count", "name"),
    [(None, 8, "H200"), ("h100", 16, "H100"), (" 16 x h200", 16, "H200"), ("4×GB300", 4, "GB300")],
)
def test_hardware_is_read_as_people_write_it_and_gets_the_fewest_gpus_that_hold_kimi(text, count, name):
    found = load_curve.resolve_deployment(Deployment.parse(text, None, None), real("kimi-k2.5"))
    assert (found.count, found.gpu.name) == (count, name)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "as in 8xH200"), ("0xH200", "as in 8xH200"), ("8xTPU7", "one of A100"), ("2xH200", "does not fit")],
)
def test_hardware_that_cannot_serve_is_refused(text, message):
    with pytest.raises(UserError, match=message):
        load_curve.resolve_deployment(Deployment.parse(text, None, None), real("kimi-k2.5"))


def test_a_target_of_unknown_sizes_gets_no_estimate():
    with pytest.raises(UserError, match=r"no estimate.*FP3"):
        load_curve.resolve_deployment(Deployment(), replace(real("kimi-k2"), unsupported="it is in FP3"))


def test_a_cache_that_outgrows_the_gpus_is_noted():
    server = load_curve.EstimatedServer(Deployment(context=32_000), real("kimi-k2.5"), 100)
    assert len(server.notes([1, 16])) == 1 and "for 64 such requests" in server.notes([1, 16, 64])[1]
