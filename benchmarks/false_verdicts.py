"""How often `compare` calls a fine-tune better when it had nothing to learn.

python -m benchmarks.false_verdicts [--seeds 40] [--checkpoints 10] [--held-out 24]

The target is tiny, with weights so large that it is chaotic, and it chooses between two tokens. On random
text its choice is a coin toss that no head can learn, so all heads are equally good while they differ from
sample to sample. Each seed fine-tunes the last checkpoint of the seed before, at a constant rate, so that
nothing favours a late checkpoint. It holds out new conversations, chooses its best checkpoint on them as
every run does, and is judged on them.

The chosen head is also measured on the next seed's conversations. A gain there would mean that there was
something to learn after all.

`compare` gives no verdict on random text, which is not the target's own. That test is turned off here, since
it would hide every false verdict.
"""

import argparse
import json
import random
import shutil
import statistics
import string
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.tiny_targets import tiny_model, tiny_tokenizer
from eagle3_mla.cli import api
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.compare.comparison import Candidate

TRAINING_ROWS = 64
STEPS_BETWEEN_CHECKPOINTS = 2
RATE = 4e-3
LENGTHS = {"user": 16, "assistant": 32}  # in letters, each of which is a token


def random_text(draw: random.Random, length: int) -> str:
    return "".join(draw.choices(string.ascii_letters, k=length))


def write_conversations(path: Path, count: int, seed: int) -> Path:
    draw = random.Random(seed)
    rows = (
        {
            "messages": [
                {"role": role, "content": random_text(draw, length)} for role, length in LENGTHS.items()
            ]
        }
        for _ in range(count)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@torch.no_grad()
def save_coin_target(folder: Path) -> Path:
    """Write a target whose best token is 0 or 1, each half of the time."""
    model = tiny_model("llama", tie_word_embeddings=False, initializer_range=1.0)
    tokenizer = tiny_tokenizer()
    draw = random.Random(-1)
    prompts = [[{"role": "user", "content": random_text(draw, LENGTHS["user"])}] for _ in range(512)]
    texts = [
        tokenizer.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        + random_text(draw, LENGTHS["assistant"])
        for prompt in prompts
    ]
    states = model.model(torch.tensor(tokenizer(texts).input_ids)).last_hidden_state
    mean = F.normalize(states[:, -LENGTHS["assistant"] :].mean((0, 1)), dim=0)
    rows = model.lm_head.weight
    side = rows[0] - (rows[0] @ mean) * mean
    rows.zero_()
    rows[:2] = torch.stack([side, -side])
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def base_recipe(root: Path) -> Recipe:
    settings = {
        "target.model": save_coin_target(root / "target"),
        "data.path": write_conversations(root / "train.jsonl", TRAINING_ROWS, seed=0),
        "data.held_out": 0,
        "capture.dir": root / "store",
        "capture.max_perplexity": 1e9,  # random weights predict no text
        "train.dtype": "float32",
        "train.export_dtype": "float32",
        "train.ttt_steps": 3,
        "train.batch_labels": 256,
        "train.learning_rate": RATE,
        "train.warmup": 0,
        "train.cooldown": 0,
        "output_dir": root / "first",
    }
    return api.load_recipe("quickstart", [f"{key}={value}" for key, value in settings.items()])


def trained(recipe: Recipe, next_start: Path) -> None:
    """Train, and copy the last checkpoint to `next_start`, where it belongs to no run."""
    api.run_stage(recipe, "train")
    shutil.copytree(max(recipe.checkpoints_dir.glob("step-*")), next_start)


def judged(start: Path, run: Path, text_of: Path) -> Candidate:
    with mock.patch("eagle3_mla.serving_eval.evaluate.from_features.foreign_sources", return_value=[]):
        return api.compare(start, run, features=[text_of]).candidates[0]


def mean_gain(candidates: list[Candidate]) -> str:
    gains = [candidate.overall.difference for candidate in candidates]
    error = statistics.stdev(gains) / len(gains) ** 0.5
    return f"{statistics.mean(gains):+.4f} (standard error {error:.4f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=40)
    parser.add_argument("--checkpoints", type=int, default=10, help="that each run chooses among")
    parser.add_argument("--held-out", type=int, default=24, help="conversations of each seed")
    parser.add_argument("--first-steps", type=int, default=100, help="that train the first head")
    args = parser.parse_args()

    chosen_on: list[Candidate] = []
    fresh: list[Candidate] = []
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            base = base_recipe(root)
            trained(base.changed({"train.steps": args.first_steps}), root / "start-1")
        for seed in range(1, args.seeds + 1):
            start = root / f"start-{seed}"
            run = root / f"run-{seed}"
            held_out = write_conversations(root / f"held-out-{seed}.jsonl", args.held_out, seed)
            settings = {
                "seed": seed,
                "output_dir": run,
                "data.eval_path": str(held_out),
                "draft.init_from": str(start),
                "train.steps": args.checkpoints * STEPS_BETWEEN_CHECKPOINTS,
                "train.eval_every": STEPS_BETWEEN_CHECKPOINTS,
            }
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                trained(base.changed(settings), root / f"start-{seed + 1}")
                chosen_on.append(judged(start, run, run))
                if seed > 1:
                    fresh.append(judged(root / f"start-{seed - 1}", root / f"run-{seed - 1}", run))
            found = chosen_on[-1]
            figures = f"{found.overall.baseline:.3f} {found.overall.describe()}"
            print(f"Seed {seed}: {figures}, best of {found.tries}: {found.verdict}", flush=True)

    above_zero = sum(candidate.overall.verdict == "better" for candidate in chosen_on)
    print(f"Verdicts of {args.seeds} seeds: {dict(Counter(candidate.verdict for candidate in chosen_on))}")
    print(f"The 95% interval alone, with no allowance for the choice, lies above zero for {above_zero}.")
    print(f"Mean gain on the samples that the head was chosen on: {mean_gain(chosen_on)}")
    print(f"Mean gain on the next seed's samples: {mean_gain(fresh)}")


if __name__ == "__main__":
    main()
