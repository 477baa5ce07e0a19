"""`eval-accept --features` with a temperature, a load curve and tuning, and the same in Python."""

import json

import pytest
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.cli.pipeline.eval_request import EvalRequest
from tests.fixtures.servable_targets import finished_run
from tests.fixtures.stored_runs import unpack

pytestmark = pytest.mark.integration


@pytest.fixture
def command(tmp_path_factory, tmp_path):
    def run(*arguments):
        done, file = finished_run(tmp_path_factory), tmp_path / "report.json"
        given = ["--target", done.target, "--draft", done.head, "--features", done.folder, "--json", file]
        result = CliRunner().invoke(
            eval_accept.app, list(map(str, [*given, *arguments])), catch_exceptions=False
        )
        return result.output, json.loads(file.read_text())

    return run


def test_a_load_curve_from_features_is_called_an_estimate_and_is_no_measured_speedup(command, tmp_path):
    assert command()[1]["by_batch_size"] == []
    printed, report = command("--batch-size", "64,1", "--hardware", "2xH100", "--html", tmp_path / "r.html")
    assert report["speedup"] is None and "Speedup (estimate)" in printed and "2 x H100" in printed
    assert [(point["batch_size"], point["estimate"]) for point in report["by_batch_size"]] == [
        (1, True),
        (64, True),
    ]
    assert all(0.5 < point["speedup"] < report["acceptance_length"] for point in report["by_batch_size"])
    for point in report["by_batch_size"]:
        low, estimate, high = point["speedup_range"].values()
        assert low < point["speedup"] == pytest.approx(estimate) and estimate < high
        assert f"{low:.2f}x to {high:.2f}x" in printed
        assert f"{point['baseline']['tokens_per_second']:,.1f} →" in printed
    assert 'alt="Speedup by batch size"' in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize("archive", [1, 4])
def test_the_features_of_a_releases_run_are_still_measured_greedily(tmp_path, archive):
    run = unpack(archive, tmp_path) / "eagle3"
    assert EvalRequest([run], features=run).target_temperature == 0


def test_tuning_on_features_gives_each_depth_the_acceptance_that_it_has_alone(command):
    printed, report = command("--tune", "--batch-size", 4, "--limit", 1)
    trials = {trial["shape"]["depth"]: trial for trial in report["tuning"]}
    assert sorted(trials) == list(range(1, 8)) and "no speculation" in printed
    assert report["by_batch_size"][0]["speedup"] == pytest.approx(max(t["speedup"] for t in trials.values()))
    assert report["acceptance_length"] == trials[report["shape"]["depth"]]["acceptance_length"]
    assert f'"num_speculative_tokens": {report["shape"]["depth"]}' in printed
    assert trials[2]["acceptance_length"] == command("--depth", 2, "--limit", 1)[1]["acceptance_length"]


def test_tuning_on_features_reports_on_other_conversations_than_it_chooses_on(command):
    _, report = command("--tune", "--batch-size", 4, "--limit", 2)
    depth = report["shape"]["depth"]
    first, both = (command("--depth", depth, "--limit", limit)[1] for limit in (1, 2))
    assert report["tuning"][0]["acceptance_length"] == first["acceptance_length"]
    assert (report["tokens"], report["conditions"]["questions"]) == (both["tokens"] - first["tokens"], 1)


def test_the_expected_acceptance_falls_with_the_temperature_and_meets_the_greedy_one_near_zero(command):
    def length(*options):
        return command(*options)[1]["acceptance_length"]

    greedy = length()
    assert length("--temperature", 1e-4) == pytest.approx(greedy, abs=0.01)
    assert length("--temperature", 5, "--top-p", 1e-6) == pytest.approx(greedy)
    assert length("--temperature", 5) < length("--temperature", 1) < greedy
    assert length("--temperature", 5, "--sample-drafts") > length("--temperature", 5) + 0.5


def test_python_takes_the_same_options(tmp_path_factory):
    run = finished_run(tmp_path_factory)
    report = api.evaluate(run.folder, features=[run.folder], temperature=0.5, batch_size=[1, 8], tune=True)
    assert report.estimate and [point.batch_size for point in report.heads[0].load_curve] == [1, 8]
    with pytest.raises(api.UserError, match="needs --features"):
        api.evaluate(run.folder, hardware="H200")
