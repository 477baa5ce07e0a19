"""The processors' ids and pixels, against transformers' and mistral-common's."""

import io
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest
import transformers
from mistral_common.protocol.instruct.chunk import ImageChunk
from mistral_common.tokens.tokenizers import image as mistral_images
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from benchmarks.tiny_targets import SPECIAL, tiny_tokenizer
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.model.vision.decoding import decode
from eagle3_mla.model.vision.image import Image, with_placeholders
from eagle3_mla.model.vision.processors import load_processor, why_no_images
from eagle3_mla.recipe import load_recipe
from tests.fixtures.vision_targets import KIMI_SPECIAL, NAMES, picture, vision_target

SIZES = [(1, 1), (16, 16), (17, 16), (33, 7), (7, 33), (200, 1), (64, 65), (31, 32)]
REAL_KIMI = {
    "patch_size": 14,
    "merge_kernel_size": 2,
    "in_patch_limit": 16384,
    "patch_limit_on_one_side": 512,
}


def engine_ids(processor, ids):
    return with_placeholders(np.array(ids, np.int32), processor.placeholder).tolist()


def real_kimi(folder, model_type="kimi_k25"):
    config = {"model_type": model_type, "vision_config": {}, "media_placeholder_token_id": 260}
    pixels = REAL_KIMI | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": pixels}))
    tokenizer = tiny_tokenizer(special=[*SPECIAL, *KIMI_SPECIAL])
    return load_processor(ModelFiles(folder), {}, tokenizer), tokenizer


@pytest.mark.parametrize("options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 16}}])
def test_smolvlm_has_transformers_ids_and_pixels(tmp_path_factory, options):
    target = vision_target(tmp_path_factory, "smolvlm")
    tokenizer = load_tokenizer(str(target.folder))
    tiler = Idefics3ImageProcessorPil.from_pretrained(target.folder)
    theirs = transformers.Idefics3Processor(tiler, load_tokenizer(str(target.folder)), image_seq_len=4)
    ours = target.processor(**options)
    text = "a\n<image>\n\nb<image><image> c"
    for width, height in SIZES:
        images = [picture(0, width, height), picture(1, height, width), picture(2)]
        pictures = [PIL.Image.open(io.BytesIO(image.read())) for image in images]
        expected = theirs(text=text, images=pictures, **options)
        ids = ours.expanded(tokenizer.encode(text), images)
        assert engine_ids(ours, ids) == expected["input_ids"][0]
        np.testing.assert_array_equal(
            np.concatenate(list(map(ours.pixels, images))), expected["pixel_values"][0]
        )


def test_mistral_has_the_ids_of_mistral_common(tmp_path_factory, monkeypatch):
    """Its pixels need OpenCV, and are compared in tests/engines."""
    monkeypatch.setattr(mistral_images, "transform_image", lambda picture, size: size)
    ours = vision_target(tmp_path_factory, "mistral-large-3").processor()
    theirs = mistral_images.ImageEncoder(
        mistral_images.ImageConfig(4, 32, 2), mistral_images.SpecialImageIDs(18, 19, 20)
    )
    for width, height in SIZES:
        image = picture(0, width, height)
        expected = theirs(ImageChunk(image=decode(image.read())))
        assert engine_ids(ours, ours.tokens(image)) == expected.tokens
        assert ours.pixels(image).shape == (1, 3, *expected.image[::-1])


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ((1, 1), 1),
        ((1920, 1080), 69 * 39),  # only padded
        ((3840, 2160), 86 * 49),  # 274 x 154 patches, so scaled by 0.6231 to 2392 x 1345
        ((20000, 30), 256 * 1),  # its long side is cut to 512 patches
    ],
)
def test_kimi_counts_as_worked_by_hand(tmp_path, size, count):
    processor, _ = real_kimi(tmp_path)
    assert processor.vector_count(Image("", *size, b"")) == count


def test_kimi_pads_with_black_before_it_normalizes(tmp_path):
    image = picture(0, 30, 3)
    pixels = real_kimi(tmp_path)[0].pixels(image)[0].transpose(1, 2, 0)
    expected = np.full((28, 56, 3), -1.0)
    expected[:3, :30] = np.asarray(decode(image.read())) / 127.5 - 1
    np.testing.assert_allclose(pixels, expected, atol=1e-6)


def test_kimi_k3_states_the_size_of_the_picture_as_it_came(tmp_path):
    processor, tokenizer = real_kimi(tmp_path, "kimi_k3")
    ids = processor.expanded(tokenizer.encode("a<|kimi_image_placeholder|>b"), [Image("", 57, 9, b"")])
    text = f"a<|media_begin|>image 57x9<|media_content|>{'<|media_pad|>' * 3}<|media_end|>b"
    assert engine_ids(processor, ids) == tokenizer.encode(text)


