"""The estimate of an engine's speedup: its stated error, and the hardware that it assumes."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from benchmarks import speedup_estimate
from benchmarks.real_configs import REAL
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.serving_eval.estimate import load_curve, published_errors
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.published_heads import published_heads
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


def real(name):
    return parse_target_config(REAL[name][0], name)


def test_the_error_that_reports_state_is_the_one_on_the_published_pairs():
    """If not, run `python -m benchmarks.speedup_estimate`."""
    stored = Path(published_errors.__file__).with_name(published_errors.PUBLISHED_ERRORS)
    assert yaml.safe_load(stored.read_bytes()) == speedup_estimate.published_errors()
    assert abs(speedup_estimate.errors(speedup_estimate.our_h200())[0]) < 0.1


def test_the_range_holds_the_published_speedups_that_the_model_misses_most():
    """The figures are those of GLM-5.3 on GSM8K at 32 requests, and of Kimi-K2.7 on summaries at 16."""
    for name, hardware, depth, length, size, measured in (
        ("glm-5.3", "4xGB300", 7, 5.12, 32, 2.00),
        ("kimi-k2.6", "4xGB200", 3, 2.85, 16, 1.91),
    ):
        deployment = Deployment.parse(hardware, None, None)
        server = load_curve.EstimatedServer(deployment, real(name), 1000, load_curve.Requests(100, 1000))
        head = derive_head_config(real(name), 32000 if depth == 3 else None)
        found = server.speedup(head, TreeShape.of(depth), length, size)
        assert found.low < 1.05 * measured and measured < 1.01 * found.high < 2 * found.low


def test_published_heads_are_found_by_name_and_else_by_size():
    def targets(name, recipe):
        return {head.target for head in published_heads(name, real(recipe))}

    assert targets("nvidia/Kimi-K2.6-NVFP4", "kimi-k2.6") == {"Kimi-K2.6"}
    assert targets("moonshotai/Kimi-K2-Instruct", "kimi-k2") == {"Kimi-K2"}
    assert targets("/models/ours/", "deepseek-v3") == {"DeepSeek-V3", "DeepSeek-R1"}
    assert targets("/models/Kimi-K2.6", "moonlight") == set()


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
