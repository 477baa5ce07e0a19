"""A target that computes NaN or infinity is an error everywhere, and never perfect acceptance."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.cli import api
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target_spec import TargetSpec
from tests.fixtures.random_heads import random_head
from tests.fixtures.small_recipes import capture_small, small_recipe
from tests.fixtures.stages import regenerate

pytestmark = pytest.mark.integration

DOWN = "model.layers.0.mlp.down_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
SHORT = {"limit": 1, "max_new_tokens": 6}


@pytest.fixture
def changed(tiny_target, tmp_path):
    """Copies the tiny target, and changes its tensors in place."""

    def make(change):
        folder = shutil.copytree(tiny_target(), tmp_path / "target")
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


@pytest.fixture(scope="module")
def heads(tiny_target, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("heads") / name for name in "ab"]
    for seed, folder in enumerate(folders):
        save_head(random_head(tiny_target(), 272, seed), folder, TargetSpec(str(tiny_target())).open())
    return folders


def regenerated(target, _):
    rows = target.parent / "prompts.jsonl"
    rows.write_text(json.dumps({"prompt": "Hello"}) + "\n")
    regenerate(
        small_recipe(target, target.parent / "run", {"data.path": rows, "data.regenerate.backend": "local"})
    )


FRONT_ENDS = {
    "evaluate": lambda target, heads: api.evaluate(heads[0], target=target, **SHORT),
    "compare": lambda target, heads: api.compare(*heads, target=target, prompts="builtin:prompts", **SHORT),
    "check": lambda target, heads: api.check(heads[0], target=target, limit=1),
    "Speculator": lambda target, heads: api.Speculator(target, heads[0]).generate("Hello"),
    "regeneration": regenerated,
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_weight_that_is_not_finite_is_named(changed, heads, front_end):
    target = changed(lambda tensors: tensors[DOWN].view(-1)[:1].fill_(torch.nan))
    with pytest.raises(api.UserError, match=r"not finite.*layers\.0\.mlp\.down_proj\.weight"):
        FRONT_ENDS[front_end](target, heads)


def test_an_overflow_names_the_dtype_and_a_wider_one_works(changed, heads):
    target = changed(lambda tensors: tensors[DOWN].mul_(1e5).clamp_(-6e4, 6e4))
    with pytest.raises(api.UserError, match=r"overflow.*bfloat16"):
        api.evaluate(heads[0], target=target, dtype="float16", **SHORT)
    assert api.evaluate(heads[0], target=target, timed=0, **SHORT).heads[0].overall.acceptance.length < 1.5


@pytest.mark.parametrize("options", [{}, {"topk": 2}, {"temperature": 1e-3, "sample_drafts": True}])
def test_a_round_after_a_finite_prefill_is_caught(changed, heads, tiny_target, options):
    first = api.Speculator(tiny_target(), heads[0]).generate("Hello", max_new_tokens=1).tokens[0]
    speculator = api.Speculator(changed(lambda tensors: tensors[EMBEDDING][first].fill_(torch.inf)), heads[0])
    assert speculator.generate("Hello", max_new_tokens=1, **options).tokens == [first]
    with pytest.raises(api.UserError, match="its weight embedding"):
        speculator.generate("Hello", max_new_tokens=2, **options)


def test_a_failed_request_spoils_no_later_one_in_recorded_rounds(changed):
    folder = changed(lambda tensors: tensors[EMBEDDING][7].fill_(torch.nan))
    decoder = PlainDecoder(load_target(TargetSpec(str(folder)).open()), DecoderSettings(1, 32))
    rounds = CudaGraphRounds(decoder, lambda play: play)  # these attend over unused slots too
    (expected,) = generate_all(decoder, [Request([1, 2], 3)], rounds)
    with pytest.raises(api.UserError, match="not finite"):
        generate_all(decoder, [Request([7] * 20, 3)], rounds)
    assert generate_all(decoder, [Request([1, 2], 3)], rounds) == [expected]


def test_stored_states_that_overflow_the_dtype_are_refused(changed, heads, tmp_path):
    target = changed(lambda tensors: tensors[DOWN].mul_(1e6))
    store = capture_small(target, tmp_path / "run").folder
    assert api.evaluate(heads[0], target=target, features=[store]).heads[0].by_question
    with pytest.raises(api.UserError, match="stored states overflow float16"):
        api.evaluate(heads[0], target=target, features=[store], dtype="float16")
