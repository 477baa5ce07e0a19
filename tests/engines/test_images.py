"""On a prompt with images, an engine drafts what training does under the input that we record for it."""

import json
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from eagle3_mla.cli import api
from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.head_files.folder import load_head, save_head
from eagle3_mla.model.heads.config import derive_eagle_config, derive_head_config
from eagle3_mla.model.heads.kinds import build_head, kind_of
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.model.vision.image import with_placeholders
from eagle3_mla.model.vision.image_training import ImageTraining
from eagle3_mla.serving_eval.engines.commands import serve_commands
from eagle3_mla.serving_eval.engines.findings import SGLANG, VLLM
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.engines.ours import DEPTH
from tests.engines.processes import case_runner, engine_python
from tests.engines.vllm_server import MLA_BACKEND, free_url, vllm_server
from tests.fixtures.chats import user, write_rows
from tests.fixtures.image_rows import said, shown
from tests.fixtures.other_trainers_heads import edit_config, read_config
from tests.fixtures.random_heads import randomized
from tests.fixtures.servable_targets import SERVABLE, once
from tests.fixtures.vision_targets import VisionTarget, add_transformers_keys, picture, save_vision_target

pytestmark = pytest.mark.engines

NEW_TOKENS = 12
PICTURES = picture(0), picture(1, 16, 24)
PROMPTS = [
    (list(range(40, 60)), PICTURES[0], list(range(60, 80)), PICTURES[1], [81]),
    (list(range(40, 60)), PICTURES[0], list(range(60, 75)), PICTURES[0], [90, 91]),
]


@dataclass(frozen=True)
class Pair:
    target: VisionTarget
    head: str

    @property
    def prompts(self):
        return [self.target.sample(*parts, reply=0) for parts in PROMPTS]

    def command(self, engine):
        return shlex.split(serve_commands(str(self.target.folder), self.head, DEPTH)[engine])


@once
def exported(tmp_path_factory, name):
    """A random head, in a folder that records training on images."""
    engine_python()  # skips the test before the work, if there is no engine
    folder = tmp_path_factory.mktemp("images")
    target = save_vision_target(folder / "target", name, **SERVABLE)
    if name == "kimi-k2.5":
        add_transformers_keys(target)
        text = read_config(target.folder)["text_config"] | {"architectures": ["DeepseekV3ForCausalLM"]}
        edit_config(target.folder, text_config=text)  # SGLang needs it, and the real config has it
    weights = ModelWeights(str(target.folder))
    config = (
        derive_head_config(weights.config)
        if name == "kimi-k2.5"
        else derive_eagle_config(weights.config, 2, False)
    )
    config = replace(config, images=ImageTraining(kind_of(config).served_image_inputs))
    head = randomized(
        build_head(config, weights.shared_tensors().embedding), torch.Generator().manual_seed(0)
    )
    save_head(head, folder / "head", weights, torch.float32)
    return Pair(target, str(folder / "head"))


@torch.no_grad()
def assert_first_rounds_are_trainings(pair, engine, replies):
    """Each reply has the target's first token, the head's drafts after it, and their logits."""
    weights = ModelWeights(str(pair.target.folder))
    target, head = load_target(weights, "float32", [torch.device("cpu")]), load_head(pair.head, weights)
    for prompt, (first, drafts, logits) in zip(pair.prompts, replies, strict=True):
        tokens = np.array([*prompt.tokens, first, *drafts], np.int32)
        sample = Sample(tokens, np.arange(len(tokens)) >= len(prompt.tokens), prompt.images)
        features = list(capture_resident(target, [sample], head.config.aux_layers, 1000))
        for image_input in ("placeholder", "vectors"):
            images = ImageInputs(weights.config.image_token, (image_input,))
            outputs = Unroll(head)(build_pack(features, [Span(0, 0, DEPTH)], DEPTH, images))
            ours = head.lm_head(outputs.diagonal().T)
            gap = float((ours - logits).abs().max())
            print(f"{engine}, {head.config.kind}, {image_input}: logits within {gap:.1e}")
            if image_input == kind_of(head.config).image_inputs[engine]:
                assert gap < 5e-4 and ours.argmax(-1).tolist() == drafts
            else:
                assert gap > 0.05


def decoded(pair):
    """Yield each prompt's reply in our decoder, with its default input, and the drafts of its rounds."""
    weights = ModelWeights(str(pair.target.folder))
    target = load_target(weights, "float32", [torch.device("cpu")])
    decoder = SpeculativeDecoder(
        target, load_head(pair.head, weights), TreeShape.of(DEPTH), DecoderSettings(1, 160)
    )
    propose, drafts = decoder.drafter.propose, []

    def recorded(*arguments, **options):
        candidates = propose(*arguments, **options)
        drafts.append(candidates.tokens[0].tolist())
        return candidates

    decoder.drafter.propose = recorded
    for prompt in pair.prompts:
        drafts.clear()
        (reply,) = generate_all(decoder, [Request(prompt.tokens.tolist(), NEW_TOKENS, images=prompt.images)])
        yield reply.tokens, drafts


