"""The held-out split, the evaluation set, replay, and each sample's source."""

import hashlib
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.conversations.fingerprints import of_conversation, of_tokens
from eagle3_mla.data.prepare import splitting
from eagle3_mla.data.prepare.splitting import IN_EVALUATION_SET, OVER_BUDGET, REPLACED_BY_EVALUATION_SET
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.rows.row_shapes import read_row
from eagle3_mla.data.sources.names import source_names
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import DataSettings, RowFormat
from tests.fixtures.chats import assistant, marked, numbered, recipe_for, user, write_rows
from tests.fixtures.request_logs import conversations_of, request_log, supervised_labels
from tests.fixtures.stages import prepare, regenerate
from tests.stored.write import recipe_of


@pytest.fixture
def recipe(tmp_path, tiny_target):
    def make(rows, replay=None, eval_path=None, **data):
        files = {"path": ("new", rows), "replay": ("old", replay), "eval_path": ("golden", eval_path)}
        data |= {key: write_rows(tmp_path / f"{name}.jsonl", r) for key, (name, r) in files.items() if r}
        return recipe_for(tmp_path, tiny_target(), **data)

    return make


def labels(store, split):
    """The first label such as Q7 in each sample."""
    tokenizer = tiny_tokenizer()
    return [re.search(r"[A-Z]\d+", marked(sample, tokenizer))[0] for sample in store[split]]


def sides(store):
    return set(labels(store, "train")), set(labels(store, "held_out"))


def system(content):
    return {"role": "system", "content": content}


def fingerprint(*messages):
    return of_conversation(read_row(list(messages), RowFormat()).content)


def test_the_hash_never_changes(recipe):
    def by_hand(before, text):
        return hashlib.blake2b(before + text, digest_size=8).digest()

    found = fingerprint(system("Be brief."), user("What is  a weir?"), assistant("A dam."), user("Why?"))
    assert found.turns[0].to_bytes(8) == by_hand(by_hand(bytes(8), b"Be brief."), b"What is a weir?")
    assert (*found.turns, found.rank) == (4418681520932979554, 11712614831640853290, 518830890)
    assert of_tokens([5, 6, 7, 8], [0, 0, 1, 1]).turns == (6967393961091703793,)
    held_out = labels(prepare(recipe(numbered(30), held_out=0.1)), "held_out")
    assert held_out == ["Q13", "Q8", "Q9", "Q15", "Q12", "Q14"]


def test_a_side_depends_on_neither_the_seed_nor_the_other_rows_nor_the_replies(recipe):
    train, held_out = sides(prepare(recipe(numbered(40), held_out=0.3)))
    later = [[user(f"Q{i}"), assistant("Other."), user("More?"), assistant("Yes.")] for i in range(40)]
    grown = sides(prepare(recipe([*numbered(30, "X"), *later[::-1], *numbered(40)], held_out=0.3, seed=5)))
    assert train < grown[0] and held_out < grown[1] and not grown[0] & grown[1] and len(held_out) > 5
    assert held_out < sides(prepare(recipe(numbered(40), held_out=0.6)))[1]


@pytest.mark.parametrize(
    "opening",
    [
        lambda i: [system("Be brief."), user(f"Q{i}")],
        lambda i: [system(f"The text is Q{i}."), user("Sum it up.")],
        lambda i: [user("Hello there!"), assistant("Hi."), user(f"Q{i}")],
        lambda i: [user("You work in /src."), user(f"Q{i}")],
    ],
)
def test_rows_that_start_alike_are_still_split_and_keep_their_continuations(recipe, opening):
    rows = [
        [*opening(i), assistant("Yes."), *more]
        for i in range(30)
        for more in ([], [user("So?"), assistant("So.")])
    ]
    train, held_out = sides(prepare(recipe(rows, held_out=0.3)))
    assert 3 < len(held_out) < 15 and not train & held_out


def test_the_time_in_a_system_prompt_does_not_part_two_requests():
    times = ("2026-05-01T09:59:58", "2026-05-02T10:00:03")
    assert len({fingerprint(system(f"It is {time}."), user("Q")) for time in times}) == 1


def test_a_first_turn_that_many_conversations_share_is_not_their_opening(recipe):
    rows = [[user("Be my tutor."), assistant("OK."), *row["messages"]] for row in numbered(30)]
    train, held_out = sides(store := prepare(recipe(rows, held_out=0.3)))
    assert 3 < len(held_out) < 15 and len(train | held_out) == 30
    assert sum("«OK." in marked(sample, tiny_tokenizer()) for sample in store["train"]) == 1
    assert not any("«OK." in marked(sample, tiny_tokenizer()) for sample in store["held_out"])


