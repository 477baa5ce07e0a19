"""A run that release 219603e split keeps its tokens, and gets them back if they are lost."""

import shutil

import pytest

from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT
from tests.fixtures.chats import SMALL_TEMPLATES, recipe_for, write_rows
from tests.fixtures.request_logs import request_log
from tests.fixtures.stages import prepare
from tests.fixtures.stored_runs import unpack
from tests.stored.write import recipe_of

# The system prompt and the sources of a recipe, and the digests of the tokens that 219603e prepared from it.
CASES = {
    "ids": ("request id", ["path"], {"train": "89abfbb35235e595", "held_out": "d5cd0d7ac93f6866"}),
    "repeats": ("fixed", ["path"], {"train": "064ae84c3decbca8", "held_out": "bcf0f13873dcc77c"}),
    "replay": (
        "date in words",
        ["path", "replay"],
        {"train": "49d715d1479353f0", "held_out": "f9a8901c1915247d"},
    ),
    "evaluation set": (
        "fixed",
        ["path", "replay", "eval_path"],
        {"train": "a76ce36aacd525d6", "held_out": "b3700b7b7fbd973f"},
    ),
}


def recipe_of_case(case, folder, target):
    system, roles, _ = CASES[case]
    (template := folder / "template.jinja").write_text(SMALL_TEMPLATES["plain"])
    logs = {"path": (6, 0), "replay": (34, 1), "eval_path": (2, 0)}  # the conversations, and their seed
    files = {
        role: write_rows(
            folder / f"{role}.jsonl", request_log(system, "whole", "retries", logs[role][0], 3, logs[role][1])
        )
        for role in roles
    }
    return recipe_for(folder, target, seed=3, held_out=0.2, replay_share=0.3, chat_template=template, **files)


@pytest.mark.parametrize("case", CASES)
def test_lost_tokens_are_made_again_as_the_checkpoints_know_them(tmp_path, tiny_target, case):
    recipe = recipe_of_case(case, tmp_path, tiny_target())
    digests = CASES[case][2]
    (checkpoint := recipe.checkpoints_dir / "step-1").mkdir(parents=True)
    CHECKPOINT.write(checkpoint, {"meaning": {"tokens": digests}})
    assert prepare(recipe).digests == digests
    assert prepare(recipe).digests == digests
    shutil.rmtree(recipe.checkpoints_dir)
    assert prepare(recipe).digests != digests


def test_tokens_that_record_no_conversations_stay_only_while_they_are_in_use(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(4, tmp_path))
    run = recipe_of("eagle3")
    old = TokenStore(run.tokens_dir)
    assert not prepare(run)["train"].records_conversations
    assert sorted(old["train"].conversations) == list(range(len(old["train"])))
    shutil.rmtree(run.checkpoints_dir)
    shutil.rmtree(run.features_dir)
    assert prepare(run)["train"].records_conversations
