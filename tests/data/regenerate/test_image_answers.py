"""Answers to rows with images."""

import json
import shutil

import pytest
import torch

from eagle3_mla.console import Bar
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import Machine, Memory
from eagle3_mla.model.vision.tower import VisionTower
from tests.fixtures.chats import numbered, recipe_for, write_rows
from tests.fixtures.image_rows import asked_about, inline, said, shown
from tests.fixtures.stages import prepare, regenerate
from tests.fixtures.vision_targets import picture, vision_target
from tests.stand_ins.chat_server import chat_server, completion
from tests.stand_ins.picture_server import picture_server

CAT, DOG, FOX = map(picture, range(3))
NAMES = {inline(CAT): "cat", inline(DOG): "dog", inline(FOX): "fox"}


@pytest.fixture
def target(tmp_path_factory):
    return vision_target(tmp_path_factory, "smolvlm")


def name_the_picture(body):
    content = body["messages"][-1]["content"]
    return completion("text" if isinstance(content, str) else NAMES[content[0]["image_url"]["url"]])


@pytest.fixture
def server():
    with chat_server() as server:
        server.respond = name_the_picture
        yield server


@pytest.fixture
def run(tmp_path, target, server):
    (tmp_path / "pet.png").write_bytes(CAT.read())
    rows = write_rows(tmp_path / "rows.jsonl", [asked_about("pet.png"), asked_about(DOG), *numbered(1)])
    return recipe_for(tmp_path, target.folder, path=rows, held_out=0, regenerate={"url": server.url})


def answers(recipe):
    rows = map(json.loads, recipe.answers_file.read_text().splitlines())
    return [row["messages"][-1]["content"] if "messages" in row else None for row in rows]


def pictures(store):
    return sorted(image.read() for sample in store["train"] for image in sample.images)


@pytest.mark.integration
def test_the_local_target_answers_as_transformers_does(tmp_path, target):
    rows = write_rows(tmp_path / "rows.jsonl", [asked_about(CAT), asked_about(DOG)])
    settings = {"backend": "local", "temperature": 0, "max_new_tokens": 6}
    regenerate(
        run := recipe_for(tmp_path, target.folder, path=rows, held_out=0, max_length=64, regenerate=settings)
    )
    samples = list(prepare(run)["train"])
    assert len({sample.tokens[sample.mask].tobytes() for sample in samples}) == 2
    for sample in samples:
        with torch.no_grad():
            logits = target.oracle(**target.oracle_inputs(sample.tokens, sample.images)).logits[0]
        assert logits.argmax(1)[:-1][sample.mask[1:]].tolist() == sample.tokens[sample.mask].tolist()


def local_run(tmp_path, target, rows):
    settings = {"backend": "local", "max_new_tokens": 2}
    rows = write_rows(tmp_path / "rows.jsonl", rows)
    return recipe_for(tmp_path, target.folder, path=rows, held_out=0, max_length=64, regenerate=settings)


@pytest.mark.integration
def test_the_local_target_reports_each_image_before_its_batch_is_answered(tmp_path, target, monkeypatch):
    reported = []
    monkeypatch.setattr(Bar, "advance", lambda bar, rows=1, note="": reported.append((bar.title, rows, note)))
    regenerate(local_run(tmp_path, target, [asked_about(CAT), asked_about(DOG), asked_about(CAT, "Who?")]))
    answering = [(rows, note) for title, rows, note in reported if title == "Answering"]
    assert answering == [(0, "images encoded: 1"), (0, "images encoded: 2"), *[(1, "")] * 3]


@pytest.mark.integration
@pytest.mark.parametrize("machine", [Machine(1e9, 1e12), Machine(None, 1.5e9)], ids=["gpu", "cpu"])
def test_the_batch_leaves_memory_for_the_tower_only_if_there_are_images(
    tmp_path, target, monkeypatch, machine
):
    monkeypatch.setattr(Machine, "here", lambda device: machine)
    monkeypatch.setattr(VisionTower, "memory", lambda tower: Memory(1e9, 1e9))
    regenerate(local_run(tmp_path, target, numbered(1)))
    with pytest.raises(UserError, match="its weights and its vision tower leave no room"):
        regenerate(local_run(tmp_path, target, [asked_about(CAT)]))


