"""`data.where`, the counts by model and mode, and exact copies."""

import json

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.requests.served import model_of
from eagle3_mla.data.requests.where import RowFilter
from eagle3_mla.errors import UserError
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.run_record import public_settings, publishable
from tests.fixtures.chats import SMALL_TEMPLATES, assistant, numbered, recipe_for, runs, user, write_rows
from tests.fixtures.stages import prepare

NOON = 1772366400  # 2026-03-01, in UTC
ROW = {
    "Status": "200",
    "tags": ["prod", "eu"],
    "id": 2**60 + 1,
    "at": "2026-03-01T23:30:00-02:00",
    "request": json.dumps({"model": "default", "stream": False, "metadata": {"team": "a[1]"}}),
    "response": {"model": "Kimi-K2.5", "created": NOON, "choices": []},
    "sent": NOON * 1000,
}


@pytest.mark.parametrize(
    ("keeps", "leaves_out"),
    [
        ({"model": "kimi-*"}, {"model": "default"}),
        ({"request.model": "default"}, {"request": {"model": "other"}}),
        ({"status": [200, 201]}, {"status": ["!= 500", "!= 200"]}),
        ({"status": "< 400"}, {"status": [">= 100", "< 200"]}),
        ({"tags": "eu"}, {"tags": "!= eu"}),
        ({"id": 2**60 + 1}, {"id": 2**60}),
        ({"stream": False}, {"stream": "true"}),
        ({"metadata.team": "a[1]"}, {"metadata.team": "a"}),
        ({"created": "2026-03-01"}, {"created": "> 2026-03-01"}),
        ({"created": "<= 2026-03-01"}, {"created": "< 2026-03-01T12:00:00Z"}),
        ({"sent": ">= 2026-03-01 12:00"}, {"sent": ">= 2026-03-01 12:01"}),
        ({"at": "2026-03-02"}, {"at": "< 2026-03-02"}),
        ({"error": None, "user": "!= bot"}, {"model": "kimi-*", "user": "ann"}),
    ],
)
def test_a_condition_keeps_the_rows_that_meet_it(keeps, leaves_out):
    assert RowFilter(keeps).keeps(lambda: ROW)
    assert not RowFilter(leaves_out).keeps(lambda: ROW)


@pytest.mark.parametrize(
    "row",
    [
        {"Model": " m "},
        {"body": {"model": "m"}},
        {"input": json.dumps({"model": "m", "messages": []})},
        {"model": "alias", "response": {"status_code": 200, "body": {"model": "m"}}},
        {"model": "alias", "result": {"message": {"role": "assistant", "model": "m"}}},
        {"model": "alias", "response": 'data: {"id": "1", "model": "m"}\n\n'},
        {"model": "m", "input": '{"model": "car"}', "output": '{"model": "van"}'},
        {"messages": [assistant("A", model="m"), user("Q")]},
    ],
)
def test_the_model_is_the_one_that_answered(row):
    assert model_of(row) == "m"


def traffic(count):
    return [
        {"model": "old" if index % 3 else "new", "created": NOON + 86400 * index, **row}
        for index, row in enumerate(numbered(count))
    ]


def replies(store):
    return sorted(text for sample in store["train"] for on, text in runs(sample, tiny_tokenizer()) if on)


@pytest.fixture
def recipe(tmp_path, tiny_target):
    def make(rows, **data):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return recipe_for(tmp_path, tiny_target(), **{"path": path, "held_out": 0} | data)

    return make


def test_rows_are_chosen_before_they_are_drawn(recipe):
    assert row_counts_of(prepare(recipe(traffic(12)))).models == {"old": 8, "new": 4}
    store = prepare(recipe(traffic(12), where={"model": "new", "created": "> 2026-03-01"}, max_rows=3))
    assert replies(store) == ["A3<|end|>", "A6<|end|>", "A9<|end|>"]
    counts = row_counts_of(store)
    assert (counts.rows_read, counts.rows_left_out_by_where, counts.models) == (3, 9, {"new": 3})
    assert store.names("train", "models") == ["new"] * 3


