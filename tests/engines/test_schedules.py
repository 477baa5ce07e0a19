"""The flags that `--tune` prints, read by vLLM's and SGLang's own config classes."""

import json
import shlex
import subprocess
from dataclasses import replace

import pytest

from eagle3_mla.serving_eval.engines.commands import ServeOptions, serve_commands
from eagle3_mla.serving_eval.engines.drafting_flags import DraftingOptions
from eagle3_mla.serving_eval.engines.findings import SGLANG, VLLM
from tests.engines.processes import case_runner
from tests.engines.trained import DEFAULT, train

pytestmark = pytest.mark.engines


def test_both_engines_draft_the_tuned_depth_at_each_batch_size(tmp_path_factory, tmp_path):
    case, drafting = (
        train(tmp_path_factory, DEFAULT),
        DraftingOptions(((1, 3), (4, 3), (16, 1), (64, 0)), sampled=True),
    )
    names = str(case.target), str(case.head)
    commands = serve_commands(*names, 3, launch=replace(ServeOptions.read(*names), drafting=drafting))
    writing, _, serving = commands[SGLANG].partition(" && ")
    subprocess.run(writing, shell=True, cwd=tmp_path, check=True)
    wanted = {1: 3, 4: 3, 5: 1, 16: 1, 17: 0, 200: 0}
    with case_runner("read_schedules.py", tmp_path) as run:
        flags = {"vllm": json.loads(shlex.split(commands[VLLM])[-1]), "sglang": shlex.split(serving)[3:]}
        found = run(target=case.target, folder=tmp_path, sizes=list(wanted), **flags)
    assert "error" not in found, found["error"]
    assert found["depths"] == [[depth, depth] for depth in wanted.values()]
    assert found["switches"] == ["probabilistic", True, True]
