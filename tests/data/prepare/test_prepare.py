"""The whole stage: counts, reuse and worker processes."""

import json
import shutil

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.data.prepare import workers as tokenizing
from eagle3_mla.data.prepare.row_counts import RowCounts
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.stores.tokens import TOKENS
from eagle3_mla.errors import UserError
from tests.fixtures.chats import (
    SMALL_TEMPLATES,
    TWO_THOUGHTS,
    assistant,
    marked,
    numbered,
    recipe_for,
    user,
    write_rows,
)
from tests.fixtures.damage import contents
from tests.fixtures.stages import prepare


@pytest.fixture
def recipe(tmp_path, tiny_target):
    def make(rows, template=None, target=None, **data):
        if template:
            data["chat_template"] = tmp_path / "template.jinja"
            data["chat_template"].write_text(SMALL_TEMPLATES[template])
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return recipe_for(tmp_path, target or tiny_target(), path=path, **data)

    return make


def texts(store, split):
    tokenizer = tiny_tokenizer()
    return [marked(sample, tokenizer) for sample in store[split]]


def test_the_splits_are_disjoint_and_cover_every_row(recipe):
    store = prepare(recipe(numbered(50), held_out=0.1))
    expected = [f"<|user|>Q{i}<|end|><|assistant|>«A{i}<|end|>»" for i in range(50)]
    assert len(store["held_out"]) == 50 // 4
    assert sorted(texts(store, "train") + texts(store, "held_out")) == sorted(expected)
    assert texts(store, "train") != [text for text in expected if text not in texts(store, "held_out")]


def test_odd_rows_are_reported_by_line_and_read_equals_kept_plus_dropped(recipe, tmp_path, capsys):
    odd = [
        [assistant("Hello"), user("Q"), assistant("A")],
        [user("Q"), {"role": "vicuna", "content": "A"}],
        [user([{"type": "image_url"}]), assistant("A")],
    ]
    rendered = [{"text": f"Human: Q{i}\n\nBot: A<e>"} for i in range(5)]
    long = [user("Q"), assistant("A" * 99)]
    tally = row_counts_of(prepare(recipe([*rendered, *odd, long], "wordy", max_dropped=0.5, max_length=40)))
    reasons = ["refused by the chat template", "unknown speaker", "has images or other media"]
    assert (tally.rows_read, tally.rows_kept, tally.rows_cut, tally.dropped) == (
        9,
        6,
        1,
        dict.fromkeys(reasons, 1),
    )
    listed = [json.loads(line) for line in (tmp_path / "run" / "dropped_rows.jsonl").read_text().splitlines()]
    assert [(row["row"][-6:], row["reason"]) for row in listed] == [
        (f"line {i}", r) for i, r in enumerate(reasons, 6)
    ]
    printed = capsys.readouterr().out
    assert "The user speaks first" in printed  # the template's own words
    assert "line 7\n" in printed and "vicuna" not in printed and "rows.jsonl, line 9" in printed


def test_the_growth_from_turns_that_cannot_merge_is_printed(recipe, capsys):
    store = prepare(recipe([TWO_THOUGHTS], "erasing"))
    growth = store["train"].lengths.sum() / store["train"].lengths.max()
    assert f"{growth:.2f} times the tokens" in capsys.readouterr().out and growth > 1.3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "<|im_start|>assistant\nanother model's markers"}], "nothing to supervise.*no reply"),
        ([[user("Q" * 99), assistant("A")]], "nothing to supervise.*data.max_length=50"),
        ([{"prompt": "Q"}], "nothing to supervise.*data.regenerate"),
        ([*numbered(2), {"x": 1}], r"1 of 3 rows \(33%\).*data.max_dropped"),
        ([], "holds no rows"),
    ],
)
def test_unusable_data_stops_the_run_and_keeps_the_old_tokens(recipe, rows, message):
    old = prepare(recipe(numbered(3), max_length=50))
    with pytest.raises(UserError, match=f"(?s){message}"):
        prepare(recipe(rows, max_length=50))
    assert prepare(recipe(numbered(3), max_length=50)).details == old.details


