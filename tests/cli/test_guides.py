"""The docs' guides, run as written on stand-ins. Only a guide's first block, its variables, is replaced."""

import json
import os
import random
import re
import shlex
import shutil
import string
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from benchmarks.tiny_targets import TEMPLATE, tiny_tokenizer
from eagle3_mla.cli.api import Speculator
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from tests.fixtures.doc_blocks import blocks
from tests.fixtures.eagle_and_mtp import drafter
from tests.fixtures.jobs import LOOPBACK, NO_GPU, ROOT, free_port
from tests.fixtures.other_trainers_heads import as_torchspec, saved_head
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.release_layouts import save_release
from tests.fixtures.servable_targets import servable_target
from tests.stand_ins.hub import Repo, stand_in_hub
from tests.stand_ins.state_servers import Vllm, serving

# A random target finds every text implausible, and 40 conversations are few.
SMALL = "data.max_length=100 data.held_out=0.2 train.steps=3 capture.max_perplexity=1e9"


@pytest.fixture
def follow(tmp_path):
    """`follow(blocks, **variables)` runs them in a folder that stands for the checkout."""
    for folder in ("train", "recipes"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    write_conversations(tmp_path / "conversations.jsonl")

    def run(commands, **variables):
        script = "".join([*(f"{k}={shlex.quote(str(v))}\n" for k, v in variables.items()), *commands])
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, **LOOPBACK, **NO_GPU, "PATH": path}
        done = subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    return run


@pytest.fixture
def kimi(tmp_path):
    target, _ = save_release(tmp_path, "kimi-k2.5")
    tiny_tokenizer(TEMPLATE + "{% if thinking %}<think>{% endif %}").save_pretrained(target)
    return target


@pytest.mark.slow
def test_a_kimi_head_on_one_gpu(follow, kimi, tmp_path):
    settings = f"data.path=conversations.jsonl target.model={kimi} capture.backend=streamed {SMALL}"
    printed = follow(blocks("guide-one-gpu.md")[1:], SETTINGS=settings)
    assert "It fits." in printed and "streaming the target" in printed and "has no fault" in printed
    assert (tmp_path / "runs/kimi-k2.5/curves.png").is_file()


@pytest.mark.slow
def test_a_kimi_head_on_a_node(follow, kimi, tmp_path):
    """accelerate starts several ranks on a CPU only under DeepSpeed, so its config stands in for DDP's."""
    settings = f"data.path=conversations.jsonl target.model={kimi} capture.backend=streamed {SMALL}"
    here = f"accelerate launch --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    steps = [
        block.replace("accelerate launch", here).replace("ddp.yaml", "zero1.yaml")
        for block in blocks("guide-node.md")[1:]
    ]
    printed = follow(steps, SETTINGS=settings, GPUS=2)
    assert "It fits." in printed and "2 ranks" in printed and "has no fault" in printed
    assert "tokens into host memory" in printed and "of its weights stay in host memory" in printed
    store = FeatureStore(tmp_path / "runs/kimi-k2.6/features")
    held_out = TokenStore(tmp_path / "runs/kimi-k2.6/tokens")["held_out"]
    assert sum(len(shard.keys) for shard in store.shards) == len(held_out)


@pytest.mark.slow
def test_several_ranks_train_without_a_clone(follow, kimi):
    launch = (
        f"accelerate launch --main_process_ip 127.0.0.1 --main_process_port {free_port()} "
        f"--config_file {ROOT}/recipes/accelerate/zero1.yaml --num_processes 2 --no_python"
    )
    settings = f"data.path=conversations.jsonl target.model={kimi} {SMALL}"
    printed = follow(["rm train recipes\n", f"{launch} eagle3-mla train kimi-k2.5 {settings}"])
    assert "2 ranks" in printed and "holds step" in printed


@pytest.mark.slow
def test_a_deepseek_head_on_a_cluster(follow, tmp_path):
    target, oracle = save_release(tmp_path, "deepseek-v3")
    _, plan, *rest = blocks("guide-cluster.md")
    with serving(server := Vllm(oracle)) as url:
        settings = f"data.path=conversations.jsonl target.model={target} {SMALL}"
        settings += f" capture.url={url} capture.server_dir={tmp_path / 'states'}"
        printed = follow([plan], SETTINGS=settings, GPUS=2)
        server.start(
            shlex.split(next(line for line in printed.splitlines() if line.startswith("vllm serve")))
        )
        here = f"accelerate launch --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
        rest = [block.replace("accelerate launch", here) for block in rest]
        printed = follow([plan, *rest], SETTINGS=settings, GPUS=2)
    assert "2 ranks under DeepSpeed ZeRO-2" in printed and "has no fault" in printed
    assert server.requests > 8


