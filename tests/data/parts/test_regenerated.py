"""A regenerated part against the whole run that follows it."""

import itertools
import re

import pytest

from eagle3_mla.data.parts.regenerated import RegeneratedPart
from eagle3_mla.data.prepare.stage import prepare_tokens
from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.recipe import Recipe
from tests.fixtures.chats import write_rows
from tests.fixtures.stages import regenerate
from tests.stand_ins.chat_server import chat_server, completion


@pytest.fixture
def server(monkeypatch):
    """No two answers are alike, so an answer that comes twice was reused."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    numbers = itertools.count()

    def respond(body):
        if "messages" in body:
            return completion(f"Answer {next(numbers):04}")
        return {"choices": [{"text": f" prompt {next(numbers)}", "finish_reason": "stop"}]}

    with chat_server() as running:
        running.respond = respond
        yield running


@pytest.fixture
def recipe_with(tmp_path, tiny_target, server):
    def make(self_prompts=0, held_out=0.02, **sources):
        files = {
            key: str(write_rows(tmp_path / f"{key}.jsonl", [{"prompt": f"{key} {each}"} for each in numbers]))
            for key, numbers in sources.items()
        }
        regenerate = {"url": server.url, "concurrency": 1, "self_prompts": self_prompts}
        return Recipe(
            output_dir=tmp_path / "run",
            target={"model": str(tiny_target())},
            data={**files, "held_out": held_out, "regenerate": regenerate},
            train={"eval_samples": 10},
        )

    return make


def answer_part(recipe, share):
    pilot = RunInputs(recipe.changed({"output_dir": recipe.pilot_dir, "capture.dir": recipe.features_dir}))
    return RegeneratedPart(pilot, share).answer(Answers(RunInputs(recipe)), False, ())


def questions(server):
    return [request for request in server.requests if "messages" in request]


def texts(samples):
    return {sample.tokens.tobytes() for sample in samples}


@pytest.mark.parametrize(
    "data",
    [
        {"path": range(80)},  # all that is held out only makes up the minimum
        {"path": [*range(40), *range(40)]},
        {"path": range(40), "replay": range(60)},
        {"path": range(80), "eval_path": range(20)},
        {"path": range(40), "self_prompts": 48, "held_out": 0.4},
    ],
)
def test_the_run_keeps_the_parts_answers_and_its_sides(recipe_with, server, data):
    recipe = recipe_with(**data)
    pool = answer_part(recipe, 0.25)
    of_part = len(questions(server))
    regenerate(recipe)
    whole = prepare_tokens(RunInputs(recipe))
    rows = len(recipe.answers_file.read_text().splitlines())
    assert of_part < rows / 2
    assert len(questions(server)) == rows
    assert len(set(re.findall(r"Answer \d+", recipe.answers_file.read_text()))) == rows
    assert len(pool.tokens["held_out"]) >= 10
    for split in ("train", "held_out"):
        assert texts(pool.tokens[split]) <= texts(whole[split])
    assert pool.whole_labels == pytest.approx(whole["train"].labels.sum(), rel=0.15)


def test_another_share_answers_only_the_rows_that_it_adds(recipe_with, server):
    recipe = recipe_with(path=range(80))
    small = texts(answer_part(recipe, 0.25).tokens["train"])
    assert (len(small), len(server.requests)) == (16, 26)
    assert small < texts(answer_part(recipe, 0.5).tokens["train"])
    assert texts(answer_part(recipe, 0.25).tokens["train"]) == small
    assert len(server.requests) == 42


def test_a_run_lends_its_answers_only_to_the_same_rows(recipe_with, server):
    regenerate(recipe_with(path=range(80)))
    server.requests.clear()
    answer_part(recipe_with(path=range(80)), 0.25)
    assert not server.requests
    answer_part(recipe_with(path=range(100, 180)), 0.25)
    assert len(server.requests) == 26
