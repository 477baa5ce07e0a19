"""What `eval-accept` drafts, for comparison with an engine."""

import json
from dataclasses import dataclass

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.tiny_targets import VOCAB
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from eagle3_mla.serving_eval.speculation.drafter import Drafter

QUESTIONS, NEW_TOKENS, DEPTH = 4, 32, 3


def prompt_ids(case):
    workload = Workload.load(str(case.target), 256, WorkloadSettings(str(case.prompts), QUESTIONS))
    return [workload.prompt(index, []) for index in range(QUESTIONS)]


def run_eval_accept(case, file, *options, new_tokens=NEW_TOKENS):
    arguments = ["--target", case.target, "--prompts", case.prompts, "--limit", QUESTIONS, "--timed", 0]
    arguments += ["--max-new-tokens", new_tokens, "--json", file, *options]
    result = CliRunner().invoke(eval_accept.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(file.read_text())


@dataclass(frozen=True)
class Ours:
    report: dict
    logits: list  # of each reply: [rounds, depth, target vocabulary]
    drafts: list  # of each reply: [rounds, depth]
    continued: list  # each reply, a few tokens further


def in_eval_accept(case, folder):
    """Runs the command, and listens to its head."""
    rounds, propose = [], Drafter.propose

    def recorded(drafter, length, *arguments):
        steps = []
        with drafter.head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, 0])):
            candidates = propose(drafter, length, *arguments)
        logits = torch.full((DEPTH, VOCAB), -torch.inf)
        logits[:, drafter.head.vocabulary] = torch.stack(steps)
        rounds.append((int(length), logits, candidates.tokens[0]))
        return candidates

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Drafter, "propose", recorded)
        report = run_eval_accept(case, folder / "report.json", "--draft", case.head)
    longer = run_eval_accept(
        case, folder / "longer.json", "--draft", case.head, new_tokens=NEW_TOKENS + DEPTH
    )

    logits, drafts = [], []
    for prompt in prompt_ids(case):  # a reply's rounds follow those of the one before, at rising lengths
        own = [rounds.pop(0)]
        assert own[0][0] == len(prompt)
        while (
            rounds
            and 0 < rounds[0][0] - own[-1][0] <= DEPTH + 1
            and rounds[0][0] < len(prompt) + NEW_TOKENS - 1
        ):
            own.append(rounds.pop(0))
        logits.append(torch.stack([each[1] for each in own]))
        drafts.append(torch.stack([each[2] for each in own]))
    assert not rounds
    return Ours(report, logits, drafts, longer["outputs"])
