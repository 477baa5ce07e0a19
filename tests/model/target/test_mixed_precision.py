"""Releases that give each module its own weight format."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_targets import load_oracle, save_tiny_target
from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.choice.operation import TRITON
from eagle3_mla.model.kernels.dequantization import DEQUANTIZATION, Quantized, storage_of
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.layers.experts import QuantizedExperts
from eagle3_mla.model.layers.linear import QuantizedLinear
from eagle3_mla.model.storage.quantization_config import parse_quantization
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.tensor_check import check_tensors
from eagle3_mla.recipe import load_recipe
from tests.fixtures.kernel_comparison import DEVICE, assert_agrees
from tests.fixtures.kimi_k3 import TEXT_CONFIG, save_k3
from tests.fixtures.release_layouts import (
    FP8_ATTENTION_GROUP,
    INT4,
    MODELOPT,
    MXFP4,
    NVFP4,
    fp4_groups,
    fp8_blocks,
    int4_groups,
)
from tests.fixtures.small_recipes import assert_states_are_the_oracles, capture_small, random_tokens
from tests.references.dense_k3 import k3_states

CPU = [torch.device("cpu")]
# A dense block of several 128 x 128 blocks, the last one partial, and whole groups of 32 elsewhere.
SIZES = {"num_hidden_layers": 6, "intermediate_size": 288, "moe_intermediate_size": 32, "v_head_dim": 16}


def fp8(weight, block, arrange, suffix="_scale"):
    stored, meant = fp8_blocks(weight, block)
    return {"": stored[""], suffix: arrange(stored["_scale_inv"]).contiguous()}, meant


def mxfp8(weight):
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil()
    values = (groups / exponents.exp2()).to(torch.float8_e4m3fn)
    stored = {"": values.flatten(1), "_scale": (exponents[..., 0] + 127).byte()}
    return stored, (values.float() * exponents.exp2()).flatten(1)


def compressed_mxfp8(weight):
    """Packed and unpacked by compressed-tensors itself."""
    from compressed_tensors.compressors.mxfp8.base import MXFP8QuantizationCompressor as Compressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme("MXFP8", ["Linear"])
    scales = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 448).log2().ceil().exp2()
    packed = Compressor.compress({"weight": weight, "weight_scale": scales}, scheme)
    stored = {name.removeprefix("weight"): tensor for name, tensor in packed.items()}
    return stored, Compressor.decompress(packed, scheme)["weight"].float()


QUANTIZERS = {
    "NVFP4": lambda weight: fp4_groups(weight, MODELOPT),
    "FP8_PB_WO": lambda weight: fp8(weight, (128, 128), lambda scales: scales[:, None, :, None]),
    "FP8_BLOCK_SCALES": lambda weight: fp8(weight, (128, 128), torch.clone, "_scale_inv"),
    "FP8": lambda weight: fp8(weight, weight.shape, torch.squeeze),
    "FP8_PER_CHANNEL_PER_TOKEN": lambda weight: fp8(weight, (1, weight.shape[1]), torch.squeeze),
    "MXFP8": mxfp8,
    "float-quantized": lambda weight: fp8(weight, (10, 12), torch.clone),
    "mxfp8-quantized": compressed_mxfp8,
    "pack-quantized": lambda weight: int4_groups(weight, 8),
    "nvfp4-pack-quantized": lambda weight: fp4_groups(weight, NVFP4),
    "mxfp4-pack-quantized": lambda weight: fp4_groups(weight, MXFP4),
}
# Each release's formats, by a pattern of the modules' names. The first match counts.
RULES = {
    "modelopt": {
        r"\.1\.mlp\.experts": "FP8_BLOCK_SCALES",
        r"\.2\.mlp\.experts": None,
        r"\.3\.mlp\.experts": "MXFP8",
        r"\.experts": "NVFP4",
        r"o_proj|\.0\.mlp\.gate_proj": "FP8_PER_CHANNEL_PER_TOKEN",
        r"q_a_proj|shared_experts": "MXFP8",
        r"kv_a_proj": "FP8",
        r"_proj": "FP8_PB_WO",
    },
    "modelopt-fp8": {r"self_attn": None, r"_proj": "FP8"},
    "compressed-tensors": {
        r"q_a_proj|shared_experts": None,
        r"\.4\.self_attn\.o_proj": "mxfp4-pack-quantized",
        r"\.3\.self_attn\.o_proj": "mxfp8-quantized",
        r"self_attn.*_proj": "float-quantized",
        r"\.[15]\.mlp\.experts.*down_proj|\.2\.mlp\.experts.*up_proj": "pack-quantized",
        r"_proj": "nvfp4-pack-quantized",
    },
    "llama": {r"\.1\.self_attn\.k_proj": "FP8", r"self_attn": "FP8_PB_WO", r"_proj": "NVFP4"},
}


def group(source, *targets):
    return source["config_groups"]["group_0"] | {"targets": list(targets)}


GROUPS = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "ignore": ["lm_head", "re:.*shared_experts", *(f"model.layers.{i}.self_attn.q_a_proj" for i in range(6))],
    "config_groups": {
        "group_0": group(NVFP4, "Linear") | {"format": "nvfp4-pack-quantized"},
        "group_1": FP8_ATTENTION_GROUP,
        "group_2": group(INT4, r"re:.*\.[15]\.mlp\.experts.*down_proj", r"re:.*\.2\.mlp\.experts.*up_proj"),
        "group_3": group(MXFP4, "model.layers.4.self_attn.o_proj"),
        "group_4": {
            "targets": ["model.layers.3.self_attn.o_proj"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 32},
        },
        "cache": {"targets": ["DeepseekV3Attention"], "weights": None},
    },
}
UNIFORM = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head", "*self_attn*"]}


def modelopt_mixed(algorithms):
    """One entry stands for all of a layer's routed experts."""
    layers = {
        re.sub(r"(?<=\.experts)\..*|\.weight$", "", name): {"quant_algo": algorithm}
        for name, algorithm in algorithms.items()
    }
    return {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def save_mixed(folder, release):
    """Return the target's folder, and a transformers model of the weights that it stands for."""
    family = ("llama", {"num_hidden_layers": 6}) if release == "llama" else ("v3", SIZES)
    plain = save_tiny_target(folder / "plain", family[0], **family[1])
    target = shutil.copytree(plain, folder / "target")
    tensors, meant, formats = {}, {}, {}
    for name, weight in load_file(plain / "model.safetensors").items():
        kind = next((kind for pattern, kind in RULES[release].items() if re.search(pattern, name)), None)
        stored = {"": weight.bfloat16()}
        meant[name] = weight.bfloat16().float()
        if kind:
            formats[name] = kind
            stored, meant[name] = QUANTIZERS[kind](weight.clone())
        tensors |= {name + suffix: tensor for suffix, tensor in stored.items()}
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    save_file(tensors, target / "model.safetensors")
    fixed = {"compressed-tensors": GROUPS, "modelopt-fp8": UNIFORM}
    edit_config(target, quantization_config=fixed.get(release) or modelopt_mixed(formats))
    return target, load_oracle(plain)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return functools.cache(lambda release: save_mixed(tmp_path_factory.mktemp("mixed"), release))


@pytest.mark.parametrize("release", RULES)
@torch.no_grad()
def test_weights_that_stay_quantised_give_the_logits_of_transformers(mixed, release):
    folder, oracle = mixed(release)
    target = load_target(ModelWeights(str(folder)), devices=CPU)
    tokens = torch.randint(256, (1, 30), generator=torch.Generator().manual_seed(0))
    logits = target.lm_head(target(tokens, PackedScope.of([30], target.rope)).final)
    torch.testing.assert_close(logits, oracle(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["resident", "streamed"])
@pytest.mark.parametrize("release", ["modelopt", "compressed-tensors"])
def test_capture_gives_the_states_of_transformers(mixed, release, backend, tmp_path):
    folder, oracle = mixed(release)
    tokens = random_tokens(tmp_path, (9, 70), held_out=(14,))
    store = capture_small(folder, tmp_path, {"capture.backend": backend}, tokens)
    assert_states_are_the_oracles(store, oracle)


@pytest.mark.parametrize("release", ["modelopt", "compressed-tensors", "llama"])
def test_the_sizes_are_those_of_the_files_and_of_the_loaded_target(mixed, release):
    weights = ModelWeights(str(mixed(release)[0]))
    size = TargetSize.of(weights.config)
    tensors = load_file(mixed(release)[0] / "model.safetensors")
    for layer in range(weights.config.layers):
        stored = sum(tensor.nbytes for name, tensor in tensors.items() if f".layers.{layer}." in name)
        # The estimate leaves out scales for whole rows and for partial blocks, which weigh in at this width.
        assert size.layer_bytes(layer) == pytest.approx(stored, rel=0.06)

    target = load_target(weights, "bfloat16", CPU)
    loaded = sum(weight.nbytes for weight in target.parameters())
    for module in target.modules():
        if isinstance(module, QuantizedLinear | QuantizedExperts):
            matrices = [matrix for matrix in vars(module).values() if hasattr(matrix, "scales")]
            loaded += sum(matrix.values.nbytes + matrix.scales.nbytes for matrix in matrices)
    assert size.loaded_bytes(torch.bfloat16) == pytest.approx(loaded, rel=0.04)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "module", ["mlp.gate_proj", "mlp.up_proj", "self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"]
)
def test_the_fused_kernel_reads_each_of_modelopts_layouts_and_passes_its_trial(mixed, module):
    pytest.importorskip("triton")
    folder, oracle = mixed("modelopt")
    name = f"model.layers.0.{module}.weight"
    meant = oracle.get_parameter(name).to(DEVICE)
    stored = ModelWeights(str(folder)).weight(name, meant.shape).to(DEVICE)
    parts = stored.values, stored.scales, stored.quantization.block
    assert torch.equal(DEQUANTIZATION.version(TRITON)(*parts, torch.empty_like(meant)), meant)
    columns = meant.shape[1]
    assert_agrees(
        DEQUANTIZATION, torch.float32, 8, stored=storage_of(Quantized(*parts, columns)), columns=columns
    )


def test_a_budget_has_room_for_the_largest_expert(mixed):
    size = TargetSize.of(ModelWeights(str(mixed("modelopt")[0])).config)
    assert size.expert_bytes == 2 * size.expert  # layer 2 has its experts in 16 bits
    assert size.expert_bytes_in(4) == 4.5 / 8 * size.expert
    assert size.mean_expert_bytes / size.expert == pytest.approx(
        (1 + 2 + 33 / 32 + 2 * 4.5 / 8) / 5, abs=1e-3
    )


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"quant_algo": "NVFP4"}, "has no tensor .*o_proj.weight_scale_2"),
        ({"quant_algo": "FP8_PB_WO"}, r"o_proj.weight as .* config implies \[32, 64\] in FP8"),
        (None, "o_proj.weight in torch.float8_e4m3fn, but has no scales"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ.* for model.layers.3.self_attn.o_proj"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "32. for model.layers.3.self_attn.o_proj"),
        ({"quant_algo": "NVFP4", "weight_scale_encoding": "csf"}, "weight_scale_encoding"),
    ],
)
def test_a_module_that_would_be_misread_is_refused(mixed, tmp_path, entry, words):
    folder = shutil.copytree(mixed("modelopt")[0], tmp_path / "copy")
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    del quantization["quantized_layers"]["model.layers.3.self_attn.o_proj"]
    if entry:
        quantization["quantized_layers"]["model.layers.3.self_attn.o_proj"] = entry
    edit_config(folder, quantization_config=quantization)
    with pytest.raises(UserError, match=words):
        load_target(ModelWeights(str(folder)), devices=CPU)


