"""What a head loses by training on another model's answers, and how far its held-out estimate is off.

    python -m benchmarks.foreign_text [key=value ...] [--seeds 0 1] [--try "key=value ..." ...] [--decode N]

The target is SmolLM2-360M. One head trains on its own greedy answers to the quickstart's prompts, for one
epoch. Another trains on SmolLM2-135M's answers to the same prompts, for as many steps of as many supervised
tokens, and so does each variant of `--try`. All are judged as a greedy chain of 3 on the held-out prompts:
on the features of the target's own answers, which give a decoder's rounds, and on those of the 135M's, which
give the estimate that such a run reports. `--decode` also runs the decoder on N of those prompts.
Rounding changes a bfloat16 target's answers from pass to pass, so each head decodes somewhat different text.

The trainer has none of the following methods, so this benchmark cannot repeat their trials. Each trial was
one EAGLE-3 run with seed 0 on the 135M's answers. The figures are changes of the acceptance length on the
target's own answers, with 95% intervals that do not cover the seed. p is the target's probability.

    Weigh a draft by the product of p over the text's tokens after the anchor   -0.002 (-0.012 to +0.010)
    The same with p / max p, which is 1 on the target's own greedy answers      -0.006 (-0.016 to +0.003)
    With p / max p, the anchor counted too, and each step's mean weight at 1    -0.026 (-0.037 to -0.015)
    Later drafts trained on the target's greedy rollouts of two tokens          +0.015 (+0.003 to +0.027)

Three other estimates were tried too. All count a later draft only where the text followed the target's first
choice. The table gives each one's error against the target's own answers. In its last column the target is
the 135M, with the quickstart's head, and the text is the 360M's answers to 130 prompts that are new to it.

                                                       Head of the 135M's answers   Of its own   The 135M
    The trainer's estimate                                                 +0.061       +0.015     -0.051
    Other later drafts count as rejected                                   +0.032       -0.011     -0.074
    They are left out, and the others reweighted                           +0.061       +0.016     -0.048
    The same, only for anchors that follow the target                      +0.119       +0.069     -0.027
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.recipe_variants import continue_variant
from eagle3_mla.atomic import write_text
from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline.held_out_prompts import held_out_questions
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.batches.schedule import Schedule
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.manifest import fingerprint
from eagle3_mla.serving_eval.report.difference import against_first

RECIPE = "quickstart"
DEPTH = 3
ANSWER_TOKENS = 128  # as in the quickstart's data
BOTH = (
    "target.model=HuggingFaceTB/SmolLM2-360M-Instruct",
    "target.dtype=bfloat16",
    "data.max_rows=850",
    "data.held_out=0.17",
    # With one checkpoint, the held-out prompts choose nothing.
    "train.save_every=100000",
    "train.eval_samples=1",
)
OWN_ANSWERS = (
    "data.regenerate.backend=local",
    f"data.regenerate.max_new_tokens={ANSWER_TOKENS}",
    "data.regenerate.temperature=0",
    "data.regenerate.batch_size=224",
    "data.regenerate.record_features=true",
)


def held_out_prompts(recipe: api.Recipe) -> list[str]:
    """Return the run's held-out prompts, as the chat template renders them."""
    count = len(TokenStore(recipe.tokens_dir)["held_out"])
    return [question.turns[0] for question in held_out_questions(ResolvedRun(recipe), count)]


def write_questions(path: Path, answers_file: Path, rendered: Sequence[str]) -> None:
    """Write the user's message of each `rendered` prompt: the longest answered one that it contains."""
    messages = [json.loads(line)["messages"][0] for line in answers_file.read_bytes().splitlines()]
    messages.sort(key=lambda message: -len(message["content"]))
    chosen = (next(each for each in messages if each["content"] in prompt) for prompt in rendered)
    write_text(path, "".join(json.dumps({"messages": [message]}) + "\n" for message in chosen))


def describe(title: str, names: Sequence[str], report: api.Report) -> str:
    lines = [f"{title}, {report.conditions.questions} prompts:"]
    for name, head in zip(names, report.heads, strict=True):
        positions = " ".join(f"{share:.1%}" for share in head.overall.acceptance.by_position)
        paired = against_first(report, head)
        change = paired.overall.describe() if paired else ""
        lines.append(f"  {head.overall.acceptance.length:.3f}  {positions}  {change:27}{name}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--try", dest="variants", nargs="+", default=[])
    parser.add_argument("--decode", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/foreign_text"))
    args = parser.parse_args()
    folder = args.out.resolve()
    keys = {
        "foreign": [*BOTH, *args.overrides, f"output_dir={folder / 'foreign'}"],
        "own": [*BOTH, *OWN_ANSWERS, *args.overrides, f"output_dir={folder / 'own'}"],
    }
    foreign, own = (api.load_recipe(RECIPE, each) for each in keys.values())
    for recipe in (foreign, own):
        api.run_stage(recipe, "capture")
    prompts = held_out_prompts(own)
    if sorted(prompts) != sorted(held_out_prompts(foreign)):
        raise SystemExit(
            "The two runs hold out different prompts, so a head would be judged on its own data."
        )
    questions = folder / "held-out.jsonl"
    write_questions(questions, own.answers_file, prompts)
    steps = Schedule(TokenStore(own.tokens_dir)["train"], own.train.batch_labels, own.seed).steps_per_epoch

    def train(text: str, seed: int, variant: str = "") -> Path:
        name = f"{text}-{own.draft.kind}-seed{seed}" + (f"-{fingerprint(variant)}" if variant else "")
        settings = [f"seed={seed}", f"train.steps={steps}", *variant.split()]
        return continue_variant(RECIPE, keys[text], folder / "heads" / name, settings).run_dir

    names = ["trained on the 135M's answers", "trained on the target's own", *args.variants]
    results = []
    for seed in args.seeds:
        heads = [train("foreign", seed), train("own", seed)]
        heads += [train("foreign", seed, variant) for variant in args.variants]
        reports = {
            "on the target's own answers": api.evaluate(*heads, features=[own.run_dir], depth=DEPTH),
            "estimated on the 135M's answers": api.evaluate(*heads, features=[foreign.run_dir], depth=DEPTH),
        }
        if args.decode:
            reports["decoded"] = api.evaluate(
                *heads,
                prompts=questions,
                limit=args.decode,
                max_new_tokens=ANSWER_TOKENS,
                depth=DEPTH,
                batch_size=min(args.decode, 32),
                timed=0,
                dtype=own.target.dtype,
            )
        results += [
            describe(f"Seed {seed}, {steps} steps, {how}", names, each) for how, each in reports.items()
        ]
    print("\n".join(results))


if __name__ == "__main__":
    main()
