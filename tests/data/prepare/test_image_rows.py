"""From files with images to tokens: what is stored, what tells rows apart, and what makes tokens stale."""

import json
import shutil

import datasets
import pytest

from eagle3_mla.cli.verify.verifying import verify
from eagle3_mla.data.chat.loading import load_template
from eagle3_mla.data.images.folder import stored_reference
from eagle3_mla.data.prepare import workers
from eagle3_mla.data.prepare.preview import marked_text
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.stores.tokens import TokenStore
from tests.fixtures.chats import assistant, numbered, recipe_for, user, write_rows
from tests.fixtures.image_rows import asked_about, encoded, said, shown
from tests.fixtures.row_files import as_csv
from tests.fixtures.stages import prepare
from tests.fixtures.vision_targets import picture, vision_target

CAT, DOG, FOX = map(picture, range(3))
LONG = "It is a rather ordinary animal that sits on a mat, number"


@pytest.fixture
def recipe(tmp_path, tmp_path_factory):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "cat.png").write_bytes(CAT.read())

    def make(rows=None, target="kimi-k2.5", **data):
        if rows:
            write_rows(tmp_path / "data" / "rows.jsonl", rows)
        folder = vision_target(tmp_path_factory, target).folder if isinstance(target, str) else target
        return recipe_for(
            tmp_path, folder, **{"path": tmp_path / "data" / "rows.jsonl", "held_out": 0} | data
        )

    return make


def images_in(store):
    return sorted([image.digest for image in sample.images] for sample in store["train"])


def listed(*samples):
    return sorted([image.digest for image in images] for images in samples)


def stored_images(recipe):
    return sorted(path.read_bytes() for path in recipe.images_dir.iterdir())


def test_samples_come_with_their_images_which_are_counted_and_stored_once(recipe, capsys):
    run = recipe([asked_about("cat.png"), asked_about(CAT, "Q2"), asked_about(DOG), *numbered(1)])
    store = prepare(run)
    assert images_in(store) == listed([CAT], [CAT], [DOG], [])
    assert stored_images(run) == sorted([CAT.read(), DOG.read()])
    samples = store["train"]
    vectors = 24 // 8 * 16 // 8
    assert samples.image_counts.tolist() == [len(sample.images) for sample in samples]
    assert samples.image_tokens.tolist() == [vectors * len(sample.images) for sample in samples]
    assert not any(sample.mask[sample.tokens < 0].any() for sample in samples)
    counts = row_counts_of(store)
    assert (counts.images, counts.samples_with_images, counts.image_tokens) == (2, 3, 3 * vectors)
    assert "with images: 3. Different images: 2. Image tokens: 18" in capsys.readouterr().out
    preview = marked_text(next(sample for sample in samples if sample.images), load_template(run))
    assert "<|media_content|>[6 tokens of a 24x16 image]<|media_end|>Q" in preview.plain


def test_a_sample_lists_only_the_images_that_it_reaches(recipe):
    turns = [*asked_about(CAT)["messages"], *asked_about(DOG, "Q" * 60)["messages"]]
    run = recipe([{"messages": turns}], max_length=50)
    assert images_in(prepare(run)) == listed([CAT])
    assert stored_images(run) == [CAT.read()]


@pytest.mark.parametrize("answer", ["A", LONG])
def test_rows_that_differ_only_in_their_picture_are_different_conversations(recipe, answer):
    def row(image):
        return {
            "messages": [*asked_about(image, "hi", answer)["messages"], user("And?"), assistant(f"{answer}2")]
        }

    store = prepare(recipe([row(CAT), row(DOG), row("cat.png")]))
    assert images_in(store) == listed([CAT], [DOG])
    assert row_counts_of(store).dropped == {"an exact copy of an earlier row": 1}
    assert len(set(store["train"].conversations.tolist())) == 2
    assert store["train"].labels[0] == store["train"].labels[1]


def test_one_question_about_many_pictures_is_split_by_picture(recipe):
    store = prepare(
        recipe([asked_about(picture(seed), answer=f"A{seed}") for seed in range(40)], held_out=0.2)
    )
    assert 5 <= len(store["held_out"]) <= 15
    assert len(store["train"]) + len(store["held_out"]) == 40


@pytest.mark.parametrize("kept_screenshots", [1, 9])
def test_an_agents_reply_is_supervised_once_also_if_its_screenshot_is_later_taken_out(
    recipe, kept_screenshots
):
    def request(steps):
        messages = []
        for step in range(steps):
            screenshot = [shown(picture(step))] if steps - step <= kept_screenshots else []
            messages += [user([*screenshot, said("Go on")]), assistant(f"{LONG} {step}")]
        return {"messages": messages}

    counts = row_counts_of(prepare(recipe([request(steps) for steps in range(1, 6)])))
    assert (counts.replies, counts.images, counts.conversations["rows"]["train"]) == (5, 5, 1)


def test_an_unreadable_image_drops_its_row_by_name(recipe, tmp_path, capsys):
    (tmp_path / "data" / "cut.png").write_bytes(CAT.read()[:200])
    run = recipe([*numbered(5), asked_about("cut.png")])
    assert row_counts_of(prepare(run)).dropped == {"unreadable image": 1}
    assert (
        json.loads(run.dropped_rows_file.read_text())["detail"]
        == "image 1 ('cut.png'): it is damaged or cut short"
    )
    printed = capsys.readouterr().out
    assert "rows.jsonl, line 6" in printed and "cut.png" not in printed


