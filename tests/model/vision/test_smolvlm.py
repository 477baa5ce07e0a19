"""The real SmolVLM-256M-Instruct, against transformers' processor and model."""

import hashlib
import io

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from eagle3_mla.cli.api import Speculator
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.model.vision.image import Image, with_placeholders
from eagle3_mla.model.vision.processors import load_processor
from tests.fixtures.chats import user
from tests.fixtures.image_rows import said, shown
from tests.fixtures.random_heads import random_head

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is drawn?"}]}]


def circle(width, height):
    picture = PIL.Image.new("RGB", (width, height), "white")
    PIL.ImageDraw.Draw(picture).circle((width // 2, height // 2), min(width, height) // 3, "red")
    file = io.BytesIO()
    picture.save(file, "PNG")
    return picture, Image(hashlib.sha256(file.getvalue()).hexdigest(), width, height, file.getvalue())


@pytest.fixture(scope="module")
def both():
    """`both(size, options)` gives our ids and image, and transformers' inputs."""
    tokenizer = load_tokenizer(MODEL)
    theirs = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(MODEL),
        transformers.AutoTokenizer.from_pretrained(MODEL),
        image_seq_len=64,
        chat_template=ModelFiles(MODEL).json("chat_template.json")["chat_template"],
    )

    def prompts(size, options):
        picture, image = circle(*size)
        text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
        ours = load_processor(ModelFiles(MODEL), options, tokenizer)
        ids = np.array(ours.expanded(tokenizer.encode(text, add_special_tokens=False), [image]), np.int32)
        their_text = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)
        inputs = theirs(text=their_text, images=[picture], return_tensors="pt", **options)
        assert with_placeholders(ids, ours.placeholder).tolist() == inputs["input_ids"][0].tolist()
        return ids, image, inputs

    return prompts


@pytest.mark.parametrize(("size", "tiles"), [((600, 600), 17), ((1920, 1080), 13), ((90, 700), 5)])
def test_the_ids_of_split_pictures_are_transformers(both, size, tiles):
    assert (both(size, {})[0] < 0).sum() == 64 * tiles


@pytest.mark.parametrize(
    ("options", "tiles"), [({"do_image_splitting": False}, 1), ({"size": {"longest_edge": 1024}}, 3)]
)
@torch.no_grad()
def test_states_and_greedy_output_are_transformers(both, options, tiles):
    ids, image, inputs = both((640, 300), options)
    assert (ids < 0).sum() == 64 * tiles
    oracle = transformers.Idefics3ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    expected = oracle.generate(
        **inputs, do_sample=False, max_new_tokens=12, output_hidden_states=True, return_dict_in_generate=True
    )
    del oracle
    target = load_target(TargetSpec(MODEL, image_options=options).open(), "float32")
    settings = DecoderSettings(1, 512, stop_tokens(MODEL, load_tokenizer(MODEL)))
    (reply,) = generate_all(PlainDecoder(target, settings), [Request(ids.tolist(), 12, images=[image])])
    assert reply.tokens == expected.sequences[0, len(ids) :].tolist()
    assert reply.stopped == (reply.tokens[-1] == 49279)

    (item,) = capture_resident(
        target, [Sample(ids, np.arange(len(ids)) > len(ids) - 4, (image,))], (2, 27), 512
    )
    states = torch.cat(expected.hidden_states[0])
    pairs = [
        (item.image_vectors, states[0, ids < 0]),
        (item.aux, torch.cat([states[2], states[27]], 1)),
        (item.final, states[-1, item.sample.label_positions]),
    ]
    errors = [float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max()) for ours, theirs in pairs]
    print(load_tokenizer(MODEL).decode(reply.tokens), errors)
    assert max(errors) < 1e-3


@torch.no_grad()
def test_greedy_speculation_is_transformers(both, tmp_path):
    """The head can draft only the answer's tokens, so that a wide tree has some accepted without training."""
    options = {"do_image_splitting": False}
    ids, image, inputs = both((320, 240), options)
    oracle = transformers.Idefics3ForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)
    expected = oracle.generate(**inputs, do_sample=False, max_new_tokens=10)[0, len(ids) :]
    del oracle
    head = random_head(MODEL, len(expected.unique()))
    head.vocabulary = expected.unique()
    save_head(head, tmp_path / "head", TargetSpec(MODEL).open(), torch.float32)
    speculator = Speculator(MODEL, tmp_path / "head", image_input="vectors", image_options=options)
    prompt = [user([shown(image), said("What is drawn?")])]
    answer = speculator.generate(prompt, max_new_tokens=10, depth=2, topk=len(head.vocabulary) // 2)
    assert answer.tokens == expected.tolist() and answer.acceptance_length > 1
