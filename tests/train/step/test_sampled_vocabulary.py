import math

import numpy as np
import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step import chunked_loss as losses
from eagle3_mla.train.step.pack_loss import PackLoss
from eagle3_mla.train.step.sampled_vocabulary import PADDING_OFFSET, VocabularySample, VocabularySampler
from tests.fixtures.random_heads import random_features, random_head

VOCABULARY = np.arange(0, 400, 2)
COUNTS = 3000 // np.arange(1, 401)
NO_TEXT = np.empty(0, np.int32)


def without_padding(sample):
    drawn = sample.offsets != PADDING_OFFSET
    return VocabularySample(sample.ids[drawn], sample.offsets[drawn])


@pytest.mark.parametrize("size", [1, 50, 64, 130, 195])
def test_padding_aligns_a_sample_and_leaves_the_draw_as_stored_runs_made_it(size):
    sampler = VocabularySampler(COUNTS, VOCABULARY, size, seed=7)
    for step in range(30):
        sample = sampler.draw(step, NO_TEXT)
        drawn = np.flatnonzero(np.random.default_rng([7, step]).random(200) < sampler.chances)
        assert without_padding(sample).ids.tolist() == drawn.tolist()
        assert len(sample.ids) == min(64 * math.ceil(len(drawn) / 64), 200)
        assert (sample.ids.diff() > 0).all()


def test_a_sample_has_the_size_asked_for_the_frequent_tokens_and_those_of_the_text():
    sampler = VocabularySampler(COUNTS, VOCABULARY, 50, seed=0)
    sizes = [len(without_padding(sampler.draw(step, NO_TEXT)).ids) for step in range(400)]
    assert np.mean(sizes) == pytest.approx(50, abs=1)
    sample = sampler.draw(0, np.array([398, 391, 300], np.int32))  # 391 cannot be drafted
    assert {0, 2, 4, 300, 398} <= set(VOCABULARY[sample.ids[sample.offsets == 0]])
    assert sample.ids.tolist() == sampler.draw(0, np.array([300, 398], np.int32)).ids.tolist()
    assert sample.ids.tolist() != sampler.draw(1, np.array([300, 398], np.int32)).ids.tolist()


def test_the_softmaxs_sum_over_a_sample_is_unbiased():
    sampler = VocabularySampler(COUNTS, VOCABULARY, 50, seed=0)
    logits = torch.randn(len(VOCABULARY), generator=torch.Generator().manual_seed(0))
    samples = (sampler.draw(step, NO_TEXT) for step in range(3000))
    sums = torch.stack([(logits[sample.ids] + sample.offsets).exp().sum() for sample in samples])
    assert float(sums.mean()) == pytest.approx(float(logits.exp().sum()), rel=0.02)


@pytest.mark.parametrize("size", [50, 1000])
def test_loss_and_gradients_are_those_of_kl_over_the_weighted_sample(monkeypatch, size):
    monkeypatch.setitem(losses.CHUNK_LOGITS, "cpu", 1)
    generator = torch.Generator().manual_seed(0)
    shapes = ((400, 8), (len(VOCABULARY), 8), (2, 40, 8), (40, 8))
    target_rows, rows, outputs, final = (torch.randn(shape, generator=generator) for shape in shapes)
    rows, outputs = rows / 2 + target_rows[VOCABULARY], outputs / 2 + final  # often right
    trained = (rows.requires_grad_(), outputs.requires_grad_())
    sample = VocabularySampler(COUNTS, VOCABULARY, size, seed=0).draw(3, NO_TEXT)
    assert (len(sample.ids) == len(VOCABULARY) and not sample.offsets.any()) == (size == 1000)

    drawn = without_padding(sample)
    p = (final @ target_rows[VOCABULARY[drawn.ids]].T + drawn.offsets).softmax(-1)
    q = (outputs @ rows[drawn.ids].T + drawn.offsets).softmax(-1)
    expected = (p * (p / q).log()).sum()
    teacher = Teacher(target_rows, torch.from_numpy(VOCABULARY), torch.float32)
    ones = (torch.ones(2, 40), torch.ones(2), torch.ones(2))
    loss, sums = losses.head_loss(losses.Objective(), teacher, outputs, rows, final, *ones, sample)
    torch.testing.assert_close(loss, expected)
    best = (final @ target_rows[VOCABULARY[sample.ids]].T).argmax(-1)
    assert sums[1].tolist() == ((outputs @ rows[sample.ids].T).argmax(-1) == best).sum(1).tolist()
    grads = (torch.autograd.grad(value, trained) for value in (loss, expected))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


def test_a_run_samples_and_a_sample_of_everything_changes_nothing(job):
    def losses_of(size):
        run = job.but("train.steps=2", f"train.sampled_vocabulary={size}", folder=f"run-{size}")
        return [line["loss"] for line in run.but("train.loss=kl").run().metrics()]

    assert losses_of(10**6) == pytest.approx(plain := losses_of("null"), rel=1e-5)
    assert losses_of(20) != pytest.approx(plain, rel=1e-3)


def test_a_run_that_began_without_padding_resumes_with_the_same_losses(job, monkeypatch):
    job = job.but(
        "train.steps=3", "train.save_every=1", "train.keep_checkpoints=3", "train.sampled_vocabulary=20"
    )
    with monkeypatch.context() as patch:
        patch.setattr("eagle3_mla.train.step.sampled_vocabulary.SAMPLE_MULTIPLE", 1)
        unpadded = [line["loss"] for line in job.run().metrics()]
    for step in (2, 3):
        job.checkpoint(step).rename(job.folder / f"aside-{step}")
    assert [line["loss"] for line in job.run().metrics()] == pytest.approx(unpadded, rel=1e-4)
    assert job.checkpoint(3).exists()


def test_a_sample_of_a_pruned_vocabulary_takes_alpha_against_the_renormalised_target(tiny_target):
    head, lm_head = random_head(tiny_target()), ModelWeights(str(tiny_target())).shared_tensors().lm_head
    settings = TrainSettings(ttt_steps=1, dtype="float32", loss="lk_likelihood")
    pack_loss, features = (
        PackLoss(head, lm_head, settings, torch.device("cpu")),
        random_features(["..xxxxxx"]),
    )
    pack, size = build_pack(features, [Span(0, 0, 5)], 1), len(head.vocabulary)
    q = head.lm_head(pack_loss.drafting_pass(pack)[0]).softmax(-1)
    p = (features[0].final @ lm_head[head.vocabulary].T).softmax(-1)
    loss, _ = pack_loss(
        pack, torch.ones(1), torch.zeros(1), VocabularySample(torch.arange(size), torch.zeros(size))
    )
    assert head.config.pruned
    torch.testing.assert_close(loss, -p.minimum(q).sum(-1).log().sum())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.final_loss=ce_l1", "ce_l1 needs draft.vocab_size=full"),
        ("train.outside_vocabulary=drop", "sampled_vocabulary, which needs"),
    ],
)
def test_a_loss_that_needs_every_token_is_refused_before_capture(job, tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        job.but("train.sampled_vocabulary=100", setting).run()
    assert not list(tmp_path.rglob("*.safetensors"))