def test_a_server_gets_the_images_and_the_run_stores_each_once(run, server):
    regenerate(run)
    assert [shown(CAT), said("Q")] in server.questions()
    assert answers(run) == ["cat", "dog", "text"]
    assert "base64" not in run.answers_file.read_text()
    assert pictures(prepare(run)) == sorted([CAT.read(), DOG.read()])
    copies = [path for path in run.run_dir.rglob("*") if path.is_file() and path.read_bytes() == DOG.read()]
    assert len(copies) == 1


def test_only_the_row_whose_picture_changed_is_answered_again(run, server, tmp_path):
    regenerate(run)
    regenerate(run)
    (tmp_path / "pet.png").write_bytes(FOX.read())
    regenerate(run)
    assert (answers(run), len(server.requests)) == (["fox", "dog", "text"], 4)


def test_other_image_options_leave_the_answers_to_text_as_they_are(run, server):
    regenerate(run)
    regenerate(run.changed({"target.image_options": {"do_image_splitting": False}}))
    assert (len(server.requests), server.questions().count("Q0")) == (5, 1)


def test_rows_that_were_dropped_are_answered_once_they_are_kept(run, server):
    regenerate(run.changed({"data.images": "drop"}))
    assert answers(run) == [None, None, "text"]
    regenerate(run)
    assert (answers(run), len(server.requests)) == (["cat", "dog", "text"], 3)


def test_another_run_reuses_shared_answers_and_has_their_images(run, server, tmp_path):
    regenerate(first := run.changed({"capture.dir": str(tmp_path / "store")}))
    shutil.rmtree(first.run_dir)
    regenerate(second := first.changed({"output_dir": str(tmp_path / "second")}))
    assert (len(pictures(prepare(second))), len(server.requests)) == (2, 3)


def test_the_answers_are_another_recipes_data(run, target, tmp_path):
    regenerate(run)
    other = recipe_for(tmp_path / "other", target.folder, path=run.answers_file, held_out=0)
    assert prepare(other).digests == prepare(run).digests


def test_lost_images_come_back_from_the_data(run, server):
    regenerate(run)
    before = pictures(prepare(run))
    shutil.rmtree(run.images_dir)
    regenerate(run)
    assert (pictures(prepare(run)), len(server.requests)) == (before, 3)


def test_a_server_gets_no_marker_in_the_text(run, server, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [asked_about(CAT, "Is <image> HTML?")])
    regenerate(run)
    assert server.questions() == [[shown(CAT), said("Is < image> HTML?")]]


def test_answers_that_lack_the_rows_with_images_are_data_like_any_other(run, server, tmp_path, capsys):
    regenerate(run.changed({"data.images": "drop"}))
    given = {"data.path": str(run.answers_file), "data.max_dropped": 1, "output_dir": str(tmp_path / "next")}
    for _ in range(2):
        regenerate(run.changed(given))
        prepare(run.changed(given))
    assert capsys.readouterr().out.count("are up to date") == 2


def test_a_run_keeps_the_picture_that_it_fetched_and_retries_only_the_failures(run, server, tmp_path):
    run = run.changed({"data.image_hosts": "127.0.0.1", "data.max_dropped": 1})
    with picture_server(CAT) as web:
        write_rows(tmp_path / "rows.jsonl", [asked_about(f"{web.url}/{path}") for path in ("pet", "gone")])
        regenerate(run)
        web.picture = DOG
        web.missing = set()
        regenerate(run)
        assert (answers(run), pictures(prepare(run))) == (["cat", None], [CAT.read()])
        regenerate(run, retry_dropped=True)
        assert (answers(run), len(pictures(prepare(run))), len(server.requests)) == (["cat", "dog"], 2, 2)
    assert [path for path, _ in web.seen] == ["/pet", "/gone", "/gone"]
