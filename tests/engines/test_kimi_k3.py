"""Kimi-K3's states, masks and 4-bit weights against other people's code: NeMo, ModelOpt and Quark."""

import os
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.model.storage.quantization import StoredWeight
from eagle3_mla.model.storage.quantization_config import parse_quantization
from tests.fixtures.kimi_k3 import LAYERS, TEXT_CONFIG, save_k3, save_tokenizer
from tests.fixtures.program_masks import assert_masks_follow_the_program, encoder_in
from tests.fixtures.release_layouts import MODELOPT, QUARK
from tests.fixtures.small_recipes import capture_small, random_tokens

pytestmark = pytest.mark.engines
AUX = tuple(range(1, LAYERS))


@pytest.fixture(scope="module", autouse=True)
def peers():
    if not (folder := os.environ.get("PEERS")):
        pytest.skip("PEERS is not set; `make test-engines` sets it")
    sys.path.append(folder)
    yield Path(folder)
    sys.path.remove(folder)


@pytest.fixture(scope="module")
def nemo(tmp_path_factory):
    """NeMo's model, with the published files read by its own loader.

    Three Triton kernels of flash-linear-attention are replaced by that library's recurrence and by PyTorch.
    """
    from fla.ops.kda.naive import naive_recurrent_kda
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.kimi_k3 import model as k3

    def delta_rule(q, k, v, g, beta, **_):
        return naive_recurrent_kda(F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, g, beta)

    def convolve(self, x, **_):
        return F.silu(torch.nn.Conv1d.forward(self, x.mT)[..., : x.shape[1]]).mT, None

    folder = tmp_path_factory.mktemp("k3") / "target"
    save_k3(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(k3, "chunk_kda", delta_rule)
        patch.setattr(k3.ShortConvolution, "forward", convolve)
        patch.setattr(
            k3.FusedRMSNormGated,
            "forward",
            lambda self, x, g: F.rms_norm(x, x.shape[-1:], self.weight, self.eps) * g.sigmoid(),
        )
        settings = {key: value for key, value in TEXT_CONFIG.items() if key != "model_type"}
        config = k3.KimiK3TextConfig(**settings, torch_dtype="float32", kda_use_fused_gate=False)
        backend = BackendConfig(
            attn="eager", linear="torch", rms_norm="torch", experts="torch", dispatcher="torch"
        )
        model = k3.KimiK3ForCausalLM(config, backend=backend).float().eval()
        stored = {
            name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()
        }
        model.load_state_dict(model.state_dict_adapter.from_hf(stored))
        yield folder, model


@pytest.mark.parametrize("backend", ["resident", "streamed"])
@pytest.mark.parametrize("state", ["mixture", "block_sum"])
@torch.no_grad()
def test_captured_states_are_nemos(nemo, tmp_path, backend, state):
    folder, model = nemo
    # NeMo gives the latent norms 1e-6, as the published code does.
    settings = {"capture.backend": backend, "target.aux_state": state, "target.latent_norm_eps": 1e-6}
    store = capture_small(folder, tmp_path, settings, random_tokens(tmp_path, (9, 70, 19, 33)), AUX)
    layers, seen = [model.model.layers[str(layer)] for layer in AUX], []
    readers = [layer.input_layernorm for layer in layers] if state == "mixture" else layers
    hooks = [
        reader.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])) for reader in readers
    ]
    for item in (store[split][index] for split in SPLITS for index in range(len(store[split]))):
        seen.clear()
        final = model.model(torch.from_numpy(item.sample.tokens).long()[None])[0, item.sample.label_positions]
        torch.testing.assert_close((item.aux, item.final), (torch.cat(seen, 1), final), atol=5e-4, rtol=1e-4)
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("thinking", [True, False])
def test_masks_follow_nemos_copy_of_the_chat_program(peers, tmp_path, thinking):
    module = tmp_path / "source" / "from_nemo.py"
    module.parent.mkdir()
    module.write_text(
        "from nemo_automodel.components.models.kimi_k3.tokenization import TikTokenTokenizer as Theirs\n"
        "class Published(Theirs):\n"
        "    def __init__(self, *files, **options):\n"
        "        super().__init__(*files, **{**options, 'chat_template': None})\n"  # NeMo adds a dummy
    )
    settings = {"data.template_options.thinking": thinking}
    encoder = encoder_in(tmp_path, settings, lambda folder: save_tokenizer(folder, module, "Published"))
    assert_masks_follow_the_program(encoder, thinking)


def test_nvfp4_from_modelopt_is_widened_as_modelopt_does():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    weight = torch.randn(24, 96, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 97)
    packed, scales, whole = NVFP4QTensor.quantize(weight, 16)
    expected = packed.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    stored = StoredWeight(packed._quantized_data, scales, parse_quantization(MODELOPT), whole)
    assert stored.fits(weight.shape)
    torch.testing.assert_close(stored.write_to(torch.empty_like(weight)), expected, atol=0, rtol=3e-7)


@pytest.mark.parametrize("algorithm", ["FP8_PB_WO", "MXFP8"])
def test_fp8_in_modelopts_mixed_releases_is_dequantized_as_modelopt_does(algorithm):
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor

    weight = torch.randn(200, 256, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 257)
    if algorithm == "MXFP8":
        packed, scales = MXFP8QTensor.quantize(weight)
        expected = packed.dequantize(torch.float32, scale=scales)
    else:
        blocks = {-2: 128, -1: 128}
        packed, scales = FP8QTensor.quantize(weight, block_sizes=blocks)
        expected = packed.dequantize(torch.float32, scale=scales, block_sizes=blocks)
        scales = scales[:, None, :, None]  # as it is exported
    listed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.proj": {"quant_algo": algorithm}}}
    quantization = parse_quantization(convert_hf_quant_config_format({"quantization": listed})).of(
        "model.proj"
    )
    stored = StoredWeight(packed._quantized_data, quantization.as_grid(scales, len(weight)), quantization)
    assert stored.fits(weight.shape)
    assert torch.equal(stored.write_to(torch.empty_like(weight)), expected)


def test_mxfp4_from_quark_is_unpacked_as_quark_does(peers, monkeypatch):
    for name in ("quark.torch", "quark.torch.quantization"):  # whose own imports need ONNX and much else
        monkeypatch.setitem(sys.modules, name, package := types.ModuleType(name))
        package.__path__ = [str(peers.joinpath(*name.split(".")))]
    from quark.torch.utils.pack import Pack_fp4

    pairs = torch.arange(256, dtype=torch.uint8).view(8, 32)
    stored = StoredWeight(pairs, torch.full((8, 2), 127, dtype=torch.uint8), parse_quantization(QUARK))
    assert torch.equal(stored.write_to(torch.empty(8, 64)), Pack_fp4(None, "fp4").unpack(pairs, True))
