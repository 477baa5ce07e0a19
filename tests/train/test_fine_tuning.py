"""A run that starts from a head measures it first, and never exports a worse one."""

import json
import re

import pytest
from safetensors.torch import load_file

from eagle3_mla.manifest import fingerprint, read_json, write_json
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.train import loop, stage
from eagle3_mla.train.step.held_out import HeldOutResult
from tests.fixtures import faults
from tests.fixtures.jobs import assert_identical
from tests.fixtures.random_heads import write_conversations


@pytest.fixture
def tuning(job, unbroken):
    return job.but(f"draft.init_from={unbroken.folder}", "train.steps=4")


def script(monkeypatch, start, *later):
    def held_out(samples, figures):
        length, by_source = figures if isinstance(figures, tuple) else (figures, {})
        return HeldOutResult(len(samples), length, [0.5, 0.1], 1.0, by_source)

    steps = iter(later)
    monkeypatch.setattr(stage, "measure_head", lambda _, samples, *__: held_out(samples, start))
    monkeypatch.setattr(loop, "measure_held_out", lambda _, samples, *__: held_out(samples, next(steps)))


def test_step_0_is_the_starting_head_as_its_own_run_measured_it(tuning, unbroken, capsys):
    lines = tuning.run(curves=True).metrics("acceptance_length")
    assert [line["step"] for line in lines] == [0, 2, 4]
    best = max(line["acceptance_length"] for line in unbroken.metrics("acceptance_length"))
    assert lines[0]["acceptance_length"] == best
    assert "The starting head: " in capsys.readouterr().out


@pytest.mark.parametrize("settings", [(), ("draft.new_vocabulary=true", "draft.vocab_size=150")])
@pytest.mark.parametrize("best", [1.13, 1.23])
def test_a_head_that_no_checkpoint_beats_stays_the_head(
    tuning, unbroken, monkeypatch, capsys, settings, best
):
    script(monkeypatch, 1.23, best, 1.1)
    tuning = tuning.but(*settings).run()
    assert tuning.head_bytes() == unbroken.head_bytes()
    printed = capsys.readouterr()
    assert "the starting head, since no checkpoint beat it" in printed.out and "the best:" not in printed.out
    assert f"has {best:.3f} where the starting head has 1.230" in printed.err
    assert find_origin(str(tuning.folder / "head")).untrained
    assert not find_origin(str(tuning.checkpoint(4))).untrained
    tuning.run()
    assert (
        "Training has already finished" in (again := capsys.readouterr().out) and "the starting head" in again
    )


def test_a_better_checkpoint_becomes_the_head_and_a_source_that_fell_is_named(tuning, monkeypatch, capsys):
    script(monkeypatch, (1.2, {"new": 1.1, "$old_$": 1.5}), (1.3, {"new": 1.4, "$old_$": 1.25}), 1.1)
    head = load_file(tuning.run(curves=True).folder / "head" / "model.safetensors")
    del head["embed_tokens.weight"]
    assert_identical(head, tuning.weights(2))
    warned = capsys.readouterr().err
    assert "On $old_$ the head fell from 1.500 to 1.250" in warned and "On new" not in warned
    assert "Tracking" not in warned and not find_origin(str(tuning.folder)).untrained


def test_a_resumed_run_measures_its_start_again_at_a_new_temperature(tuning):
    faults.stop_at(tuning, 3)
    lines = tuning.but("serving.temperature=1").run().metrics("acceptance_length")
    assert sorted((line["step"], line["temperature"]) for line in lines) == [(0, 1), (2, 0), (4, 1)]


def test_held_out_samples_that_the_starting_head_trained_on_are_counted(tuning, capsys):
    tuning.but("train.steps=1").run()
    assert "has trained on" not in capsys.readouterr().err
    tuning.but("train.steps=1", "data.held_out=0.7", folder="more-held-out").run()
    assert re.search(r"has trained on \d+ of the \d+ held-out samples", capsys.readouterr().err)


def test_each_source_has_an_acceptance_of_its_own(tuning, tmp_path, job_recipe):
    new = write_conversations(tmp_path / "new.jsonl", 40)
    new.write_text("".join(new.read_text().splitlines(keepends=True)[12:]))
    tuning = tuning.but(f"data.path={new}", f"data.replay={job_recipe.with_name('conversations.jsonl')}")
    for line in tuning.run().metrics("acceptance_length"):
        by_source = line["acceptance_by_source"]
        assert len(by_source) == 2 and min(by_source.values()) <= line["acceptance_length"] <= max(
            by_source.values()
        )


def test_a_resumed_run_has_one_step_0_and_measures_it_again_for_other_samples(tuning):
    faults.stop_at(tuning, 1)
    faults.stop_at(tuning, 3)
    assert [line["step"] for line in tuning.metrics("acceptance_length")] == [0, 2]
    lines = tuning.but("train.eval_samples=1").run().metrics("acceptance_length")
    assert [line["held_out_samples"] for line in lines if not line["step"]] == [1]


def test_fine_tuning_has_a_lower_default_rate_but_a_run_of_the_first_release_keeps_its_own(tuning, job):
    def rates(run):
        return [line["learning_rate"] for line in run.metrics()]

    anew = rates(job.but("train.steps=4", folder="anew").run())
    faults.stop_at(tuning, 2)
    assert rates(tuning) == pytest.approx([rate / 4 for rate in anew[:2]])
    path = tuning.checkpoint(2) / "manifest.json"
    manifest = read_json(path) | {"version": 1}
    del manifest["checksum"], manifest["progress"]["start"], manifest["progress"]["peak_learning_rate"]
    manifest["fingerprint"] = fingerprint(
        {key: manifest[key] for key in ("progress", "meaning", "checksums")}
    )
    write_json(path, manifest)
    assert rates(tuning.run())[2:] == anew[2:]
    assert json.loads((tuning.checkpoint(4) / "manifest.json").read_text())["progress"]["start"]
