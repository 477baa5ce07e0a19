import importlib.util
import json
import sys
from unittest.mock import Mock

import pytest

from eagle3_mla.recipe import load_recipe
from eagle3_mla.train.tracking import trackers
from tests.fixtures.faults import stop_at
from tests.fixtures.jobs import assert_identical


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def test_by_default_there_are_metrics_and_curves_and_no_tracker_is_started(job, monkeypatch):
    started = []
    for name in ("WandBTracker", "TensorBoardTracker"):
        monkeypatch.setattr(trackers, name, lambda *_, **__: started.append(1))
    job.but("train.steps=2").run(curves=True)
    assert not started and (job.folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    first, second, evaluation = job.metrics("step")
    assert first.keys() >= {"loss", "grad_norm", "tokens_per_second", "data_wait_seconds", "learning_rate"}
    assert len(first["loss_by_ttt_step"]) == len(first["accuracy_by_ttt_step"]) == 2
    assert 0 < first["train_seconds"] < second["train_seconds"] == evaluation["train_seconds"]
    assert evaluation["step"] == 2 and len(evaluation["acceptance_by_position"]) == 2


def test_a_line_that_a_kill_cut_short_is_dropped(job, unbroken):
    stop_at(job, 3)
    with (job.folder / "metrics.jsonl").open("a") as file:
        file.write('{"version": 1, "step": 4, "loss": 1.0}\n{"version": 1, "st')
    assert job.run().history() == unbroken.history()


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    # Blocks of 32 KiB after a header of 7 bytes; each piece has a checksum, a length and a kind.
    content, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if (left := -offset % 32768) in range(1, 7):
            offset += left
        size, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        pieces += content[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pieces)
            pieces = b""


@needs("wandb")
def test_the_real_wandb_client_records_a_resumed_run_under_one_id(job, tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    job = job.but("train.tracking.wandb=true", "train.tracking.wandb_offline=true")
    stop_at(job, 3)
    job.run()
    sys.modules["wandb"].teardown()
    sent = b"".join(path.read_bytes() for path in job.folder.rglob("*.wandb"))
    assert str(tmp_path.parent).encode() not in sent
    records = [record for path in sorted(job.folder.rglob("*.wandb")) for record in wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) >= 2 and len({(run.run_id, run.project) for run in runs}) == 1
    assert {run.host for run in runs} <= {"withheld", ""} and not any(run.git.commit for run in runs)
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    expected = [(line["step"], line["loss_by_ttt_step"][1]) for line in job.metrics()]
    assert sorted((row["step"], row["loss_by_ttt_step/2"]) for row in rows if "loss" in row) == expected
    assert sorted(row["step"] for row in rows if "acceptance_by_position/1" in row) == [2, 4, 6]


def test_wandb_gets_no_name_of_a_path_or_a_source(monkeypatch, tmp_path):
    tracker = Mock()
    monkeypatch.setattr(trackers, "WandBTracker", tracker)
    monkeypatch.setitem(sys.modules, "wandb", Mock(__spec__=Mock()))
    given = [f"output_dir={tmp_path}", "target.model=/SECRET/target", "draft.init_from=/SECRET/head"]
    sink = trackers._Wandb(load_recipe("quickstart", given), Mock(run_id="1"))
    sink.log({"step": 1, "acceptance_by_source": {"SECRET": 2.5}})
    assert "SECRET" not in str(tracker.mock_calls)
    assert tracker.call_args.kwargs["config"]["train"]["ttt_steps"] == 3
    tracker.return_value.log.assert_called_with({"step": 1, "acceptance_by_source/source 1": 2.5})


@needs("tensorboard")
def test_tensorboard_reads_one_curve_from_a_resumed_run(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = job.but("train.tracking.tensorboard=true")
    stop_at(job, 3)
    (folder,) = (job.run().folder / "tensorboard").iterdir()
    events = EventAccumulator(str(folder)).Reload().Scalars("grad_norm")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == pytest.approx([line["grad_norm"] for line in job.metrics()])


@pytest.mark.parametrize("failing", ["start", "log", "finish"])
def test_a_trackers_failure_is_one_warning_and_training_goes_on(job, unbroken, failing, monkeypatch, capsys):
    class Broken:
        def __init__(self, *_, **__):
            pass

        def __getattr__(self, name):
            if name == failing:
                raise ConnectionError("no route")
            return lambda *_, **__: None

    monkeypatch.setattr(trackers, "TensorBoardTracker", Broken)
    monkeypatch.setitem(sys.modules, "tensorboard", Mock(__spec__=Mock()))
    job.but("train.tracking.tensorboard=true").run()
    assert capsys.readouterr().err.count("tensorboard failed, and training goes on: no route") == 1
    assert_identical(job.weights(), unbroken.weights())
    assert job.history() == unbroken.history()


def test_a_tracker_that_is_not_installed_is_named_with_its_extra(job, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    job.but("train.tracking.wandb=true", "train.tracking.wandb_offline=true", "train.steps=1").run()
    assert "pip install -e '.[wandb]'" in capsys.readouterr().err
