import json
import re
import shutil
import sys

import pytest
import torch

from benchmarks.tiny_targets import END, load_oracle, save_tiny_target, tiny_tokenizer
from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.fixtures.random_heads import random_head
from tests.fixtures.trained_pair import QUESTIONS, trained_pair

pytestmark = pytest.mark.integration


@pytest.fixture
def pair(tiny_target):
    return trained_pair(tiny_target("llama"))


@pytest.fixture
def command(pair, tmp_path, monkeypatch, capsys):
    """Runs `eval-accept` on the pair; returns its status, what it printed and its JSON."""

    def run(*arguments, rows=None, target=pair.folder):
        rows = (
            [{"category": "ab"[i % 2], "turns": [q]} for i, q in enumerate(QUESTIONS)]
            if rows is None
            else rows
        )
        (tmp_path / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        report = tmp_path / "report.json"
        monkeypatch.chdir(tmp_path)
        usual = ["--target", target, "--draft", pair.head_folder, "--json", report, "--devices", "cpu"]
        usual += ["--prompts", tmp_path / "q.jsonl", "--max-new-tokens", 16]
        monkeypatch.setattr(sys, "argv", ["eval-accept", *map(str, [*usual, *arguments])])
        with pytest.raises(SystemExit) as exit:
            eval_accept.main()
        printed = capsys.readouterr()
        return (
            exit.value.code,
            printed.out + printed.err,
            json.loads(report.read_text()) if report.exists() else None,
        )

    return run


def test_the_sampling_options_reach_the_decoder(command):
    def outputs(*options):
        return command("--timed", 0, "--limit", 2, *options)[2]["outputs"]

    greedy, sampled = outputs(), outputs("--temperature", 1)
    assert greedy != sampled != outputs("--temperature", 1, "--seed", 1)
    assert (
        outputs("--temperature", 1, "--target-top-k", 1)
        == greedy
        == outputs("--temperature", 1, "--top-p", 1e-6)
    )


def test_the_report_holds_acceptance_speed_and_the_greedy_outputs(command, pair):
    status, printed, report = command("--timed", 2, "--batch-size", 2, "--topk", 2)
    assert status == 0
    assert report["outputs"] == [a[: a.index(END) + 1 if END in a else None][:16] for a in pair.answers]
    assert report["tokens"] == sum(len(output) - 1 for output in report["outputs"])
    assert report["acceptance_length"] == pytest.approx(1 + sum(report["acceptance_by_position"]))
    low, high = report["acceptance_interval"]
    assert 1 < low < report["acceptance_length"] < high <= 4
    assert sum(found["rounds"] for found in report["acceptance_by_category"].values()) == report["rounds"]
    rates = report["speculative"]["tokens_per_second"], report["baseline"]["tokens_per_second"]
    assert report["speedup"] == pytest.approx(rates[0] / rates[1])
    assert (report["diverged"], report["baseline"]["prompts"]) == (0, 2)
    assert min(report["round_seconds"].values()) > 0
    assert f"{report['acceptance_length']:.2f}" in printed and "Speedup" in printed


def test_a_replys_first_token_counts_for_neither_speed_nor_vocabulary(command, pair):
    _, _, report = command("--limit", 3, "--timed", 3)
    decoded = [token for output in report["outputs"] for token in output[1:]]
    assert report["baseline"]["tokens"] == report["speculative"]["tokens"] == len(decoded)
    outside = sum(token not in pair.head.vocabulary for token in decoded)
    assert report["outside_vocabulary"] == pytest.approx(outside / len(decoded)) != 0.5


def test_a_second_turn_follows_the_models_own_first_answer(command, pair):
    _, _, report = command("--timed", 0, rows=[{"turns": ["Why?", "And then?"]}, {"turns": ["a"]}])
    tokenizer, (first, second, other) = tiny_tokenizer(), report["outputs"]
    answer = tokenizer.decode([token for token in first if token != END])
    text = f"<|user|>Why?<|end|><|assistant|>{answer}<|end|><|user|>And then?<|end|><|assistant|>"
    prompt = torch.tensor([tokenizer.encode(text)])
    expected = load_oracle(pair.folder).generate(prompt, max_new_tokens=16, do_sample=False)
    assert second == expected[0, prompt.shape[1] :].tolist()
    assert other == pair.answers[0][: len(other)]
    assert report["speedup"] is None


def test_every_stop_token_of_the_generation_config_counts(command, pair, tmp_path):
    target = shutil.copytree(pair.folder, tmp_path / "target")
    stops = [pair.answers[0][3], pair.answers[1][2]]
    (target / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    _, _, report = command("--limit", 2, "--timed", 0, target=target)
    assert all(output[-1] in stops and len(output) <= 4 for output in report["outputs"])


def test_heads_are_compared_on_one_page_where_users_text_stays_text(command, pair, tmp_path):
    other, attack = tmp_path / "[red]<b>$x", "<script>alert(1)</script> $\\bad{$"
    save_head(random_head(pair.folder), other, ModelWeights(str(pair.folder)))
    rows = [{"category": attack, "turns": [attack]}, *({"turns": [q]} for q in QUESTIONS[:3])]
    status, _, report = command("--draft", other, "--html", tmp_path / "r.html", "--timed", 1, rows=rows)
    assert status == 0
    trained, untrained = report["heads"]
    assert trained["acceptance_length"] > untrained["acceptance_length"]
    assert trained["outputs"] == untrained["outputs"]
    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page and "<b>$x" not in page and "&lt;script&gt;alert(1)" in page
    assert page.count('src="data:image/svg+xml') == 3 and not re.search(r'(src|href)="(?!data:)', page)
    assert page.count('<span class="accepted">') > 3


def test_tuning_chooses_on_some_questions_and_reports_on_the_others(command, pair, monkeypatch):
    from eagle3_mla.serving_eval.evaluate import tuning

    monkeypatch.setattr(tuning, "SHAPES", tuning.SHAPES[::6])
    status, printed, report = command("--tune", "--timed", 1)
    assert status == 0
    assert [output[:4] for output in report["outputs"]] == [pair.answers[index][:4] for index in (1, 2, 4, 5)]
    best = max(report["tuning"], key=lambda trial: trial["measured_speedup"] or 0)
    (point,) = report["by_batch_size"]
    assert report["shape"] == point["shape"] == best["shape"] and "no speculation" in printed
    assert point["speculate"] == (report["speedup"] > 1) == ("Do not speculate" not in printed)
    assert "vllm serve" not in printed  # it refuses an MLA head beside a Llama


def test_a_list_of_batch_sizes_gives_a_load_curve_and_the_same_outputs(command, tmp_path):
    status, printed, report = command("--batch-size", "8, 1,2", "--timed", 1, "--html", tmp_path / "r.html")
    assert status == 0 and report["outputs"] == command("--timed", 0)[2]["outputs"]
    curve = report["by_batch_size"]
    assert [(point["batch_size"], point["baseline"]["prompts"]) for point in curve] == [
        (1, 1),
        (2, 2),
        (8, 8),
    ]
    assert report["speedup"] == curve[0]["speedup"] and "more than 6 repeat questions" in printed
    for point in curve:
        plain, drafted = point["baseline"], point["speculative"]
        assert point["speedup"] == pytest.approx(drafted["tokens_per_second"] / plain["tokens_per_second"])
        for side in (plain, drafted):
            assert side["seconds_per_token"] * side["tokens_per_second"] == pytest.approx(
                point["batch_size"], 0.13
            )
        assert f"{point['speedup']:.2f}x" in printed
    assert 'alt="Throughput and time per token"' in (tmp_path / "r.html").read_text()


def test_sampled_drafts_are_tuned_as_chains_and_not_compared_with_plain_replies(command):
    options = ["--temperature", 1, "--sample-drafts", "--limit", 2, "--max-new-tokens", 6]
    status, printed, report = command(*options, "--tune")
    assert status == 0 and report["diverged"] is None and "sampled drafts" in printed
    assert {trial["shape"]["topk"] for trial in report["tuning"]} == {1}


def test_further_heads_get_the_paired_difference_that_compare_gives(command, pair, tmp_path):
    save_head(random_head(pair.folder), other := tmp_path / "other", ModelWeights(str(pair.folder)))
    rows = [{"turns": [question]} for question in (*QUESTIONS, "a", "two", "three")]
    _, printed, report = command("--draft", other, "--timed", 0, rows=rows)
    found = report["heads"][1]["against_first"]["overall"]
    assert report["against_first"] is None and (found["conversations"], found["verdict"]) == (8, "worse")
    assert "{:+.3f} ({:+.3f} to {:+.3f})".format(found["difference"], *found["interval"]) in printed
    prompts = tmp_path / "q.jsonl"
    compared = api.compare(pair.head_folder, other, target=pair.folder, prompts=prompts, max_new_tokens=16)
    assert list(compared.candidates[0].overall.interval) == found["interval"]


def test_replies_of_one_token_give_a_report_without_rounds(command, tmp_path):
    status, printed, report = command("--max-new-tokens", 1, "--batch-size", 9, "--html", tmp_path / "r.html")
    assert (status, report["acceptance_length"], report["speedup"]) == (0, None, None)
    assert "no round" in printed and "The batch size was 6, not 9" in printed


def test_a_reply_ends_at_the_context_limit_and_a_later_turn_is_reported_as_left_out(command):
    status, printed, report = command("--timed", 0, rows=[{"turns": ["y" * 505, "more"]}])
    assert (status, len(report["outputs"])) == (0, 1)
    assert len(report["outputs"][0]) <= 4
    assert "1 later turns were left out" in printed


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        ([], [], "q.jsonl"),
        ([], [{"question_id": 7, "turns": ["y" * 600]}], "Question 7 .* has 603 tokens"),
        (["--prompts", "absent.jsonl"], None, "absent.jsonl"),
        (["--tree-tokens", 9], None, "exactly 4"),
        (["--topk", 300, "--depth", 1], None, "the head has 250 tokens"),
        (["--top-p", 2], None, "top-p"),
        (["--dtype", "int4"], None, "no dtype int4"),
        (["--devices", "tpu"], None, "this machine has cpu"),
        (["--tune", "--depth", 2], None, "--depth cannot be used with --tune"),
        (["--tune", "--limit", 1], None, "at least two"),
        (["--prompts", ""], None, "--prompts is empty"),
        (["--html", "same", "--json", "./same"], None, "named twice"),
        (["--top-p", 0.9], None, "need a --temperature"),
        (["--topk", 200, "--depth", 30], None, "at most 1024"),
        (["--batch-size", "1,x"], None, "a list such as 1,4,16"),
        (["--batch-size", "0"], None, "at least 1"),
        (["--batch-size", "1,2", "--timed", 0], None, "--timed must be above 0"),
        (["--hardware", "H200"], None, "needs --features"),
        (["--sample-drafts"], None, "need a --temperature"),
        (["--sample-drafts", "--temperature", 1, "--topk", 2], None, "form a chain"),
        (["--json", "."], None, "is a folder"),
        (["--draft", "./absent"], None, "neither a folder nor"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(command, arguments, rows, message):
    status, printed, report = command(*arguments, rows=rows)
    assert (status, report) == (2, None)
    assert re.search(message, printed) and len(printed.strip().splitlines()) == 1


def test_a_head_that_does_not_fit_its_target_is_refused(command, tmp_path):
    status, printed, _ = command(target=save_tiny_target(tmp_path / "wide", "llama", hidden_size=48))
    assert status == 2
    assert "does not fit" in printed and "hidden size is 32" in printed