@pytest.fixture(scope="module")
def run_vllm(tmp_path_factory):
    with case_runner("run_vllm.py", tmp_path_factory.mktemp("vllm")) as run:
        yield run


@pytest.mark.parametrize("name", ["kimi-k2.5", "mistral-large-3"])
def test_vllm_gives_a_head_the_input_that_we_record(run_vllm, tmp_path_factory, tmp_path, name):
    pair = exported(tmp_path_factory, name)
    for image in PICTURES:
        (tmp_path / image.digest).write_bytes(image.read())
    processor = pair.target.processor()
    prompts = [
        {
            "ids": processor.for_vllm(prompt.tokens.tolist(), prompt.images),
            "images": [tmp_path / image.digest for image in prompt.images],
        }
        for prompt in pair.prompts
    ]
    command = pair.command(VLLM)
    served = run_vllm(
        target=pair.target.folder,
        speculative_config=json.loads(command[command.index("--speculative-config") + 1]),
        prompts=prompts,
        modality="vision_chunk" if name == "kimi-k2.5" else "image",
        max_tokens=NEW_TOKENS,
        backend=MLA_BACKEND,
    )
    assert "error" not in served, served["error"]
    rounds = [
        (each["tokens"][0], each["drafts"][0].tolist(), each["logits"][:DEPTH]) for each in served["replies"]
    ]
    assert_first_rounds_are_trainings(pair, VLLM, rounds)
    for reply, (tokens, drafts) in zip(served["replies"], decoded(pair), strict=True):
        assert reply["tokens"] == tokens
        assert reply["drafts"][:-1].tolist() == drafts  # vLLM drafts once more after a reply's last round


def test_eval_accept_sends_images_to_a_vllm_server_and_counts_them_apart(tmp_path_factory, tmp_path):
    pair = exported(tmp_path_factory, "kimi-k2.5")
    contents = [[said("And "), shown(picture(0))], [said("And "), shown(picture(1))], "Why?"]
    contents.append([said("This"), shown(PICTURES[1]), said("or"), shown(PICTURES[0])])
    prompts = write_rows(tmp_path / "q.jsonl", [{"messages": [user(content)]} for content in contents])
    options = {
        "target": pair.target.folder,
        "prompts": prompts,
        "max_new_tokens": NEW_TOKENS,
        "batch_size": 2,
    }
    (ours,) = api.evaluate(pair.head, timed=0, **options).heads
    assert ours.outputs[0] != ours.outputs[1]

    command = pair.command(VLLM)
    place = command.index("--speculative-config") + 1
    command[place] = json.dumps(json.loads(command[place]) | {"attention_backend": MLA_BACKEND})
    command += [
        "--enable-scale-out",
        "--skip-mm-profiling",
        "--no-enable-prefix-caching",
        "--max-model-len",
        256,
    ]
    shutil.copy(Path(__file__).with_name("towers_on_cpu.py"), tmp_path / "sitecustomize.py")
    with vllm_server(command, url := free_url(), tmp_path):
        report = api.evaluate(server=url, timed=2, **options)
    (served,) = report.heads
    assert served.outputs == ours.outputs and "--image-options" not in str(report.notes)
    assert [each.acceptance.rounds for each in served.by_images.values()] == [
        each.acceptance.rounds for each in ours.by_images.values()
    ]


def for_sglang(target, prompt):
    """The prompt's ids with placeholders, and each image as SGLang's processor would hand it on."""
    processor = target.processor()
    positions = np.flatnonzero(prompt.tokens < 0).tolist()
    images = []
    for image in prompt.images:
        pixels = target.oracle_inputs([0], [image])
        own, positions = (
            positions[: processor.vector_count(image)],
            positions[processor.vector_count(image) :],
        )
        patches, grid = pixels["pixel_values"].tolist(), pixels["image_grid_thw"][0].tolist()
        images.append({"positions": [own[0], own[-1]], "patches": patches, "grid": grid})
    ids = with_placeholders(prompt.tokens, processor.placeholder).tolist()
    return {"ids": ids, "placeholder": processor.placeholder, "images": images}


def test_sglang_gives_an_eagle3_head_the_input_that_we_record(tmp_path_factory, tmp_path):
    pair = exported(tmp_path_factory, "kimi-k2.5")
    with case_runner("run_sglang.py", tmp_path) as run:
        prompts = [for_sglang(pair.target, prompt) for prompt in pair.prompts]
        served = run(arguments=pair.command(SGLANG)[3:], prompts=prompts)
    assert "error" not in served, served["error"]
    rounds = [(each["tokens"][0], each["drafts"], each["logits"]) for each in served["replies"]]
    assert_first_rounds_are_trainings(pair, SGLANG, rounds)
