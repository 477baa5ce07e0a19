"""The cost of a decoding step, against arithmetic by hand."""

import pytest

from benchmarks.decode import V2_LITE
from benchmarks.real_configs import REAL
from eagle3_mla.model.cost.decoding import Stack
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.serving_eval.estimate.round_cost import RoundCost

ONLY_READING = Rates(1.0, 1e30, operation_seconds=0, exchange_seconds=0)  # so seconds are bytes
LITE = Stack.of_target(parse_target_config(V2_LITE, "lite"))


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
    stack = Stack.of_target(parse_target_config(REAL["deepseek-v3.2"][0], "v3.2"))
    long, short = (RoundCost(ONLY_READING, 1, "tp", n).step_seconds(stack, 1) for n in (50_000, 40_000))
    assert long - short == pytest.approx(10_000 * 61 * 128 * 2)


def test_prefills_stop_the_batch_once_for_each_request():
    cost = RoundCost(ONLY_READING, 1, "tp", 100)
    every_weight = 2 * 15.5e9
    assert cost.prefill_wait(LITE, 8, prompt=1000, reply=400) == pytest.approx(
        every_weight * 8 / 400, rel=0.01
    )
    assert cost.prefill_wait(LITE, 800, prompt=1000, reply=400) == pytest.approx(every_weight, rel=0.01)
    instant = RoundCost(Rates(1e30, 1e30), 1, "tp", 100)
    assert instant.prefill_wait(LITE, 1, prompt=10, reply=1) == pytest.approx(
        27 * 30 * 32e-6
    )  # Python's time
