"""Time and memory of `eagle3-mla prepare` as the rows grow, and the cost of very long and very odd rows.

python -m benchmarks.prepare [--rows 10000 100000] [--model MODEL] [--template FILE ...]
python -m benchmarks.prepare --screenshots 40 --model HuggingFaceTB/SmolVLM-256M-Instruct
"""

import argparse
import base64
import io
import json
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import PIL.Image
import psutil

from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS
from eagle3_mla.data.sources.records import read_records
from eagle3_mla.recipe.loading import load_recipe

COMMAND = [sys.executable, "-c", "from eagle3_mla.cli.main import main; main()", "prepare"]


def write_conversations(path: Path, rows: int, turns: tuple[int, int]) -> None:
    """Write conversations of made-up words: 12 in a question and 40 in an answer."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 5))) for _ in range(5000)]
    with path.open("w") as file:
        for _ in range(rows):
            messages = [
                {"role": role, "content": " ".join(chance.choices(words, k=length))}
                for role, length in [("user", 12), ("assistant", 40)] * chance.randint(*turns)
            ]
            print(json.dumps({"messages": messages}), file=file)


def write_agent_log(path: Path, steps: int) -> None:
    """Write an agent's requests. Each repeats the earlier screenshots, which are PNGs of about 0.7 MB."""
    chance = random.Random(0)
    messages: list[dict[str, object]] = []
    with path.open("w") as file:
        for step in range(steps):
            screen = PIL.Image.new("RGB", (1920, 1080), "white")
            screen.paste(PIL.Image.frombytes("RGB", (480, 480), chance.randbytes(3 * 480 * 480)))
            screen.save(png := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
            messages.append(
                {"role": "assistant", "content": f"Now I click on the button with the number {step}."}
            )
            print(json.dumps({"messages": messages}), file=file)


def run_prepare(recipe: Path, overrides: list[str]) -> tuple[float, float, float]:
    """Return wall seconds, CPU seconds, and the peak resident megabytes of all its processes together."""
    start = time.perf_counter()
    before = psutil.Process().cpu_times()
    peak = 0
    process = psutil.Popen([*COMMAND, str(recipe), *overrides], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit("prepare failed")
    after = psutil.Process().cpu_times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - start, used, peak / 1e6


def timed(work: Callable[[], object]) -> tuple[str, object]:
    wall = time.perf_counter()
    processor = time.process_time()
    result = work()
    return f"{time.perf_counter() - wall:.2f} s ({time.process_time() - processor:.2f} s of CPU)", result


def time_one_row(label: str, recipe_path: Path, overrides: list[str]) -> None:
    recipe = load_recipe(recipe_path, ["data.max_length=1000000", *overrides])
    encoder = load_encoder(recipe)
    [source] = recipe.data.sources
    if recipe.data.chat_template:  # another model's markers become tokens, as they are for that model
        tokenizer = encoder.template.tokenizer
        tokenizer.add_tokens(
            re.findall(r"<[|｜][^<>]+>|</?think>", tokenizer.chat_template), special_tokens=True
        )

    def work() -> str:
        [record] = read_records(Path(source.path), source)
        try:
            samples = encoder.encode(record.row().content).samples
        except BadRow as error:
            return error.reason
        return f"{len(samples)} sample(s), {sum(len(sample.tokens) for sample in samples):,} tokens"

    print(f"{label}: {': '.join(map(str, timed(work)))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000], help="Sizes to compare.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Whose tokenizer.")
    parser.add_argument("--template", nargs="*", default=[], help="More templates for the 200-turn row.")
    parser.add_argument("--workers", help="data.workers. Default: one for each core.")
    parser.add_argument("--screenshots", type=int, help="Measure only an agent's log of this many requests.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "recipe.yaml")
        data = Path(folder, "rows.jsonl")
        settings = {"output_dir": folder, "target": {"model": arguments.model}, "data": {"path": str(data)}}
        recipe.write_text(json.dumps(settings))
        workers = f"data.workers={arguments.workers or 'null'}"
        if arguments.screenshots:
            write_agent_log(data, arguments.screenshots)
            wall, used, peak = run_prepare(recipe, [workers, "data.max_length=65536", "data.held_out=0"])
            stored = sum(path.stat().st_size for path in Path(folder, "images").iterdir())
            print(
                f"{data.stat().st_size / 1e6:,.0f} MB of requests: {wall:.1f} s ({used:.1f} s of CPU), "
                f"peak {peak:,.0f} MB, {stored / 1e6:,.0f} MB of stored images"
            )
            return
        for rows in arguments.rows:
            write_conversations(data, rows, turns=(1, 2))
            wall, used, peak = run_prepare(recipe, [workers])
            print(
                f"{rows:,} conversations: {wall:.1f} s ({used:.1f} s of CPU), peak {peak:,.0f} MB", flush=True
            )
        write_conversations(data, 1, turns=(200, 200))
        time_one_row("200 turns", recipe, [])
        for template in arguments.template:
            time_one_row(f"200 turns, {Path(template).name}", recipe, [f"data.chat_template={template}"])
        data.write_text(json.dumps({"prompt": "x" * 4 * MAX_ROW_CHARACTERS}))
        time_one_row("A row of four times the size limit", recipe, [])
        data.write_text('{"prompt": ' + "[" * 10**6 + "]" * 10**6 + "}")
        time_one_row("A row nested a million deep", recipe, [])


if __name__ == "__main__":
    main()
