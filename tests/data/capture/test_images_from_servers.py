"""Capture of images from a stand-in for vLLM. `tests/engines` has the real one, for all but Kimi-K3."""

import io
import math
import shlex

import numpy as np
import PIL.Image
import pytest
import torch

from eagle3_mla.data.capture.backends.by_vllm import VllmBackend
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import load_tokenizer
from eagle3_mla.model.vision.processors import load_processor
from tests.fixtures.image_capture import (
    K3_PAD,
    assert_backend_gives_transformers,
    job_of,
    samples_of,
    save_k3_with_images,
)
from tests.fixtures.vision_targets import picture, vision_target
from tests.stand_ins.state_servers import VllmWithImages, serving

pytestmark = pytest.mark.integration


def size_of(file):
    return PIL.Image.open(io.BytesIO(file)).size


def backend_for(server, url, folder, output, settings=None, without=None):
    given = {"capture.backend": "vllm", "capture.url": url, **(settings or {})}
    backend = VllmBackend(job_of(folder, output, given))
    server.start([word for word in shlex.split(backend.advice().splitlines()[-1]) if word != without])
    return backend


@pytest.fixture
def kimi(tmp_path_factory):
    """The target, and a server that answers with transformers' model."""
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    processor = target.processor()
    known = {image.read(): image for sample in samples_of(target) for image in sample.images}

    def expand(ids, files):
        counts = iter(processor.vector_count(known[file]) + server.extra_tokens for file in files)
        return [t for token in ids for t in [token] * (next(counts) if token == processor.placeholder else 1)]

    def states_of(ids, files):
        if server.extra_tokens:
            return list(torch.zeros(9, len(ids), 32))
        last = []
        norm = target.oracle.model.language_model.norm
        with norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0][0])):
            return [*target.states(ids, [known[file] for file in files])[:-1], *last]

    server = VllmWithImages(expand, states_of)
    server.extra_tokens = 0
    return target, server


def test_kimi_k25_gets_its_states_from_the_server_and_its_vectors_from_our_tower(kimi, tmp_path):
    target, server = kimi
    with serving(server) as url:
        backend = backend_for(server, url, target.folder, tmp_path)
        assert 0 not in server.layers  # vLLM's DeepSeek class fails on it
        assert_backend_gives_transformers(target, backend)


@pytest.mark.parametrize(
    ("extra_tokens", "without", "message"),
    [
        (1, None, r"made other tokens.*target.image_options"),
        (0, "--enable-scale-out", "without --enable-scale"),
    ],
)
def test_a_server_that_is_not_set_up_for_the_images_is_refused(
    kimi, tmp_path, extra_tokens, without, message
):
    target, server = kimi
    server.extra_tokens = extra_tokens
    with serving(server) as url, pytest.raises(UserError, match=message):
        assert_backend_gives_transformers(
            target, backend_for(server, url, target.folder, tmp_path, None, without)
        )


@pytest.mark.parametrize("spoiled", [False, True])
def test_kimi_k3_gets_its_vectors_as_the_state_0(tmp_path, spoiled):
    """The states are made up: the embedding, or an image's width, plus the layer's id."""
    folder = tmp_path / "k3"
    table = save_k3_with_images(folder)["model.embed_tokens.weight"]
    tokenizer = load_tokenizer(str(folder), trust_remote_code=True)

    encode = tokenizer.encode

    def expand(ids, files):
        (file,) = files
        width, height = size_of(file)
        before, after = tokenizer.decode(ids).split("<|kimi_image_placeholder|>")
        pads = [K3_PAD] * (math.ceil(width / 8) * math.ceil(height / 8))
        header = encode(f"<|media_begin|>image {width}x{height}<|media_content|>")
        return [*encode(before), *header, *pads, *encode("<|media_end|>"), *encode(after)]

    def states_of(ids, files):
        inputs = table[ids] + spoiled
        inputs[torch.tensor(ids) == K3_PAD] = size_of(files[0])[0]
        return [inputs + layer for layer in range(20)]

    image = picture(0, 20, 9)
    processor = load_processor(ModelFiles(folder), {}, tokenizer)
    tokens = np.array([*encode("ab"), *processor.tokens(image), *encode("cdef")], np.int32)
    sample = Sample(tokens, np.arange(len(tokens)) >= len(tokens) - 3, (image,))
    with serving(server := VllmWithImages(expand, states_of)) as url:
        backend = backend_for(server, url, folder, tmp_path, {"target.trust_remote_code": "true"})
        assert server.layers[:4] == [0, 2, 4, 5]
        if spoiled:
            with pytest.raises(UserError, match="not the target's embedding"):
                list(backend.run([sample], lambda tokens: None))
            return
        (item,) = backend.run([sample], lambda tokens: None)
    assert item.image_vectors.equal(torch.full((6, table.shape[1]), 20.0))
    assert item.aux[tokens < 0, :: table.shape[1]].tolist() == [[22, 24, 25]] * 6
