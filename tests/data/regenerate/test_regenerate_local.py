"""Regeneration with the project's own runtime, against transformers."""

import json

import pytest
import torch

from benchmarks.tiny_targets import END, load_oracle, save_tiny_target, tiny_tokenizer
from eagle3_mla.data.conversations.conversation import Message
from eagle3_mla.data.regenerate import local
from eagle3_mla.data.regenerate.conversation_replay import Replay
from eagle3_mla.data.regenerate.self_prompts import OPENINGS
from eagle3_mla.data.rows.row_shapes import read_row
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import cache_rows_that_fit, decoding_obstacle
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.machine import USABLE, Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.chats import TOOL_TURNS, Masks, numbered, recipe_for, user, write_rows
from tests.fixtures.stages import prepare, regenerate

STOPS = [END, *range(40)]  # a random model rarely writes one given token


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_target(tmp_path_factory.mktemp("target"), "v3", eos_token_id=STOPS, num_hidden_layers=2)


def local_recipe(folder, target, rows, max_length=400, **settings):
    folder.mkdir(exist_ok=True)
    data = {"path": write_rows(folder / "rows.jsonl", rows)} if rows else {}
    settings = {"backend": "local", "max_new_tokens": 10, "batch_size": 3, **settings}
    return recipe_for(
        folder, target, held_out=0, max_dropped=1, max_length=max_length, regenerate=settings, **data
    )


def stored(recipe):
    with recipe.answers_file.open() as file:
        return [json.loads(line) for line in file]


def test_every_supervised_token_is_what_transformers_generates_there(tmp_path, target):
    rows = [{"turns": [f"Question {i}", "And?", "So?"]} for i in range(6)]
    recipe = local_recipe(tmp_path, target, [*rows, [user("Q" * 500)]], temperature=0)
    regenerate(recipe)
    oracle, tokenizer, replies = load_oracle(target), tiny_tokenizer(), []
    *conversations, too_long = stored(recipe)
    assert too_long["regeneration_failed"]["reason"] == "prompt too long"
    for messages in (row["messages"] for row in conversations):
        for end in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(
                messages[:end], add_generation_prompt=True, return_dict=False
            )
            expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[
                0, len(prompt) :
            ]
            assert messages[end]["token_ids"] == expected.tolist()
            assert ("finish_reason" in messages[end]) == (expected[-1] not in STOPS)
            replies.append(messages[end])
    assert len(replies) > len(rows) and any("finish_reason" in reply for reply in replies)
    for sample in prepare(recipe)["train"]:
        likeliest = oracle(torch.tensor(sample.tokens[None, :-1]).long()).logits[0].argmax(-1).numpy()
        assert (likeliest == sample.tokens[1:])[sample.mask[1:]].all()


def test_a_resumed_run_samples_the_answers_of_an_unbroken_one(tmp_path, target, monkeypatch):
    recipe = local_recipe(tmp_path, target, numbered(10), temperature=1)
    regenerate(recipe)
    expected = recipe.answers_file.read_bytes()
    recipe.answers_file.write_bytes(b"".join(expected.splitlines(keepends=True)[3:7]))
    requests, request = [], local.Request
    monkeypatch.setattr(local, "Request", lambda *values: requests.append(values) or request(*values))
    regenerate(local_recipe(tmp_path, target, numbered(10), temperature=1, batch_size=2))
    assert recipe.answers_file.read_bytes() == expected and len(requests) == 6


def test_without_data_the_target_writes_varied_prompts_and_answers_them(tmp_path, target):
    recipe = local_recipe(tmp_path, target, [], self_prompts=14)
    regenerate(recipe)
    conversations = [row["messages"] for row in stored(recipe)]
    assert [[message["role"] for message in messages] for messages in conversations] == [
        ["user", "assistant"]
    ] * 14
    prompts = {messages[0]["content"] for messages in conversations}
    guided = [prompt for prompt in prompts if prompt.startswith(tuple(OPENINGS))]
    assert len(prompts) == 14 and 7 <= len(guided) < 14 and len({prompt[:3] for prompt in guided}) > 4


def test_prompt_tokens_limits_what_the_target_writes_as_a_prompt(tmp_path, target):
    settings = {"self_prompts": 8, "prompt_openings": ["Q"]}
    longest = []
    for limit in (None, 3):
        recipe = local_recipe(tmp_path / str(limit), target, [], prompt_tokens=limit, **settings)
        regenerate(recipe)
        longest.append(max(len(row["messages"][0]["content"]) for row in stored(recipe) if "messages" in row))
    assert longest[1] <= 1 + 3 < longest[0]


