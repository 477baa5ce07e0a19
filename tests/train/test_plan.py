"""`plan`, and the shipped recipes against their models' real dimensions."""

import json
import re

import pytest
import torch
import transformers

from eagle3_mla.cli.main import app
from eagle3_mla.cli.pipeline.stages import run_to_head
from eagle3_mla.data.capture.stage import check_capture
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import kernels_take
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.train.plan.data_size import expected_data
from eagle3_mla.train.plan.needs import Hardware, Plan
from eagle3_mla.train.plan.report import problems
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.real_configs import MISTRAL_EAGLE, OTHER_KINDS, REAL, config_folder
from tests.fixtures.small_recipes import small_recipe

META = torch.device("meta")


def plan_of(recipe, scratch, gpu_gb=80):
    hardware = Hardware.assumed(recipe, 1, gpu_gb, 256, 2000, 3, None)
    return Plan(
        recipe, check_capture(recipe, config_only=True), expected_data(recipe, None, scratch), hardware
    )


def real_plan(name, tmp_path, *overrides):
    return plan_of(load_recipe(name, [f"target.model={config_folder(tmp_path, name)}", *overrides]), tmp_path)


def printed(capsys, tmp_path, name, *arguments):
    folder = config_folder(tmp_path / "target", name)
    app(
        ["plan", name, f"target.model={folder}", f"output_dir={tmp_path / 'run'}", *arguments],
        standalone_mode=False,
    )
    return capsys.readouterr().out


def test_every_full_size_recipe_is_validated_here():
    names = {path.stem for path in shipped_folder().glob("*.yaml")}
    assert {name for name in names if not name.startswith(("quickstart", "smollm2"))} == {*REAL, *OTHER_KINDS}


@pytest.mark.parametrize("name", REAL)
def test_a_recipe_gives_a_servable_head_and_fits_one_gpu(tmp_path, name):
    plan = real_plan(name, tmp_path)
    config, head = plan.checkpoint.config, plan.head
    with META:
        target = Target(config, [(META, config.layers)])
        model = build_head(head, target.embedding)
        state = model.project(torch.empty(1, 3 * config.hidden_size))
    assert sum(weight.numel() for weight in target.parameters()) == plan.size.parameters
    assert plan.size.parameters / 1e9 == pytest.approx(REAL[name][1], rel=0.03)
    assert state.shape == (1, config.hidden_size)
    assert kernels_take(head.attention) and head.attention.q_lora_rank
    assert head.aux_layers == (2, config.layers // 2, config.layers - 3)
    assert plan.recipe.data.max_length <= config.max_positions
    assert plan.recipe.capture.implausible == "stop"
    assert problems(plan) == []


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_a_head_with_experts_fits_one_gpu_only_while_they_are_frozen(tmp_path, name):
    (tmp_path / "params.json").write_text(json.dumps(MISTRAL_EAGLE))
    start = [f"draft.init_from={tmp_path}"] * name.endswith("eagle")
    plan = real_plan(name, tmp_path / "target", *start)
    assert plan.size.parameters / 1e9 == pytest.approx(OTHER_KINDS[name][1], rel=0.01)
    assert plan.training.experts == 256 * 3 * 2048 * 7168
    assert plan.head.aux_layers == (61,) and problems(plan) == []
    (problem,) = problems(real_plan(name, tmp_path / "target", *start, "draft.freeze_experts=false"))
    assert "draft.freeze_experts=true" in problem


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3.2", "glm-4.7-flash", "glm-5"])
def test_the_runtime_has_as_many_weights_as_transformers_at_full_size(tmp_path, name):
    settings = {key: value for key, value in REAL[name][0].items() if key != "quantization_config"}
    with META:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**settings))
    assert real_plan(name, tmp_path).size.parameters == sum(t.numel() for t in model.state_dict().values())


def test_kimi_on_one_gpu_matches_arithmetic_by_hand(tmp_path):
    plan = real_plan("kimi-k2.5", tmp_path, "capture.mode=stored", "capture.passes=1")
    experts = 60 * 384 * 3 * 7168 * 2048
    assert plan.size.stored_bytes == pytest.approx(experts * (0.5 + 2 / 32) + 11.7e9 * 2, rel=0.002)
    assert plan.feature_bytes == pytest.approx(1e9 * 7168 * 2 * (3 + 0.7), rel=0.001)
    assert plan.backend == "streamed" and plan.stream_tokens > 1.2e6
    assert max(plan.capture_hours) == pytest.approx(1e9 * 2 * 32e9 / 400e12 / 3600, rel=0.1)  # 32B active


@pytest.mark.parametrize(
    "settings", [{}, {"capture.fp8_aux": True, "train.optimizer": "adamw", "draft.output_head": "trained"}]
)
def test_the_disk_figure_is_within_5_percent_of_a_run(tiny_target, tmp_path, settings):
    given = {"data.path": write_conversations(tmp_path / "data.jsonl", 40), "capture.shard_tokens": 2000}
    given |= {"train.steps": 2, "train.batch_labels": 200, "train.dtype": "float32", **settings}
    recipe = small_recipe(tiny_target(), tmp_path / "run", given)
    plan = plan_of(recipe, tmp_path / "scratch")
    assert not recipe.output_dir.exists()
    run_to_head(recipe)

    def size(*folders):
        return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())

    assert plan.feature_bytes == pytest.approx(size(recipe.features_dir), rel=0.01)
    folders = (recipe.tokens_dir, recipe.features_dir, recipe.checkpoints_dir, recipe.head_dir)
    assert plan.disk_bytes == pytest.approx(size(*folders), rel=0.05)


def test_plan_says_first_that_kimi_cannot_decode_and_writes_nothing(capsys, tmp_path):
    text = printed(capsys, tmp_path, "kimi-k2.5", "--gpu-memory", "80", "--tokens", "2e8")
    assert text.startswith("This target cannot decode")
    assert re.search(r"200M tokens.*capture (9\.\d|10) hours.*400 TFLOP/s.*It fits", text, re.DOTALL)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("kimi-k2.5", "--gpu-memory 80 capture.backend=resident", "capture.backend=streamed"),
        (
            "kimi-k2.5",
            "--gpu-memory 80 --free-disk 2000 capture.mode=stored capture.passes=1",
            "mode=rolling",
        ),
        ("kimi-k2.5", "--gpu-memory 24", "train.recompute=true"),
        ("kimi-k2.5", "--gpu-memory 80 capture.disk_gb=20", "does not hold the held-out features"),
        ("kimi-k2.5", "--gpu-memory 80 data.regenerate.backend=local", "data.regenerate.url"),
        ("moonlight", "--gpu-memory 48", "take turns"),
    ],
)
def test_what_does_not_fit_comes_with_what_to_change(capsys, tmp_path, name, arguments, advice):
    assert re.search(f"Does not fit: .*{advice}", printed(capsys, tmp_path, name, *arguments.split()))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("capture.mode=rolling", "needs disk_gb"),
        ("capture.passes=2", "passes only with mode=rolling"),
        ("capture.backend=vllm", "needs a url"),
        ("capture.url=http://127.0.0.1:1", "backend=vllm or backend=sglang"),
        ("capture.mode=online capture.backend=streamed", "use mode=rolling"),
        ("target.index_topk_pattern=SF", "index_topk_pattern"),
    ],
)
def test_capture_settings_that_contradict_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", override.split())
