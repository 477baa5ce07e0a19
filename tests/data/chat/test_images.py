"""Whole conversations with images, against the publishers' own processors."""

import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import transformers

from eagle3_mla.data.chat.loading import load_encoder
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.model.vision.image import with_placeholders
from tests.fixtures import kimi_k3
from tests.fixtures.chats import TOOLS, assistant, call, recipe_for, result, user
from tests.fixtures.image_rows import new_reader, read_with, said, shown
from tests.fixtures.small_recipes import small_recipe
from tests.fixtures.vision_targets import KIMI_PIXELS, KIMI_SPECIAL, picture, vision_target

PICTURES = [picture(1, 24, 16), picture(2, 9, 30), picture(3, 40, 40)]
CAT, DOG, FOX = PICTURES
# Enough turns for the encoder to add several at once.
CHAT = [
    *(user([said("Look"), shown(CAT)]), assistant("A1")),
    *(user("And?"), assistant("A2")),
    *(user([said("This"), shown(DOG), said("or"), shown(FOX)]), assistant("A3")),
    *(user("Why?"), assistant("A4")),
    *(user([shown(CAT)]), assistant("A5")),
]
SHOWN = (CAT, DOG, FOX, CAT)
AGENT = [user("Q"), assistant("", tool_calls=[call("Oslo", "abcdefghi")])]
AGENT += [result([said("Seen"), shown(CAT)], "abcdefghi"), assistant("A")]


@pytest.fixture
def encoder_for(tmp_path, tmp_path_factory):
    return lambda name, **data: load_encoder(
        recipe_for(tmp_path, vision_target(tmp_path_factory, name).folder, path="unused", **data)
    )


def conversation(row):
    return read_with(new_reader(), row, Path())


def engine_ids(encoder, tokens):
    return with_placeholders(np.asarray(tokens), encoder.template.images.processor.placeholder).tolist()


def replies(encoder, sample):
    return encoder.template.decode(sample.tokens[sample.mask].tolist())


def test_smolvlms_ids_are_those_of_transformers_processor(encoder_for, tmp_path_factory):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    folder = vision_target(tmp_path_factory, "smolvlm").folder
    tokenizer = load_tokenizer(str(folder))
    theirs = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=4
    )
    pictures = [PIL.Image.open(io.BytesIO(image.read())) for image in SHOWN]
    expected = theirs(text=tokenizer.apply_chat_template(CHAT, tokenize=False), images=pictures)
    encoder = encoder_for("smolvlm")
    (sample,) = encoder.encode(conversation(CHAT)).samples
    assert engine_ids(encoder, sample.tokens) == expected["input_ids"][0]
    assert sample.images == SHOWN
    assert replies(encoder, sample) == "".join(f"A{turn}<|end|>" for turn in range(1, 6))
    prompt = encoder.prompt(conversation(CHAT[:-1]))
    assert prompt == sample.tokens[: len(prompt)].tolist() and sample.mask[len(prompt) :].all()


def test_mistrals_ids_are_those_of_mistral_common(encoder_for, tmp_path_factory):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers import image
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    theirs = MistralTokenizer.from_file(
        vision_target(tmp_path_factory, "mistral-large-3").folder / "tekken.json"
    )
    with mock.patch.object(image, "transform_image", return_value=np.zeros(1)):  # it needs OpenCV
        expected = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(CHAT[:-1])).tokens
    encoder = encoder_for("mistral-large-3")
    (sample,) = encoder.encode(conversation(CHAT)).samples
    assert engine_ids(encoder, sample.tokens[: len(expected)]) == expected
    assert sample.mask[len(expected) :].all()
    assert replies(encoder, sample) == "".join(f"A{turn}</s>" for turn in range(1, 6))


def test_a_template_that_leaves_out_an_image_drops_the_row(encoder_for):
    with pytest.raises(BadRow, match="an image that the chat template leaves out"):
        encoder_for("mistral-large-3").encode(conversation({"messages": AGENT, "tools": TOOLS}))