@pytest.mark.parametrize("name", NAMES)
def test_what_vllm_is_sent_expands_to_any_start_of_a_prompt(tmp_path_factory, name):
    processor = vision_target(tmp_path_factory, name).processor()
    images = [picture(0), picture(0), picture(1, 9, 20)]
    marked = [40, *processor.marker, *processor.marker, 41, *processor.marker, 42]
    ids = processor.expanded(marked, images)
    assert processor.collapsed(ids, images) == marked
    for end in range(1, len(ids) + 1):
        seen = processor.seen_in(ids[:end], images)
        sent = processor.for_vllm(ids[:end], images)
        served = engine_ids(processor, processor.expanded(sent, seen)) if processor.vllm_expands else sent
        assert served[:end] == engine_ids(processor, ids[:end])


def test_options_are_part_of_an_images_ids_but_defaults_that_are_spelled_out_are_not(tmp_path_factory):
    target = vision_target(tmp_path_factory, "smolvlm")
    default, same, other = (
        target.processor(**options).digest
        for options in ({}, {"do_image_splitting": True}, {"size": {"longest_edge": 48}})
    )
    assert default == same != other


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("smolvlm", "do_image_spliting=false", "Did you mean do_image_splitting"),
        ("smolvlm", "do_image_splitting=never", "true or false"),
        ("smolvlm", "size=32", "longest_edge: N"),
        ("smolvlm", "size.longest_edge=40", "multiple of 16"),
        ("kimi-k2.5", "do_image_splitting=false", "take none"),
        (None, "do_image_splitting=false", "has no vision tower"),
    ],
)
def test_wrong_options_are_refused_when_the_target_is_opened(
    tmp_path_factory, tiny_target, name, setting, message
):
    folder = vision_target(tmp_path_factory, name).folder if name else tiny_target()
    recipe = load_recipe("quickstart", [f"target.model={folder}", f"target.image_options.{setting}"])
    with pytest.raises(UserError, match=message):
        TargetSpec.of_recipe(recipe).open()


@pytest.mark.parametrize("setting", ["do_image_splitting=off", "size.longest_edge=16"])
def test_options_are_typed_as_on_a_command_line(tmp_path_factory, setting):
    folder = vision_target(tmp_path_factory, "smolvlm").folder
    recipe = load_recipe("quickstart", [f"target.model={folder}", f"target.image_options.{setting}"])
    assert TargetSpec.of_recipe(recipe).open().processor.vector_count(picture(0)) == 4


def test_a_tower_that_is_not_supported_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "vision_config": {"a": 1}}))
    assert load_processor(ModelFiles(tmp_path), {}) is None
    assert "qwen3_vl) is not supported" in why_no_images(ModelFiles(tmp_path))


def test_a_tokenizer_with_another_placeholder_is_refused(tmp_path_factory, tmp_path):
    folder = shutil.copytree(vision_target(tmp_path_factory, "kimi-k2.5").folder, tmp_path / "kimi")
    with pytest.raises(UserError, match="does not fit its config"):
        _ = load_processor(ModelFiles(folder), {}, tiny_tokenizer()).marker


def saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def test_a_picture_is_turned_upright_and_is_white_where_transparent():
    tags = PIL.Image.Exif()
    tags[0x0112] = 6  # a quarter turn clockwise
    layer = PIL.Image.fromarray(np.array([[[255, 0, 0, 255], [0, 0, 0, 0], [0, 0, 0, 51]]], np.uint8))
    decoded = decode(saved(layer, "PNG", exif=tags))
    assert np.asarray(decoded).tolist() == [[[255, 0, 0]], [[255, 255, 255]], [[204, 204, 204]]]
    palette = PIL.Image.new("P", (1, 1), 0)
    assert np.asarray(decode(saved(palette, "GIF", transparency=0))).tolist() == [[[255, 255, 255]]]
    assert np.asarray(decode(saved(PIL.Image.new("L", (1, 1), 9), "PNG"))).tolist() == [[[9, 9, 9]]]


def test_a_file_that_was_changed_or_lost_is_named(tmp_path):
    processor, _ = real_kimi(tmp_path)
    image = replace(picture(0), source=tmp_path / "image")
    with pytest.raises(UserError, match=r"Cannot read the image .*image"):
        processor.pixels(image)
    image.source.write_bytes(picture(1).read())
    with pytest.raises(UserError, match="is not as it was written"):
        processor.pixels(image)


@pytest.mark.integration
def test_the_processors_import_neither_torch_nor_pil():
    code = "import sys, eagle3_mla.model.vision.processors; assert not {'torch', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
