"""Features that were recorded with the answers, against those of a capture of the same tokens."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from xxhash import xxh3_64_intdigest

from benchmarks.tiny_targets import END, save_tiny_target
from eagle3_mla.cli.pipeline.early_stages import run_to_answers
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.cli.pipeline.stages import run_to_features
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.regenerate import local
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint, read_json, write_json
from eagle3_mla.recipe import load_recipe
from eagle3_mla.train.plan.hours import Hours
from tests.fixtures.chats import write_rows
from tests.fixtures.plans import plan_of
from tests.fixtures.stages import prepare

pytestmark = pytest.mark.integration

ROWS = [{"turns": [f"The same long opening, then {'?' * i}", "And?"]} for i in range(9)]


def write_answers(recipe, overwrite=False):
    run_to_answers(ResolvedRun(recipe), overwrite)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return save_tiny_target(folder, "v3", eos_token_id=[END, *range(20)], num_hidden_layers=5)


@pytest.fixture
def recipe(tmp_path, target):
    base = [
        *(f"output_dir={tmp_path / 'run'}", f"target.model={target}", "draft.vocab_size=auto"),
        *(f"data.path={write_rows(tmp_path / 'rows.jsonl', ROWS)}", "data.held_out=0", "data.max_dropped=1"),
        *("data.regenerate.backend=local", "data.regenerate.max_new_tokens=12"),
        *("data.regenerate.batch_size=4", "data.regenerate.record_features=true"),
        *("capture.dtype=float32", "capture.shard_tokens=300", "capture.max_perplexity=1e9"),
    ]
    return lambda *overrides: load_recipe("quickstart", [*base, *overrides])


@pytest.fixture
def captured(monkeypatch):
    """The samples that the target was run on."""
    seen, run = [], ResidentBackend.run
    monkeypatch.setattr(
        ResidentBackend,
        "run",
        lambda self, samples, advance: seen.extend(samples) or run(self, samples, advance),
    )
    return seen


def assert_equals_a_capture(store, recipe, *overrides):
    plain = ("data.regenerate.record_features=false", f"capture.dir={recipe().features_dir}-plain")
    expected = run_to_features(recipe(*overrides, *plain))["train"]
    assert len(store["train"]) == len(expected) > 5
    for index in range(len(expected)):
        ours, theirs = store["train"][index], expected[index]
        read = theirs.sample.label_positions.max() + 1
        assert ours.aux.shape == theirs.aux.shape
        torch.testing.assert_close(ours.aux[:read], theirs.aux[:read], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(ours.final, theirs.final, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("setting", ["seed=0", "draft.kind=eagle", "data.max_length=64"])
def test_recorded_features_are_a_captures_and_the_target_is_not_run_again(recipe, captured, setting):
    store = run_to_features(recipe(setting))
    assert not captured and not recipe().recording_dir.exists()
    assert_equals_a_capture(store, recipe, setting)


def test_each_conversation_is_recorded_once_and_plan_counts_that_room(recipe, tmp_path):
    write_answers(recipe())
    size = sum(path.stat().st_size for path in recipe().recording_dir.glob("*.safetensors"))
    rows = map(json.loads, recipe().answers_file.read_text().splitlines())
    assert sum(len(row["messages"]) == 4 for row in rows) >= 2  # first turns that would be there twice
    prepare(recipe())
    plan = plan_of(recipe(), tmp_path / "scratch")
    assert 0.9 * plan.recording_bytes < size < plan.recording_bytes  # a sample's last tokens have no states
    assert plan.disk_bytes > plan.feature_bytes + size and Hours(plan).capture.computing == 0


def test_the_target_is_run_for_just_the_samples_of_a_damaged_file(recipe, captured, capsys):
    write_answers(recipe())
    damaged = max(recipe().recording_dir.glob("*.safetensors"), key=lambda path: path.stat().st_mtime_ns)
    damaged.write_bytes(damaged.read_bytes()[:-9])
    store = run_to_features(recipe())
    samples = len(store["train"])
    assert 0 < len(captured) < samples
    assert f"{samples - len(captured)} of {samples} samples were recorded" in capsys.readouterr().out
    assert_equals_a_capture(store, recipe)


@pytest.mark.parametrize("has_checksums", [False, True])
def test_a_recording_of_version_1_is_used(recipe, captured, has_checksums):
    write_answers(recipe())
    run = ResolvedRun(recipe())
    settings = FeatureSettings.of(run.recipe, run.target, run.stored_layers, torch.device("cpu")).as_json()
    if not has_checksums:  # the first release also knew the weights by a sample of their bytes
        settings["target_weights"] = {
            file: digest[:16] for file, digest in settings["target_weights"].items()
        }
    for path in list(recipe().recording_dir.glob("shard-*")):
        shard = load_file(path)
        old = {name: shard[name] for name in ("lengths", "tokens")}
        old["states"] = shard["aux"]
        if has_checksums:
            parts = zip(
                *(old[name].split(old["lengths"].tolist()) for name in ("tokens", "states")), strict=True
            )
            checksums = [
                xxh3_64_intdigest(ids.numpy().tobytes() + rows.numpy().tobytes()) for ids, rows in parts
            ]
            old["checksums"] = torch.tensor(checksums, dtype=torch.uint64)
        name = path.name.removeprefix("shard-")
        save_file(old, path.with_name(name), {"settings": fingerprint(settings | {"tokens": {}})})
        path.unlink()
    store = run_to_features(recipe())
    assert not captured and not recipe().recording_dir.exists()
    assert_equals_a_capture(store, recipe)


def test_states_of_other_layers_are_not_used(recipe, captured):
    write_answers(recipe("draft.aux_layers=[2, 3]"))
    store = run_to_features(recipe("draft.aux_layers=[2, 4]"))
    assert len(captured) == len(store["train"])
    assert_equals_a_capture(store, recipe, "draft.aux_layers=[2, 4]")


def test_an_interrupt_keeps_the_states_of_the_finished_answers(recipe, captured, monkeypatch):
    read_reply, calls = local.lift_recorded_calls, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 6:
            raise KeyboardInterrupt
        return read_reply(*arguments)

    monkeypatch.setattr(local, "lift_recorded_calls", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_answers(recipe("capture.shard_tokens=100000"))
    assert recipe().answers_file.read_text()
    assert len(run_to_features(recipe())["train"]) > 5 and not captured


def test_replacing_the_answers_deletes_their_states(recipe):
    write_answers(recipe())
    before = set(recipe().recording_dir.glob("*.safetensors"))
    write_answers(recipe("data.regenerate.temperature=0"), overwrite=True)
    after = set(recipe().recording_dir.glob("*.safetensors"))
    assert before and after and not before & after


def test_a_recording_of_a_later_release_is_refused_and_kept(recipe):
    write_answers(recipe())
    manifest = recipe().recording_dir / "manifest.json"
    write_json(manifest, read_json(manifest) | {"version": 3})
    for more_rows in (0, 1):  # capture reads it, and regeneration adds to it
        with pytest.raises(UserError, match="recorded states of version 3"):
            run_to_features(recipe(f"data.regenerate.self_prompts={more_rows}"))
    assert read_json(manifest)["version"] == 3


@pytest.mark.parametrize(
    "setting", ["capture.mode=online", "capture.backend=transformers", "data.regenerate.backend=none"]
)
def test_recording_is_refused_where_nothing_would_read_it(recipe, setting):
    with pytest.raises(UserError, match="record_features, which needs"):
        recipe(setting)


def test_recorded_states_that_fail_the_check_start_the_target_for_the_built_in_text_alone(recipe, captured):
    with pytest.raises(UserError, match=r"LOOKS WRONG.*on a built-in text"):
        run_to_features(recipe("capture.max_perplexity=1.01"))
    assert len(captured) == 1
