"""`eval-accept`, `compare` and `Speculator` on prompts with images."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import get_args

import PIL.Image
import pytest
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.commands.eval_accept import app
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.head_records import IMAGES_KEY
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.model.vision.processor import ImageProcessor
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.evaluate import from_decoder, tuning
from eagle3_mla.serving_eval.speculation import decoder
from tests.fixtures.chats import assistant, user, write_rows
from tests.fixtures.image_rows import encoded, said, shown
from tests.fixtures.other_trainers_heads import edit_config
from tests.fixtures.trained_pair import trained_pair
from tests.fixtures.vision_pairs import vision_pair
from tests.fixtures.vision_targets import picture, vision_target

pytestmark = pytest.mark.integration
NO_TILES = {"do_image_splitting": False}


@pytest.fixture
def target(tmp_path_factory):
    return vision_target(tmp_path_factory, "smolvlm")


@pytest.fixture
def head(tmp_path_factory):
    return vision_pair(tmp_path_factory, "smolvlm").head_folder


@pytest.fixture
def questions(tmp_path):
    """A picture in a file, none, and one that comes only with the second turn."""
    (tmp_path / "a.png").write_bytes(picture(1).read())
    rows = [
        [user([shown("a.png"), said("What?")])],
        [user("Why?")],
        [user("Hello"), assistant("Hi"), user([said("And "), shown(picture(2))])],
    ]
    return write_rows(tmp_path / "q.jsonl", [{"messages": messages} for messages in rows])


def transformers_answer(target, text, images, count=6, **options):
    """transformers' greedy answer to a rendered prompt."""
    ids = load_tokenizer(str(target.folder)).encode(text, add_special_tokens=False)
    ids = target.processor(**options).expanded(ids, images)
    inputs = target.oracle_inputs(ids, images, **options)
    output = target.oracle.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return output[0, len(ids) :].tolist()


def spied_inputs(monkeypatch):
    """The inputs that heads are given for prompts with images."""
    given = set()
    real = decoder.token_input

    def token_input(head, target, image_input, tokens, vectors):
        given.update([] if vectors is None else [image_input])
        return real(head, target, image_input, tokens, vectors)

    monkeypatch.setattr(decoder, "token_input", token_input)
    return given


def test_a_mixed_batch_of_several_turns_is_decoded_and_reported_apart(target, head, questions, tmp_path):
    files = tmp_path / "r.json", tmp_path / "r.html"
    arguments = ["--target", target.folder, "--draft", head, "--prompts", questions, "--max-new-tokens", 6]
    arguments += ["--batch-size", 3, "--image-input", "vectors", "--image-options", json.dumps(NO_TILES)]
    arguments += ["--json", files[0], "--html", files[1]]
    printed = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output
    report = json.loads(files[0].read_text())
    first, _, greeting, second = report["outputs"]
    assert first == transformers_answer(
        target, "<|user|><image>What?<|end|><|assistant|>", [picture(1)], **NO_TILES
    )
    history = f"<|user|>Hello<|end|><|assistant|>{load_tokenizer(str(target.folder)).decode(greeting)}<|end|>"
    assert second == transformers_answer(
        target, history + "<|user|>And <image><|end|><|assistant|>", [picture(2)], **NO_TILES
    )
    assert {name: found["tokens"] for name, found in report["acceptance_by_images"].items()} == {
        "with images": 10,
        "without images": 10,
    }
    parts = report["rounds_by_question"]
    assert [(part["question"], part["with_images"]) for part in parts] == [
        (0, True),
        (1, False),
        (2, False),
        (2, True),
    ]
    assert all(sum(n * count for n, count in enumerate(part["rounds_by_gain"], 1)) == 5 for part in parts)
    assert (report["image_input"], report["conditions"]["with_images"], report["diverged"]) == (
        "vectors",
        2,
        0,
    )
    assert "got the image's vectors (as in SGLang). --image-input placeholder gives" in " ".join(
        report["notes"]
    )
    assert "[image] What?" in files[1].read_text()
    for text in (printed, *(file.read_text() for file in files)):
        assert "ith images" in text and "image/png" not in text and "a.png" not in text
        assert not any(encoded(picture(n))[60:90] in text or picture(n).digest in text for n in (1, 2))


