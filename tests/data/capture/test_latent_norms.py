"""The epsilon of a target's latent norms is the engines', unless the recipe or the store has another."""

import json
import shutil

import pytest
import transformers

from benchmarks.tiny_targets import load_oracle, save_tiny_target
from eagle3_mla.data.stores.features import FEATURES
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json, write_json
from tests.fixtures.eagle_and_mtp import mistral_target
from tests.fixtures.small_recipes import assert_states_are_the_oracles, capture_small, random_tokens

pytestmark = pytest.mark.integration

TRANSFORMERS = {"target.latent_norm_eps": 1e-6}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its epsilon is so large that the two choices are far apart."""
    return save_tiny_target(tmp_path_factory.mktemp("target"), "v3", rms_norm_eps=0.05)


@pytest.mark.parametrize("backend", ["resident", "streamed", "transformers"])
def test_states_follow_the_engines_or_on_request_transformers(target, tmp_path, backend):
    tokens, settings = random_tokens(tmp_path, (9,)), {"capture.backend": backend}
    assert_states_are_the_oracles(
        capture_small(target, tmp_path / "a", settings, tokens), load_oracle(target)
    )
    other = capture_small(target, tmp_path / "b", settings | TRANSFORMERS, tokens)
    assert_states_are_the_oracles(other, transformers.AutoModelForCausalLM.from_pretrained(target))
    with pytest.raises(AssertionError):
        assert_states_are_the_oracles(other, load_oracle(target))


def test_a_store_that_names_no_epsilon_grows_with_that_of_transformers(target, tmp_path):
    first = capture_small(target, tmp_path, TRANSFORMERS, random_tokens(tmp_path / "first", (9,)))
    assert "latent_norm_eps" not in json.loads(FEATURES.path(first.folder).read_text())["settings"]
    more = random_tokens(tmp_path / "more", (12, 20), seed=1)
    grown = capture_small(target, tmp_path, tokens=more)
    assert_states_are_the_oracles(grown, transformers.AutoModelForCausalLM.from_pretrained(target))
    with pytest.raises(UserError, match=r"latent_norm_eps was 1e-06 and is now 0\.05"):
        capture_small(target, tmp_path, {"target.latent_norm_eps": 0.05}, more)


def test_a_mistral_store_is_compared_by_its_configs_epsilon(tmp_path, tmp_path_factory):
    target = shutil.copytree(mistral_target(tmp_path_factory)[0], tmp_path / "target")
    write_json(target / "params.json", read_json(target / "params.json") | {"norm_eps": 1e-5})
    tokens = random_tokens(tmp_path, (9,))
    capture_small(target, tmp_path, tokens=tokens)
    capture_small(target, tmp_path, {"target.latent_norm_eps": 1e-5}, tokens)
    with pytest.raises(UserError, match="latent_norm_eps was 1e-05 and is now 1e-06"):
        capture_small(target, tmp_path, TRANSFORMERS, tokens)


def test_a_server_cannot_be_asked_for_another(target, tmp_path):
    with pytest.raises(UserError, match="vllm always computes with"):
        capture_small(
            target, tmp_path, TRANSFORMERS | {"capture.backend": "vllm", "capture.url": "http://127.0.0.1:1"}
        )
