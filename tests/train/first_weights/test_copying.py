from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.train.first_weights.copying import LatentShares, start_copying
from eagle3_mla.train.first_weights.regression import fit_start, target_residual
from tests.fixtures.fits import assert_same_fit
from tests.fixtures.image_features import PLACEHOLDER, as_text, with_images

TOKENS, PROMPT, CPU = 16, 8, torch.device("cpu")
KIMI = MLAShape(64, 1536, 512, 128, 64, 128)
SMALL = MLAShape(4, 96, 80, 32, 16, 16)
NARROW = MLAShape(4, 12, 10, 4, 4, 4)
BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)


def echoes(seed, count=150):
    """Each reply repeats its random prompt. A state tells only its own token, and a label only the next."""
    generator, draw = torch.Generator().manual_seed(0), np.random.default_rng(seed)
    states, labels = (torch.randn(TOKENS, width, generator=generator) for width in (96, 32))
    features = []
    for _ in range(count):
        tokens = np.tile(draw.permutation(TOKENS)[:PROMPT], 2).astype(np.int32)
        sample = Sample(tokens, np.arange(len(tokens)) >= PROMPT)
        final = (labels - labels.mean(0))[tokens[sample.label_positions + 1]]
        features.append(Features(sample, states[tokens], final))
    return features


def pack_of(features, start=0, stop=PROMPT - 1):
    return build_pack(features, [Span(index, start, stop) for index in range(len(features))], 1)


def started(folder, packs, shape=SMALL, copying=True, embedding=None):
    target = ModelWeights(str(folder))
    head = build_head(
        replace(derive_head_config(target.config), attention=shape), target.shared_tensors().embedding
    )
    head.embedding = head.embedding if embedding is None else embedding
    generator, shares = torch.Generator().manual_seed(0), LatentShares.of(head.config)
    head.initialize(generator)
    counts = (torch.arange(head.config.vocab_size) < TOKENS).long()
    fit_start(head, counts, packs, CPU, lambda sums: sums, generator, shares.token)
    if copying:
        start_copying(head, shares, packs, partial(target_residual, torch.ones(32)), CPU, lambda x: x)
    return head


@pytest.mark.parametrize("shape", [SMALL, KIMI], ids=["small", "kimi"])
@torch.no_grad()
def test_before_any_step_the_head_copies_what_followed_the_same_token(tiny_target, shape):
    packs, unseen = [pack_of(echoes(1))], pack_of(echoes(2, 20))
    likeness = [
        torch.cosine_similarity(Unroll(head)(unseen)[0], unseen.final).mean()
        for head in (started(tiny_target(), packs, shape, copying) for copying in (False, True))
    ]
    assert likeness[0] < 0.2 and likeness[1] > 0.8


@torch.no_grad()
def test_the_state_the_own_token_and_the_copied_token_are_mixed_in_the_best_proportions(tiny_target):
    """So the weights that are written compute what was fitted, through all of the head's norms."""
    pack, generator = pack_of(echoes(1)), torch.Generator().manual_seed(1)
    pack.aux[:, 64:] = torch.randn(len(pack.aux), 32, generator=generator)
    by_token = torch.randn(TOKENS, 32, generator=generator)
    pack.final.add_(pack.aux[pack.rows, 64:] + (by_token - by_token.mean(0))[pack.next_tokens[pack.rows]])
    head, likeness = started(tiny_target(), [pack]), {}
    o_proj = head.layer().self_attn.o_proj.weight
    fitted = o_proj.clone()
    for scale in (0.8, 1, 1.25):
        o_proj.copy_(scale * fitted)
        likeness[scale] = torch.cosine_similarity(Unroll(head)(pack)[0], pack.final).mean()
    assert max(likeness, key=likeness.get) == 1, likeness


@torch.no_grad()
def test_the_states_own_token_is_added_to_the_stream_where_the_prediction_is_not(tiny_target):
    pack, generator = pack_of(echoes(1)), torch.Generator().manual_seed(1)
    pack.aux[:, 8:] = torch.randn(len(pack.aux), 88, generator=generator)  # only 8 numbers tell the token
    pack.final[:] = pack.aux[pack.rows, 64:] * (torch.arange(32) < 24)
    before, after = (started(tiny_target(), [pack], NARROW, copying).fc.weight for copying in (False, True))
    added = (after - before).square()
    assert added[24:, :8].sum() > 0.9 * added.sum() > 0


