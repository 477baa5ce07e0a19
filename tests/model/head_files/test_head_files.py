"""A head's files: what is written, what is read back, and other trainers' spellings."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

from benchmarks.tiny_targets import VOCAB
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.features.sample import Features
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.eagle3_config import ENGINE_DEFAULTS
from eagle3_mla.model.head_files.folder import load_head, read_head_config, save_head
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.heads.vocabulary import with_vocabulary
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.unroll import Unroll
from tests.fixtures import other_trainers_heads as published
from tests.fixtures.other_trainers_heads import (
    IDS,
    edit_config,
    edit_tensors,
    read_config,
    read_tensors,
    saved_head,
)
from tests.fixtures.random_heads import random_features, random_head
from tests.references.dense_head import dense_logits


@pytest.fixture
def target(tiny_target):
    return ModelWeights(str(tiny_target()))


def assert_same_head(a, b):
    assert a.config == b.config
    assert torch.equal(a.vocabulary, b.vocabulary)
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["v3", "v3-plain", "v2-lite", "llama"])
@pytest.mark.parametrize(
    "options",
    [{}, {"draft_vocab_size": VOCAB, "aux_layers": (3, 4, 6, 7), "fc_norm": False, "norm_output": False}],
)
def test_an_exported_head_reloads_as_it_was(tiny_target, tmp_path, family, options):
    head = saved_head(tiny_target(family), tmp_path / "head", **options)
    assert_same_head(load_head(tmp_path / "head", ModelWeights(str(tiny_target(family)))), head)


@pytest.mark.parametrize(("family", "nested"), [("v3", [3, 5, 7]), ("llama", [2, 4, 6])])
def test_layer_ids_are_always_written_in_each_engines_numbering(tiny_target, tmp_path, family, nested):
    saved_head(tiny_target(family), tmp_path, aux_layers=(3, 5, 7))
    config = read_config(tmp_path)
    assert (config[IDS], config["eagle_config"][IDS]) == ([3, 5, 7], nested)


@pytest.mark.parametrize("ids", [(1, 4, 5), (4, 2, 5), (2, 2, 5), (3,), (2, 4, 8)])
def test_layer_ids_that_an_engine_would_misread_are_refused(target, ids):
    with pytest.raises(UserError, match=r"draft\.aux_layers"):
        derive_head_config(target.config, aux_layers=ids)


@pytest.mark.parametrize(
    ("top", "nested", "meant"),
    [
        (None, None, (2, 4, 5)),
        (None, {IDS: [1, 3, 6]}, (2, 4, 7)),
        (None, {IDS: [2, 4, 7]}, (2, 4, 7)),
        ([2, 4, 7], {IDS: [1, 3, 6]}, (2, 4, 7)),
        ([1, 3, 6], {IDS: [1, 3, 6]}, (2, 4, 7)),
        (None, {IDS: [2, 3, 6], "next_layer_regular": True}, (3, 4, 7)),
        (None, {IDS: [2, 4, 5], "next_layer_regular": True}, (2, 4, 5)),
        (None, {"layer_ids": [3, 4, 7]}, (3, 4, 7)),
    ],
)
def test_other_trainers_layer_ids_are_read_as_they_meant_them(target, tmp_path, top, nested, meant):
    saved_head(target.files.folder, tmp_path)
    edit_config(tmp_path, ["eagle3_mla_format_version"], eagle_config=nested, **{IDS: top})
    assert read_head_config(tmp_path, target).aux_layers == meant


def first_step_logits(head, features: Features):
    pack = build_pack([features], [Span(0, 0, len(features.final))], 1)
    return head.lm_head(Unroll(head, attention="matmul")(pack))[0], pack.rows


def test_the_reloaded_head_pairs_neighbours_as_an_independent_head_does(target, tmp_path):
    head = saved_head(target.files.folder, tmp_path)
    (features,) = random_features(["..xxxxxxxxxx"])
    logits, rows = first_step_logits(load_head(tmp_path, target), features)
    wanted = dense_logits(head, features.sample.tokens, features.aux, 1)[0, rows]
    torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=1e-4)
    published.pair_halves(tmp_path)
    assert (first_step_logits(load_head(tmp_path, target), features)[0] - wanted).abs().max() > 0.01


def test_a_head_that_declares_llamas_pairing_is_reordered(target, tmp_path):
    head = saved_head(target.files.folder, tmp_path)
    published.pair_halves(tmp_path)
    edit_config(tmp_path, rope_interleave=False)
    assert_same_head(load_head(tmp_path, target), head)


@pytest.mark.parametrize("layout", ["rope_parameters", "legacy"])
def test_theta_and_yarn_reach_the_export_from_either_layout(tiny_target, tmp_path, layout):
    folder = shutil.copytree(tiny_target(), tmp_path / "target")
    given = read_config(folder)["rope_parameters"]
    if layout == "legacy":
        scaling = {key: value for key, value in given.items() if not key.startswith("rope_")}
        edit_config(folder, ["rope_parameters"], rope_theta=500.0, rope_scaling={"type": "yarn", **scaling})
    saved_head(folder, tmp_path / "head")
    written = read_config(tmp_path / "head")
    sizes = {key: written[key] for key in ("qk_rope_head_dim", "max_position_embeddings")}
    as_target = DeepseekV3RotaryEmbedding(DeepseekV3Config(rope_parameters=given, **sizes))
    as_engine = DeepseekV3RotaryEmbedding(DeepseekV3Config(**written))
    assert torch.equal(as_engine.inv_freq, as_target.inv_freq)
    assert as_engine.attention_scaling == as_target.attention_scaling
    reloaded = load_head(tmp_path / "head", ModelWeights(str(folder))).rope
    torch.testing.assert_close(reloaded.frequency_bits.view(torch.float32)[1::2], as_target.inv_freq)


@pytest.mark.parametrize(("family", "theta"), [("v3-plain", 50000), ("v3-longrope", 500), ("llama3", 500)])
def test_a_head_without_yarn_has_the_default_rope_type_for_engines(tiny_target, tmp_path, family, theta):
    saved_head(tiny_target(family), tmp_path)
    parsed = DeepseekV3Config(**read_config(tmp_path)).rope_parameters
    assert (parsed["rope_type"], parsed["rope_theta"]) == ("default", theta)


def test_absent_keys_mean_what_they_mean_to_the_engines():
    assert {key: getattr(DeepseekV3Config(), key) for key in ENGINE_DEFAULTS} == ENGINE_DEFAULTS


def test_the_embedding_is_the_targets_own_in_any_export_dtype(target, tmp_path):
    saved_head(target.files.folder, tmp_path, torch.bfloat16)
    stored = read_tensors(target.files.folder)["model.embed_tokens.weight"]
    tensors = read_tensors(tmp_path)
    assert tensors["fc.weight"].dtype == torch.bfloat16
    torch.testing.assert_close(tensors["embed_tokens.weight"], stored, rtol=0, atol=0)


def test_another_embedding_is_reported_and_not_used(target, tmp_path, capsys):
    saved_head(target.files.folder, tmp_path)
    edit_tensors(tmp_path, {"embed_tokens.weight": torch.randn(VOCAB, 32)})
    assert torch.equal(load_head(tmp_path, target).embedding, target.shared_tensors().embedding)
    assert "embedding" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["layers.0.hidden_norm.weight", "lm_head.weight", "fc_norm.2.weight", "d2t"])
def test_any_other_missing_tensor_is_an_error(target, tmp_path, name):
    saved_head(target.files.folder, tmp_path)
    edit_tensors(tmp_path, drop=[name])
    with pytest.raises(UserError, match=f"{name} is missing"):
        load_head(tmp_path, target)


def test_d2t_holds_offsets_and_a_full_vocabulary_has_none(target, tmp_path):
    embedding = target.shared_tensors().embedding
    save_head(
        build_head(derive_head_config(target.config, 3), embedding, torch.tensor([2, 5, 9])), tmp_path, target
    )
    tensors = read_tensors(tmp_path)
    assert tensors["d2t"].tolist() == [2, 4, 7]
    assert tensors["t2d"].nonzero().flatten().tolist() == [2, 5, 9]
    saved_head(target.files.folder, tmp_path, draft_vocab_size=VOCAB)
    assert not {"d2t", "t2d"} & set(read_tensors(tmp_path))


@pytest.mark.parametrize(
    ("ids", "drop"), [([2, 5, 9], []), (range(40), ["t2d"]), ([0, 1, VOCAB - 1], ["t2d"])]
)
def test_a_d2t_of_ids_is_refused_until_it_is_declared(target, tmp_path, ids, drop):
    ids, embedding = torch.tensor(list(ids)), target.shared_tensors().embedding
    save_head(build_head(derive_head_config(target.config, len(ids)), embedding, ids), tmp_path, target)
    edit_tensors(tmp_path, {"d2t": ids}, drop)
    with pytest.raises(UserError, match="holds target ids"):
        load_head(tmp_path, target)
    assert torch.equal(load_head(tmp_path, target, d2t="ids").vocabulary, ids)


def test_a_full_vocabulary_in_another_order_keeps_each_tokens_row(target, tmp_path):
    head = saved_head(target.files.folder, tmp_path, draft_vocab_size=VOCAB)
    order = torch.randperm(VOCAB, generator=torch.Generator().manual_seed(0))
    rows = head.lm_head.weight.detach()[order]
    edit_tensors(tmp_path, {"d2t": order - torch.arange(VOCAB), "lm_head.weight": rows})
    assert_same_head(load_head(tmp_path, target), head)


def test_a_new_vocabulary_moves_rows_and_derives_new_ones_in_the_heads_basis(target):
    head, target_rows = random_head(target.files.folder), target.shared_tensors().lm_head
    basis = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    head.lm_head.weight.data = target_rows[head.vocabulary] @ basis
    vocabulary = torch.arange(0, VOCAB, 2)
    rows = with_vocabulary(head, vocabulary, target_rows).lm_head.weight
    stays = torch.isin(vocabulary, head.vocabulary)
    assert 0 < stays.sum() < len(vocabulary)
    assert torch.equal(rows[stays], head.lm_head.weight[torch.isin(head.vocabulary, vocabulary)])
    torch.testing.assert_close(rows[~stays], target_rows[vocabulary[~stays]] @ basis, atol=0.01, rtol=0)


@pytest.mark.parametrize("size", [100, VOCAB])
@pytest.mark.parametrize("spelling", ["torchspec", "modelopt", "nemo", "alias"])
def test_published_spellings_load_as_the_same_head(tiny_target, tmp_path, spelling, size):
    folder = tiny_target("v3-plain")
    head = saved_head(folder, tmp_path, draft_vocab_size=size)
    getattr(published, f"as_{spelling}")(tmp_path, folder)
    loaded = load_head(tmp_path, ModelWeights(str(folder)))
    loaded.config = replace(loaded.config, max_positions=head.config.max_positions)
    assert_same_head(loaded, head)


def test_a_nemo_head_keeps_the_attention_scale_that_it_was_trained_with(target, tmp_path):
    saved_head(target.files.folder, tmp_path / "nemo")
    published.as_nemo(tmp_path / "nemo", target.files.folder)
    head = load_head(tmp_path / "nemo", target)
    save_head(head, tmp_path / "ours", target, torch.float32)
    for each in (head, load_head(tmp_path / "ours", target)):
        assert each.layer().self_attn.scale == pytest.approx(each.config.attention.key_width**-0.5)
        assert (each.config.rope.scaling.factor, each.config.rope.scaling.magnitude) == (8, 1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "not an EAGLE-3, DSpark or DFlash2 head with MLA"),
        ({"eagle3_mla_format_version": 2}, "upgrade"),
        ({"norm_before_residual": True}, "norm_before_residual"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
        ({"hidden_size": 64}, "does not fit"),
        ({"vocab_size": 999}, "its vocabulary has 999 tokens"),
        ({"kv_lora_rank": "512"}, "kv_lora_rank"),
        ({"draft_vocab_size": -1}, "draft_vocab_size"),
        ({IDS: [2, 4, 8]}, "does not fit"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 0}}, "YaRN settings"),
        ({IDS: "2,4,5"}, "aux layer ids"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.0}}, "RoPE scaling"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(target, tmp_path, changes, words):
    saved_head(target.files.folder, tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=words):
        load_head(tmp_path, target)


def test_whoever_may_read_the_config_may_read_the_weights(target, tmp_path):
    saved_head(target.files.folder, tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_damaged_or_absent_weights_are_named(target, tmp_path):
    saved_head(target.files.folder, tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged or cut short"):
        load_head(tmp_path, target)
    weights.unlink()
    with pytest.raises(UserError, match="has neither"):
        load_head(tmp_path, target)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"fc": "../other"}}))
    with pytest.raises(UserError, match="outside its folder"):
        load_head(tmp_path, target)
