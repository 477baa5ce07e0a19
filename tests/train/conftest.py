import json

import pytest
import yaml

from tests.fixtures.random_heads import write_conversations
from tests.train.jobs import Job


@pytest.fixture(scope="session")
def job_recipe(tiny_target, tmp_path_factory):
    """A step takes one conversation, in several packs. Some have one label, which only one rank can get.

    The start is random and the loss is KL, so that two runs can be compared closely on any processor. Then a
    rounding error stays near 1e-6. A start that is fitted on so few conversations is ill-conditioned, and
    turns it into 2e-4 within a dozen steps. The LK losses have a kink where q equals p, and a token that
    rounding puts on its other side changes a gradient by 1e-4 at once.
    """
    folder = tmp_path_factory.mktemp("job")
    data = write_conversations(folder / "conversations.jsonl", 12)
    with data.open("a") as file:
        for letter in "abcdef":
            messages = [
                {"role": "user", "content": f"say {letter}"},
                {"role": "assistant", "content": letter},
            ]
            print(json.dumps({"messages": messages}), file=file)
    recipe = {
        "target": {"model": str(tiny_target()), "dtype": "float32"},
        "data": {"path": str(data), "held_out": 0.34},
        "capture": {"max_perplexity": 1e9},
        "draft": {"vocab_size": 200},
        "train": {
            "steps": 6,
            "batch_labels": 1,
            "pack_rows": 12,
            "ttt_steps": 2,
            "start": "random",
            "dtype": "float32",
            "save_every": 2,
            "export_dtype": "float32",
        },
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@pytest.fixture
def job(job_recipe, tmp_path):
    return Job(job_recipe, tmp_path / "run")


@pytest.fixture(scope="session")
def unbroken(job_recipe, tmp_path_factory):
    """The finished job, from one process. Tests share it: copy before changing."""
    return Job(job_recipe, tmp_path_factory.mktemp("unbroken") / "run").run()
