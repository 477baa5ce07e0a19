"""Request logs: each reply is supervised once, and the report counts distinct tokens and lost replies."""

import json

import pytest

from eagle3_mla.cli import api
from eagle3_mla.data.prepare.stage import row_counts_of
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.stages import prepare

REQUESTS = 6  # more than the samples that are taken of one row


def write_logs(path, kept=lambda request: True):
    with path.open("w") as file:
        for conversation in "ab":
            messages = [{"role": "system", "content": "Use the tools. " * 12}]
            for request in range(REQUESTS):
                messages.append({"role": "user", "content": f"step {request} of {conversation}"})
                reply = {"role": "assistant", "content": f"<{conversation}{request}>"}
                row = {"request": {"messages": messages}, "response": {"choices": [{"message": reply}]}}
                file.write((json.dumps(row) + "\n") * kept(request))
                messages.append(reply)
    return path


@pytest.fixture
def recipe_of(tiny_target, tmp_path):
    def recipe(settings=None, **logs):
        given = {
            "data.path": write_logs(tmp_path / "logs.jsonl", **logs),
            "data.held_out": 0,
            "data.max_length": 4096,
        }
        return small_recipe(tiny_target(), tmp_path / "run", given | (settings or {}))

    return recipe


@pytest.mark.parametrize(
    "kept", [lambda request: True, lambda request: request in (2, 5)], ids=["all", "sampled"]
)
def test_every_reply_is_supervised_once(recipe_of, kept):
    counts = row_counts_of(prepare(recipe_of(kept=kept)))
    assert counts.replies == 2 * REQUESTS and counts.rows_dropped == 0


@pytest.mark.parametrize(("copies", "rows"), [("drop", 2), ("keep", 4)])
def test_copies_of_a_whole_row_weigh_it_only_if_they_are_kept(recipe_of, copies, rows):
    counts = row_counts_of(
        prepare(recipe_of({"data.copies": copies}, kept=lambda request: 2 * (request == 1)))
    )
    assert (counts.rows_kept, counts.replies, counts.rows_unusable) == (rows, 2 * rows, 0)


def test_prepare_and_plan_count_the_distinct_tokens(recipe_of, capsys):
    recipe = recipe_of()
    counts = row_counts_of(prepare(recipe))
    assert f"Distinct tokens: {counts.distinct_tokens:,}" in capsys.readouterr().out
    assert counts.distinct_tokens < counts.tokens / 3
    planned = api.plan(recipe).feature_bytes
    api.run_stage(recipe, "capture")
    assert planned == pytest.approx(
        sum(path.stat().st_size for path in recipe.features_dir.glob("*.safetensors")), rel=0.02
    )


def test_a_cut_that_loses_replies_warns_and_is_no_fault_of_the_rows(recipe_of, capsys):
    counts = row_counts_of(prepare(recipe_of({"data.max_length": 290})))
    assert counts.replies + counts.replies_lost == 2 * REQUESTS and counts.replies_lost == 2
    assert f"% of the replies ({counts.replies_lost})" in " ".join(capsys.readouterr().err.split())