def test_the_batch_shrinks_to_the_memory_and_a_target_too_large_is_sent_to_a_server(
    tmp_path, target, monkeypatch
):
    loaded, recipe = load_target(ModelWeights(str(target))), local_recipe(tmp_path, target, numbered(3))
    weights = sum(tensor.nbytes for tensor in loaded.parameters())
    row = loaded.new_cache(1, 409).blocks[0].nbytes
    batches, decoder = [], local.PlainDecoder
    monkeypatch.setattr(local, "PlainDecoder", lambda t, s: batches.append(s.batch_size) or decoder(t, s))

    def leave_room_for(size):
        monkeypatch.setattr(Machine, "here", lambda _: Machine(None, size / USABLE))

    leave_room_for(weights + 2.5 * row)
    regenerate(recipe)
    assert batches == [2]
    monkeypatch.delattr(local, "load_target")
    for size, cause in ((weights / 2, "its weights take"), (weights + row / 2, "no room for 409 tokens")):
        leave_room_for(size)
        regenerate(recipe)  # finished answers need no room
        with pytest.raises(UserError, match=rf"{cause}.*data\.regenerate\.url"):
            regenerate(local_recipe(tmp_path, target, numbered(3), temperature=0), overwrite=True)
    assert len(stored(recipe)) == 3


def test_answers_come_from_recorded_rounds_and_equal_the_eager_ones(tmp_path, target, monkeypatch):
    recipes, replays = [local_recipe(tmp_path / name, target, numbered(3)) for name in "ab"], []
    regenerate(recipes[0])

    def best(decoder):
        return CudaGraphRounds(decoder, lambda play: lambda: replays.append(play) or play())

    monkeypatch.setattr(CudaGraphRounds, "best", best)
    regenerate(recipes[1])
    eager, recorded = ([row["messages"] for row in stored(recipe)] for recipe in recipes)
    assert len(replays) > len(set(replays)) and eager == recorded


def test_other_weights_in_the_same_folder_make_the_answers_stale(tmp_path):
    target = save_tiny_target(tmp_path / "target", "llama", num_hidden_layers=1)
    regenerate(local_recipe(tmp_path, target, numbered(1)))
    save_tiny_target(target, "llama", seed=1, num_hidden_layers=1)
    with pytest.raises(UserError, match="the model was"):
        regenerate(local_recipe(tmp_path, target, numbered(1)))


@pytest.mark.parametrize(
    ("text", "goes_on"),
    [
        ('Hm.<call>functions.sky:0{"at": "Oslo"}</call>', True),
        ('Hm.<call>functions.sky:0{"at":"Oslo"}</call>', True),
        ('Hm.<call>functions.sky:0{"at": "Rome"}</call>', False),
        ("Hm.", False),
    ],
)
def test_generated_text_continues_a_conversation_only_with_the_recorded_call(text, goes_on):
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "<call>{{ c.id }}{{ c.function.arguments }}</call>{% endfor %}<e>{% endfor %}"
    )
    writer, replay = Masks(template).encoder.writer, Replay(0, "", read_row(TOOL_TURNS, RowFormat()).content)
    replay.add_reply(*local.lift_recorded_calls(Message("assistant", text), replay, writer))
    assert replay.finished != goes_on
    assert replay.history[-1].content == ("rain" if goes_on else text)

    plain = Replay(0, "", read_row({"turns": ["Q1", "Q2"]}, RowFormat()).content)
    plain.add_reply(*local.lift_recorded_calls(Message("assistant", text), plain, writer))
    assert plain.finished == ("<call>" in text)


def test_devices_share_the_weights_and_recorded_states_take_room_from_the_cache(target):
    loaded = load_target(ModelWeights(str(target)), "float32")
    weights, row = (
        sum(tensor.nbytes for tensor in loaded.parameters()),
        loaded.new_cache(1, 100).blocks[0].nbytes,
    )
    most = Machine(0.6 * weights / USABLE, 1e12)
    assert decoding_obstacle(loaded.config, torch.float32, [most])
    assert decoding_obstacle(loaded.config, torch.float32, [most, most]) is None
    machine = Machine((weights + 4.5 * row) / USABLE, 0)
    assert [
        cache_rows_that_fit(loaded.config, torch.float32, machine, 100, extra) for extra in (0, row // 100)
    ] == [4, 2]


def test_equal_prompts_get_their_own_answers_whose_text_has_no_stop_token(tmp_path, target):
    recipe = local_recipe(tmp_path, target, [[user("Q")]] * 8, temperature=1)
    regenerate(recipe)
    answers = [row["messages"][1] for row in stored(recipe) if "messages" in row]
    assert len({tuple(answer["token_ids"]) for answer in answers}) > 4
    stopped = [answer for answer in answers if "finish_reason" not in answer]
    assert stopped and all(a["content"] == tiny_tokenizer().decode(a["token_ids"][:-1]) for a in stopped)


def test_failures_alone_are_no_reason_to_refuse(tmp_path, target):
    with pytest.raises(UserError, match="None of the 1 rows"):
        regenerate(local_recipe(tmp_path / "failed", target, [[user("Q" * 500)]]))
    regenerate(local_recipe(tmp_path / "failed", target, numbered(3)))
