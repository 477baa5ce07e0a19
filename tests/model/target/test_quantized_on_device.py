"""Quantised targets decode from their weights as they are stored."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.generated_target import FORMATS, SMALL, write_target
from benchmarks.real_configs import REAL
from eagle3_mla.model.decoding.capacity import decoding_obstacle, should_dequantize
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.kernels.dequantization import Quantized
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.sizes import TargetSize
from tests.fixtures.release_layouts import save_release
from tests.fixtures.traced_rounds import trace

CPU = [torch.device("cpu")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return functools.cache(lambda name: save_release(tmp_path_factory.mktemp("release"), name))


def bytes_held(target):
    held = (value for module in target.modules() for value in vars(module).values())
    return sum(one.nbytes for one in (*target.parameters(), *(v for v in held if isinstance(v, Quantized))))


@pytest.mark.parametrize("name", ["block FP8", "INT4", "NVFP4", "MXFP4"])
def test_a_loaded_target_takes_its_stored_size_as_the_room_checks_expect(name, tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "n_routed_experts": 16, "moe_intermediate_size": 256}
    stored = write_target(tmp_path / "target", SMALL | sizes | FORMATS[name])
    kept, dequantized = (
        load_target(ModelWeights(str(tmp_path / "target")), "bfloat16", CPU, dequantize)
        for dequantize in (False, True)
    )
    assert stored * 0.98 < bytes_held(kept) < stored * 1.15 and bytes_held(dequantized) > stored * 1.7
    size = TargetSize.of(kept.config)
    uncounted = 0.011 if name == "NVFP4" else 0.002  # a factor for each row, which here is short
    assert size.loaded_bytes(torch.bfloat16) == pytest.approx(bytes_held(kept), rel=uncounted)
    assert size.loaded_bytes(torch.bfloat16, dequantize=True) == bytes_held(dequantized)


@pytest.mark.parametrize("recipe", ["deepseek-v3", "deepseek-v3.2", "kimi-k2", "kimi-k2.5", "glm-5"])
def test_real_targets_decode_in_little_more_than_their_stored_size(recipe):
    config = parse_target_config(REAL[recipe][0], recipe)
    size = TargetSize.of(config)
    assert size.stored_bytes <= size.loaded_bytes(torch.bfloat16) < 1.01 * size.stored_bytes
    assert decoding_obstacle(config, torch.bfloat16, [Machine(size.stored_bytes * 1.15 / 8, 0)] * 8) is None
    assert "weights take" in decoding_obstacle(config, torch.bfloat16, [Machine(size.stored_bytes, 0)])


@pytest.mark.parametrize(
    ("name", "recorder"),
    [
        ("deepseek-v3.2", None),
        ("kimi-k2.5", trace),
        ("kimi-k2", trace),
        ("kimi-k2.6-nvfp4", trace),
        ("glm-5-mxfp4", None),
    ],
)
def test_decoding_from_stored_weights_equals_transformers_on_the_widened_ones(release, name, recorder):
    folder, oracle = release(name)
    target, prompt = load_target(ModelWeights(str(folder)), devices=CPU), torch.arange(20, 50)[None]
    assert isinstance(target.layers[3].mlp.experts.down_proj, Quantized)
    rounds = CudaGraphRounds(PlainDecoder(target, DecoderSettings(1, 64)), recorder)
    (reply,) = generate_all(rounds.decoder, [Request(prompt[0].tolist(), 6)], rounds)
    assert reply.tokens == oracle.generate(prompt, max_new_tokens=6, do_sample=False)[0, 30:].tolist()
    assert rounds.recorder is recorder


@torch.no_grad()
def test_experts_whose_scales_differ_in_type_are_widened_and_not_rounded(release, tmp_path):
    folder = shutil.copytree(release("kimi-k2")[0], tmp_path / "target")
    tensors = load_file(folder / "model-0.safetensors")
    name = "model.layers.3.mlp.experts.0.down_proj.weight_scale_inv"
    save_file(tensors | {name: tensors[name].bfloat16()}, folder / "model-0.safetensors")
    kept, dequantized = (
        load_target(ModelWeights(str(folder)), devices=CPU, dequantize=dequantize)
        for dequantize in (False, True)
    )
    tokens, scope = torch.arange(40)[None], PackedScope.of([40], kept.rope)
    torch.testing.assert_close(kept(tokens, scope).final, dequantized(tokens, scope).final)


def test_weights_are_widened_once_only_if_the_fused_kernels_are_off_and_there_is_room():
    config = parse_target_config(REAL["deepseek-v3"][0], "v3")
    large, small = ([Machine(size, 0)] for size in (4e12, 1e12))
    assert not should_dequantize(config, torch.bfloat16, large)
    assert should_dequantize(config, torch.bfloat16, large, compiled=True)
    with use_kernels("torch"):
        assert should_dequantize(config, torch.bfloat16, large) and not should_dequantize(
            config, torch.bfloat16, small
        )
