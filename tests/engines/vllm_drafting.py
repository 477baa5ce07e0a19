"""Compares the real vLLM engine's drafts and counts with ours."""

import shlex

import torch

from benchmarks.tiny_targets import VOCAB
from eagle3_mla.serving_eval.engines.commands import serve_commands
from eagle3_mla.serving_eval.engines.findings import VLLM
from tests.engines.ours import DEPTH, NEW_TOKENS


def printed_command(case):
    return shlex.split(serve_commands(str(case.target), str(case.head), DEPTH)[VLLM])


def accepted_past_the_end(ours):
    """Count, by position, the drafts accepted after a reply's end. vLLM counts those, and we do not."""
    extra = [0] * DEPTH
    for output, continued, drafts in zip(ours.report["outputs"], ours.continued, ours.drafts, strict=True):
        assert len(output) == NEW_TOKENS, "a stop token would hide what comes after"
        done = 1
        for draft in drafts.tolist():
            accepted = next((k for k in range(DEPTH) if draft[k] != continued[done + k]), DEPTH)
            for position in range(len(output) - done - 1, accepted):
                extra[position] += 1
            done += accepted + 1
    return extra


def assert_same_counts(ours, rounds, by_position):
    assert rounds == ours.report["rounds"]
    kept = [round(share * rounds) for share in ours.report["acceptance_by_position"]]
    assert by_position == [a + b for a, b in zip(kept, accepted_past_the_end(ours), strict=True)]


def assert_same_drafting(ours, served):
    assert "error" not in served, served["error"]
    assert [reply["tokens"] for reply in served["replies"]] == ours.report["outputs"], "the target differs"
    worst = 0
    for reply, drafts, logits in zip(served["replies"], ours.drafts, ours.logits, strict=True):
        # vLLM drafts once more after a reply's last round.
        assert reply["drafts"][:-1].tolist() == drafts.tolist(), "the drafted ids differ"
        theirs = reply["logits"].view(-1, DEPTH, VOCAB)[:-1]
        torch.testing.assert_close(theirs, logits, atol=5e-4, rtol=0)
        worst = max(worst, float((theirs - logits).nan_to_num().abs().max()))
    counters = served["counters"]
    assert_same_counts(ours, counters["num_drafts"], counters["num_accepted_tokens_per_pos"])
    assert counters["num_accepted_tokens_per_pos"][-1] > 0, "no whole chain was accepted"
    assert counters["num_accepted_tokens"] < counters["num_draft_tokens"], "no draft was rejected"
    print(f"Equal drafts: {counters}; logits within {worst:.1e}")
