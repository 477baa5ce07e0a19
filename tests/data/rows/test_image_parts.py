"""Each API's and data set's way to give an image, and the image's place in the text."""

import json

import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from tests.fixtures.chats import assistant, call, result, user
from tests.fixtures.image_rows import encoded, inline, new_reader, read_with, said, shown
from tests.fixtures.vision_targets import picture

CAT = picture(1)
DOG = picture(2, 16, 24)
DATA = encoded(CAT)
PNG = "image/png"
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": PNG, "data": DATA}}
BEDROCK = {"image": {"format": "png", "source": {"bytes": DATA}}}
MCP = {"type": "image", "data": DATA, "mimeType": PNG}
GEMINI = {"inlineData": {"mimeType": PNG, "data": DATA}}
PLACE = {"type": "image"}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "my cat.png").write_bytes(CAT.read())
    (tmp_path / "dog.png").write_bytes(DOG.read())
    return lambda row, **row_format: read_with(new_reader(), row, tmp_path, **row_format).messages


@pytest.mark.parametrize(
    "part",
    [
        shown(CAT),
        shown("my cat.png"),
        shown(".\\my cat.png"),
        shown("file://my%20cat.png"),
        shown(inline(CAT).rstrip("=").replace("+", "-").replace("/", "_").replace("image_png", "image/png")),
        shown(inline(CAT)[:90] + "\r\n" + inline(CAT)[90:].replace("+", "%2B")),
        {"type": "image_url", "image_url": inline(CAT)},
        {"type": "input_image", "image_url": inline(CAT), "detail": "auto"},
        ANTHROPIC,
        BEDROCK,
        MCP,
        GEMINI,
        {"file_data": {"mime_type": PNG, "file_uri": "my cat.png"}},
        {"type": "blob", "modality": "image", "mime_type": PNG, "content": DATA},
        {"type": "uri", "modality": "image", "uri": "my cat.png"},
        {"type": "file", "mediaType": PNG, "url": inline(CAT)},
        {"type": "image", "source": {"media_type": PNG, "path": "my cat.png"}},
        {"type": "image", "image_urls": [inline(CAT)]},
        {"type": "local_image", "path": "my cat.png"},
        *({"type": "image", key: "my cat.png", "text": None} for key in ("url", "path", "image")),
        {"type": "image", "base64": DATA},
    ],
    ids=lambda part: json.dumps(part)[:50],
)
def test_an_image_keeps_its_place_between_the_texts(read, part):
    question, _ = read([user([said("Is"), part, said("a cat?")]), assistant("Yes")])
    assert question.parts == ("Is", CAT, "a cat?")
    assert question.content == "Isa cat?"
    assert question.images[0].read() == CAT.read()


def after_call(*results):
    return [user("Q"), assistant("", tool_calls=[call("Oslo", "c1")]), *results, assistant("A")]


@pytest.mark.parametrize(
    ("given", "parts"),
    [
        (result([said("Done"), shown(CAT)], "c1"), ("Done", CAT)),
        (result(shown(CAT), "c1"), (CAT,)),
        (result(["Done", shown(CAT)], "c1"), ("Done", CAT)),
        (result({"content": [said("Done"), shown(CAT)]}, "c1"), ("Done", CAT)),
        (result({"content": [said("Done"), MCP], "isError": False}, "c1"), ("Done", CAT)),
        (user([{"type": "tool_result", "tool_use_id": "c1", "content": [ANTHROPIC]}]), (CAT,)),
        (user([{"toolResult": {"toolUseId": "c1", "content": [{"json": [1]}, BEDROCK]}}]), ("[1]", CAT)),
        (
            user([{"functionResponse": {"id": "c1", "response": {"a": 1}, "parts": [GEMINI]}}]),
            ('{"a": 1}', CAT),
        ),
        (
            {
                "type": "function_call_output",
                "call_id": "c1",
                "output": [{"type": "input_image", "image_url": inline(CAT)}],
            },
            (CAT,),
        ),
    ],
)
def test_a_tools_result_may_hold_an_image(read, given, parts):
    found = read(after_call(given))[2]
    assert (found.role, found.tool_call_id, found.parts) == ("tool", "c1", parts)


