"""The files of block heads: both spellings, published configs, and what `check` finds in them."""

import json
import math

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.block import block_shapes
from eagle3_mla.model.head_files.block_config import block_from_json, obstacle
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.head_files.folder import load_head, write_head_files
from eagle3_mla.model.heads.block_config import AttentionMask, Convolution, Markov, Selector
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.commands import ServeOptions, serve_commands
from eagle3_mla.serving_eval.engines.drafting_flags import DraftingOptions
from eagle3_mla.serving_eval.engines.findings import SGLANG, TENSORRT, VLLM, verdict
from tests.fixtures.block_heads import (
    SGLANG_TRAPS,
    VARIANTS,
    VLLM_TRAPS,
    edit_section,
    exported_block_head,
    random_block_head,
)
from tests.fixtures.other_trainers_heads import edit_config, edit_tensors
from tests.fixtures.servable_targets import servable_target

# The sizes of the heads that are published for Kimi-K3.
K3 = {
    "num_hidden_layers": 5, "hidden_size": 7168, "intermediate_size": 14336, "num_attention_heads": 64,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "vocab_size": 163840, "rms_norm_eps": 1e-5, "max_position_embeddings": 1048576,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 50000, "factor": 32, "original_max_position_embeddings": 32768,
        "beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1,
    },
}  # fmt: skip
K3_DSPARK = K3 | {
    "architectures": ["K3DSparkModel"], "model_type": "k3_dspark", "num_target_layers": 5,
    "target_layer_ids": [2, 23, 47, 71, 89], "target_hidden_size": 7168, "mask_token_id": 163837,
    "markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True,
}  # fmt: skip
K3_DFLASH2 = K3 | {
    "architectures": ["DFlash2DraftModel"], "model_type": "qwen3", "is_causal": False, "sliding_window": 4096,
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"], "use_sliding_window": True,
    "dflash_config": {
        "attention_mode": "mla", "block_size": 8, "conv_kernel_size": 2, "conv_group_size": 16,
        "selector_rank": 256, "selector_top_k": 16, "target_layer_ids": [19, 37, 66, 78, 90],
        "mask_token_id": 163837,
    },
}  # fmt: skip


def test_the_published_kimi_k3_heads_are_read_with_their_sizes(tiny_target):
    target = ModelWeights(str(tiny_target())).config
    dspark, dflash2 = (block_from_json(config, target, "head") for config in (K3_DSPARK, K3_DFLASH2))
    shapes = block_shapes(dspark).wanted
    assert (len(shapes) + 1, sum(map(math.prod, shapes.values()))) == (68, 2_387_907_841)  # and its embedding
    assert (dspark.aux_layers, dspark.rope.theta, dspark.block.markov) == (
        (3, 24, 48, 72, 90),
        50000,
        Markov(256),
    )
    assert dspark.block.rows(dspark.block.drafts) == 7 and dflash2.block.rows(dflash2.block.drafts) == 8
    assert dflash2.block.attention_masks == (AttentionMask(4096),) * 4 + (AttentionMask(),)
    assert (dflash2.block.convolution, dflash2.block.selector) == (Convolution(2, 16), Selector(256, 16))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("engine", ["vllm", "sglang", "tensorrt-llm"])
def test_a_head_is_the_same_after_each_spelling_that_can_hold_it(tiny_target, tmp_path, variant, engine):
    head = random_block_head(tiny_target(), variant)
    assert (obstacle(head.config, engine) is None) == (
        engine == "sglang" or variant == "dspark" or (engine, variant) == ("vllm", "dspark-bonus")
    )
    spelling = None if obstacle(head.config, engine) else engine
    loaded = load_head(
        exported_block_head(tiny_target(), tmp_path / "head", variant, spelling),
        ModelWeights(str(tiny_target())),
    )
    assert loaded.config == head.config
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


