"""The price of a job on the user's own traffic, and the speedup that `plan` gives beside it."""

import json

import numpy as np
import pytest

from benchmarks.plan_sampling import agent_requests
from benchmarks.real_configs import offline_recipe
from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.cli.main import app
from eagle3_mla.cli.pipeline.plan import job_costs, plan
from eagle3_mla.data.capture.stage import check_capture
from eagle3_mla.errors import UserError
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.train.plan.data_size import ExpectedData
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.needs import Plan
from tests.fixtures.plans import plan_of
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.stages import prepare

pytestmark = pytest.mark.integration

SERVER = "data.regenerate.url=http://127.0.0.1:1"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "logs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in agent_requests(4, 2500, 150, 1)))
    return path


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_logs_that_are_1_percent_supervised_are_not_priced_as_chat(tmp_path, logs, has_tokenizer):
    recipe = offline_recipe("kimi-k2.6", tmp_path, f"data.path={logs}", f"output_dir={tmp_path / 'run'}")
    if has_tokenizer:
        tiny_tokenizer().save_pretrained(recipe.target.model)
    rows = [json.loads(line) for line in logs.read_text().splitlines()]
    replies = sum(len(row["response"]["choices"][0]["message"]["content"]) for row in rows)
    share = replies / (replies + sum(len(m["content"]) for row in rows for m in row["request"]["messages"]))
    found = plan(recipe, tokens=1e9, hardware="8xH100")
    assert 0.008 < share < 0.012 and found.supervised_share == pytest.approx(share, rel=0.1)
    assert found.steps == pytest.approx(2 * 1e9 * share / recipe.train.batch_labels, rel=0.1)
    assert found.tokens == pytest.approx(1e9) and found.distinct_share < 0.1
    assert found.capture_hours < 1  # chat takes 4
    assert any("4 bytes" in note for note in found.notes) != has_tokenizer


@pytest.fixture(scope="module")
def prepared(tiny_target, tmp_path_factory):
    """Return a recipe and its tokens: logs of which a window holds a part."""
    folder = tmp_path_factory.mktemp("prepared")
    rows = agent_requests(24, system=200, result=20, reply=1)
    (folder / "logs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    given = {"data.path": folder / "logs.jsonl", "data.max_length": 8192, "train.batch_labels": 200}
    given |= {"capture.shard_tokens": 20000, "capture.backend": "streamed"}
    recipe = small_recipe(tiny_target(), folder / "run", given)
    return recipe, prepare(recipe)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"capture.mode": "online", "capture.window_tokens": 20000, "capture.whole_conversations": True},
        {"capture.mode": "online", "capture.window_tokens": 100000},
        {"capture.mode": "rolling", "capture.disk_gb": 0.04, "capture.whole_conversations": True},
    ],
)
def test_data_scaled_to_its_own_size_gets_the_plan_of_its_count(prepared, settings):
    recipe = prepared[0].changed(settings)
    data = ExpectedData.counted(prepared[1], "")
    hardware = Hardware.assumed(recipe, 1, 80, 256, 2000, 3, None)
    target = check_capture(recipe, config_only=True)
    exact, scaled = (
        Plan(recipe, target, each, hardware) for each in (data, data.scaled(recipe, data.tokens))
    )
    assert exact.own_share < 0.4 and scaled.own_share == pytest.approx(exact.own_share, rel=0.25)
    assert scaled.windows == pytest.approx(exact.windows, abs=2)


def test_the_total_adds_up_the_stages_and_the_server_that_regenerates(tmp_path):
    found = plan(
        offline_recipe("kimi-k2.5", tmp_path, SERVER),
        tokens=1e9,
        hardware="2xH100",
        serve_on="8xB200",
        price=3,
    )
    own = found.capture_hours + found.training_hours
    assert found.hours == pytest.approx(own + found.regeneration_hours / 8)
    assert found.gpu_hours == pytest.approx(2 * own + found.regeneration_hours)
    assert (
        found.cost == pytest.approx(3 * found.gpu_hours)
        and f"cost {found.cost:,.0f} at a price of 3" in found.text
    )


