"""The capture check stops a wrong reading by default, and lets text go on that is merely hard."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.tiny_targets import load_oracle, save_tiny_target
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.capture.perplexity import OutputHead, measure
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.capture import CaptureSettings
from tests.fixtures.feeds import batches_of, open_feed
from tests.fixtures.small_recipes import (
    AUX,
    LENGTHS,
    assert_same_features,
    capture_small,
    capture_with,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.integration

DEFAULT = {"capture.max_perplexity": "null"}


def knowing_the_built_in_text(monkeypatch, backend, target):
    """Make a random target predict the built-in text. Returns, for each call, whether it had that text."""
    rows = torch.nn.functional.normalize(load_oracle(target).lm_head.weight.detach())
    real = backend.run
    calls = []

    def run(self, samples, advance):
        calls.append(len(samples[0].tokens) > max(LENGTHS))
        for item in real(self, samples, advance):
            following = item.sample.tokens[item.sample.label_positions + 1]
            is_built_in = len(item.sample.tokens) > max(LENGTHS)
            yield replace(item, final=50 * rows[following]) if is_built_in else item

    monkeypatch.setattr(backend, "run", run)
    return calls


def test_a_target_that_predicts_nothing_stops_by_default_unless_it_is_a_toy(tiny_target, tmp_path, capsys):
    capture_small(tiny_target(), tmp_path / "toy", DEFAULT)
    assert "is not judged" in capsys.readouterr().out
    wide = save_tiny_target(tmp_path / "wide", "v3", hidden_size=768)
    with pytest.raises(UserError, match=r"LOOKS WRONG.*built-in text.*max_perplexity=10\b.*not kept"):
        capture_small(wide, tmp_path, DEFAULT)
    assert not FeatureStore(tmp_path / "features").shards


@pytest.mark.parametrize("backend", [ResidentBackend, StreamedBackend])
def test_hard_text_goes_on_if_the_built_in_text_is_predicted(
    tiny_target, tmp_path, monkeypatch, capsys, backend
):
    settings = {"capture.backend": backend.__name__.removesuffix("Backend").lower()}
    calls = knowing_the_built_in_text(monkeypatch, backend, tiny_target())
    unjudged = capture_small(tiny_target(), tmp_path / "unjudged", settings)
    plain_calls = len(calls)
    assert not any(calls)

    calls.clear()
    settings["capture.max_perplexity"] = 10
    for _ in ("captured", "reused"):
        store = capture_small(tiny_target(), tmp_path, settings)
        assert "merely hard" in capsys.readouterr().out
    assert_same_features(store, unjudged, 1e-4)
    assert sum(calls) == 1
    assert len(calls) == plain_calls + (backend is ResidentBackend)  # a streamed target is not read once more

    calls.clear()
    capture_small(tiny_target(), tmp_path, settings, random_tokens(tmp_path, seed=1))
    assert any(calls) == (backend is ResidentBackend)
    with pytest.raises(UserError, match="min_agreement"):
        capture_small(tiny_target(), tmp_path, settings | {"capture.min_agreement": 0.9})


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        (ResidentBackend, {"capture.backend": "resident"}),
        (StreamedBackend, {"capture.backend": "streamed", "capture.window_tokens": 150}),
    ],
)
def test_online_training_goes_on_only_if_the_built_in_text_is_predicted(
    tiny_target, tmp_path, monkeypatch, capsys, backend, settings
):
    """Nothing is held out, so the first check is of the features that are captured during training."""
    tokens = random_tokens(tmp_path, held_out=())
    head = derive_head_config(ModelWeights(tiny_target()).config, aux_layers=AUX)

    def packs(name, limit):
        given = {"capture.mode": "online", "capture.max_perplexity": limit, "train.batch_labels": 40}
        recipe = small_recipe(tiny_target(), tmp_path / name, settings | given)
        feed = open_feed(recipe, tokens, head, None, capture_with(recipe, tokens))
        return [pack.tensors for batch in batches_of(feed) for pack in batch.packs]

    expected = packs("unjudged", 1e9)
    with pytest.raises(UserError, match=r"LOOKS WRONG.*built-in text.*max_perplexity=10\b"):
        packs("wrong", 10)

    calls = knowing_the_built_in_text(monkeypatch, backend, tiny_target())
    torch.testing.assert_close(packs("hard", 10), expected, atol=1e-4, rtol=1e-4)
    assert "merely hard for it. If another model wrote the replies" in capsys.readouterr().out
    assert sum(calls) == 1 and len(calls) > 1


def test_a_resident_target_gets_the_built_in_text_only_if_the_data_fails(tiny_target, tmp_path, monkeypatch):
    calls = knowing_the_built_in_text(monkeypatch, ResidentBackend, tiny_target())
    capture_small(tiny_target(), tmp_path, {"capture.max_perplexity": 900})
    assert calls and not any(calls)


@pytest.mark.parametrize(
    ("near", "far", "first_label", "reference", "is_wrong"),
    [
        (40, 60, 0, 3, False),
        (40, 60, 0, 8, True),
        (4, 60, 0, 3, True),  # wrong positions
        (40, 60, 1100, 3, True),  # the built-in text does not reach these positions
        (1500, 1500, 0, 3, True),  # another tokenizer's ids
    ],
)
def test_what_the_built_in_text_excuses(near, far, first_label, reference, is_wrong):
    """Token 0 has the chance 1 / `near` before position 1,024, and 1 / `far` from there on."""
    sample = Sample(np.zeros(1400, np.int32), np.arange(1400) >= first_label)
    odds = torch.where(torch.from_numpy(sample.label_positions) < 1024, near - 1.0, far - 1.0)
    final = torch.stack([torch.zeros_like(odds), odds.log()], 1)
    result = measure([Features(sample, final, final)], OutputHead(torch.eye(2), torch.device("cpu")))
    assert result.worst == pytest.approx(far, rel=1e-3)
    assert bool(replace(result, reference_perplexity=reference).exceeded_limit(CaptureSettings())) == is_wrong