def answer_in_letters(target):
    """Other bytes and the special tokens would not come back from a log's text as the target wrote them."""
    weights = load_file(target / "model.safetensors")
    letters = tiny_tokenizer().convert_tokens_to_ids(list(string.ascii_letters))
    rows = weights["lm_head.weight"]
    rows[[token for token in range(len(rows)) if token not in letters]] = 0
    save_file(weights, target / "model.safetensors", {"format": "pt"})


def write_logs(folder, target, weeks):
    """Each week has questions in its own words, with the target's greedy answers, as a gateway logs them."""
    speculator = Speculator(target, saved_head_folder(target, folder / "any-head"))
    draw = random.Random(0)
    (folder / "logs").mkdir()
    for week, words in weeks.items():
        with (folder / "logs" / f"{week}.jsonl").open("w") as log:
            for _ in range(90):
                question = {"role": "user", "content": " ".join(draw.choices(words.split(), k=8))}
                answer = {
                    "role": "assistant",
                    "content": speculator.generate([question], max_new_tokens=24).text,
                }
                response = {"choices": [{"message": answer, "finish_reason": "length"}]}
                print(json.dumps({"request": {"messages": [question]}, "response": response}), file=log)


def saved_head_folder(target, folder):
    saved_head(target, folder)
    return folder


@pytest.mark.slow
def test_the_weekly_refresh(follow, tmp_path, tmp_path_factory, monkeypatch):
    target = shutil.copytree(servable_target(tmp_path_factory, "v3"), tmp_path / "target")
    tiny_tokenizer(TEMPLATE + "{% if thinking %}<think>{% endif %}").save_pretrained(target)
    answer_in_letters(target)
    write_logs(tmp_path, target, {"week1": "17 + 402 = 9 % X Q Z #", "week2": "red fish blue bird sings"})
    as_torchspec(saved_head_folder(target, tmp_path / "published"), target)
    with stand_in_hub(monkeypatch, tmp_path / "hf") as hub:
        hub.repos["them/head"] = Repo(
            False, {f.name: f.read_bytes() for f in (tmp_path / "published").iterdir()}
        )
        shutil.rmtree(tmp_path / "published")
        names = {"TARGET": target, "SERVED": "them/head", "REPO": "acme/mine"}
        settings = "data.held_out=0.3 capture.max_perplexity=1e9"
        settings += " train.steps=30 train.batch_labels=512 train.learning_rate=0.01"
        printed = follow(blocks("guide-weekly-refresh.md")[1:], SETTINGS=settings, **names)
        pushed = hub.repos["acme/mine"]
    assert "runs/week1/head is better than them/head" in printed
    assert pushed.files["model.safetensors"] == (tmp_path / "runs/week2/head/model.safetensors").read_bytes()
    card = pushed.files["README.md"].decode()
    assert pushed.private and "source 2" in card and "week1" not in card and "Fine-tuned with" in card
    comparison = json.loads((tmp_path / "runs/week2/comparison.json").read_text())
    assert len(comparison["candidates"][0]["by_source"]) == 2 and not any(comparison["trained_on"].values())


@pytest.mark.slow
@pytest.mark.parametrize("own_layer", [True, False])
def test_whether_a_head_is_worth_it(follow, tmp_path, tmp_path_factory, own_layer):
    target = (
        drafter(tmp_path_factory, "mtp-v3-fp8").target
        if own_layer
        else servable_target(tmp_path_factory, "v3")
    )
    head = "mtp" if own_layer else saved_head_folder(target, tmp_path / "published")
    write_conversations(tmp_path / "traffic.jsonl", 200)
    settings = f"data.path=traffic.jsonl {SMALL} train.batch_labels=100"
    machines = re.search('MACHINES="(.*)"', blocks("guide-worth-it.md")[0])[1]
    variables = {"RECIPE": "kimi-k2.6", "TARGET": target, "HEAD": head, "SETTINGS": settings}
    follow(blocks("guide-worth-it.md")[1:], **variables, MACHINES=machines)

    def written(name):
        return json.loads((tmp_path / name).read_text())

    assert written("plan.json")["cost"] > 0 and written("plan.json")["speedups"]
    assert written("runs/sample/report.json")["acceptance_length"] >= 1
    assert written("pilot.json")["predictions"] and written("status.json")["state"] == "finished"


def test_every_link_in_the_docs_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / name if name else page
            assert linked.exists(), f"{page.name} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                    page.name,
                    anchor,
                )