def test_a_conversation_with_most_of_the_rows_is_trained_on_and_more_turns_split_it(recipe, capsys):
    rows = [[user("Be my tutor."), assistant("OK."), *row["messages"]] for row in numbered(16)]
    assert not len(prepare(recipe(rows, held_out=0.49))["held_out"])
    assert re.search("Nothing is held out.*16 of the 16 rows.*split_turns", capsys.readouterr().err, re.S)
    assert 1 < len(prepare(recipe(rows, held_out=0.3, split_turns=2))["held_out"]) < 10
    with pytest.raises(UserError, match=r"Nothing is left to train on.*data\.held_out=1.*split_turns"):
        prepare(recipe(rows, held_out=1))


@pytest.mark.parametrize(("conversations", "expected"), [(31, 0), (32, 8), (200, 16)])
def test_enough_of_a_source_is_held_out_however_small_the_share(recipe, conversations, expected):
    assert len(prepare(recipe(numbered(conversations), held_out=0.0005))["held_out"]) == expected
    assert not len(prepare(recipe(numbered(conversations), held_out=0))["held_out"])


@pytest.mark.parametrize("replay_share", [0, 0.5])
def test_replay_holds_out_the_conversations_that_its_first_run_held_out(recipe, replay_share):
    old = request_log("request id", "sliding", "none", conversations=40, requests=3)
    before = supervised_labels(prepare(recipe(old, held_out=0.0005))["held_out"])
    store = prepare(recipe(numbered(70), old, held_out=0.0005, replay_share=replay_share))
    assert supervised_labels(store["held_out"]) == before and len(conversations_of(before)) == 10
    assert [each["held_out"] for each in row_counts_of(store).conversations.values()] == [16, 10]


def test_a_conversation_that_is_held_out_beyond_the_share_has_a_budget(recipe, monkeypatch):
    monkeypatch.setattr(splitting, "EXTRA_CONVERSATION_TOKENS", 1)
    rows = request_log("fixed", "whole", "none", conversations=32, requests=3)
    store = prepare(recipe(rows, held_out=0.0005))
    train, held_out = (conversations_of(supervised_labels(store[split])) for split in store.splits)
    assert (len(store["held_out"]), len(held_out), len(train)) == (8, 8, 24)
    assert row_counts_of(store).dropped == {OVER_BUDGET: 16}
    whole = prepare(recipe(rows, held_out=0.5))["held_out"]
    count = len(set(whole.conversations))
    assert len(whole) == 3 * count and len(set(whole.conversations[:count])) == count


def test_a_stock_reply_joins_no_conversations_and_is_on_one_side(recipe):
    refusal = assistant("I am sorry, but that is nothing that I can help with. Please ask something else.")
    rows = [[*row["messages"], user(f"More of {i}?"), refusal] for i, row in enumerate(numbered(30))]

    def refusals(samples):
        return sum("«I am sorry" in marked(sample, tiny_tokenizer()) for sample in samples)

    store = prepare(recipe(rows, held_out=0.3))
    assert 3 < len(store["held_out"]) < 15
    assert (refusals(store["train"]), refusals(store["held_out"])) == (len(store["train"]), 0)
    store = prepare(recipe(rows[1:], eval_path=rows[:1], held_out=0))
    assert (len(store["train"]), refusals(store["train"]), refusals(store["held_out"])) == (29, 0, 1)


def test_one_answer_after_different_reasoning_is_two_replies(recipe):
    rows = [
        [user("Q1"), assistant("42", reasoning_content=f"R{i}"), user("Sure?"), assistant(f"A{i}")]
        for i in range(3)
    ]
    assert row_counts_of(prepare(recipe(rows, held_out=0, reasoning="keep"))).replies == 6


def test_rows_of_tokens_stay_with_their_continuations(recipe):
    tokenizer = tiny_tokenizer()

    def row(i, turns):
        return {
            "input_ids": tokenizer.encode(f"Q{i:02}ok", add_special_tokens=False) * turns,
            "loss_mask": [0, 0, 0, 1, 1] * turns,
        }

    train, held_out = sides(prepare(recipe([row(i, n) for i in range(30) for n in (1, 2)], held_out=0.3)))
    assert held_out and not train & held_out


def test_the_evaluation_set_is_held_out_whole_and_kept_out_of_training(recipe):
    more = [user("More?"), assistant("Yes.")]
    golden = [*numbered(7, "E"), [user("E7"), assistant("Yes."), *more]]
    repeats = [
        [user("E0"), assistant("No.")],
        [user("E1"), assistant("No."), *more],
        [user("E7"), assistant("No.")],
        [user("E7"), assistant("Yes."), user("Another branch?"), assistant("No.")],
    ]
    store = prepare(recipe([*repeats, *numbered(4)], eval_path=golden, held_out=0, max_rows=8))
    assert sides(store) == ({f"Q{i}" for i in range(4)}, {f"E{i}" for i in range(8)})
    assert row_counts_of(store).dropped == {IN_EVALUATION_SET: 4}
    with pytest.raises(UserError, match="Nothing is left to train on beside"):
        prepare(recipe(repeats, eval_path=golden))
    with pytest.raises(UserError, match=r"(?s)No row of the evaluation set.*no reply"):
        prepare(recipe(numbered(9), eval_path=[{"prompt": "E0"}]))


