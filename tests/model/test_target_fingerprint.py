"""A head knows its target: another model is named, and another quantization or dtype is not another model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_fingerprint import target_difference
from tests.fixtures.other_trainers_heads import edit_config, edit_tensors, saved_head


@pytest.fixture
def difference(tiny_target, tmp_path):
    """`difference(change, **config)` compares a head with a copy of its target whose tensors are changed."""
    saved_head(tiny_target(), tmp_path / "head")

    def compare(change=lambda name, tensor: {name: tensor}, **config):
        copy = shutil.copytree(tiny_target(), tmp_path / "copy", dirs_exist_ok=True)
        tensors = {}
        for path in copy.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                tensors |= {key: value.clone() for key, value in change(name, tensor).items()}
            path.unlink()
        (copy / "model.safetensors.index.json").unlink(missing_ok=True)
        save_file(tensors, copy / "model.safetensors")
        edit_config(copy, **config)
        return target_difference(tmp_path / "head", ModelWeights(str(copy)))

    return compare


def fine_tuned(part):
    return lambda name, tensor: {name: tensor * 1.03 if part in name else tensor}


def in_fp8(name, tensor):
    if not name.endswith("_proj.weight"):
        return {name: tensor}
    blocks = [-(-size // 128) for size in tensor.shape]
    return {name: (tensor * 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full(blocks, 1 / 64)}


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_copy_in_another_dtype_is_the_same_target(difference, dtype):
    assert difference(lambda name, tensor: {name: tensor.to(dtype)}) is None


@pytest.mark.parametrize("part", ["lm_head", "o_proj", "experts", "layers.3."])
def test_other_weights_behind_the_same_embedding_are_named(difference, tmp_path, capsys, part):
    found = difference(fine_tuned(part))
    assert found.is_other_model and part in found.what
    load_head(tmp_path / "head", ModelWeights(str(tmp_path / "copy")))
    assert "not the target that the head was trained for" in " ".join(capsys.readouterr().err.split())


def test_another_quantization_is_told_from_another_model_in_it(difference):
    found = difference(in_fp8, quantization_config=FP8)
    assert (found.what, found.is_other_model) == ("another quantization", False)

    def other_model(name, tensor):
        return in_fp8(name, fine_tuned("lm_head")(name, tensor)[name])

    assert difference(other_model, quantization_config=FP8).is_other_model


def test_another_config_is_named_and_a_head_without_a_record_is_not_judged(difference, tmp_path):
    assert "config" in difference(rms_norm_eps=1e-3).what
    edit_tensors(tmp_path / "head")  # as another program writes it
    assert difference(fine_tuned("lm_head")) is None