def test_kimis_own_template_writes_a_screenshot_into_the_tools_result(encoder_for, shared):
    encoder = encoder_for("kimi-k2.5", chat_template=shared / "data/chat_templates/kimi-k2.5.jinja")
    *_, sample = encoder.encode(conversation({"messages": AGENT, "tools": TOOLS})).samples
    block = f"<|media_begin|>image<|media_content|>{'<|media_pad|>' * 6}<|media_end|>\n"
    text = encoder.template.decode(engine_ids(encoder, sample.tokens))
    assert f"## Return of functions.sky:0\nSeen{block}<|im_end|>" in text
    assert sample.images == (CAT,)


def test_a_chat_program_gets_the_markers_before_the_text_as_in_vllm(tmp_path):
    kimi_k3.save_tokenizer(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    first = kimi_k3.END + len(settings["added_tokens_decoder"])
    for token, text in enumerate([*KIMI_SPECIAL, "<|kimi_image_placeholder|>"], first):
        settings["added_tokens_decoder"][token] = {"content": text, "special": False}
    files = {
        "tokenizer_config.json": settings,
        "config.json": {"model_type": "kimi_k3", "vision_config": {}, "media_placeholder_token_id": first},
        "preprocessor_config.json": {"media_proc_cfg": KIMI_PIXELS | {"image_mean": 0, "image_std": 1}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    given = {"target.trust_remote_code": True, "data.max_length": 4096}
    encoder = load_encoder(small_recipe(tmp_path, tmp_path / "run", given))
    row = [user([said("<|kimi_image_placeholder|>"), shown(CAT), said("or"), shown(DOG)]), assistant("A")]
    (sample,) = encoder.encode(conversation(row)).samples
    blocks = [
        f"<|media_begin|>image {size}<|media_content|>{'<|media_pad|>' * count}<|media_end|>\n"
        for size, count in (("24x16", 6), ("9x30", 8))
    ]
    text = encoder.template.decode(engine_ids(encoder, sample.tokens))
    assert f"<|sep|>{''.join(blocks)}< |kimi_image_placeholder|>\nor<|close|>" in text
    assert sample.images == (CAT, DOG)


@pytest.mark.parametrize(
    ("name", "marker"), [("smolvlm", "<image>"), ("kimi-k2.5", "<|media_pad|>"), ("mistral-large-3", "[IMG]")]
)
def test_text_that_spells_the_marker_neither_takes_an_image_nor_shifts_one(encoder_for, name, marker):
    def tokens(text):
        row = [{"role": "system", "content": text}, user([said(text), shown(CAT), said(text), shown(DOG)])]
        return encoder.prompt(conversation(row))

    encoder = encoder_for(name)
    assert tokens(marker) == tokens(f"{marker[0]} {marker[1:]}")
    assert encoder.template.images.processor.placeholder not in tokens(marker)
    (text_only,) = encoder.encode(conversation([user(marker), assistant("A")])).samples
    assert text_only.images == () and text_only.tokens.min() >= 0


@pytest.mark.parametrize("name", ["smolvlm", "kimi-k2.5", "mistral-large-3"])
def test_a_reply_that_spells_the_marker_after_an_image_drops_the_row(encoder_for, name):
    """vLLM would look for one more image in its tokens."""
    encoder = encoder_for(name)
    reply = assistant(f"It says {encoder.template.images.processor.marker_text} there.")
    with pytest.raises(BadRow, match="a reply spells"):
        encoder.encode(conversation([user([shown(CAT)]), reply]))
    before, after = encoder.encode(
        conversation([user("Q"), reply, user([shown(CAT)]), assistant("A")])
    ).samples
    assert (before.images, after.images) == ((), (CAT,))


def test_two_parts_that_spell_the_marker_together_drop_the_row(encoder_for):
    with pytest.raises(BadRow):
        encoder_for("smolvlm").prompt(conversation([user([said("<im"), said("age>"), shown(CAT)])]))


def test_a_long_history_is_expanded_only_as_far_as_it_may_be_used(encoder_for):
    encoder = encoder_for("kimi-k2.5")
    asked = conversation([user([shown(FOX)] * 500)])
    cut = encoder.prompt(asked, 100)
    assert 200 < len(cut) < 300 and cut == encoder.prompt(asked)[: len(cut)]