@pytest.mark.parametrize(
    ("trained", "asked", "expected"),
    [
        (None, None, "placeholder"),
        (None, "vectors", "vectors"),
        (["placeholder", "vectors"], None, "placeholder"),
        (["vectors"], None, "vectors"),
        (["vectors"], "placeholder", "placeholder"),
    ],
)
def test_the_heads_record_gives_the_input_and_the_processors_options(
    target, head, questions, tmp_path, monkeypatch, trained, asked, expected
):
    """The head that has the record is named first, and the one that never saw an image last."""
    given = spied_inputs(monkeypatch)
    copy = shutil.copytree(head, tmp_path / "copy")
    if trained:
        edit_config(copy, **{IMAGES_KEY: {"inputs": trained, "image_options": NO_TILES, "text_since": False}})
    options = {"prompts": questions, "limit": 1, "max_new_tokens": 4, "image_input": asked}
    found = api.compare(copy, head, target=target.folder, **options)
    assert given == {expected} and found.image_inputs == {str(copy): expected, str(head): expected}
    assert list(found.candidates[0].by_images) == ["with images"]
    assert any("taken with target.image_options.do_image_splitting" in n for n in found.notes) == bool(
        trained
    )


def test_tuning_replays_and_decodes_with_the_input_that_was_asked_for(target, head, tmp_path, monkeypatch):
    given = spied_inputs(monkeypatch)
    replayed = []
    real = tuning.ReplyReplay
    monkeypatch.setattr(tuning, "ReplyReplay", lambda *given: replayed.append(given[-1]) or real(*given))
    monkeypatch.setattr(tuning, "SHAPES", tuning.CHAINS[:2])
    rows = [{"messages": [user([shown(picture(n)), said("?")])]} for n in range(2)]
    options = {"prompts": write_rows(tmp_path / "q.jsonl", rows), "max_new_tokens": 4, "timed": 1}
    (result,) = api.evaluate(head, target=target.folder, tune=True, image_input="vectors", **options).heads
    assert given == {*replayed} == {"vectors"} and result.trials and list(result.by_images) == ["with images"]


def test_each_side_pays_for_the_tower_and_neither_for_loading_it(target, head, tmp_path, monkeypatch):
    """The clock moves only in the tower: an hour to load it, and a minute for an image."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + time.monotonic() / 1e6)
    real_target = from_decoder.load_target
    real_pixels = ImageProcessor.pixels

    def load_target(*arguments):
        loaded = real_target(*arguments)
        load = loaded.tower.weights.load
        loaded.tower.weights.load = lambda *given: now.append(now.pop() + 3600) or load(*given)
        return loaded

    monkeypatch.setattr(from_decoder, "load_target", load_target)
    monkeypatch.setattr(
        ImageProcessor, "pixels", lambda *given: now.append(now.pop() + 60) or real_pixels(*given)
    )
    contents = ["a", "b", [shown(picture(1))], "c"]  # the first batch, which warms up, has no image
    prompts = write_rows(tmp_path / "q.jsonl", [{"messages": [user(content)]} for content in contents])
    report = api.evaluate(head, target=target.folder, prompts=prompts, batch_size=2, max_new_tokens=5)
    sides = report.baseline, report.heads[0].speed
    assert [round(side.prefill_seconds) for side in sides] == [60, 60]
    assert all(side.decode_seconds < 1 for side in sides)


@pytest.fixture
def picture_server():
    """Yields the URL of a picture, and the requests for it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(picture(4).read())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/c.png", asked
        server.shutdown()


def questions_that_point_elsewhere(folder, url):
    (folder / "private").mkdir()
    (folder / "private" / "b.png").write_bytes(picture(3).read())
    (folder / "logs").mkdir()
    rows = [{"messages": [user([shown(source)])]} for source in ("../private/b.png", url)]
    return write_rows(folder / "logs" / "q.jsonl", rows)


