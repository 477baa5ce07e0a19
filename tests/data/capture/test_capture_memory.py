"""How a node's memory is divided between streamed windows and kept weights."""

import pytest
import torch

from benchmarks.generated_target import FORMATS, KIMI
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.model.machine import USABLE, Machine, Memory
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.recipe import load_recipe

TRAINER = Memory(30e9, 20e9)
TOKEN_BYTES = 4 * 7168 * 2


def kimi(*settings, **demand):
    config = parse_target_config(KIMI | FORMATS["INT4"], "Kimi")
    return CaptureMemory(load_recipe("kimi-k2.5", list(settings)), config, 3, torch.bfloat16, 4096, **demand)


def node(host, ranks=8, gpu=79e9):
    return Machine(gpu, host / ranks, ranks)


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    ("host", "ranks"), [(256e9, 1), (512e9, 8), (1e12, 8), (2e12, 8), (2e12, 1), (6e12, 8)]
)
def test_features_kept_weights_and_what_is_reserved_fit_together(host, ranks, in_memory):
    memory = kimi(in_memory=in_memory, reserved=TRAINER)
    chosen = memory.streaming(node(host, ranks))
    need = memory.streamed(chosen.window_tokens, chosen.held_tokens)
    assert need.host > chosen.held_tokens * TOKEN_BYTES
    assert ranks * (need.host + TRAINER.host) + chosen.kept_bytes == pytest.approx(USABLE * host)
    assert need.device <= USABLE * 79e9
    assert chosen.held_tokens % chosen.window_tokens == 0


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_whole_checkpoint_stays_on_a_large_node(in_memory):
    memory = kimi(in_memory=in_memory, reserved=TRAINER)
    chosen = memory.streaming(node(2e12))
    assert memory.kept_bytes(chosen) == memory.size.all_layer_bytes > 580e9
    assert chosen.window_tokens > 1e6


def test_a_host_that_is_smaller_than_the_checkpoint_goes_to_the_window_first():
    memory, machine = kimi(in_memory=True), node(256e9, ranks=1)
    chosen = memory.streaming(machine)
    assert not machine.holds(memory.streamed(chosen.window_tokens + 1))
    assert 30e9 < memory.kept_bytes(chosen) < 100e9


def test_the_checkpoint_does_not_stay_at_the_price_of_a_tiny_window():
    memory = kimi(in_memory=True)
    just_enough = (1.01 * memory.size.all_layer_bytes + memory.streamed(8192).host) / USABLE
    chosen = memory.streaming(node(just_enough, ranks=1))
    assert chosen.window_tokens > 2e6
    assert memory.kept_bytes(chosen) < memory.size.all_layer_bytes


def test_a_small_gpu_holds_several_windows_only_beside_the_whole_checkpoint():
    memory = kimi(in_memory=True)
    large, small = (memory.streaming(node(host, gpu=30e9)) for host in (2e12, 7e11))
    assert large.held_tokens / large.window_tokens > 1 and large.held_tokens <= 1 << 22
    assert memory.kept_bytes(large) == memory.size.all_layer_bytes
    assert small.held_tokens == small.window_tokens


def test_settled_held_tokens_are_kept_to_or_refused():
    few, many = (
        kimi(in_memory=True, held_tokens=held).streaming(node(4e11, 1)) for held in (10**5, 5 * 10**6)
    )
    assert (few.window_tokens, few.held_tokens, many.held_tokens) == (10**5, 10**5, 5 * 10**6)
    assert 2e6 < many.window_tokens < 4e6
    assert few.kept_bytes - many.kept_bytes == pytest.approx(4.9e6 * TOKEN_BYTES, rel=1e-3)
    for settings in ([], ["capture.stream_tokens=100000"]):
        assert kimi(*settings, in_memory=True, held_tokens=7 * 10**6).streaming(node(4e11, 1)) is None


def test_one_pass_keeps_nothing_and_a_cpu_keeps_little():
    assert kimi(tokens=8e6).streaming(node(2e12)).kept_bytes == 0
    assert kimi(tokens=8e7).streaming(node(2e12)).kept_bytes > 0
    for host in (1e11, 2e12):  # the first limits the window
        assert kimi().streaming(node(host, ranks=1, gpu=None)).kept_bytes == pytest.approx(1e9)


def test_a_target_is_resident_only_if_the_trainer_fits_beside_it():
    machine = Machine((kimi().resident().device + 1e9) / USABLE, 1e12)
    assert kimi("capture.backend=auto").choose(machine) == "resident"
    assert kimi("capture.backend=auto", reserved=TRAINER).choose(machine) == "streamed"
