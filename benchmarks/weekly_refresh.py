"""Two weeks of traffic for SmolLM2, the second on a new subject: refresh the head, and compare.

    python -m benchmarks.weekly_refresh [--rates 1e-3 4e-3]

The first week is the quickstart's conversations. The second is questions about SQL, made from patterns and
answered by the target. Both are written as a gateway would log them. With --rates, a fine-tune for each rate
and replay share takes the place of the comparison.

That sweep is the evidence for a fine-tune's default learning rate and for `data.replay_share`. Before release
219603e, it gave these changes of the acceptance length, on the old and on the new subject:

    Muon's rate           No replay       A share of 0.25   A share of 0.5
    1e-3, the default     -0.04, +0.57    +0.01, +0.63      +0.04, +0.68
    4e-3, a new head's    -0.18, +0.78    -0.08, +0.77       0.00, +0.75

Each run is one epoch with one seed, so more replay also means more steps. The first head is far from
converged. A head that was trained on billions of tokens may want a lower rate, and AdamW's was not tuned.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.quickstart_sample import run
from eagle3_mla.atomic import write_text
from eagle3_mla.cli import api
from eagle3_mla.console import say
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.loading import shipped_folder
from eagle3_mla.train.tracking.metrics_file import read_lines

FIRST_WEEK = 800
SECOND_WEEK = 400
ANSWER_TOKENS = 96
TASKS = (
    "Write a SQL query that lists the {table} with the highest {column}.",
    "How do I add an index on {column} to my {table} table in {system}?",
    "My {system} query on {table} is slow when I filter by {column}. What can I do?",
    "Show me how to group the {table} table by {column} in {system}.",
    "How can I delete rows of {table} whose {column} is NULL?",
    "Give me a {system} statement that creates a {table} table with a {column} column.",
    "How do I join {table} to another table on {column}?",
    "What is the safest way to rename the {column} column of {table} in {system}?",
    "Find duplicate values of {column} in {table}, using {system}.",
    "Should {column} be the primary key of {table}? We use {system}.",
)
TABLES = "orders invoices patients flights books sensors tickets students shipments payments songs rooms"
COLUMNS = "price created_at status email rating quantity region owner_id weight title duration code"
SYSTEMS = "PostgreSQL MySQL SQLite Oracle"
Turn = dict[str, Any]


def write_log(path: Path, conversations: Iterable[tuple[list[Turn], Turn]]) -> None:
    lines = []
    for messages, answer in conversations:
        choice = {"finish_reason": answer.pop("finish_reason", "stop"), "message": answer}
        lines.append(
            json.dumps({"request": {"messages": messages}, "response": {"choices": [choice]}}) + "\n"
        )
    write_text(path, "".join(lines))


def first_week() -> Iterable[tuple[list[Turn], Turn]]:
    for line in (shipped_folder() / "samples" / "quickstart.jsonl").read_bytes().splitlines()[:FIRST_WEEK]:
        *messages, answer = json.loads(line)["messages"]
        yield messages, answer


def second_week(model: str) -> Iterable[tuple[list[Turn], Turn]]:
    patterns = itertools.product(TASKS, TABLES.split(), COLUMNS.split(), SYSTEMS.split())
    questions = sorted({task.format(table=t, column=c, system=s) for task, t, c, s in patterns})
    turns = [[{"role": "user", "content": text}] for text in random.Random(0).sample(questions, SECOND_WEEK)]
    tokenizer = load_tokenizer(model)
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    requests = [Request(ids, ANSWER_TOKENS) for ids in prompts]
    stops = stop_tokens(model, tokenizer)
    for reply in run(load_target(TargetSpec(model).open(), "auto"), requests, stops, Sampling(), "Answers"):
        text = tokenizer.decode(reply.tokens, skip_special_tokens=True)
        reason = "stop" if reply.stopped else "length"
        yield turns[reply.index], {"role": "assistant", "content": text, "finish_reason": reason}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rates", type=float, nargs="+", default=[])
    parser.add_argument("--shares", type=float, nargs="+", default=[0, 0.25, 0.5])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/weekly_refresh"))
    args = parser.parse_args()
    old = args.out / "week1.jsonl"
    new = args.out / "week2.jsonl"
    if not new.exists():
        write_log(old, first_week())
        write_log(new, second_week(api.load_recipe("quickstart").target.model))

    def train(name: str, *settings: str) -> api.Recipe:
        say(f"\n== {name}")
        common = [f"capture.dir={args.out / 'features'}", "data.max_rows=null", "data.held_out=0.15"]
        recipe = api.load_recipe("quickstart", [f"output_dir={args.out / name}", *common, *settings])
        api.run_stage(recipe, "train")
        return recipe

    served = train("week1", f"data.path={old}").run_dir
    refresh = (f"data.path={new}", f"data.replay={old}", f"draft.init_from={served}")
    refreshed = train("week2", *refresh).run_dir
    if not args.rates:
        # Its head/ stays the starting head, so its last checkpoint is compared.
        spoilt = max(train("too-fast", *refresh, "train.learning_rate=0.3").checkpoints_dir.glob("step-*"))
        api.compare(served, refreshed, spoilt, features=[refreshed])
    rows = []
    for rate, share in itertools.product(args.rates, args.shares):
        name = f"rate-{rate:g}-replay-{share:g}"
        tried = (f"train.learning_rate={rate}", f"data.replay_share={share}")
        recipe = train(name, *refresh, *tried, "train.save_every=1000")
        start, *_, end = (line for line in read_lines(recipe.metrics_file) if "acceptance_by_source" in line)
        before = start["acceptance_by_source"]
        after = end["acceptance_by_source"]
        rows.append(f"{name}: {', '.join(f'{key} {after[key] - before[key]:+.3f}' for key in after)}")
    say("\n".join(rows))


if __name__ == "__main__":
    main()