def test_regeneration_gets_as_many_requests_as_the_servers_cache_holds(tmp_path):
    found = plan(offline_recipe("kimi-k2.5", tmp_path, SERVER), tokens=1e9, hardware="8xH200")
    conversations = (0.9 * 141e9 - 594e9 / 8) / (1000 * 61 * 576 * 2)
    assert conversations / 2 < found.regeneration_concurrency <= conversations
    assert f"data.regenerate.concurrency={found.regeneration_concurrency}" in found.text
    given = plan(
        offline_recipe("kimi-k2.5", tmp_path, SERVER, "data.regenerate.concurrency=32"), hardware="8xH200"
    )
    assert given.regeneration_concurrency == 32 and given.regeneration_hours > 3 * found.regeneration_hours


def test_the_most_tokens_for_a_deadline_meet_it_and_a_tenth_more_do_not(tmp_path):
    recipe = offline_recipe("kimi-k2.5", tmp_path)
    most = plan(recipe, hardware="8xH100", hours=48).max_tokens
    within, beyond = (plan(recipe, hardware="8xH100", tokens=most * more).hours for more in (1, 1.1))
    assert within <= 48 < beyond
    assert "No amount of data" in plan(recipe, hardware="H100", hours=1e-4).text


def test_a_multiple_of_a_store_costs_what_a_plan_of_that_many_tokens_does(prepared, monkeypatch):
    monkeypatch.setattr("eagle3_mla.train.plan.data_size.QUICK_BYTES", 0)  # so the plan takes the store
    recipe, store = prepared
    tokens = 1000 * store["train"].lengths.sum() / (1 - recipe.data.held_out)
    (job,) = job_costs(recipe, store, [1000], hardware="H100", price=2)
    assert job.cost == pytest.approx(plan(recipe, tokens=tokens, hardware="H100", price=2).cost)


def test_a_multiple_of_a_store_is_regenerated_on_the_named_server(prepared):
    recipe = prepared[0].changed(
        {"data.regenerate.backend": "server", "data.regenerate.url": "http://127.0.0.1:1"}
    )
    jobs = [
        job_costs(recipe, prepared[1], [1000], hardware="H100", server=Deployment.parse(name, None, None))[0]
        for name in ("1xH100", "8xH100")
    ]
    assert jobs[0] == job_costs(recipe, prepared[1], [1000], hardware="H100")[0]
    assert jobs[1].gpu_hours > jobs[0].gpu_hours


def test_the_fitted_starts_packs_count_in_the_hosts_memory(tmp_path):
    def small_head(*overrides):
        """Its checkpoints take less host memory than the packs."""
        recipe = offline_recipe("deepseek-v2-lite", tmp_path, *overrides)
        return plan(recipe, hardware="H100").training_host_bytes

    kimi = plan_of(offline_recipe("kimi-k2.5", tmp_path), tmp_path)
    assert kimi.training.cached_bytes == pytest.approx(4e9 * 2, rel=0.15)
    assert small_head() > small_head("train.start=random") + 1e7


def test_serve_on_gives_ranges_by_load_and_the_published_lengths(tmp_path, capsys):
    recipe = offline_recipe("kimi-k2.6", tmp_path)
    folder = (tmp_path / "target").rename(tmp_path / "Kimi-K2.6")
    options = ["--serve-on", "8xB200", "--batch-size", "32,1", "--json", str(tmp_path / "plan.json")]
    app(
        ["plan", "kimi-k2.6", f"target.model={folder}", "--hardware", "H100", *options], standalone_mode=False
    )
    printed = capsys.readouterr().out
    found = json.loads((tmp_path / "plan.json").read_text())
    assert [load["batch_size"] for load in found["speedups"]] == [1, 32] and not recipe.output_dir.exists()
    for load in found["speedups"]:
        assert [each["acceptance_length"] for each in load["by_length"]] == [2, 2.5, 3, 3.5]
        for each in load["by_length"]:
            whole, decoding = each["speedup"], each["decoding_speedup"]
            assert whole["low"] < whole["estimate"] < whole["high"]
            assert f"{whole['low']:.2f}x to {whole['high']:.2f}x" in printed
            assert decoding["estimate"] == pytest.approx(
                each["acceptance_length"] / load["break_even_length"]["estimate"]
            )
            share = load["prefill_share"]
            assert 1 / whole["estimate"] == pytest.approx(share + (1 - share) / decoding["estimate"])
    assert {head["target"] for head in found["published_heads"]} == {"Kimi-K2.6"}
    assert "huggingface.co/lightseekorg/kimi-k2.6-eagle3-mla" in printed