def test_an_evaluation_set_moves_no_held_out_row_into_training(recipe):
    train, held_out = sides(prepare(recipe(numbered(20), held_out=0.3)))
    store = prepare(recipe(numbered(20), eval_path=numbered(2, "E"), held_out=0.3))
    assert sides(store) == (train, {"E0", "E1"})
    assert row_counts_of(store).dropped == {REPLACED_BY_EVALUATION_SET: len(held_out)}


def test_replay_fills_its_share_of_the_training_rows_and_keeps_all_it_holds_out(recipe, capsys):
    old = numbered(60, "R")
    old_train, old_held_out = sides(prepare(recipe(old, held_out=0.2)))
    new_train, new_held_out = sides(prepare(recipe(numbered(20), held_out=0.2)))
    before = set()
    for share, rows in [(0, 0), (0.25, len(new_train) // 3), (0.5, len(new_train)), (1, len(old_train))]:
        train, held_out = sides(
            prepare(recipe(numbered(20), old, held_out=0.2, replay_share=share, seed=rows))
        )
        assert held_out == old_held_out | new_held_out and len(train & old_train) == rows
        assert before | new_train <= train
        assert f"old: {rows} rows to train on" in capsys.readouterr().out
        before = train


def test_dropped_rows_make_no_room_for_replay(recipe):
    store = prepare(recipe([*numbered(4), *[{"x": 1}] * 4], numbered(20, "R"), held_out=0, max_dropped=1))
    assert sorted(store["train"].sources) == [0] * 4 + [1] * 4


def test_samples_know_their_source_and_any_prefix_covers_all(recipe):
    store = prepare(recipe(numbered(9), numbered(60, "R"), numbered(3, "E"), held_out=0.3))
    assert store.source_names == ["new", "old", "golden"]
    for split in store.splits:
        assert ["QRE"[source] for source in store[split].sources] == [
            name[0] for name in labels(store, split)
        ]
    assert store["held_out"].sources[:8].tolist() == [1, 2, 1, 2, 1, 2, 1, 1]


def test_a_new_name_changes_no_digest(recipe, tmp_path):
    before = prepare(recipe(numbered(5)))
    named = prepare(recipe(None, path=[{"path": str(tmp_path / "new.jsonl"), "name": "support"}]))
    assert (named.source_names, named.digests) == (["support"], before.digests)


def test_regenerated_rows_keep_their_side_and_their_source(recipe):
    def greeted(label):  # an answer that is cut off ends the conversation before its label
        return [{"turns": ["Hi" + "!?"[label == "Q"] * (i + 1), f"{label}{i}"]} for i in range(8)]

    def settings(new, old, **more):
        return recipe(new, old, numbered(2, "E"), held_out=0.4, replay_share=0.3, **more)

    answered = [
        [
            [user(row["turns"][0]), assistant("Hi"), user(row["turns"][1]), assistant("A")]
            for row in greeted(label)
        ]
        for label in "QR"
    ]
    expected = row_counts_of(prepare(settings(*answered))).sources
    anew = settings(greeted("Q"), greeted("R"), regenerate={"backend": "local", "max_new_tokens": 3})
    regenerate(anew)
    assert row_counts_of(prepare(anew)).sources == expected
    assert expected["old"]["train"] and expected["old"]["held_out"]


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/home/ann/week-1.jsonl.gz", "builtin:quickstart", "org/chats"], ["week-1", "quickstart", "chats"]),
        (["/home/ann/logs/**/*.jsonl", "/home/ann/may-*.csv", "."], ["logs", "may", "data"]),
        (["/x/a/train.jsonl", "/x/b/train.jsonl"], ["a/train", "b/train"]),
        ([{"path": "org/chats", "split": split} for split in ("a", "b")], ["chats/a", "chats/b"]),
        (["a.csv", "a.json", {"path": "b", "name": "a"}], ["a-2", "a-3", "a"]),
    ],
)
def test_sources_get_short_distinct_names(paths, names):
    assert source_names(DataSettings(path=paths).sources) == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_path": [{"path": "b", "weight": 1}]}, "no weights in eval_path"),
        ({"replay": [{"path": path, "name": "x"} for path in "bc"]}, "two sources named 'x'"),
    ],
)
def test_sources_that_make_no_sense_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        DataSettings(path="a", **settings)


def test_a_run_with_the_earlier_split_keeps_it_for_as_long_as_it_is_in_use(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "stored" / "1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    run = recipe_of("eagle3")
    old = TokenStore(run.tokens_dir)
    assert (old.source_names, old["train"].sources.tolist()) == (["data"], [0, 0, 0])
    assert prepare(run).digests == old.digests
    shutil.copytree(run.tokens_dir, "kept")
    shutil.rmtree(run.features_dir)
    shutil.rmtree(run.tokens_dir)
    assert prepare(run).digests == old.digests
    shutil.rmtree(run.checkpoints_dir)
    shutil.copytree("kept", run.tokens_dir, dirs_exist_ok=True)
    assert prepare(run).digests != old.digests
