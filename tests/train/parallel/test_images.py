"""Runs on an agent's log with screenshots: as several real processes, and killed."""

import json
import signal
from functools import partial

import pytest
import yaml

from tests.fixtures import faults
from tests.fixtures.chats import assistant, user, write_rows
from tests.fixtures.image_rows import said, shown
from tests.fixtures.jobs import Job, assert_same_learning, write_job_recipe
from tests.fixtures.servable_targets import once
from tests.fixtures.vision_targets import picture, vision_target

pytestmark = pytest.mark.slow
SYSTEM = {"role": "system", "content": "Look at the screen and say what you see. " * 4}


def sigkill(*_):
    signal.raise_signal(signal.SIGKILL)


def requests_of(task):
    """Each request repeats the earlier ones. All tasks begin on one screen, and every third has no other."""
    messages = [SYSTEM, user([shown(picture(0)), said(f"Task {task}")])]
    for turn in range(3):
        messages = [*messages, assistant(f"In task {task} I press key {turn}.")]
        yield {"messages": messages}
        screen = [shown(picture(10 * task + turn + 1, 24 + 9 * turn))] if task % 3 else []
        messages = [*messages, user([said("Done."), *screen])]


@once
def unbroken_with_images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("screens")
    file = write_job_recipe(vision_target(tmp_path_factory, "kimi-k2.5").folder, folder)
    rows = [row for task in range(9) for row in requests_of(task)]
    rows += [{"messages": [user(f"Say {word}"), assistant(f"{word} it is.")]} for word in "abcdef"]
    recipe = yaml.safe_load(file.read_text())
    write_rows(folder / "conversations.jsonl", rows)
    recipe["capture"] |= {"dtype": "float32", "shard_tokens": 400}
    recipe["train"] |= {"batch_labels": 150, "pack_rows": 40}
    file.write_text(yaml.safe_dump(recipe))
    return Job(file, folder / "run").run()


@pytest.fixture
def reference(tmp_path_factory):
    return unbroken_with_images(tmp_path_factory)


@pytest.fixture
def job(reference, tmp_path):
    return Job(reference.recipe_file, tmp_path / "run")


@pytest.mark.parametrize(
    "overrides",
    [
        ["capture.mode=online", "capture.backend=streamed", "capture.window_tokens=6000"],
        [],
        ["capture.mode=online"],
        ["capture.mode=rolling", "capture.disk_gb=0.012"],
    ],
    ids=lambda overrides: " ".join(overrides) or "stored",
)
def test_two_ranks_that_are_killed_and_resume_learn_what_one_process_does(job, reference, overrides):
    job = job.but(*overrides)
    killed = partial(faults.before_step, sigkill, [3])
    job.start(2, fault=killed).wait(-signal.SIGKILL, -signal.SIGKILL)
    assert job.checkpoints()[-1] == 2
    printed = job.start(2).wait()
    assert "2 ranks under DDP" in printed[0] and "with images" in printed[0]
    assert_same_learning(job, reference)
    assert json.loads((job.folder / "head" / "config.json").read_text())["eagle3_mla_images"]