def test_the_speedup_is_for_the_datas_own_context_and_replies(tmp_path, logs):
    chat, agents = (
        plan(
            offline_recipe("kimi-k2.6", tmp_path, *more), hardware="H100", serve_on="B200", batch_size=16
        ).speedups[0]
        for more in ([], [f"data.path={logs}"])
    )
    prompts = [json.loads(line)["request"]["messages"] for line in logs.read_text().splitlines()]
    prompt_bytes = sum(len(message["content"]) for prompt in prompts for message in prompt) / len(prompts)
    assert chat.context == pytest.approx(650) and agents.context == pytest.approx(prompt_bytes / 4, rel=0.05)
    assert agents.prefill_share > 0.5 > 0.2 > chat.prefill_share


@pytest.mark.parametrize(("max_length", "is_counted"), [(3500, True), (3500, False), (500, False)])
def test_the_speedup_is_for_the_requests_that_max_length_loses_too(
    tmp_path, logs, monkeypatch, max_length, is_counted
):
    if not is_counted:
        monkeypatch.setattr("eagle3_mla.train.plan.data_size.QUICK_BYTES", 0)
    recipe = offline_recipe("kimi-k2.6", tmp_path, f"data.path={logs}", f"output_dir={tmp_path / 'run'}")
    tiny_tokenizer().save_pretrained(recipe.target.model)
    found = plan(recipe.changed({"data.max_length": max_length}), hardware="H100", serve_on="B200")
    rows = [json.loads(line)["request"]["messages"] for line in logs.read_text().splitlines()]
    prompts = np.array([sum(len(message["content"]) + 2 for message in row) for row in rows])
    assert prompts.mean() > 1.1 * max_length
    assert found.speedups[0].context == pytest.approx(prompts.mean(), rel=0.05)
    assert f"data.max_length={max_length} loses {(prompts >= max_length).mean():.0%} of" in found.text


@pytest.mark.parametrize("change", ["another file", "other rows", "a filter"])
def test_tokens_that_were_prepared_from_other_data_are_not_priced(tiny_target, tmp_path, monkeypatch, change):
    monkeypatch.setattr("eagle3_mla.train.plan.data_size.QUICK_BYTES", 0)

    def write(name, rows):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    rows = [{"prompt": f"q{n}", "response": "a" * (10 + 100 * (n % 2)), "long": n % 2} for n in range(20)]
    recipe = small_recipe(tiny_target(), tmp_path / "run", {"data.path": write("rows.jsonl", rows)})
    prepare(recipe)
    before = plan(recipe, hardware="H100")
    assert "counted in" in before.text
    if change == "a filter":
        recipe = recipe.changed({"data.where": {"long": 0}})
    else:
        name = "rows.jsonl" if change == "other rows" else "short.jsonl"
        recipe = recipe.changed({"data.path": write(name, rows[::2])})
    assert plan(recipe, hardware="H100").supervised_tokens == pytest.approx(10 * 11, rel=0.1)


def test_kimi_k3_gets_its_published_lengths_and_no_estimate(tmp_path):
    found = plan(offline_recipe("kimi-k3", tmp_path), hardware="H100", serve_on="16xB300")
    assert found.speedups == [] and "not modelled" in found.text and "Inferact/Kimi-K3-DSpark" in found.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"serve_on": "TPU"}, "--serve-on is TPU"),
        ({"serve_on": "2xH100"}, "does not fit on 2 x H100"),
        ({"batch_size": 8}, "--serve-on"),
        ({"serve_on": "B200", "batch_size": "1,x"}, "a list such as"),
        ({"price": 2}, "no GPU"),
        ({"hours": -1}, "above 0"),
    ],
)
def test_wrong_options_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        plan(offline_recipe("kimi-k2.5", tmp_path), **options)


def test_the_total_names_its_unit_of_price_and_what_it_leaves_out(tmp_path, logs):
    recipe = offline_recipe("kimi-k2.6", tmp_path, f"data.path={logs}", f"output_dir={tmp_path / 'run'}")
    text = plan(recipe, hardware="8xH100", price=2.5).text
    (total,) = (line for line in text.splitlines() if line.startswith("Total"))
    assert "2.5 per GPU-hour" in total and "without downloads, tokenizing and the report of `run`" in total