def test_replay_has_only_its_own_conditions(recipe, tmp_path, capsys):
    earlier = str(write_rows(tmp_path / "earlier.jsonl", numbered(2, "E")))
    counts = row_counts_of(prepare(recipe(traffic(6), where={"model": "old"}, replay=earlier)))
    assert counts.models == {"old": 4, "(none named)": 2}
    assert f"Using all 2 rows in {earlier}, as replay." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"modle": "!= old"}, "names the field 'modle', but no row"),
        ({"error": "!= null"}, "names the field 'error', but no row"),
        ({"error": None, "modle": "!= old"}, "names the field 'modle', but no row"),
        ({"model": "other"}, "keeps none of the 3 rows"),
        ({"created": ">= 1 March"}, "needs a number, or a date"),
    ],
)
def test_a_condition_that_cannot_be_meant_is_refused(recipe, where, message):
    with pytest.raises(UserError, match=message):
        prepare(recipe(traffic(3), where=where))


@pytest.mark.parametrize("logged", [{}, {"error": None}, {"error": ""}])
@pytest.mark.parametrize("condition", [None, [None, "none"]])
def test_asking_for_no_error_keeps_a_log_that_has_none(recipe, capsys, logged, condition):
    rows = [row | logged for row in traffic(3)]
    assert row_counts_of(prepare(recipe(rows, where={"error": condition}))).rows_kept == 3
    assert "'error', but no row" in capsys.readouterr().err  # the name may be misspelt


def test_dates_in_another_format_are_refused_and_not_left_out_in_silence(recipe):
    rows = [row | {"day": "2026-03-02" if place else "2 March 2026"} for place, row in enumerate(traffic(3))]
    with pytest.raises(UserError, match=r"'day' in 1 rows .* looks like '9 aaaaa 9999'"):
        prepare(recipe(rows, where={"day": ">= 2026-03-01"}))


def test_conditions_are_read_as_they_are_typed_and_never_published():
    given = ["data.where={at: 2026-03-01}", "data.where.SECRET.team=>= 3"]
    recipe = load_recipe("quickstart", [*given, "data.replay=[{path: a.jsonl, where: {SECRET: 1}}]"])
    assert recipe.data.where == {"at": "2026-03-01", "SECRET": {"team": ">= 3"}}
    assert "SECRET" not in json.dumps(publishable(public_settings(recipe)))


def test_a_copy_has_the_same_conversation_and_mode_whatever_its_other_fields(recipe, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(SMALL_TEMPLATES["erasing"])
    chat = [user("Q"), assistant("A")]
    rows = [{"id": number, "messages": chat} for number in range(9)]
    rows += [{"prompt": "Q", "answer": "A"}, {"messages": chat, "reasoning_effort": "high"}, *numbered(2)]
    store = prepare(recipe(rows, chat_template=template))
    counts = row_counts_of(store)
    assert replies(store) == ["</think>A<e>", "A0<e>", "A1<e>", "A<e>"]
    assert counts.dropped == {"an exact copy of an earlier row": 9}
    assert "Rows by mode: not thinking 3 (75%); thinking 1 (25%)." in counts.report()
    modes = dict(zip(store.names("train", "modes"), store["train"], strict=True))
    assert runs(modes["thinking"], tiny_tokenizer())[-1] == (True, "</think>A<e>")


def test_a_default_length_that_loses_most_replies_stops_a_new_run(recipe):
    rows = [[message for turn in "abc" for message in (user(turn * 3000), assistant("Yes"))]]
    with pytest.raises(UserError, match=r"default data\.max_length=4096 would lose 67% of the replies"):
        prepare(recipe(rows))
    assert row_counts_of(prepare(recipe(rows, max_length=4096))).replies == 1


def test_rows_that_differ_beyond_the_length_are_no_copies(recipe):
    rows = [[user("Q"), assistant("A" * 50 + ending)] for ending in "xy"]
    assert row_counts_of(prepare(recipe(rows, max_length=20))).rows_kept == 2