def test_cutting_the_samples_between_packs_changes_nothing(tiny_target, monkeypatch):
    features = echoes(1, 60)
    whole = started(tiny_target(), [pack_of(features)])
    monkeypatch.setattr("eagle3_mla.train.first_weights.algebra.CHUNK", 50)
    cut = started(tiny_target(), [pack_of(features, 0, 3), pack_of(features, 3)])
    assert_same_fit(cut.state_dict(), whole.state_dict())


@torch.no_grad()
def test_states_that_are_not_finite_do_not_spoil_the_rest_of_their_pack(tiny_target):
    pack, unseen = pack_of(echoes(1)), pack_of(echoes(2, 20))
    pack.aux[2, 0], pack.aux[9, 0], pack.final[20] = torch.nan, torch.inf, torch.nan
    predicted = Unroll(started(tiny_target(), [pack]))(unseen)[0]
    assert torch.cosine_similarity(predicted, unseen.final).mean() > 0.8


def test_the_key_takes_a_quarter_of_kimis_latent_and_a_single_head_does_not_copy(tiny_target):
    config = replace(derive_head_config(ModelWeights(str(tiny_target())).config), hidden_size=7168)
    assert LatentShares.of(replace(config, attention=KIMI)) == LatentShares(token=384, key=128)
    assert LatentShares.of(replace(config, attention=replace(KIMI, heads=1))) is None


class Arithmetic(TorchDispatchMode):
    """Counts, by dtype and up to a small factor, the multiplications of products and factorisations."""

    def __init__(self):
        super().__init__()
        self.counts, self.precisions = Counter(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.split(".")[0].rstrip("_")
        if name.endswith(("mm", "mv")) or any(word in name for word in ("linalg", "cholesky", "solve")):
            matrices = [arg for arg in args if torch.is_tensor(arg) and arg.ndim > 1][-2:]
            if matrices and "norm" not in name:
                self.counts[matrices[0].dtype] += matrices[0].numel() * matrices[-1].shape[-1]
                self.precisions |= precisions()
        return operation(*args, **(kwargs or {}))


def precisions():
    return {backend.fp32_precision for backend in BACKENDS}


def test_only_matrices_of_the_latents_size_are_worked_on_in_float64(tiny_target):
    """Many GPUs run float64 64 times slower. So it must grow with neither the data nor the hidden size."""
    counts = []
    for samples in (30, 120):
        with Arithmetic() as arithmetic:
            started(tiny_target(), [pack_of(echoes(1, samples))], NARROW)
        counts.append(arithmetic.counts)
    few, many = counts
    assert many[torch.float32] > 3 * few[torch.float32] > 0
    assert many[torch.float64] == few[torch.float64] <= 4 * NARROW.kv_lora_rank**3 < 32**3


def test_no_product_is_rounded_to_tf32_even_if_the_caller_allows_it(tiny_target, request):
    for backend in BACKENDS:
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = "tf32"
    with Arithmetic() as arithmetic:
        started(tiny_target(), [pack_of(echoes(1, 30))])
    assert arithmetic.precisions == {"ieee"} and precisions() == {"tf32"}


def test_the_fit_reads_an_images_vectors_as_it_reads_embeddings(tiny_target, monkeypatch):
    monkeypatch.setattr("eagle3_mla.train.first_weights.algebra.CHUNK", 100)
    features = with_images(echoes(1, 40), [".ii...ii", "........"] * 20)
    spans = [Span(index, 0, PROMPT - 1) for index in range(len(features))]
    head = started(tiny_target(), [build_pack(features, spans, 1, ImageInputs(PLACEHOLDER, ("vectors",)))])
    text, embedding = as_text(features, head.embedding, [True] * len(features))
    expected = started(tiny_target(), [pack_of(text)], embedding=embedding)
    torch.testing.assert_close(head.state_dict(), expected.state_dict())
