"""A batch's results are joined to its requests."""

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.errors import UserError
from tests.fixtures.chats import assistant, marked, recipe_for, user, write_rows
from tests.fixtures.stages import prepare


def request(number, label=""):
    return {"custom_id": f"r{number}", "body": {"messages": [user(f"Q{label}{number}")]}}


def result(number, label=""):
    body = {"model": "m", "choices": [{"message": assistant(f"A{label}{number}"), "finish_reason": "stop"}]}
    return {
        "id": "b",
        "custom_id": f"r{number}",
        "response": {"status_code": 200, "body": body},
        "error": None,
    }


def failure(number):
    return {
        "custom_id": f"r{number}",
        "response": None,
        "error": {"code": "batch_expired", "message": "Late"},
    }


def chats(*labels):
    return sorted(f"<|user|>Q{label}<|end|><|assistant|>«A{label}<|end|>»" for label in labels)


@pytest.fixture
def joined(tmp_path, tiny_target):
    def run(files, listed=False, **data):
        paths = [tmp_path / "data" / name for name in files]
        for path, rows in zip(paths, files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_rows(path, rows)
        path = list(map(str, paths)) if listed else tmp_path / "data"
        store = prepare(recipe_for(tmp_path, tiny_target(), path=path, held_out=0, max_dropped=1, **data))
        return sorted(marked(sample, tiny_tokenizer()) for sample in store["train"]), row_counts_of(store)

    return run


@pytest.mark.parametrize("listed", [False, True])
def test_each_request_gets_its_result_and_the_rest_is_counted(joined, listed):
    files = {
        "a.jsonl": [failure(0), failure(2)],
        "b.jsonl": [request(number) for number in range(4)],
        "c.jsonl": [result(9), result(1), result(0)],
    }
    samples, counts = joined(files, listed)
    assert samples == chats(0, 1) and counts.models == {"m": 2}
    assert counts.dropped == {"failed request": 1, "no reply": 1, "no request": 1}


def test_anthropics_layout_is_joined(joined):
    reply = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "A0"}]}
    files = {
        "in.jsonl": [{"custom_id": n, "params": {"messages": [user(f"Q{n}")]}} for n in range(2)],
        "downloaded-without-a-suffix": [
            {"custom_id": 1, "result": {"type": "expired"}},
            {"custom_id": 0, "result": {"type": "succeeded", "message": reply | {"stop_reason": "end_turn"}}},
        ],
    }
    samples, counts = joined(files, listed=True)
    assert samples == chats(0) and counts.dropped == {"failed request": 1}


@pytest.mark.parametrize(
    ("asked", "answered"),
    [("{}_input", "{}-output"), ("requests/{}", "results/{}"), ("{}/mine", "{}/theirs"), ("{}", "{}.out")],
)
def test_batches_with_the_same_ids_are_told_apart_by_their_names(joined, asked, answered):
    files = {f"{asked.format(label)}.jsonl": [request(0, label)] for label in "xy"}
    files |= {f"{answered.format(label)}.jsonl": [result(0, label)] for label in "xy"}
    assert joined(files)[0] == chats("x0", "y0")


@pytest.mark.parametrize("third", [request, result])
def test_an_id_that_could_belong_to_either_batch_is_refused(joined, third):
    files = {"a.jsonl": [request(0, "x")], "b.jsonl": [result(0, "x")], "c.jsonl": [third(0, "y")]}
    with pytest.raises(UserError, match=r"line 1 and .*c\.jsonl, line 1 are two \w+ with one id"):
        joined(files)


def test_results_alone_say_what_they_lack(joined):
    with pytest.raises(UserError, match=r"if data\.path includes both files"):
        joined({"a.jsonl": [result(0)], "b.jsonl": [result(1)]})


def test_a_result_may_have_more_columns_unless_they_hold_its_request(joined):
    files = {
        "in.jsonl": [request(0), request(1)],
        "out.jsonl": [result(1) | {"seconds": 3}, result(0) | {"finished_at": "2026-03-01"}],
        "whole.jsonl": [result(2) | {"prompt": "Q2"}, result(3) | {"asked": [user("Q3")]}],
    }
    assert joined(files)[0] == chats(0, 1, 2, 3)