@pytest.mark.parametrize("own", [None, {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}])
def test_the_list_of_formats_may_stand_beside_the_config(mixed, tmp_path, own):
    folder = shutil.copytree(mixed("modelopt")[0], tmp_path / "copy")
    quantization = json.loads((folder / "config.json").read_text())["quantization_config"]
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    edit_config(folder, quantization_config=own)
    assert ModelWeights(str(folder)).config == ModelWeights(str(mixed("modelopt")[0])).config


@pytest.mark.parametrize("prefix", ["model.", "language_model.model.", "model.language_model."])
@pytest.mark.parametrize("listed", ["experts", "experts.0.up_proj", "experts.gate_up_proj"])
def test_any_entry_for_a_layers_experts_stands_for_them_all(prefix, listed):
    layers = {f"{prefix}layers.1.mlp.{listed}": {"quant_algo": "NVFP4"}}
    formats = parse_quantization(modelopt_mixed({}) | {"quantized_layers": layers})
    assert formats.of("model.layers.1.mlp.experts.7.down_proj").name == "NVFP4"
    assert formats.of("model.layers.11.mlp.experts.7.down_proj") is None
    assert formats.of("model.layers.1.mlp.shared_experts.down_proj") is None


def k3_algorithm(name):
    """NVIDIA's recipe for Kimi-K3: the routed experts in NVFP4, and attention's projections in block FP8."""
    if ".experts." in name:
        return "NVFP4"
    return "FP8_PB_WO" if re.search(r"\.self_attn\.\w*proj", name) else None


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    meant = save_k3(
        folder, lambda name, weight: k3_algorithm(name) and QUANTIZERS[k3_algorithm(name)](weight)
    )
    algorithms = {f"language_model.{name}": k3_algorithm(name) for name in meant if k3_algorithm(name)}
    edit_config(folder, text_config=TEXT_CONFIG, quantization_config=modelopt_mixed(algorithms))
    return folder, meant