def test_other_trainers_habits_are_read_as_they_were_meant(tiny_target, tmp_path, capsys):
    head, target = random_block_head(tiny_target(), "dspark-bonus"), ModelWeights(str(tiny_target()))
    write_head_files(
        Correction(halves=False).apply(head, target.config), tmp_path, torch.float32, target, "sglang"
    )
    silent = ["enable_confidence_head", "confidence_head_with_markov", "markov_rank"]
    edit_config(tmp_path, silent, rope_interleave=False, dspark_markov_rank=8)
    edit_tensors(tmp_path, {"lm_head.weight": torch.zeros(272, 32)})
    loaded = load_head(tmp_path, target)
    assert loaded.config == head.config and "The output head in" in capsys.readouterr().err
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"markov_head_type": "rnn"}, "markov_head_type is rnn"),
        ({"mla_use_nope": True}, "mla_use_nope is True"),
        ({"draft_vocab_size": 100}, "draft_vocab_size is 100"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"mask_token_id": 272}, "mask_token_id is 272"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"target_layer_ids": "1,3,4"}, "not a list of layers"),
        ({"target_layer_ids": [1, 3, 7]}, r"reads the layers \[2, 4, 8\]"),
        ({"target_layer_ids": [4, 1, 3]}, "not in the ascending order"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
        ({"dflash_config": "mla"}, "config.json"),
        ({"markov_rank": 9}, "markov_w1.weight has the shape"),
        ({"eagle3_mla_format_version": 2}, "upgrade"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tiny_target, tmp_path, changes, words):
    edit_config(head := exported_block_head(tiny_target(), tmp_path / "head"), **changes)
    with pytest.raises(UserError, match=words):
        load_head(head, ModelWeights(str(tiny_target())))


@pytest.mark.parametrize(
    ("engine", "trap"), [*((VLLM, name) for name in VLLM_TRAPS), *((SGLANG, name) for name in SGLANG_TRAPS)]
)
def test_check_knows_each_trap(tmp_path_factory, tmp_path, engine, trap):
    """`tests/engines/test_block_heads.py` holds these verdicts to the engines."""
    target, (variant, spoil, effect) = (
        servable_target(tmp_path_factory, "v3"),
        (VLLM_TRAPS | SGLANG_TRAPS)[trap],
    )
    head = exported_block_head(target, tmp_path / "head", variant, engine.lower())
    assert not any(finding.is_fault() for finding in check_files(str(head), str(target)).findings)
    spoil(head)
    findings = check_files(str(head), str(target)).findings
    assert verdict(findings, engine).name.lower() == effect and any(
        finding.is_fault() for finding in findings
    )


@pytest.mark.parametrize(
    ("engine", "spoil", "words"),
    [
        ("sglang", lambda head: (head / "mask_embedding.pt").touch(), "mask_embedding.pt"),
        ("sglang", lambda head: edit_section(head, sample_from_anchor=False), "sample_from_anchor"),
        ("sglang", lambda head: edit_config(head, conv_kernel_size=2, conv_group_size=8), "conv_kernel_size"),
        (
            "sglang",
            lambda head: edit_section(head, attention_mode=None, attention_modes=["mla", "gqa"]),
            "attention_mode",
        ),
        ("sglang", lambda head: edit_section(head, target_layer_ids=[4, 1, 3]), "ascending"),
        ("sglang", lambda head: edit_config(head, index_topk=64), "index_topk"),
        (
            "vllm",
            lambda head: edit_config(head, ["confidence_head_with_markov"]),
            "confidence_head_with_markov",
        ),
        ("vllm", lambda head: edit_config(head, eagle_aux_hidden_state_layer_ids=5), "eagle_aux"),
    ],
)
def test_check_finds_settings_that_an_engine_reads_otherwise(
    tmp_path_factory, tmp_path, engine, spoil, words
):
    target = servable_target(tmp_path_factory, "v3")
    spoil(head := exported_block_head(target, tmp_path / "head", engine=engine))
    findings = check_files(str(head), str(target)).findings
    assert any(words in finding.problem and finding.effects for finding in findings)


def test_tensorrt_llm_gets_plain_rope_as_yarn_and_needs_the_embedding(tmp_path_factory, tmp_path):
    target = servable_target(tmp_path_factory, "v3-plain")
    heads = [exported_block_head(target, tmp_path / name, engine=name) for name in ("vllm", "tensorrt-llm")]

    def verdicts():
        return [verdict(check_files(str(head), str(target)).findings, TENSORRT).name for head in heads]

    assert verdicts() == ["REFUSES", "UNCONFIRMED"]
    edit_tensors(heads[1], drop=["embed_tokens.weight"])
    assert verdicts() == ["REFUSES", "REFUSES"]


def test_the_commands_for_a_sparse_target_and_for_adaptive_verification():
    launch = ServeOptions(
        (2, 4), False, True, "dspark", drafting=DraftingOptions(sampled=True, adaptive=True), block_drafts=7
    )
    commands = serve_commands("target", "head", launch=launch)
    assert json.loads(commands[VLLM].split("'")[1]) == {
        "method": "dspark",
        "model": "head",
        "num_speculative_tokens": 7,
        "enable_adaptive_verification": True,
        "draft_sample_method": "probabilistic",
        "kv_cache_dtype": "auto",
    }
    assert commands[SGLANG].endswith("-tokens 8 --speculative-draft-attention-backend triton")