def test_a_computer_call_is_a_call_and_its_screenshot_the_result(read):
    screenshot = {"type": "computer_screenshot", "image_url": inline(CAT)}
    items = [
        user("Q"),
        {"type": "computer_call", "call_id": "c1", "action": {"type": "click", "x": 3}},
        {"type": "computer_call_output", "call_id": "c1", "output": screenshot},
    ]
    _, click, seen, _ = read({"input": items, "output": "A"})
    assert [(each.name, each.arguments) for each in click.tool_calls] == [
        ("computer", '{"type": "click", "x": 3}')
    ]
    assert (seen.role, seen.parts) == ("tool", (CAT,))


@pytest.mark.parametrize("value", [{"image": "nginx:1"}, [{"image": {"name": "nginx"}}], {"content": ["a"]}])
def test_a_result_that_only_talks_of_images_stays_json(read, value):
    found = read(after_call(result(value, "c1")))[2]
    assert (found.content, found.parts) == (json.dumps(value), ())


BOTH = ["my cat.png", {"bytes": encoded(DOG), "path": "elsewhere.png"}]


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"image": "my cat.png", "question": "Q", "answer": "A"}, (CAT, "Q")),
        ({"image": DATA, "messages": [user("Q\n<image>")]}, ("Q\n", CAT)),
        ({"images": BOTH, "messages": [user("<image>or<image>?")]}, (CAT, "or", DOG, "?")),
        ({"images": json.dumps(BOTH), "messages": [user("Q")]}, (CAT, DOG, "Q")),
        ({"images": BOTH, "messages": [user([PLACE, said("<image>"), PLACE])]}, (CAT, "<image>", DOG)),
        ({"images": BOTH, "messages": [user([PLACE | {"index": 1}, PLACE | {"index": 0}])]}, (DOG, CAT)),
        ({"image": "dog.png", "messages": [user([shown(DOG), said("<image>")])]}, (DOG, "<image>")),
        ({"messages": [user("Q") | {"images": [DATA]}]}, (CAT, "Q")),
        ({"messages": [user("What does <image> do?")], "images": []}, ()),
    ],
)
def test_a_columns_images_go_to_their_places(read, row, parts):
    assert read(row)[0].parts == parts


@pytest.mark.parametrize(
    "row",
    [
        {"image_path": "dog.png", "prompt": "Q"},
        {"image_paths": ["dog.png"], "messages": [user("Q")]},
        {"request": {"model": "m", "prompt": "Q", "images": ["dog.png"]}},
        {"body": '{"messages": [{"role": "user", "content": "Q"}], "image_url": "dog.png"}'},
    ],
)
def test_no_usual_column_of_images_is_left_unread(read, row):
    assert read(row)[0].parts == (DOG, "Q")


def test_a_column_of_any_name_can_be_mapped(read):
    assert read({"scan": "dog.png", "prompt": "Q"}, columns={"images": "scan"})[0].parts == (DOG, "Q")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "dog.png", "messages": [user("<image> is <image>")]}, "has 1 images and 2 places"),
        ({"image": "dog.png", "text": "<|user|>Q"}, "rendered text and tokens take no images"),
        ([user("Q"), assistant([shown(CAT)])], "misplaced image: it is in a message of the assistant"),
        ([user([PLACE, said("Q")])], "has no column of images"),
        ([user([{"type": "input_image", "file_id": "file-1"}])], "no data, path or URL"),
        ([user([shown(CAT), shown("lost.png")])], r"image not found .*image 2 \('lost.png'\)"),
        ([user([shown("dog.png")] * 1001)], "a row may have 1,000 images"),
        ([user([{"type": "video_url", "video_url": {"url": "a.mp4"}}])], "video, audio or a document"),
        ([user([{"type": "document", "source": ANTHROPIC["source"]}])], "video, audio or a document"),
        ([user([{"inline_data": {"mime_type": "audio/wav", "data": DATA}}])], "video, audio or a document"),
        ({"image": "dog.png", "audio": "a.wav", "prompt": "Q"}, "video, audio or a document"),
    ],
)
def test_a_row_whose_media_cannot_be_placed_or_read_says_why(read, row, message):
    with pytest.raises(BadRow, match=message):
        read(row)
