"""The docs' guides, run as written on stand-ins. Only a guide's first block, its variables, is replaced."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.other_trainers_heads import as_torchspec, saved_head
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.release_layouts import save_release
from tests.fixtures.tiny_targets import TEMPLATE, tiny_tokenizer
from tests.stand_ins.hub import Repo, stand_in_hub
from tests.stand_ins.state_servers import Vllm, serving
from tests.train.jobs import LOOPBACK, NO_GPU, ROOT, free_port

# A random target finds every text implausible, and 40 conversations are few.
SMALL = "data.max_length=100 data.held_out=0.2 train.steps=3 capture.max_perplexity=1e9"


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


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
    assert "It fits." in printed and "streaming the target" in printed and "The head is sound." in printed
    assert (tmp_path / "runs/kimi-k2.5/curves.png").is_file()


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
    assert "2 ranks under DeepSpeed ZeRO-2" in printed and "The head is sound." in printed
    assert server.requests > 8


@pytest.mark.slow
def test_adapting_a_published_head(follow, kimi, tmp_path, monkeypatch):
    saved_head(kimi, tmp_path / "published")
    as_torchspec(tmp_path / "published", kimi)
    with stand_in_hub(monkeypatch, tmp_path / "hf") as hub:
        hub.repos["them/head"] = Repo(
            False, {f.name: f.read_bytes() for f in (tmp_path / "published").iterdir()}
        )
        shutil.rmtree(tmp_path / "published")
        names = {"TARGET": kimi, "HEAD": "them/head", "REPO": "acme/mine"}
        follow(blocks("guide-fine-tuning.md")[1:], SETTINGS=f"data.path=conversations.jsonl {SMALL}", **names)
        pushed = hub.repos["acme/mine"]
    assert (
        pushed.private
        and pushed.files["model.safetensors"] == (tmp_path / "runs/mine/head/model.safetensors").read_bytes()
    )
    assert len(json.loads((tmp_path / "runs/mine/comparison.json").read_text())["heads"]) == 2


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
