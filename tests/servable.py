"""Tiny DeepSeek targets of sizes that the engines take, and runs whose heads get drafts accepted."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import yaml
from typer.testing import CliRunner

from eagle3_mla.cli.main import app
from tests.published import KERNEL_SIZES
from tests.tiny import END, tiny_model, tiny_tokenizer

_SIZES = {"hidden_size": 64, "q_lora_rank": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
# The engines read the routing from keys that transformers does not write.
_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
SERVABLE = {**KERNEL_SIZES, **_SIZES, **_ROUTING, "moe_intermediate_size": 32}
_SCALES = {"embed_tokens": 10, "o_proj": 0.3, "lm_head": 5}


@dataclass(frozen=True)
class Run:
    target: Path
    prompts: Path
    recipe: Path
    folder: Path

    @property
    def head(self):
        return self.folder / "head"


def command(*arguments):
    """Runs `eagle3-mla` in this process. A user's mistake is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def once(make):
    """Make each thing once in a session. The first argument is `tmp_path_factory`, which cannot be hashed."""
    made = {}

    def cached(tmp_path_factory, *arguments):
        if arguments not in made:
            made[arguments] = make(tmp_path_factory, *arguments)
        return made[arguments]

    return cached


def confident(model, end=END):
    """Rescaled so that its replies are varied, confident and endless. As drawn, it repeats a token."""
    for name, weight in model.state_dict().items():
        weight.mul_(next((scale for part, scale in _SCALES.items() if part in name), 1))
    model.lm_head.weight.data[end] = 0
    return model


@once
def servable_target(tmp_path_factory, family):
    folder = tmp_path_factory.mktemp(f"servable-{family}")
    confident(tiny_model(family, **SERVABLE)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def new_run(tmp_path_factory, family="v3", target=None):
    """A recipe that trains on the target's own greedy answers."""
    root, draw = tmp_path_factory.mktemp("run"), random.Random(0)
    target = target or servable_target(tmp_path_factory, family)
    run = Run(target, root / "prompts.jsonl", root / "recipe.yaml", root / "out")
    words = ["red", "fish", "blue", "bird", "one", "two", "sings", "swims"]
    questions = (" ".join(draw.choices(words, k=draw.randint(2, 20))) for _ in range(24))
    run.prompts.write_text("".join(json.dumps({"prompt": question}) + "\n" for question in questions))
    regenerate = {"backend": "local", "temperature": 0, "max_new_tokens": 48}
    recipe = {
        "output_dir": str(run.folder),
        "target": {"model": str(run.target)},
        "data": {"path": str(run.prompts), "held_out": 0.1, "regenerate": regenerate},
        "train": {
            "steps": 70,
            "batch_labels": 256,
            "ttt_steps": 3,
            "learning_rate": 0.01,
            "dtype": "float32",
        },
    }
    run.recipe.write_text(yaml.safe_dump(recipe))
    return run


@once
def finished_run(tmp_path_factory):
    """With a full vocabulary. Tests share it: copy before changing."""
    run = new_run(tmp_path_factory)
    command("train", run.recipe)
    return run
