"""EAGLE heads and MTP layers against transformers' layers: in training, in the decoder and in their files."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.head_files.folder import load_head, save_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder, load_head_beside
from eagle3_mla.serving_eval.speculation.drafter import Drafter
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.eagle_and_mtp import DRAFTERS, drafter
from tests.fixtures.traced_rounds import outcome, trace

STEPS = 3
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def opened(tmp_path_factory, name):
    case = drafter(tmp_path_factory, name)
    checkpoint = ModelWeights(str(case.target))
    return case, checkpoint, load_target(checkpoint, "float32", [torch.device("cpu")])


def samples_of(*masks):
    draw = np.random.default_rng(0)
    return [
        Sample(draw.integers(256, size=len(mask), dtype=np.int32), np.array([c == "x" for c in mask]))
        for mask in masks
    ]


@pytest.mark.parametrize("name", DRAFTERS)
def test_ttt_logits_and_gradients_equal_the_references(tmp_path_factory, monkeypatch, name):
    """The samples reach past the indexer's top_k and Mistral's original length, and share a pack."""
    monkeypatch.setattr("eagle3_mla.model.ttt.sparse_attention.SCORES_AT_ONCE", 200)
    monkeypatch.setattr("eagle3_mla.model.ttt.unroll.RECOMPUTED_TOKENS", 16)
    case, checkpoint, target = opened(tmp_path_factory, name)
    head = load_head(case.name, checkpoint)
    samples = samples_of("xxxxx", "." * 9 + "xxxxxx" + "." * 16 + "xxxxx")
    features = list(capture_resident(target, samples, head.config.aux_layers, 100))
    pack = build_pack(features, [Span(i, 0, len(item.final)) for i, item in enumerate(features)], STEPS)
    logits = head.lm_head(Unroll(head, recompute=name.endswith(("deep", "3.2")))(pack))

    projection = case.weights["fc"].requires_grad_()
    expected, found, label = [], [], 0
    for sample in samples:
        tokens = torch.from_numpy(sample.tokens).long()
        final = case.oracle.model(tokens[None]).last_hidden_state[0].detach()
        for position in sample.label_positions:
            steps = sum(label + k < len(pack.rows) and bool(pack.weights[k, label + k]) for k in range(STEPS))
            expected.append(case.logits(tokens, final, int(position) - 1, steps))
            found += [logits[k, label + k] for k in range(steps)]
            label += 1
    expected, found = torch.cat(expected), torch.stack(found)
    assert len(found) == pack.weights.sum()
    torch.testing.assert_close(found, expected, **CLOSE)
    direction = torch.randn_like(found)
    (ours,), (theirs,) = (
        torch.autograd.grad(x, weight, direction)
        for x, weight in ((found, head.fc.weight), (expected, projection))
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("length", [1, 11, 31])
@pytest.mark.parametrize("name", DRAFTERS)
@torch.no_grad()
def test_ttt_step_k_equals_the_decoders_kth_draft_step(tmp_path_factory, name, length):
    case, checkpoint, target = opened(tmp_path_factory, name)
    head, depth, start = load_head(case.name, checkpoint), 4, torch.zeros(1).long()
    (item,) = capture_resident(target, samples_of("." * length + "x" * (depth + 1)), (8,), 100)
    tokens, drafted = torch.from_numpy(item.sample.tokens).long(), []
    served = Drafter(head, TreeShape.of(depth), 1, 40)
    served.read(
        slice(1), tokens[None, 1 : length + 1], item.aux[None, :length], start, 40, start + length - 1
    )
    with head.lm_head.register_forward_hook(lambda _, __, logits: drafted.append(logits.flatten())):
        item.sample.tokens[length + 1 :] = served.propose(start + length, 40).tokens[0].numpy()
    outputs = Unroll(head)(build_pack([item], [Span(0, 0, depth)], depth))
    torch.testing.assert_close(
        torch.stack(drafted), head.lm_head(outputs[range(depth), range(depth)]), **CLOSE
    )


@pytest.mark.parametrize("name", ["eagle-deep", "mtp-glm-5"])
def test_a_recorded_round_with_experts_and_an_indexer_gives_transformers_output(tmp_path_factory, name):
    case, checkpoint, target = opened(tmp_path_factory, name)
    head, prompt = load_head_beside(case.name, checkpoint, target), list(range(20, 34))
    rounds = CudaGraphRounds(
        SpeculativeDecoder(target, head, TreeShape(2, 2, 5), DecoderSettings(1, 32)), trace
    )
    ((tokens, _),) = outcome(rounds.decoder, [Request(prompt, 12)], rounds)
    expected = case.oracle.generate(
        torch.tensor([prompt]), max_new_tokens=12, do_sample=False, eos_token_id=None
    )
    assert rounds.recorder is trace
    assert tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", DRAFTERS)
def test_an_export_reads_back_as_the_same_head(tmp_path_factory, tmp_path, name):
    case = drafter(tmp_path_factory, name)
    checkpoint = ModelWeights(str(case.target))
    head = load_head(case.name, checkpoint)
    save_head(head, tmp_path / "head", checkpoint, torch.float32)
    again = load_head(tmp_path / "head", checkpoint)
    assert again.config.rope == head.config.rope and again.config.experts == head.config.experts
    torch.testing.assert_close(again.state_dict(), head.state_dict(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["mtp-v3-fp8", "mtp-glm-5"])
def test_an_exported_mtp_layer_has_the_tensors_types_and_quantisation_of_the_targets(
    tmp_path_factory, tmp_path, name
):
    target = drafter(tmp_path_factory, name).target
    checkpoint = ModelWeights(str(target))
    save_head(load_head("mtp", checkpoint), tmp_path / "head", checkpoint)
    ours, theirs = load_file(tmp_path / "head/model.safetensors"), load_file(target / "mtp.safetensors")
    assert torch.equal(
        ours.pop("model.layers.8.shared_head.head.weight"), checkpoint.shared_tensors().lm_head
    )
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {
        k: (v.dtype, v.shape) for k, v in theirs.items()
    }
    written, original = (
        json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "head", target)
    )
    assert written.get("quantization_config") == original.get("quantization_config")


def test_an_mtp_layer_that_sglang_exported_as_layer_0_is_read(tmp_path_factory, tmp_path):
    target = ModelWeights(str(drafter(tmp_path_factory, "mtp-glm-5").target))
    head, weights = load_head("mtp", target), tmp_path / "head/model.safetensors"
    save_head(head, weights.parent, target, torch.float32)
    save_file(
        {k.replace("layers.8.", "layers.0."): v.clone() for k, v in load_file(weights).items()}, weights
    )
    torch.testing.assert_close(load_head(weights.parent, target).state_dict(), head.state_dict())