@pytest.mark.parametrize("backend", ["resident", "streamed"])
def test_kimi_k3_in_nvfp4_and_fp8_gives_the_states_of_a_dense_reference(k3, tmp_path, backend):
    store = capture_small(k3[0], tmp_path, {"capture.backend": backend}, random_tokens(tmp_path, (19,)))
    for item in (store[split][0] for split in SPLITS):
        states, final = k3_states(k3[1], torch.from_numpy(item.sample.tokens).long())
        aux = torch.cat([states["mixture"][layer] for layer in (2, 4, 5)], 1)
        expected = aux, final[item.sample.label_positions]
        torch.testing.assert_close((item.aux, item.final), expected, atol=5e-4, rtol=1e-4)


def test_kimi_k3_in_nvfp4_and_fp8_passes_the_tensor_check_without_a_word(k3, capsys):
    check_tensors(ModelWeights(str(k3[0])))
    assert not capsys.readouterr().err


def test_the_real_kimi_k3_in_nvfp4_and_fp8_is_planned_for_one_gpu(shared, tmp_path):
    config = json.loads((shared / "data/target_configs/moonshotai--Kimi-K3/config.json").read_text())
    del config["text_config"]["quantization_config"]
    projections = ("q", "k", "v", "g", "o", "b", "f_a", "f_b", "q_a", "q_b", "kv_b")
    modules = [*(f"self_attn.{name}_proj" for name in projections), "self_attn.kv_a_proj_with_mqa"]
    names = [
        f"language_model.model.layers.{layer}.{module}"
        for layer in range(93)
        for module in (*modules, "block_sparse_moe.experts.0.w1")
    ]
    config["quantization_config"] = modelopt_mixed({name: k3_algorithm(name) for name in names})
    (tmp_path / "config.json").write_text(json.dumps(config))
    size = TargetSize.of(ModelWeights(str(tmp_path), config_only=True).config)
    # NVIDIA's converter gives 36B weights for attention.
    attention = sum(counts.total() for counts in size.trunk_formats)
    assert attention == pytest.approx(36e9, rel=0.02)
    rest = size.parameters - size.routed_parameters - attention
    assert size.stored_bytes == pytest.approx(
        size.routed_parameters * 4.5 / 8 + attention + 2 * rest, rel=1e-4
    )
    recipe = load_recipe("kimi-k3", [f"target.model={tmp_path}", f"output_dir={tmp_path / 'run'}"])
    found = plan(recipe, tokens=1e8, gpu_memory=80, host_memory=256)
    assert found.fits and "in NVFP4 and FP8" in found.text
