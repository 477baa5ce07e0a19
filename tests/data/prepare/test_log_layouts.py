"""Whatever the layout of request logs, no held-out reply is trained on, and each reply is supervised once."""

import itertools
import json
import zlib

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.prepare.stage import row_counts_of
from tests.fixtures.chats import SMALL_TEMPLATES, recipe_for, runs, write_rows
from tests.fixtures.request_logs import (
    EXTRAS,
    HISTORIES,
    SYSTEMS,
    conversations_of,
    labels_in,
    request_log,
    supervised_labels,
)
from tests.fixtures.stages import prepare


@pytest.fixture
def prepared(tmp_path, tiny_target):
    (template := tmp_path / "template.jinja").write_text(SMALL_TEMPLATES["plain"])

    def prepare_rows(rows, **data):
        path = write_rows(tmp_path / "log.jsonl", rows)
        settings = {"held_out": 0.3, "chat_template": template} | data
        return prepare(recipe_for(tmp_path, tiny_target(), path=path, **settings))

    return prepare_rows


def long_replies(samples):
    found = (run for sample in samples for run in runs(sample, tiny_tokenizer()))
    return {text for supervised, text in found if supervised and len(text) >= 64}


def check(store, rows, conversations, whole=True, once=True):
    """`whole` says that the log lets each conversation be followed from its first request to its last."""
    train, held_out = (supervised_labels(store[split]) for split in ("train", "held_out"))
    assert not train.keys() & held_out.keys()
    assert not long_replies(store["train"]) & long_replies(store["held_out"])
    assert set((train + held_out).values()) == {1} or not once
    generated = {label for row in rows for label in labels_in(json.dumps(row["response"]))}
    # A held-out reply to a bare greeting is not evaluated, since training has replies to the same prompt.
    greeted = (row for row in rows if row["request"]["messages"][-1]["content"] == "Hi!")
    greetings = {label for row in greeted for label in labels_in(json.dumps(row["response"]))}
    assert generated - greetings <= (train + held_out).keys()
    assert 0 < held_out.total() / (train + held_out).total() < 0.7
    if whole:
        # Nothing ties a discarded answer to a bare greeting to the conversation that went on without it.
        strays = {label for label in greetings if label.endswith("r")}
        assert not conversations_of(train.keys() - strays) & conversations_of(held_out.keys() - strays)
        found = sum(row_counts_of(store).conversations["log"].values())
        assert conversations <= found <= conversations + len(strays)


@pytest.mark.parametrize(
    "layout",
    [
        ("request id", "whole", "retries"),
        ("Unix time", "sliding", "stock"),
        ("date in words", "compacted", "examples"),
        ("fixed", "sliding", "greeting"),
        ("request id", "pinned", "short"),
        ("fixed", "elided", "tools"),
    ],
    ids=", ".join,
)
def test_some_layouts(prepared, layout):
    rows = request_log(*layout, conversations=20)
    check(prepared(rows), rows, 20)


@pytest.mark.slow
@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("extra", [*EXTRAS, "retries examples stock", "retries greeting tools"])
def test_every_layout(prepared, history, extra):
    seed = zlib.crc32(f"{history} {extra}".encode())
    rows = request_log(list(SYSTEMS)[seed % len(SYSTEMS)], history, extra, requests=7, seed=seed)
    has_gaps = extra == "sampled" and history in ("last exchange", "cut in an exchange")
    # A short reply whose question is cut out of the history cannot be told from another that reads the same.
    check(prepared(rows), rows, 24, whole=not has_gaps, once=(history, extra) != ("elided", "short"))


def test_a_side_depends_on_neither_the_order_nor_the_later_requests(prepared):
    rows = request_log("request id", "sliding", "none", conversations=20, requests=4)
    early = [row for row in rows if labels_in(json.dumps(row["response"]))[0][-1] in "01"]
    held_out = [
        conversations_of(supervised_labels(prepared(some)["held_out"])) for some in (early, rows[::-1])
    ]
    assert held_out[0] == held_out[1] != set()


@pytest.mark.parametrize("column", ["text", "input_ids", "prompt"])
def test_logs_of_rendered_text_and_of_tokens(prepared, tmp_path, column):
    def converted(row):
        messages = [*row["request"]["messages"], row["response"]["choices"][0]["message"]]
        pieces = [(f"<{m['role'][0]}>{m['role']}<m>", m["content"] + "<e>", m["role"]) for m in messages]
        text = "\n".join(header + content for header, content, _ in pieces)
        if column == "text":
            return {"text": text}
        if column == "prompt":
            return {"prompt": text.removesuffix(pieces[-1][1]), "completion": messages[-1]["content"]}
        parts = [
            part for header, content, role in pieces for part in ((header, 0), (content, role == "assistant"))
        ]
        ids = [(tiny_tokenizer().encode(part, add_special_tokens=False), int(on)) for part, on in parts]
        return {
            "input_ids": list(itertools.chain.from_iterable(part for part, _ in ids)),
            "loss_mask": [on for part, on in ids for _ in part],
        }

    rows = request_log("request id", "sliding", "none", conversations=20, requests=4)
    check(prepared(list(map(converted, rows))), rows, 20)
