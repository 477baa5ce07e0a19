"""What surrounds the stages: the choice of kernels, and no torch where the target runs elsewhere."""

import json
import subprocess
import sys

import pytest

from eagle3_mla.cli.api import run_stage
from eagle3_mla.cli.pipeline import report
from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.data.regenerate import local
from eagle3_mla.model.kernels.choice import chooser
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.small_recipes import small_recipe
from tests.stand_ins.chat_server import chat_server

pytestmark = pytest.mark.integration


def test_local_answers_and_the_report_run_under_the_recipes_kernels(tiny_target, tmp_path, monkeypatch):
    settings = {
        "data.path": write_conversations(tmp_path / "rows.jsonl", 4),
        "kernels": "torch",
        "train.steps": 1,
        "train.start": "random",
    }

    def stop(*_, **__):
        raise InterruptedError(chooser._current.setting)

    monkeypatch.setattr(local, "load_target", stop)
    monkeypatch.setattr(report, "evaluate", stop)
    for stage, backend in (("prepare", "local"), ("report", "none")):
        with pytest.raises(InterruptedError, match=r"^torch$"):
            run_stage(
                small_recipe(
                    tiny_target(), tmp_path / stage, settings | {"data.regenerate.backend": backend}
                ),
                stage,
            )


def test_regenerate_and_prepare_through_a_server_need_no_torch(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    program = "import sys; sys.modules['torch'] = None; from eagle3_mla.cli.main import main; main()"
    settings = [
        f"target.model={tiny_target()}",
        f"output_dir={tmp_path}",
        f"data.path={write_conversations(tmp_path / 'rows.jsonl', 2)}",
    ]
    with chat_server() as server:
        for command in ("regenerate", "prepare"):
            subprocess.run(
                [
                    sys.executable,
                    "-c",
                    program,
                    command,
                    "quickstart",
                    *settings,
                    f"data.regenerate.url={server.url}",
                ],
                check=True,
            )
    assert json.loads((tmp_path / "tokens/manifest.json").read_text())["details"]["tally"]["rows_kept"] == 2


def test_decoding_drops_ids_past_the_tokenizer(tiny_target, tmp_path, monkeypatch):
    template = load_template(small_recipe(tiny_target(), tmp_path))
    size = len(template.tokenizer)
    monkeypatch.setattr(type(template.tokenizer), "decode", lambda _, ids, **options: ids)
    assert template.decode([0, size, size - 1, size + 7]) == str([0, size - 1])