def test_a_question_reaches_other_folders_and_hosts_only_if_named(target, head, tmp_path, picture_server):
    url, asked = picture_server
    options = {"target": target.folder, "prompts": questions_that_point_elsewhere(tmp_path, url)}
    with pytest.raises(UserError, match=r"no questions.*see --image-folders.*see --image-hosts"):
        api.evaluate(head, **options)
    assert not asked
    options |= {"image_folders": [tmp_path / "private"], "image_hosts": ["127.0.0.1"]}
    assert api.evaluate(head, timed=0, max_new_tokens=2, **options).conditions.with_images == 2


def test_check_takes_the_image_options_that_its_message_names(target, head, tmp_path, picture_server):
    url, asked = picture_server
    options = {"target": target.folder, "prompts": questions_that_point_elsewhere(tmp_path, url)}
    with pytest.raises(UserError, match=r"no questions.*see --image-folders.*see --image-hosts"):
        api.check(head, **options)
    with pytest.raises(UserError, match="need --prompts"):
        api.check(head, target=target.folder, image_hosts=["127.0.0.1"])
    assert not asked
    found = api.check(head, image_folders=[tmp_path / "private"], image_hosts=["127.0.0.1"], **options)
    assert asked and list(found.images["acceptance_by_input"]) == ["placeholder", "vectors"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_input": "both"}, "--image-input is both, but must be one of placeholder, vectors"),
        ({"image_hosts": ["https://example.com/"]}, "no host for images"),
        ({"image_hosts": "*.example.com"}, "must be lists"),
        ({"image_folders": ["no/such/folder"]}, "no folder 'no/such/folder'"),
        ({"image_options": {"do_image_spliting": False}}, "Did you mean do_image_splitting"),
        ({"image_options": NO_TILES, "features": ["run"]}, "--image-options cannot be used with --features"),
    ],
)
def test_a_wrong_option_is_named(target, head, options, message):
    with pytest.raises(UserError, match=message):
        api.evaluate(head, target=target.folder, **options)


def test_a_target_without_a_tower_says_so(tiny_target, questions):
    pair = trained_pair(tiny_target("llama"))
    options = {"target": pair.folder, "timed": 0, "max_new_tokens": 2}
    report = api.evaluate(pair.head_folder, prompts=questions, **options)
    assert report.conditions.questions == 1 and "has no vision tower" in report.notes[0]
    prompt = [user([shown(picture(0))])]
    with pytest.raises(UserError, match=r"holds no questions.*has no vision tower"):
        api.evaluate(pair.head_folder, prompts=write_rows(questions, [{"messages": prompt}]), **options)
    with pytest.raises(UserError, match=r"The prompt cannot be used.*has no vision tower"):
        api.Speculator(pair.folder, pair.head_folder).generate(prompt)


@pytest.mark.parametrize("image_input", get_args(ImageInput))
def test_the_speculator_takes_an_image_in_any_form(target, head, tmp_path, monkeypatch, image_input):
    given = spied_inputs(monkeypatch)
    image = picture(1)
    (tmp_path / "a.png").write_bytes(image.read())
    options = {"image_input": image_input, "image_options": NO_TILES, "image_folders": [tmp_path]}
    speculator = api.Speculator(target.folder, head, **options)
    expected = transformers_answer(target, "<|user|><image>What?<|end|><|assistant|>", [image], 3, **NO_TILES)
    with PIL.Image.open(tmp_path / "a.png") as opened:
        objects = [{"type": "image", "image": each} for each in (opened, image.read(), tmp_path / "a.png")]
        for part in (shown(image), shown("a.png"), *objects):
            assert speculator.generate([user([part, said("What?")])], max_new_tokens=3).tokens == expected
    assert given == {image_input}


def test_the_speculator_reads_no_file_unless_its_folder_is_named(target, head, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(picture(1).read())
    monkeypatch.chdir(tmp_path)
    speculator = api.Speculator(target.folder, head)
    for path in ("a.png", str(tmp_path / "a.png")):
        with pytest.raises(UserError, match=r"see image_folders"):
            speculator.generate([user([shown(path)])])
