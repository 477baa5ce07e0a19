import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from benchmarks.real_configs import config_folder
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.rope import RopeConfig, Yarn
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.train.first_weights import fitting
from eagle3_mla.train.first_weights.block_latents import CodeWidths
from eagle3_mla.train.first_weights.looking_back import look_back
from eagle3_mla.train.first_weights.recency import prefer_recent_keys, recency_heights
from tests.fixtures.block_heads import random_block_head

SMOLLM2 = RopeConfig(1e5), 32, 8192
KIMI = RopeConfig(5e4, Yarn(64, 4096, mscale_all_dim=1)), 64, 262144
KIMI_K2_THINKING = RopeConfig(5e4, Yarn(64, 4096, beta_fast=1, mscale_all_dim=1)), 64, 262144


def heads(folder, rope, rope_width, context, mean=3.0):
    """A head whose query's latent holds only the token's code, before and after the change."""
    config = derive_head_config(ModelWeights(str(folder)).config)
    config = replace(config, rope=rope, attention=MLAShape(2, 96, 16, 8, rope_width, 96))
    generator = torch.Generator().manual_seed(0)
    embedding = torch.randn(config.vocab_size, config.hidden_size, generator=generator) + mean
    found = [build_head(config, embedding) for _ in range(2)]
    for head in found:
        head.initialize(torch.Generator().manual_seed(1))
        head.layer().self_attn.q_a_proj.weight.data[:, config.hidden_size :] = 0
    prefer_recent_keys(found[1], torch.ones(config.vocab_size), 96, context, torch.device("cpu"))
    return found


@torch.no_grad()
def scores(head, distances):
    """The mean attention score of random rows on random keys at these distances."""
    attention = head.layer().self_attn
    x = head.attention_input(0, torch.arange(200), torch.randn(200, head.config.hidden_size))
    keys, _ = attention.expand(attention.latents(x, head.rope(torch.zeros(200))))
    by_distance = (attention.queries(x, head.rope(torch.full((200,), far))) for far in distances)
    return torch.stack(
        [(queries * keys.roll(1, 0)).sum(-1).mean() * attention.scale for queries in by_distance]
    )


@pytest.mark.parametrize(("rope", "rope_width", "context"), [SMOLLM2, KIMI], ids=["smollm2", "kimi"])
def test_near_keys_keep_their_weight_and_a_whole_context_weighs_as_a_short_one(
    tiny_target, rope, rope_width, context
):
    before, after = heads(tiny_target(), rope, rope_width, context)
    near = [0, 10, 100]
    assert (scores(after, near) - scores(before, near)).abs().max() < 0.3
    distances = torch.linspace(0, context, 200).long().tolist()[1:]
    weights = scores(after, distances).exp()
    assert float(weights.mean()) * context < 1500
    assert weights.min() > math.exp(-20)  # a match that training has sharpened can still win


def test_a_jump_in_yarns_frequencies_hides_no_keys_of_an_ordinary_prompt(tiny_target):
    """With `beta_fast` of 1, one pair turns 90 times as fast as the next. An exact match scores 12."""
    _, after = heads(tiny_target(), *KIMI_K2_THINKING)
    assert scores(after, range(0, 4096, 256)).min() > -7


@pytest.mark.parametrize("name", ["deepseek-v3", "kimi-k2.5", "kimi-k3", "glm-5.2"])
def test_a_real_targets_rope_lowers_far_keys_over_its_whole_context(tmp_path, name):
    """Kimi-K3 comes nearest to the limit: its slowest pair turns by 0.92 radians within the context."""
    config = derive_head_config(ModelWeights(str(config_folder(tmp_path, name)), config_only=True).config)
    with torch.device("meta"):
        head = build_head(config, torch.empty(0))
    heights = recency_heights(head, config.max_positions)
    distances = torch.linspace(0.1, 1, 50) * config.max_positions
    angles = distances[:, None] * head.rope.frequency_bits.view(torch.float32)[1::2]
    assert (angles.cos() @ heights).max() < -1


@pytest.mark.parametrize(("context", "mean"), [(256, 3.0), (1 << 20, 3.0), (8192, 0.0)])
def test_without_a_slow_pair_or_a_constant_the_head_stays_as_it_is(tiny_target, context, mean):
    before, after = heads(tiny_target(), *SMOLLM2[:2], context, mean)
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_a_block_heads_last_attention_head_prefers_recent_keys_and_its_first_still_looks_back(tiny_target):
    rope, rope_width, context = SMOLLM2
    like = random_block_head(tiny_target())
    config = replace(like.config, rope=rope, attention=MLAShape(6, 96, 96, 16, rope_width, 32))
    distances = torch.tensor([0, 1, 100, 2000, 4000, 8000])

    def rotary_scores(context_length):
        """[distances, heads], for the constant query and key that `write_latents` would give."""
        head = build_head(config, like.embedding)
        attention = head.layer().self_attn
        keys = attention.kv_a_proj_with_mqa.weight[96:].fill_(1)
        look_back(head, CodeWidths.of(config), context_length)
        queries = attention.q_b_proj.weight.unflatten(0, (6, -1))[:, 16:, 0] * math.sqrt(96 / 2)
        return head.rope(distances)(queries.expand(len(distances), -1, -1)) @ keys[:, 0] * attention.scale

    before = rotary_scores(0)
    after = rotary_scores(context)
    torch.testing.assert_close(after[:, 0], before[:, 0])
    assert not before[:, -1].any()
    assert after[:3, -1].abs().max() < 0.2 and after[3:, -1].max() < -2


@pytest.mark.integration
@pytest.mark.parametrize(
    ("setting", "context"), [("serving.max_model_len=200", 200), ("train.long_contexts=0", 0)]
)
def test_a_run_fits_its_start_for_the_context_that_it_simulates(job, setting, context):
    with mock.patch.object(fitting, "prefer_recent_keys", wraps=prefer_recent_keys) as step:
        job.but("train.start=fitted", "train.steps=1", setting).run()
    assert [call.args[3] for call in step.call_args_list] == [context]
