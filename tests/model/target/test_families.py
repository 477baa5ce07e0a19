"""Real configs are planned as what they are, and a family that is not known is never run as another."""

import json
import shutil

import pytest

from benchmarks.real_configs import REAL
from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline.early_stages import run_to_answers
from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import load_recipe
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.small_recipes import small_recipe

SERVER = {"capture.url": "http://127.0.0.1:1"}
BACKENDS = [
    {},
    {"capture.backend": "transformers"},
    *({"capture.backend": b} | SERVER for b in ("vllm", "sglang")),
]


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: v for key, v in config.items() if v is not None}))
    return folder


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("DeepSeek-V3.1", 385, 395),
        ("DeepSeek-V3.2", 385, 395),
        ("GLM-5", 435, 445),
        ("GLM-5.2", 440, 450),
        ("Kimi-K2.5", 585, 595),
        ("Kimi-K2.6", 590, 600),
    ],
)
def test_nvidias_releases_are_planned_in_nvfp4(shared, tmp_path, name, least, most):
    """The bounds, in GB, are for 4.5 bits in the experts and 16 in most else."""
    folder = shared / "data" / "target_configs" / f"nvidia--{name}-NVFP4"
    found = plan(
        load_recipe("kimi-k2.6", [f"target.model={folder}", f"output_dir={tmp_path}"]),
        tokens=1e8,
        gpu_memory=80,
    )
    assert found.fits and "in NVFP4" in found.text
    assert least < TargetSize.of(ModelWeights(str(folder), config_only=True).config).stored_bytes / 1e9 < most


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "MIXED_PRECISION", "W4A8_AWQ"])
def test_modelopts_other_formats_are_refused_by_name(tmp_path, algorithm):
    (tmp_path / "config.json").write_text(json.dumps(REAL["deepseek-v2"][0]))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    with pytest.raises(UserError, match=f"modelopt {algorithm}"):
        plan(small_recipe(tmp_path, tmp_path / "run"), tokens=1e6)


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "DeepSeek-V4-Pro"])
def test_the_published_deepseek_v4_is_refused_by_name(shared, name):
    with pytest.raises(UserError, match="DeepSeek-V4 is no MLA model"):
        ModelWeights(str(shared / "data" / "target_configs" / f"deepseek-ai--{name}"), config_only=True)


@pytest.mark.parametrize("changes", [{"model_type": "deepseek_v4"}, {"model_type": "next", "hc_mult": 4}])
def test_a_family_with_several_streams_is_refused_by_every_command(tiny_target, tmp_path, changes):
    folder, data = (
        with_config(tiny_target(), tmp_path / "target", **changes),
        write_conversations(tmp_path / "d.jsonl"),
    )
    named = pytest.raises(UserError, match=rf"model_type {changes['model_type']}\) is not supported")
    for settings in BACKENDS:
        recipe = small_recipe(folder, tmp_path / "run", {"data.path": data} | settings)
        for stage in ("prepare", "capture", "train"):
            with named:
                api.run_stage(recipe, stage)
        with named:
            plan(recipe)
        with named:
            run_to_answers(ResolvedRun(recipe))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("backend", ["vllm", "transformers"])
def test_the_size_of_an_unknown_family_is_marked_unknown(tiny_target, tmp_path, backend):
    folder = with_config(tiny_target(), tmp_path / "target", model_type="next")
    found = plan(small_recipe(folder, tmp_path / "run", {"capture.backend": backend} | SERVER), tokens=1e6)
    assert (found.target_parameters, found.capture_hours) == (None, None)
    assert "8 layers, size unknown" in found.text and "capture unknown" in found.text
    assert "It fits." not in found.text and "capture at" not in found.text


def test_an_unknown_family_that_cannot_size_a_head_is_refused_by_name(tiny_target, tmp_path):
    folder = with_config(tiny_target(), tmp_path / "target", model_type="next", intermediate_size=None)
    with pytest.raises(UserError, match="its model_type, next, is not known here"):
        ModelWeights(str(folder))
