"""What sharing prefixes saves on generated agent logs, and what it costs on chat.

    python -m benchmarks.agent_traffic [--conversations 3] [key=value ...]

The logs have a shared start of 2,000 tokens and 10 requests a conversation, and the template drops earlier
reasoning. Both sides supervise the same tokens, each reply once. One has sharing switched off.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from transformers import AutoTokenizer

from eagle3_mla.cli.api import load_recipe, run_stage
from eagle3_mla.data.batches.packing import StepLayout
from eagle3_mla.data.capture import stage
from eagle3_mla.data.maintenance.store_contents import shard_bytes
from eagle3_mla.data.stores import prefixes
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.devices import default_device, describe_device
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.train.tracking.metrics_file import read_lines

START = 2000
REQUESTS = 10
# Mean tokens.
PROMPT = 150
REASONING = 80
ANSWER = 40
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def logged_requests(target: str, conversations: int) -> Iterator[dict[str, Any]]:
    """Yield logged requests whose texts are stretches of the quickstart's conversations."""
    tokenizer = AutoTokenizer.from_pretrained(target)
    rng = random.Random(0)
    lines = (shipped_folder() / "samples/quickstart.jsonl").read_text().splitlines()
    ids = [token for line in lines for token in tokenizer.encode(json.loads(line)["messages"][-1]["content"])]

    def text(tokens: float) -> str:
        start = rng.randrange(len(ids) - START)
        return str(tokenizer.decode(ids[start : start + round(tokens)])).strip()

    system = {"role": "system", "content": text(START)}
    for _ in range(conversations):
        messages = [system]
        for _ in range(REQUESTS):
            prompt, reasoning, answer = (
                text(mean * rng.uniform(0.5, 1.5)) for mean in (PROMPT, REASONING, ANSWER)
            )
            messages = [*messages, {"role": "user", "content": prompt}]
            reply = {"role": "assistant", "content": answer}
            choices = [{"message": reply | {"reasoning_content": reasoning}, "finish_reason": "stop"}]
            yield {"request": {"messages": messages}, "response": {"choices": choices}}
            messages = [*messages, reply]


def measure(folder: Path, settings: Sequence[str], share: bool) -> dict[str, float]:
    """Train anew and measure the run. Capture runs only if `folder` has no features yet."""
    # The logs are stitched together from unrelated answers, so they need not be plausible.
    fixed = ["data.held_out=0", "train.start=random", "capture.implausible=warn"]
    recipe = load_recipe("quickstart", [f"output_dir={folder}", *fixed, *settings])
    fill = stage.capture_missing
    filling = []
    captures = not recipe.features_dir.exists()

    def timed_fill(*arguments: Any) -> bool:
        start = time.perf_counter()
        result = fill(*arguments)
        filling.append(time.perf_counter() - start)
        return result

    with ExitStack() as patches, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        patches.enter_context(mock.patch.object(stage, "capture_missing", timed_fill))
        if not share:
            patches.enter_context(mock.patch.object(prefixes, "MIN_SHARED_TOKENS", 1 << 30))
            patches.enter_context(mock.patch.object(StepLayout, "_common", lambda *_: 0))
        run_stage(recipe, "train")
    lines = list(read_lines(recipe.metrics_file))
    samples = TokenStore(recipe.tokens_dir)["train"]
    found = {"Tokens": samples.lengths.sum(), "Labels": samples.labels.sum()}
    found |= {"Capture, s": sum(filling)} if captures else {}
    found |= {"Disk, MB": shard_bytes(recipe.features_dir) / 1e6, "Training, s": lines[-1]["train_seconds"]}
    shutil.rmtree(recipe.checkpoints_dir)
    shutil.rmtree(recipe.head_dir)
    return found | {"Last loss": [line["loss"] for line in lines if "loss" in line][-1]}


def compare(scratch: Path, settings: Sequence[str], turns: int, captures: int) -> list[dict[str, float]]:
    """Return the medians without sharing and with it.

    The sides take turns, because a machine's speed drifts.
    """
    sides: list[list[dict[str, float]]] = [[], []]
    for turn in range(turns):
        for share, runs in enumerate(sides):
            runs.append(measure(scratch / f"{share}-{min(turn, captures - 1)}", settings, bool(share)))
    return [{key: median(run[key] for run in runs if key in run) for key in runs[0]} for runs in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--conversations", type=int, default=3, help="0 measures only the chats")
    parser.add_argument("--chats", type=int, default=100)
    parser.add_argument("--turns", type=int, default=5, help="of each side. The logs are captured only once")
    options = parser.parse_args()
    print(describe_device(default_device()))
    with tempfile.TemporaryDirectory() as scratch:
        logs = Path(scratch, "logs.jsonl")
        template = Path(scratch, "template.jinja")
        rows = logged_requests(
            load_recipe("quickstart", options.overrides).target.model, options.conversations
        )
        logs.write_text("".join(json.dumps(row) + "\n" for row in rows))
        template.write_text(TEMPLATE)
        cases = {
            "Chat": [f"data.max_rows={options.chats}"],
            "Agent logs": [
                f"data.path={logs}",
                f"data.chat_template={template}",
                "data.max_length=8192",
                "data.max_rows=null",
            ],
        }
        measure(Path(scratch, "run"), ["data.max_rows=8", *options.overrides], True)  # a warm-up
        for name, settings in cases.items():
            if name != "Chat" and not options.conversations:
                continue
            captures = options.turns if name == "Chat" else 1
            separate, shared = compare(
                Path(scratch, name), [*settings, *options.overrides], options.turns, captures
            )
            print(f"{name:<14}{'separate':>12}{'shared':>12}{'ratio':>8}")
            for key, value in separate.items():
                print(
                    f"  {key:<12}{value:>12,.2f}{shared[key]:>12,.2f}{shared[key] / value:>8.2f}", flush=True
                )


if __name__ == "__main__":
    main()
