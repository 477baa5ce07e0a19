"""`plan`, and the shipped recipes against their models' real dimensions."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from benchmarks.real_configs import BLOCK_HEADS, OTHER_KINDS, REAL, SHIPPED, config_folder, offline_recipe
from eagle3_mla.cli.main import app
from eagle3_mla.cli.pipeline import plan as planning
from eagle3_mla.cli.pipeline.stages import run_to_features, run_to_head
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import kernels_take
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.target.model import Target
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.train.plan.advice import Advice
from eagle3_mla.train.plan.hours import Hours
from eagle3_mla.train.plan.measured_speeds import HOST_COSTS, store_host, store_speed
from eagle3_mla.train.plan.report import report
from eagle3_mla.train.plan.shortfalls import shortfalls
from tests.fixtures.plans import plan_of
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.stages import prepare

pytestmark = pytest.mark.integration

META = torch.device("meta")
QUICK_ADVICE = ("kimi-k2.5", "deepseek-v3-mtp", "moonlight")


def problems(plan):
    return [found.resource for found in shortfalls(plan)]


def real_plan(name, tmp_path, *overrides):
    return plan_of(offline_recipe(name, tmp_path, *overrides), tmp_path)


def printed(capsys, tmp_path, name, *arguments):
    folder = config_folder(tmp_path / "target", name)
    app(
        ["plan", name, f"target.model={folder}", f"output_dir={tmp_path / 'run'}", *arguments],
        standalone_mode=False,
    )
    return capsys.readouterr().out


def test_every_shipped_recipe_has_its_targets_config_here():
    names = {path.stem for path in shipped_folder().glob("*.yaml")}
    assert names == set(SHIPPED)


@pytest.mark.parametrize("name", REAL)
def test_a_recipe_gives_a_servable_head_and_fits_one_gpu(tmp_path, name):
    plan = real_plan(name, tmp_path)
    config, head = plan.weights.config, plan.head
    with META:
        target = Target(config, [(META, config.layers)])
        model = build_head(head, target.embedding)
    assert sum(weight.numel() for weight in target.parameters()) == plan.size.parameters
    assert plan.size.parameters / 1e9 == pytest.approx(REAL[name][1], rel=0.03)
    assert model.fc.weight.shape == (config.hidden_size, 3 * config.hidden_size)
    assert kernels_take(head.attention) and head.attention.q_lora_rank
    assert head.aux_layers == (2, config.layers // 2, config.layers - 3)
    assert plan.recipe.data.max_length <= config.max_positions
    assert plan.recipe.capture.implausible == "stop"
    assert problems(plan) == []


@pytest.mark.parametrize("name", BLOCK_HEADS)
def test_a_block_head_of_the_published_size_fits_one_gpu(tmp_path, name):
    plan = real_plan(name, tmp_path)
    assert plan.head.aux_layers == ((3, 24, 48, 72, 90) if name == "kimi-k3" else (2, 15, 30, 45, 58))
    assert problems(plan) == []
    # Kimi-K2.5 has the width, vocabulary and MLA sizes of the head that is published for Kimi-K3.
    assert not name.startswith("kimi") or "dflash" in name or plan.training.trained == 2_387_907_841


@pytest.mark.parametrize("name", OTHER_KINDS)
def test_a_head_with_experts_fits_one_gpu_only_while_they_are_frozen(tmp_path, name):
    plan = real_plan(name, tmp_path)
    assert plan.size.parameters / 1e9 == pytest.approx(OTHER_KINDS[name][1], rel=0.01)
    assert plan.training.experts == 256 * 3 * 2048 * 7168
    assert plan.head.aux_layers == (61,) and problems(plan) == []
    thawed = offline_recipe(name, tmp_path, "draft.freeze_experts=false")
    assert planning.plan(thawed, gpu_memory=80).overrides == ["draft.freeze_experts=true"]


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
    assert plan.backend == "streamed" and plan.stream_tokens > 2.3e6
    products = 1e9 * 2 * 30.5e9 / 700e12 / 3600  # of the weights that a token meets
    assert 1.2 * products < Hours(plan).capture.computing < 1.4 * products


def test_streaming_hides_the_disk_behind_the_work_and_a_resident_target_does_not(tmp_path):
    def plan_at(name, disk_speed, *overrides):
        plan = real_plan(name, tmp_path, "capture.mode=stored", "capture.passes=1", *overrides)
        plan.hardware = replace(plan.hardware, disk_speed=disk_speed, flops=400e12)
        return plan

    fast, slow = plan_at("kimi-k2.5", 3e9), plan_at("kimi-k2.5", 1e9)
    per_token = 2 * (30.5e9 + 61 * 64 * (192 + 128) * 500)  # the active weights, and attention
    assert Hours(fast).capture.computing == pytest.approx(1e9 * per_token / 400e12 / 3600, rel=0.005)
    writing = fast.feature_bytes / 3e9 / 3600
    assert 0.02 * writing < Hours(fast).capture.total - Hours(fast).capture.computing < 0.5 * writing
    assert Hours(slow).capture.total == pytest.approx(
        (slow.weight_bytes_read + slow.feature_bytes) / 1e9 / 3600
    )
    lite = plan_at("deepseek-v2-lite", 1e9)
    disk = (lite.weight_bytes_read + lite.feature_bytes) / 1e9 / 3600
    assert Hours(lite).capture.total == pytest.approx(Hours(lite).capture.computing + disk)


def test_rates_depend_on_the_target_the_kernels_and_the_type(tmp_path):
    def rates(name, *overrides):
        plan = real_plan(name, tmp_path, *overrides)
        return np.array([Hours(plan).capture_rate.flops, Hours(plan).training_rate.flops])

    kimi = rates("kimi-k2.5")
    assert all(kimi > 1.2 * rates("kimi-k2.5", "kernels=torch")) and all(kimi > rates("deepseek-v2-lite"))
    assert all(rates("kimi-k2.5", "target.dtype=float32", "train.dtype=float32") < 50e12)


def test_two_gpus_train_in_little_more_than_half_the_time(tmp_path):
    one, two = real_plan("kimi-k2.5", tmp_path), real_plan("kimi-k2.5", tmp_path)
    two.hardware = replace(two.hardware, ranks=2)
    assert 0.5 < Hours(two).training.total / Hours(one).training.total < 0.56


def test_a_node_has_one_disk_and_reads_the_weights_once_for_all_its_gpus(tmp_path):
    def hours(disk_speed, hardware, host_memory):
        recipe = offline_recipe("kimi-k3", tmp_path)
        given = {"hardware": hardware, "host_memory": host_memory, "disk_speed": disk_speed}
        return planning.plan(recipe, tokens=5e8, **given)

    small = hours(1, "8xH100", 800)
    windows = 5e8 / small.window_tokens
    by_hand = windows * (1.555e12 - small.kept_weight_bytes) / 1e9 / 3600
    assert by_hand < small.capture_hours < 1.1 * by_hand
    assert hours(1, "16xH100", 1600).capture_hours == pytest.approx(small.capture_hours / 2, rel=0.05)


def test_a_slow_host_makes_the_gpu_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path / "cache"))
    plan = real_plan("kimi-k2.5", tmp_path, "capture.mode=rolling")
    plan.hardware = replace(plan.hardware, is_here=True, cores=4, disk_speed=1e12)
    assert Hours(plan).training.total < 15
    store_host(replace(HOST_COSTS, feed=4e-9))
    fed = 2 * 1e9 * 7168 * 2 * (3 + 0.7)
    assert Hours(plan).training.total == pytest.approx(fed * 4e-9 / 4 / 3600, rel=0.02)
    assert "training waits for the CPUs" in " ".join(report(plan, Advice({}, {})))


def test_hardware_names_the_count_the_memory_and_the_rates(capsys, tmp_path):
    def training_hours(hardware):
        return planning.plan(
            offline_recipe("kimi-k2.5", tmp_path), tokens=1e9, hardware=hardware
        ).training_hours

    assert training_hours("A100") / training_hours("H100") == pytest.approx(989 / 312, rel=0.1)
    assert "8 x B200 with 180.0 GB" in printed(capsys, tmp_path, "kimi-k2.5", "--hardware", "8 x b200")
    for given, message in (
        ({"hardware": "8xH100", "gpus": 4}, "number once"),
        ({"hardware": "TPU"}, "one of"),
    ):
        with pytest.raises(UserError, match=message):
            planning.plan(offline_recipe("kimi-k2.5", tmp_path), **given)


def test_a_measured_speed_replaces_the_model_for_its_gpu_stage_and_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path / "cache"))
    plan = real_plan("kimi-k2.5", tmp_path)
    capture, training = Hours(plan).capture_rate, Hours(plan).training_rate
    store_speed("A100", "training", True, 0.4)
    store_speed("A100", "capture", False, 0.3)
    assert Hours(plan).training_rate == training and "cost model" in training.source
    plan.hardware = replace(plan.hardware, name="A100")
    assert Hours(plan).training_rate.flops == pytest.approx(0.4 * training.flops)
    assert "gpu-check" in Hours(plan).training_rate.source and Hours(plan).capture_rate == capture

    manifest = tmp_path / "cache" / "speeds" / "manifest.json"
    manifest.write_text(manifest.read_text().replace("0.4", "0"))
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        list(report(plan, Advice({}, {})))


@pytest.mark.parametrize(
    "settings", [{}, {"capture.fp8_aux": True, "train.optimizer": "adamw", "draft.output_head": "trained"}]
)
def test_the_disk_figure_is_within_5_percent_of_a_run(tiny_target, tmp_path, settings):
    given = {"data.path": write_conversations(tmp_path / "data.jsonl", 80), "capture.shard_tokens": 2000}
    given |= {"train.steps": 2, "train.batch_labels": 200, "train.dtype": "float32", **settings}
    recipe = small_recipe(tiny_target(), tmp_path / "run", given)
    plan = plan_of(recipe, tmp_path / "scratch")
    features, disk = plan.feature_bytes, plan.disk_bytes  # now: a plan prices only what the store lacks
    assert not recipe.output_dir.exists()
    run_to_head(recipe)

    def size(*folders):
        return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())

    assert features == pytest.approx(size(recipe.features_dir), rel=0.02)
    folders = (recipe.tokens_dir, recipe.features_dir, recipe.checkpoints_dir, recipe.head_dir)
    assert disk == pytest.approx(size(*folders), rel=0.05)


def test_only_what_the_store_lacks_is_priced(tiny_target, tmp_path):
    def recipe(rows, **more):
        given = {"data.path": write_conversations(tmp_path / f"{rows}.jsonl", rows), **more}
        return small_recipe(
            tiny_target(), tmp_path / f"run-{rows}", {"capture.dir": tmp_path / "store", **given}
        )

    first, both = (planning.plan(recipe(rows), gpu_memory=80) for rows in (10, 20))
    run_to_features(recipe(10))
    again, second = (planning.plan(recipe(rows), gpu_memory=80) for rows in (10, 20))
    assert (again.feature_bytes, again.capture_hours) == (0, 0) and "100% of the tokens need no" in again.text
    assert second.feature_bytes == pytest.approx(both.feature_bytes - first.feature_bytes, rel=0.05)


def test_advice_for_prepared_data_holds_when_it_is_prepared_again(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr("eagle3_mla.train.plan.data_size.QUICK_BYTES", 0)
    given = {"data.path": write_conversations(tmp_path / "rows.jsonl", 300), "data.held_out": 0.5}
    given |= {"train.eval_samples": 4, "train.batch_labels": 100}
    recipe = small_recipe(tiny_target(), tmp_path / "run", given)
    prepare(recipe)
    whole = planning.plan(recipe, gpu_memory=80)
    hardware = {"gpu_memory": 80, "free_disk": (whole.disk_bytes - 0.8 * whole.feature_bytes) / 1e9}
    advice = dict(typed.split("=") for typed in planning.plan(recipe, **hardware).overrides)
    prepare(followed := recipe.changed(advice))
    assert "data.held_out" in advice and planning.plan(followed, **hardware).fits


def test_plan_says_first_that_kimi_cannot_decode_and_writes_nothing(capsys, tmp_path):
    text = printed(capsys, tmp_path, "kimi-k2.5", "--gpu-memory", "80", "--tokens", "2e8")
    assert text.startswith("This target cannot decode")
    assert re.search(r"200M tokens.*capture [67]\.\d hours.*cost model of the H100.*It fits", text, re.DOTALL)
    assert not (tmp_path / "run").exists()
    text = printed(capsys, tmp_path, "kimi-k2.5", "--gpu-memory", "80", "--tokens", "2e8", "--tflops", "400")
    assert re.search(
        r"capture 8\.[6-9] hours.*training at 400 TFLOP/s in bfloat16, as given", text, re.DOTALL
    )


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("kimi-k2.5", "--gpu-memory 80 capture.backend=resident", "capture.backend=streamed$"),
        (
            "kimi-k2.5",
            "--gpu-memory 80 --free-disk 2000 capture.mode=stored capture.passes=1",
            "mode=rolling",
        ),
        ("kimi-k2.5", "--gpu-memory 24", "train.pack_rows"),
        ("kimi-k2.5", "--gpu-memory 8", "--gpu-memory"),
        ("kimi-k2.5", "--gpu-memory 80 capture.mode=rolling capture.disk_gb=20", "capture.disk_gb"),
        ("kimi-k2.5", "--gpu-memory 80 data.regenerate.backend=local", "backend=server data.regenerate.url"),
        ("moonlight", "--gpu-memory 48 capture.backend=resident", "backend=streamed"),
    ],
)
def test_what_does_not_fit_comes_with_what_to_type(capsys, tmp_path, name, arguments, advice):
    text = printed(capsys, tmp_path, name, *arguments.split())
    (typed,) = re.findall("It fits with: (.*)", text)
    assert "Does not fit: " in text and re.search(advice, typed)
    assert "It fits." in printed(capsys, tmp_path, name, *arguments.split(), *shlex.split(typed))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK_ADVICE else pytest.mark.slow) for name in SHIPPED]
)
def test_the_advice_followed_to_the_letter_makes_every_shipped_recipe_fit(tmp_path, name):
    advised = 0
    for hardware in (
        {"gpu_memory": 24, "host_memory": 48, "free_disk": 900},
        {"gpu_memory": 80, "host_memory": 256, "free_disk": 100, "gpus": 2},
        {"gpu_memory": 3, "host_memory": 8, "free_disk": 20},
    ):
        first = planning.plan(offline_recipe(name, tmp_path), tokens=1e9, **hardware)
        more = {option[2:].replace("-", "_"): size for option, size in first.hardware.items()}
        second = planning.plan(
            offline_recipe(name, tmp_path, *first.overrides), tokens=1e9, **hardware | more
        )
        assert second.fits and not second.overrides, (hardware, first.text, second.text)
        advised += not first.fits
    assert advised


def test_regeneration_is_priced_by_the_weights_that_each_step_reads(tmp_path):
    def hours(name, *overrides):
        recipe = offline_recipe(name, tmp_path, *overrides)
        return planning.plan(recipe, tokens=1e9, gpu_memory=80).regeneration_hours

    server = "data.regenerate.url=http://127.0.0.1:1"
    assert hours("kimi-k2.5") is None
    # One request reads 8 experts of 384 in 60 layers, at 4.5 bits, and 10.5B other weights at 16.
    step = (60 * 8 * 3 * 7168 * 2048 * 4.5 / 8 + 10.5e9 * 2) / 2.6e12
    # It takes 16 H100s, each of which also launches 30 operations and makes 2 exchanges in each layer.
    step += 16 * 61 * (30 * 3.1e-6 + 2 * 10e-6)
    alone = hours("kimi-k2.5", server, "data.regenerate.concurrency=1")
    assert alone == pytest.approx(0.7e9 * step / 3600, rel=0.05)
    assert hours("kimi-k2.5", server, "data.regenerate.concurrency=512") < alone / 10
    assert hours("deepseek-v2-lite", "data.regenerate.backend=local") > hours("deepseek-v2-lite", server)


@pytest.mark.parametrize(
    ("arguments", "warns"), [("--tokens 2e4", True), ("--tokens 1e6", False), ("train.steps=2", False)]
)
def test_a_job_of_very_few_steps_is_told_to_lower_its_batch_size(capsys, tmp_path, arguments, warns):
    text = printed(capsys, tmp_path, "kimi-k2.5", "--hardware", "H100", *arguments.split())
    assert ("learns little in 2 optimizer steps. Add data, or lower train.batch_labels" in text) == warns
    assert ("learns little" in text) == warns


def test_the_json_file_holds_what_is_printed(capsys, tmp_path):
    options = ["--gpu-memory", "24", "--json", str(tmp_path / "plan.json")]
    text = printed(capsys, tmp_path, "kimi-k2.5", *options, "data.regenerate.url=http://127.0.0.1:1")
    found = json.loads((tmp_path / "plan.json").read_text())
    assert not found["fits"] and f"It fits with: {' '.join(found['overrides'])}" in text
    assert f"regeneration: at least {found['regeneration_hours'] / 16:,.0f} hours on a server of 16" in text
    assert f"capture {found['capture_hours']:.0f} hours" in text and found["tokens"] == 1e9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("capture.mode=rolling", "needs disk_gb"),
        ("capture.passes=2", "passes only with mode=rolling"),
        ("capture.backend=vllm", "needs a url"),
        ("capture.url=http://127.0.0.1:1", "backend=vllm or backend=sglang"),
        ("target.index_topk_pattern=SF", "index_topk_pattern"),
    ],
)
def test_capture_settings_that_contradict_are_refused(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("quickstart", override.split())


def test_the_plan_names_the_disk_that_the_weights_are_read_from(tmp_path):
    recipe = offline_recipe("kimi-k2.5", tmp_path)
    assert (
        f" TB from {recipe.target.model}, features" in planning.plan(recipe, tokens=5e8, gpu_memory=80).text
    )
