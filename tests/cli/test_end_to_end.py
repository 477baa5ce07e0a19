"""From a recipe to a head and its report, as a user runs it."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.tiny_targets import load_oracle, save_tiny_target, tiny_tokenizer
from eagle3_mla.cli import main
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.cli.pipeline import report as recipe_report
from tests.fixtures.random_heads import write_conversations

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]


@pytest.fixture
def call(monkeypatch, capsys):
    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            program.main()
        printed = capsys.readouterr()
        return exit.value.code, printed.out + printed.err

    return run


@pytest.fixture
def recipe(tiny_target, tmp_path):
    data = write_conversations(tmp_path / "rows.jsonl")
    places = [f"target.model={tiny_target()}", f"data.path={data}", f"output_dir={tmp_path / 'run'}"]
    return ["quickstart", *places, "train.steps=3", "draft.vocab_size=100", "data.held_out=0.1"]


def test_the_launch_command_trains_a_head_whose_speculation_equals_transformers(
    recipe, call, tiny_target, tmp_path
):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]
    done = subprocess.run(
        [*launch, ROOT / "train/train_eagle3_mla.py", *recipe], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "coverage" in done.stdout and "held-out acceptance" in done.stdout
    head = tmp_path / "run/head"
    assert load_file(head / "model.safetensors")["lm_head.weight"].shape == (100, 32)
    assert (head / "model.safetensors").stat().st_mode == (head / "config.json").stat().st_mode

    (tmp_path / "q.jsonl").write_text('{"question_id": 1, "category": "a", "turns": ["red fish"]}\n')
    usual = ["--target", tiny_target(), "--draft", head, "--json", tmp_path / "r.json", "--dtype", "float32"]
    assert call(eval_accept, *usual, "--prompts", tmp_path / "q.jsonl", "--max-new-tokens", 12)[0] == 0
    prompt = torch.tensor([tiny_tokenizer().encode("<|user|>red fish<|end|><|assistant|>")])
    expected = load_oracle(tiny_target()).generate(prompt, max_new_tokens=12, do_sample=False)
    assert json.loads((tmp_path / "r.json").read_text())["outputs"] == [
        expected[0, prompt.shape[1] :].tolist()
    ]


def test_run_ends_in_a_report_on_the_held_out_conversations(recipe, call, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe_report, "CPU_BUDGET", replace(recipe_report.CPU_BUDGET, max_new_tokens=8))
    status, printed = call(main, "run", *recipe)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert (status, report["conditions"]["prompts"]) == (0, "the run's held-out conversations")
    assert report["speedup"] > 0 and "Acceptance length" in printed
    assert (tmp_path / "run/report.html").is_file()


def test_a_target_that_cannot_decode_is_reported_on_from_features(
    recipe, call, tiny_target, tmp_path, monkeypatch
):
    monkeypatch.setattr(recipe_report, "decoding_obstacle_here", lambda *_: "it is too large")
    status, printed = call(main, "run", *recipe)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert (status, report["speedup"], report["estimate"]) == (0, None, True)
    assert "This is an estimate" in printed and "it is too large" in printed
    assert [point["estimate"] for point in report["by_batch_size"]] == [True] * 4

    other = save_tiny_target(tmp_path / "other", "v3", seed=1)
    arguments = ["--draft", tmp_path / "run/head", "--features", tmp_path / "run/features"]
    status, printed = call(eval_accept, "--target", other, *arguments)
    assert status == 2 and "were not captured from" in printed
    status, printed = call(eval_accept, "--target", tiny_target(), *arguments, "--topk", 2)
    assert status == 2 and "--topk cannot be used with --features" in printed


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path=absent.jsonl", "absent.jsonl"),
        ("train.stesp=1", "Did you mean train.steps?"),
        ("target.model={tmp}/gpt", "gpt2"),
        ("target.model={tmp}/absent", "neither a folder nor"),
        ("data.path={tmp}/questions.jsonl", "supervise"),
        ("data.max_length=4", "supervise"),
        ("draft.aux_layers=[2, 30]", "from 2 to 7"),
        ("draft.init_from={tmp}", "config.json"),
    ],
)
def test_a_mistake_gets_one_message_before_any_capture(recipe, call, tmp_path, override, message):
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt/config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "questions.jsonl").write_text('{"messages": [{"role": "user", "content": "Anyone?"}]}\n')
    status, printed = call(main, "train", *recipe, override.format(tmp=tmp_path))
    assert (status, printed.count("Error: ")) == (2, 1)
    assert message in printed
    assert not list(tmp_path.glob("run/features/*.safetensors"))
