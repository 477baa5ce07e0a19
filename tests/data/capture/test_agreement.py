"""The target's agreement with the replies of each model and source."""

import re

import pytest
import torch

from benchmarks.tiny_targets import load_oracle
from tests.fixtures.chats import write_rows
from tests.fixtures.small_recipes import capture_with, small_recipe
from tests.fixtures.stages import prepare

pytestmark = pytest.mark.integration


def test_another_models_replies_show(tiny_target, tmp_path, capsys):
    oracle = load_oracle(tiny_target())

    def row(model, first):
        ids = [first, 7, 9]
        for _ in range(6):
            logits = oracle(torch.tensor([ids])).logits[0, -1]
            ids.append(int(logits.argmax() if model == "own" else logits.argmin()))
        return {"model": model, "input_ids": ids, "loss_mask": [0] * 3 + [1] * 6}

    logs = write_rows(tmp_path / "logs.jsonl", [row("own", 1), row("own", 2), row("other", 3)])
    more = write_rows(tmp_path / "more.jsonl", [row(None, 4)])
    recipe = small_recipe(
        tiny_target(), tmp_path / "run", {"data.path": f"[{logs}, {more}]", "data.held_out": 0}
    )
    capture_with(recipe, prepare(recipe))
    assert sorted(re.findall(r"  (.*% of \d+ tokens)", capsys.readouterr().out)) == [
        "logs, model other: 0% of 5 tokens",
        "logs, model own: 100% of 10 tokens",
        "more: 0% of 5 tokens",
    ]
