"""The fake GPU and its prices against arithmetic by hand, and `plan`'s closed forms against both."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from benchmarks.cost import cases, planned, released
from benchmarks.cost.fake_cuda import fake_cuda
from benchmarks.cost.fake_gpu import CUDA
from benchmarks.cost.model import warm_trace
from benchmarks.cost.modelled import Untried, modelled_gpu
from benchmarks.cost.pricing import launch_seconds, price
from benchmarks.cost.trace import Launch, Trace
from benchmarks.decode import V2_LITE, random_target
from benchmarks.training_case import Case, our_step
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.ttt.attention import FusedAttention
from eagle3_mla.model.ttt.pack import RowRange
from eagle3_mla.train.plan.capture_cost import CaptureCost
from eagle3_mla.train.plan.rates import attention_rate
from eagle3_mla.train.step.optimizers import build_optimizer

BF16 = torch.bfloat16
SETTINGS = pytest.mark.parametrize("setting", ["torch", "triton"])


def on_gpu(*size, dtype=BF16):
    return torch.empty(size, dtype=dtype, device="cuda")


def test_operations_are_counted_as_by_hand_and_views_are_free():
    with fake_cuda() as gpu:
        x, weight, rows = on_gpu(100, 30), on_gpu(20, 30), on_gpu(7, dtype=torch.long)
        assert x.is_cuda and x.device == CUDA
        trace = gpu.trace(lambda: [F.linear(x, weight), x.T[:5], x + weight[0], x[rows], x.zero_()])
    assert [(one.kind, one.flops, one.bytes) for one in trace.launches] == [
        ("product", 2 * 100 * 30 * 20, 2 * (3000 + 600 + 2000)),
        ("other", 0, 2 * (3000 + 30 + 3000)),
        ("other", 0, 7 * 8 + 2 * 2 * 7 * 30),
        ("other", 0, 2 * 3000),
    ]
    assert not torch.empty(1, device="meta").is_cuda


def test_autocast_casts_a_weight_once_in_a_block_and_the_backward_pass_is_traced():
    with fake_cuda() as gpu:
        x, weight = on_gpu(8, 16).requires_grad_(), on_gpu(16, 16, dtype=torch.float32).requires_grad_()

        def work():
            with torch.autocast("cuda", BF16):
                out = F.linear(F.linear(x, weight), weight)
            out.backward(out)

        names = [one.name for one in gpu.trace(work).launches]
    assert (names.count("mm"), names.count("_to_copy")) == (6, 2)  # the weight, and its gradient


def test_the_peak_counts_what_is_alive_together():
    with fake_cuda() as gpu:
        x = on_gpu(1000)
        assert gpu.trace(lambda: x.exp().exp().exp()[:10]).peak_bytes == 3 * 2000
        assert gpu.live_bytes == 2000


@pytest.mark.parametrize(
    ("pinned", "side", "waited"), [(True, True, 0), (True, False, 2e-3), (False, False, 1e8 / 6.1e9)]
)
def test_a_copy_is_hidden_only_on_another_stream(pinned, side, waited):
    with fake_cuda() as gpu:
        x, host = on_gpu(16384, 16384), torch.empty(10**8, dtype=torch.uint8, pin_memory=pinned)
        stream = torch.cuda.Stream() if side else torch.cuda.current_stream()

        def work(before):
            before()
            with torch.cuda.stream(stream):
                copy = host.to("cuda", non_blocking=True)
            torch.cuda.current_stream().wait_stream(stream)
            copy + 1

        behind_work, alone = (gpu.trace(lambda f=f: work(f)) for f in (lambda: x @ x, lambda: None))
    assert price(behind_work, fitted=False).products == pytest.approx(2 * 16384**3 / 700e12)
    assert price(behind_work, fitted=False).copies == pytest.approx(waited)
    assert price(alone, fitted=False).copies == pytest.approx(waited or 2e-3)


def test_small_launches_wait_for_the_host_except_in_a_graph():
    trace = Trace([Launch("add", "other", 0)] * 1000)
    assert price(trace).seconds == pytest.approx(32e-3, rel=0.01)
    assert price(trace, in_graph=True).seconds == pytest.approx(3.1e-3)


def test_our_attention_is_priced_no_better_than_its_prototype_was_measured():
    with modelled_gpu(Untried("triton")) as gpu:
        q, k, v = (on_gpu(4096, 64, width).requires_grad_() for width in (192, 192, 128))
        attention, outs = FusedAttention(128, [RowRange(0, 0, 4096)], CUDA), []
        forward = gpu.trace(lambda: outs.append(attention(q, k, v, [], 0.1, 128)))
        backward = gpu.trace(lambda: outs[0].backward(outs[0]))
    first, second = (1e3 * sum(map(launch_seconds, trace.launches)) for trace in (forward, backward))
    assert first >= 0.96 and 4.12 <= first + second < 4.5


def test_plan_prices_plain_attention_at_its_padded_width():
    with fake_cuda() as gpu:
        q = on_gpu(1, 64, 4096, 192)
        (launch,) = gpu.trace(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True)).launches
    unpadded = 4096**2 * 64 * (192 + 128)
    assert unpadded / attention_rate(192, 128, fused=False) == pytest.approx(launch_seconds(launch))


@SETTINGS
@pytest.mark.parametrize(
    ("case", "options"),
    [
        (Case("kimi", 13, 1024, 0.6, 4, "cuda", "bfloat16", True), {}),
        (Case("kimi", 1, 8192, 0.5, 3, "cuda", "bfloat16"), {"recompute": True, "loss": "lk_hybrid"}),
        (Case("kimi-dspark", 13, 1024, 0.6, 7, "cuda", "bfloat16", True), {}),
    ],
)
def test_plan_follows_the_traced_optimizer_step(case, options, setting):
    with modelled_gpu(Untried(setting)) as gpu:
        step, pack_loss = our_step(case, **options)
        optimizer = build_optimizer(pack_loss.head, pack_loss.settings, BF16)
        clip = torch.nn.utils.clip_grad_norm_
        (trace,) = warm_trace(gpu, lambda: [step(), clip(pack_loss.parameters(), 1), optimizer.step()])
    cost = planned.training_cost(case, *(f"train.{key}={value}" for key, value in options.items()))
    assert cost.step_seconds(BF16, 1, setting == "triton") == pytest.approx(price(trace).seconds, rel=0.06)
    # The plan is for the plain kernels, which hold more.
    assert 1 <= cost.memory(BF16, 1, True).device / trace.peak_bytes < (1.2 if setting == "torch" else 1.45)


@SETTINGS
def test_plan_follows_a_traced_streamed_layer(setting):
    kimi = cases.FULL.streamed  # with an eighth of its experts and of a window, which keeps the proportions
    sizes, window = (
        replace(cases.FULL, streamed=replace(kimi, experts=replace(kimi.experts, routed=48))),
        1 << 16,
    )
    with modelled_gpu(Untried(setting)) as gpu:
        cost = price(gpu.trace_layer(cases.streamed_layers(sizes, 1, window)))
    assert planned.layer_seconds(sizes, window, setting == "triton") == pytest.approx(cost.seconds, rel=0.05)
    assert cost.side_copies == pytest.approx((48 * 3 * 7168 * 2048 * 0.5625 + 146e6 * 2) / 50e9, rel=0.02)


@SETTINGS
def test_plan_follows_a_traced_resident_capture(setting):
    config = parse_target_config(V2_LITE | {"num_hidden_layers": 8}, "lite")
    samples = [Sample(np.zeros(2048, np.int32), np.ones(2048, bool))] * 4
    with modelled_gpu(Untried(setting)) as gpu:
        captured = capture_resident(random_target(config, CUDA, BF16), samples, (1, 2, 3), 8192)
        traced = price(gpu.trace(lambda: [(item.aux.cpu(), item.final.cpu()) for item in captured])).seconds
    cost = CaptureCost(config, BF16, 2048, 8192, setting == "triton")
    assert 8192 * cost.resident_seconds(4 * 2048 * 2) == pytest.approx(traced, rel=0.08)


@pytest.mark.slow
def test_the_model_is_near_what_an_h200_measured_on_the_release():
    modelled = list(released.modelled_totals(released.trace_release(), fitted=True).values())
    assert modelled[:3] == pytest.approx(released.measured_totals()[:3], rel=0.05)
    assert modelled == pytest.approx(released.measured_totals(), rel=0.17)


def test_a_fused_decoding_step_of_v2_lite_has_few_launches_and_never_waits_for_the_host():
    with modelled_gpu(Untried("triton")) as gpu:
        step, chain = warm_trace(gpu, *cases.decoding_rounds(cases.FULL))
    assert len(step.launches) <= 450
    assert not any(launch.blocks_host for launch in (*step.launches, *chain.launches))