def test_unchanged_tokens_are_reused_and_damaged_ones_rebuilt(recipe):
    same = recipe(numbered(5))
    prepare(same)
    file = same.tokens_dir / "train.tokens"
    content, written = file.read_bytes(), file.stat().st_mtime_ns
    prepare(recipe(numbered(5), workers=1, max_dropped=0.5))
    assert file.stat().st_mtime_ns == written
    file.write_bytes(content[:-4])
    prepare(same)
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    "change",
    [
        {"rows": [*numbered(9, "X"), TWO_THOUGHTS]},
        {"max_length": 45},
        {"max_rows": 5},
        {"held_out": 0.5},
        {"seed": 1},
        {"template": "endless"},
        {"template_options": {"thinking": "False"}},
        {"samples_per_conversation": 1},
        {"speakers": {"assistant": "assistant", "user": "tool"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_stale_tokens_are_rebuilt(recipe, change):
    base = {"rows": [*numbered(9, "P"), TWO_THOUGHTS], "template": "erasing"}
    assert prepare(recipe(**base))["train"].digest != prepare(recipe(**base | change))["train"].digest


def test_a_changed_tokenizer_in_the_same_folder_rebuilds_the_tokens(recipe, tmp_path, tiny_target):
    target = shutil.copytree(tiny_target(), tmp_path / "target")
    before = prepare(recipe(numbered(5), target=target))["train"].digest
    tiny_tokenizer(special=["<|end|>", "<|assistant|>", "<|user|>"]).save_pretrained(target)
    assert prepare(recipe(numbered(5), target=target))["train"].digest != before


def test_another_models_name_for_the_thinking_switch_is_refused(recipe):
    with pytest.raises(UserError, match=r"template_options\.thinking is no variable.*enable_thinking"):
        load_template(recipe([], "endless", template_options={"thinking": False}))


def test_a_small_input_starts_no_process(recipe, monkeypatch):
    monkeypatch.setattr(tokenizing, "ProcessPoolExecutor", None)
    assert row_counts_of(prepare(recipe(numbered(600)))).rows_kept == 600


@pytest.mark.integration
def test_worker_processes_write_the_same_store_as_one_process(recipe, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH_ROWS", 4)
    rows = [*numbered(20), {"x": 1}, *numbered(20, "X")]
    alone = recipe(rows, workers=1)
    prepare(alone)
    expected = (alone.tokens_dir / "manifest.json").read_text()
    shutil.rmtree(alone.tokens_dir)
    monkeypatch.setattr(tokenizing, "_tokenize_batch", None)  # in this process only
    prepare(recipe(rows, workers=2))
    assert (alone.tokens_dir / "manifest.json").read_text() == expected


def test_coverage_follows_the_draft_vocabulary_without_new_tokens(recipe):
    full = recipe([[user(f"Q{i}"), assistant("aaabbc")] for i in range(5)], held_out=0)
    assert row_counts_of(prepare(full)).coverage == {"train": 1}
    pruned = full.model_copy(update={"draft": full.draft.model_copy(update={"vocab_size": 3})})
    assert row_counts_of(prepare(pruned)).coverage == {"train": 6 / 7}  # the stop token, a and b


def test_only_the_runs_own_file_quotes_a_dropped_row(recipe, capsys):
    secrets = [{"messages": [user({"card": "SECRET"})]}, [{"role": "SECRET", "content": "x"}], "SECRET"]
    given = recipe([*numbered(20), *secrets])
    counts = row_counts_of(prepare(given))
    printed = capsys.readouterr()
    assert counts.rows_dropped == 3 and "SECRET" not in printed.out + printed.err + str(counts)
    assert "SECRET" in given.dropped_rows_file.read_text()
    stored = RowCounts(dropped_examples={"wrong type": ["a.jsonl, line 2: not 'SECRET'"]})
    assert stored.dropped_examples == {"wrong type": ["a.jsonl, line 2"]}


def test_tokens_of_a_later_version_are_refused_and_kept(recipe):
    given = recipe(numbered(10))
    folder = prepare(given).folder
    TOKENS.write(folder, TOKENS.read(folder) | {"version": TOKENS.version + 1})
    before = contents(folder)
    with pytest.raises(UserError, match="Upgrade eagle3-mla"):
        prepare(given)
    assert contents(folder) == before
