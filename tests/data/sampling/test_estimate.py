"""The sample that `plan` takes of large data, against `prepare`'s count of all of it."""

import gzip
import json
import random

import pytest

from benchmarks.plan_sampling import agent_requests, figures
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sampling import estimate
from eagle3_mla.data.sampling.drawing import draw_rows
from eagle3_mla.train.plan.data_size import ExpectedData
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.stages import prepare

pytestmark = pytest.mark.integration

REQUESTS = list(agent_requests(30, system=300, result=60, reply=10))


def write(path, rows):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def as_chats(requests):
    """Return each conversation once, whole."""
    last = {row["request"]["messages"][1]["content"]: row for row in requests}
    return [
        {"messages": [*row["request"]["messages"], row["response"]["choices"][0]["message"]]}
        for row in last.values()
    ]


@pytest.fixture(scope="module")
def recipe_for(tiny_target, tmp_path_factory):
    def recipe(path, **more):
        settings = {"data.path": path, "data.max_length": 8192, **more}
        return small_recipe(tiny_target(), tmp_path_factory.mktemp("run"), settings)

    return recipe


@pytest.fixture(scope="module")
def counted_log(recipe_for, tmp_path_factory):
    return counted(recipe_for(write(tmp_path_factory.mktemp("log") / "log.jsonl", REQUESTS)))


@pytest.fixture(autouse=True)
def few_rows_are_tokenized(monkeypatch):
    monkeypatch.setattr(estimate, "TOKENIZED_CHARACTERS", 0)


def counted(recipe):
    return figures(ExpectedData.counted(prepare(recipe), ""))


def sampled(recipe):
    return figures(
        ExpectedData.sampled(recipe, estimate.sample_data(RunInputs(recipe), recipe.run_dir).traffic, "")
    )


@pytest.mark.parametrize(
    ("name", "drawn", "tolerance"),
    [("log.jsonl", 1e9, 0.06), ("log.jsonl", 5e5, 0.15), ("log.jsonl.gz", 5e5, 0.15)],
)
def test_a_log_supervises_each_reply_once_and_shares_its_histories(
    recipe_for, counted_log, tmp_path, monkeypatch, name, drawn, tolerance
):
    monkeypatch.setattr(estimate, "DRAWN_CHARACTERS", drawn)
    assert counted_log["supervised share"] < 0.04 and counted_log["distinct share"] < 0.1
    assert sampled(recipe_for(write(tmp_path / name, REQUESTS))) == pytest.approx(counted_log, rel=tolerance)


@pytest.mark.slow
def test_rows_that_are_sorted_by_size_give_no_bias(recipe_for, counted_log, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "DRAWN_CHARACTERS", 5e5)
    path = write(tmp_path / "log.jsonl", sorted(REQUESTS, key=lambda row: len(json.dumps(row))))
    assert sampled(recipe_for(path)) == pytest.approx(counted_log, rel=0.15)


def test_a_log_whose_conversations_span_many_files_is_no_chat(recipe_for, counted_log, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "DRAWN_CHARACTERS", 2e5)
    # These bytes do not compress, so only some of the files are read.
    rng = random.Random(0)
    rows = [row | {"id": rng.randbytes(1500).hex()} for row in rng.sample(REQUESTS, len(REQUESTS))]
    for server in range(40):
        write(tmp_path / f"{server}.jsonl.gz", rows[server::40])
    assert sampled(recipe_for(tmp_path)) == pytest.approx(counted_log, rel=0.25)


@pytest.mark.parametrize("has_history_rows", [True, False])
def test_the_replies_beyond_max_length_are_counted_as_lost(
    recipe_for, tmp_path, monkeypatch, has_history_rows
):
    monkeypatch.setattr(estimate, "TOKENIZED_CHARACTERS", 2e5)
    rows = list(agent_requests(8, system=300, result=60, reply=10))
    path = write(tmp_path / "rows.jsonl", rows if has_history_rows else as_chats(rows))
    recipe = recipe_for(path, **{"data.max_length": 1200})
    lost = row_counts_of(prepare(recipe)).share_of_replies_lost
    assert 0.3 < lost < 0.8
    assert estimate.sample_data(RunInputs(recipe), tmp_path).lost_share == pytest.approx(lost, abs=0.05)


@pytest.mark.parametrize("budget", [2e4, 1e5])
def test_rows_that_where_leaves_out_do_not_use_up_the_sample(recipe_for, tmp_path, budget):
    path = write(tmp_path / "rows.jsonl", [{"prompt": "x" * 80, "kind": n % 10} for n in range(4000)])
    (source,) = RunInputs(recipe_for(path, **{"data.where": "{kind: 1}"})).sources
    draw = draw_rows(source, budget, random.Random(0))
    assert len(draw.records) > 3.5 * 400 * budget / path.stat().st_size
    assert sum(1 / chance for chance in draw.chances) == pytest.approx(400, rel=0.25)


def test_whole_chats_supervise_every_reply(recipe_for, tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "DRAWN_CHARACTERS", 1.5e5)
    recipe = recipe_for(write(tmp_path / "chats.jsonl", as_chats(agent_requests(120, 0, 60, 10))))
    found = counted(recipe)
    assert found["supervised share"] > 0.3 and sampled(recipe) == pytest.approx(found, rel=0.15)


@pytest.mark.slow
def test_with_max_rows_a_request_also_supervises_those_that_were_left_out(recipe_for, counted_log, tmp_path):
    recipe = recipe_for(write(tmp_path / "log.jsonl", REQUESTS), **{"data.max_rows": 150})
    found = counted(recipe)
    assert found["supervised share"] > 2 * counted_log["supervised share"]
    assert sampled(recipe) == pytest.approx(found, rel=0.2)


@pytest.mark.slow
def test_without_a_tokenizer_the_shares_come_from_bytes(recipe_for, tiny_target, tmp_path):
    rows = list(agent_requests(5, system=2000, result=600, reply=200))
    recipe = recipe_for(write(tmp_path / "log.jsonl", rows), **{"data.max_length": 65536})
    found = counted(recipe)  # the tiny tokenizer has a token for each byte
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "config.json").write_bytes((tiny_target() / "config.json").read_bytes())
    bare = recipe.changed({"target.model": str(tmp_path / "bare")})
    assert "tokenizer_config.json" in estimate.sample_data(RunInputs(bare), tmp_path).tokenizer_problem
    guess = sampled(bare)
    assert guess["tokens"] == pytest.approx(found["tokens"] / 4, rel=0.05)
    assert guess["supervised share"] == pytest.approx(found["supervised share"], rel=0.05)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_the_chances_of_rows_from_many_files_give_their_number_after_where(recipe_for, tmp_path, suffix):
    rng = random.Random(0)
    for part in range(40):
        rows = [{"prompt": rng.randbytes(rng.randint(10, 200)).hex(), "kind": n % 2} for n in range(100)]
        write(tmp_path / f"{part}{suffix}", rows)
    (source,) = RunInputs(recipe_for(tmp_path, **{"data.where": "{kind: 1}"})).sources
    draw = draw_rows(source, 1.2e5, rng)
    assert len(draw.records) < 700 and all(record.value()["kind"] == 1 for record in draw.records)
    assert sum(1 / chance for chance in draw.chances) == pytest.approx(2000, rel=0.2)
