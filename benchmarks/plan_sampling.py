"""What `plan` samples from generated agent logs, beside what `prepare` counts in all of them.

    python -m benchmarks.plan_sampling [--conversations 40] [--drawn-mb 10] [--without-count]

Each request carries a shared system prompt and its conversation's history. Conversations differ in length,
their requests are interleaved, and the sizes of tool results have a long tail.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3_mla.data.prepare.stage import prepare_tokens
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sampling import estimate
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.train.plan.data_size import ExpectedData, expected_data


def agent_requests(conversations: int, system: int, result: int, reply: int) -> Iterator[dict[str, Any]]:
    """Yield logged requests. The sizes are the mean characters of these parts."""
    rng = random.Random(0)
    text = " ".join(
        json.loads(line)["messages"][-1]["content"]
        for line in (shipped_folder() / "samples/quickstart.jsonl").read_text().splitlines()
    )

    def message(role: str, size: float) -> dict[str, str]:
        start = rng.randrange(len(text) // 2)
        return {
            "role": role,
            "content": f"{rng.getrandbits(48):x} {text[start : start + round(size)]}".strip(),
        }

    opening = message("system", system)
    left = {number: rng.randint(1, 30) for number in range(conversations)}
    histories: dict[int, list[dict[str, str]]] = {}
    while left:
        number = rng.choice([number for number, _ in zip(left, range(50), strict=False)])
        messages = [*histories.pop(number, [opening]), message("user", result * rng.lognormvariate(-0.5, 1))]
        answer = message("assistant", 30 + rng.expovariate(1 / reply))
        yield {"request": {"messages": messages}, "response": {"choices": [{"message": answer}]}}
        left[number] -= 1
        if left[number]:
            histories[number] = [*messages, answer]
        else:
            del left[number]


def figures(data: ExpectedData) -> dict[str, float]:
    return {
        "tokens": data.tokens,
        "supervised share": data.labels / data.tokens,
        "distinct share": data.distinct_share,
        "mean length": data.mean_length,
        "context": data.context,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--conversations", type=int, default=40)
    parser.add_argument("--drawn-mb", type=float, default=10, help="less than plan draws, for a quick count")
    parser.add_argument("--without-count", action="store_true", help="only time the sample")
    args = parser.parse_args()
    estimate.DRAWN_CHARACTERS = round(args.drawn_mb * 1e6)
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder) / "logs.jsonl"
        with logs.open("w") as file:
            file.writelines(
                json.dumps(row) + "\n" for row in agent_requests(args.conversations, 8000, 2500, 400)
            )
        recipe = load_recipe(
            "quickstart",
            [
                f"output_dir={folder}/run",
                f"data.path={logs}",
                "data.max_length=65536",
                "data.workers=1",
                "data.held_out=0",
                "data.max_rows=null",
            ],
        )
        start = time.perf_counter()
        sampled = expected_data(recipe, None, Path(folder) / "scratch")
        print(
            f"{logs.stat().st_size / 1e6:,.0f} MB, {sampled.origin}, in {time.perf_counter() - start:.0f} s"
        )
        counted = (
            {} if args.without_count else figures(ExpectedData.counted(prepare_tokens(RunInputs(recipe)), ""))
        )
        for name, value in figures(sampled).items():
            beside = f", counted {counted[name]:.4g}: {value / counted[name] - 1:+.1%}" if counted else ""
            print(f"{name}: sampled {value:.4g}{beside}")


if __name__ == "__main__":
    main()