def test_a_target_without_a_tower_drops_such_rows_says_why_and_reads_no_image(recipe, tiny_target, capsys):
    misplaced = {"image": "cat.png", "prompt": "<image><image>", "answer": "A"}
    run = recipe([*numbered(12), asked_about("cat.png"), asked_about("lost.png"), misplaced], tiny_target())
    assert row_counts_of(prepare(run)).dropped == {"has images or other media": 3}
    assert "has no vision tower" in capsys.readouterr().out
    assert not run.images_dir.exists()


def test_text_only_data_leaves_no_trace_of_images(recipe):
    run = recipe(numbered(3))
    prepare(run)
    assert not [path for path in run.run_dir.rglob("*") if "image" in path.name]
    assert "image" not in (run.tokens_dir / "manifest.json").read_text()


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_tokens_follow_the_picture_behind_a_path(recipe, tmp_path, capsys, monkeypatch, processes):
    monkeypatch.setattr(workers, "BATCH_ROWS", 2)
    run = recipe([asked_about("cat.png"), asked_about("late.png"), *numbered(4)], workers=processes)
    text = [[]] * 4
    assert images_in(prepare(run)) == listed([CAT], *text)
    prepare(run)
    assert "are up to date" in capsys.readouterr().out
    (tmp_path / "data" / "cat.png").write_bytes(DOG.read())
    assert images_in(prepare(run)) == listed([DOG], *text)
    assert "an image that the data names by its path or URL changed" in capsys.readouterr().out
    assert stored_images(run) == [DOG.read()]
    (tmp_path / "data" / "late.png").write_bytes(FOX.read())
    assert images_in(prepare(run)) == listed([DOG], [FOX], *text)


def test_tokens_follow_the_settings_for_images_only_if_there_are_any(recipe, capsys):
    run = recipe([asked_about(CAT), *numbered(4)], "smolvlm")
    one_tile = {"target.image_options": {"do_image_splitting": False}}
    changes = [{"data.images": "drop"}, {}, one_tile, {"data.images": "drop"}]
    assert [prepare(run.changed(each))["train"].image_tokens.sum() for each in changes] == [0, 20, 4, 0]
    prepare(run := recipe(numbered(4), "smolvlm"))
    capsys.readouterr()
    for each in changes:
        prepare(run.changed(each))
    assert capsys.readouterr().out.count("are up to date") == len(changes)


def test_images_stay_while_data_in_the_runs_folder_may_name_them(recipe):
    run = recipe([asked_about(image) for image in (CAT, DOG, FOX)])
    prepare(run)
    kept = run.answers_file.with_name("last week.jsonl")
    kept.parent.mkdir()
    write_rows(kept, [asked_about(stored_reference(image)) for image in (CAT, DOG, FOX)])
    assert len(images_in(prepare(recipe(path=kept, max_rows=1)))) == 1
    assert images_in(prepare(recipe(path=kept))) == listed([CAT], [DOG], [FOX])


def test_a_run_and_its_data_can_be_moved(recipe, tmp_path, capsys):
    prepare(run := recipe([asked_about("cat.png")]))
    (moved := tmp_path / "moved").mkdir()
    for name in ("run", "data"):
        shutil.move(tmp_path / name, moved)
    store = prepare(run.changed({"output_dir": str(moved / "run"), "data.path": str(moved / "data")}))
    assert "are up to date" in capsys.readouterr().out
    assert store["train"][0].images[0].read() == CAT.read()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(DOG.read())])
def test_verify_finds_a_damaged_image_and_the_next_launch_restores_it(recipe, damage, capsys):
    run = recipe([asked_about(CAT)])
    path = prepare(run)["train"][0].images[0].source
    assert not verify(run.run_dir).damaged
    damage(path)
    assert verify(run.run_dir).damaged
    assert path.name in capsys.readouterr().out
    prepare(run)
    assert TokenStore(run.tokens_dir)["train"][0].images[0].read() == CAT.read()


@pytest.mark.parametrize("name", ["set.parquet", "saved", "set.csv"])
def test_the_image_columns_of_data_sets_are_read(recipe, tmp_path, name):
    path = tmp_path / "data" / name
    if name.endswith(".csv"):
        path.write_text(
            as_csv([{"image": image, "prompt": "Q", "answer": "A"} for image in ("cat.png", encoded(DOG))])
        )
    else:
        messages = [user([{"type": "image"}, said("Q")]), assistant([said("A")])]
        rows = [
            {"images": [{"bytes": image.read(), "path": "x.png"}], "messages": messages}
            for image in (CAT, DOG)
        ]
        dataset = datasets.Dataset.from_list(rows).cast_column("images", datasets.Sequence(datasets.Image()))
        dataset.save_to_disk(path) if name == "saved" else dataset.to_parquet(path)
    assert images_in(prepare(recipe(path=path))) == listed([CAT], [DOG])


def test_a_hub_data_set_may_name_the_files_of_its_own_repository(recipe, tmp_path, monkeypatch):
    paths = [tmp_path / "hub" / f"datasets--org--{name}" / "snapshots/1/a.png" for name in ("pets", "other")]
    for path, image in zip(paths, (CAT, DOG), strict=True):
        path.parent.mkdir(parents=True)
        path.write_bytes(image.read())
    rows = [{"image": {"bytes": None, "path": str(path)}, "prompt": "Q", "answer": "A"} for path in paths]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "cache")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, **__: datasets.load_from_disk(tmp_path / "cache")
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert images_in(prepare(recipe(path="org/pets", max_dropped=0.5))) == listed([CAT])
