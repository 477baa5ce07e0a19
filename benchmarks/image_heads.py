"""What a head that saw only text loses on prompts with images, and whether one head suits both engines.

    python -m benchmarks.image_heads [key=value ...] [--seeds 0 1]

The mixed head is `quickstart-images`'. The text-only head has more text in place of the pictures, and takes
as many steps of as many labels. Two more mixed heads are trained for one token input alone. All are judged
on the target's greedy answers to new pictures and to text prompts that none has seen.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from benchmarks.drawn_pictures import write_pictures
from eagle3_mla.atomic import write_text
from eagle3_mla.cli import api
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.report.difference import against_first
from eagle3_mla.train.checkpoints.store import Checkpoints

RECIPE = "quickstart-images"
TEST_ROWS = 80  # of each kind
SPARE_TEXT = 1.05  # so that the text-only head does not begin a second epoch


def first_messages(path: Path) -> list[object]:
    return [json.loads(line)["messages"][0]["content"] for line in path.read_bytes().splitlines()]


def write_prompts(path: Path, prompts: Sequence[object]) -> None:
    rows = ({"messages": [{"role": "user", "content": prompt}]} for prompt in prompts)
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_data(base: api.Recipe, folder: Path) -> None:
    """Write the test prompts and each head's text. The recipe's own comes first, since it has answers."""
    answered = first_messages(base.answers_file)
    prompts = first_messages(shipped_folder() / "samples" / "quickstart.jsonl")
    used = [prompt for prompt in prompts if prompt in answered]
    unused = [prompt for prompt in prompts if prompt not in answered]
    splits = TokenStore(base.tokens_dir).splits.values()
    labels = sum(samples.labels.sum() for samples in splits)
    text_labels = sum(samples.labels[samples.image_counts == 0].sum() for samples in splits)
    rows = math.ceil(SPARE_TEXT * len(used) * labels / text_labels)
    write_prompts(folder / "text.jsonl", (used + unused[TEST_ROWS:])[:rows])
    write_prompts(folder / "new-text.jsonl", unused[:TEST_ROWS])
    write_pictures(folder / "new-pictures.parquet", TEST_ROWS, seed=1)
    write_prompts(folder / "mixed-text.jsonl", used)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/image_heads"))
    args = parser.parse_args()
    folder = args.out.resolve()
    shared = [*args.overrides, f"capture.dir={api.load_recipe(RECIPE, args.overrides).features_dir}"]
    base = api.load_recipe(RECIPE, shared)
    api.run_stage(base, "capture")
    write_data(base, folder)
    tests = json.dumps([str(folder / "new-pictures.parquet"), str(folder / "new-text.jsonl")])

    def train(name: str, seed: int, sources: Sequence[str | Path], *settings: str) -> api.Recipe:
        data = [f"data.path={json.dumps(list(map(str, sources)))}", f"data.eval_path={tests}"]
        # With one checkpoint, the test prompts choose nothing.
        fixed = ["data.max_rows=null", "train.save_every=100000", "train.eval_samples=1", f"seed={seed}"]
        output = f"output_dir={folder / f'{name}-{seed}'}"
        recipe = api.load_recipe(RECIPE, [*shared, *data, *fixed, output, *settings])
        api.run_stage(recipe, "train")
        return recipe

    lines = []
    for seed in args.seeds:
        sources = ["builtin:pictures", folder / "mixed-text.jsonl"]
        mixed = train("mixed", seed, sources)
        checkpoints = Checkpoints(mixed.checkpoints_dir)
        steps = checkpoints.progress(checkpoints.all()[-1]).step
        runs = [mixed, train("text-only", seed, [folder / "text.jsonl"], f"train.steps={steps}")]
        runs += [
            train(f"{only}-only", seed, sources, f"train.image_input={only}") for only in get_args(ImageInput)
        ]
        for image_input in get_args(ImageInput):
            heads = (run.run_dir for run in runs)
            report = api.evaluate(*heads, features=[mixed.run_dir], depth=3, image_input=image_input)
            lines.append(f"\nSeed {seed}, {steps} steps, judged with the input `{image_input}`:")
            for run, head in zip(runs, report.heads, strict=True):
                paired = against_first(report, head)
                for kind, estimate in head.by_images.items():
                    change = paired.by_images[kind].describe() if paired else ""
                    lines.append(f"  {run.run_dir.name:20}{kind:16}{estimate}  {change}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
