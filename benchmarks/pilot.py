"""How well a pilot predicts the run that follows it, and what it costs beside that run.

    python -m benchmarks.pilot RECIPE [key=value ...] [--share S] [--finished RUN]

It runs the pilot and then the recipe, or takes the RUN that the recipe has finished elsewhere. The run's head
is measured on all that it holds out. The exit status is 1 unless the prediction is within 5%, the interval
holds the result, and the pilot trained for under half of the run's time. That is by the clock, so keep the
machine's load steady.
"""

import argparse
import sys
import time
from pathlib import Path

from eagle3_mla.cli import api
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.train.checkpoints.store import Checkpoints

MAX_ERROR = 0.05
MAX_TIME_SHARE = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--share", type=float, default=1 / 8)
    parser.add_argument("--finished", type=Path, metavar="RUN")
    options = parser.parse_args()
    recipe = api.load_recipe(options.recipe, options.overrides)
    started = time.perf_counter()
    started_cpu = time.process_time()
    pilot = api.pilot(recipe, share=options.share)
    assert pilot, "the benchmark runs on one rank"
    seconds = time.perf_counter() - started
    cpu_seconds = time.process_time() - started_cpu
    if not options.finished:
        api.run_stage(recipe, "train")
        print(f"The run, after its pilot: {time.process_time() - started_cpu - cpu_seconds:,.0f} s of CPU.")
    run = RunFolder(options.finished or recipe.run_dir)
    checkpoints = Checkpoints(run.checkpoints_dir)
    if not checkpoints.finished():
        sys.exit(f"{run.path} has not finished training.")
    report = api.evaluate(run.path, features=[run.path], depth=pilot.depth, temperature=pilot.temperature)
    reached = report.heads[0].overall
    length = reached.acceptance.length or 1
    labels = int(TokenStore(run.tokens_dir)["train"].labels.sum())
    run_seconds = checkpoints.progress(checkpoints.all()[-1]).train_seconds
    pilot_seconds = sum(part.training_seconds for part in pilot.parts)

    expected = pilot.whole.acceptance_length
    error = expected.estimate / length - 1
    is_inside = expected.low <= length <= expected.high
    print(f"\nPredicted {expected:.3f} at {pilot.whole.supervised_tokens:,.0f} supervised tokens.")
    print(f"Reached   {length:.3f} at {labels:,}; with its interval {reached}.")
    print(f"Off by {error:+.1%}. The interval {'holds' if is_inside else 'misses'} the result.")
    time_share = pilot_seconds / run_seconds
    print(f"Training: {pilot_seconds:,.0f} s against {run_seconds:,.0f} s, or {time_share:.0%}.")
    print(f"All that this launch of the pilot did: {seconds:,.0f} s, with {cpu_seconds:,.0f} s of CPU.")
    sys.exit(not (abs(error) <= MAX_ERROR and is_inside and time_share < MAX_TIME_SHARE))


if __name__ == "__main__":
    main()
