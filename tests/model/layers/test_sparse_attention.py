"""Sparse attention beyond what `test_target.py` checks for every family."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.tiny_targets import save_tiny_target, tiny_model
from eagle3_mla.errors import UserError
from eagle3_mla.model.layers import sparse_mla as sparse_attention
from eagle3_mla.model.layers.attention_scope import CacheScope, PackedScope, causal
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target

CPU = torch.device("cpu")
TOKENS = torch.randint(256, (1, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def whole(target, tokens):
    return target(tokens, PackedScope.of([tokens.shape[1]], target.rope)).final


def feed(target, cache, tokens, start, positions, sees, graph_safe=False):
    return target(tokens, CacheScope.of(target.rope(positions), start, sees, 64, graph_safe), cache).final


def prefilled(target, count):
    cache, positions = target.new_cache(1, 64), torch.arange(count)[None]
    feed(target, cache, TOKENS[:, :count], torch.tensor([0]), positions, causal(1, count, CPU))
    return cache


@pytest.mark.parametrize("overrides", [{"index_topk_freq": 4}, {"index_topk_pattern": "FSSFSFFS"}])
def test_index_cache_overrides_give_the_model_that_transformers_builds_from_them(tmp_path, overrides):
    folder = str(save_tiny_target(tmp_path, "glm-5", index_topk_freq=1))
    oracle = tiny_model("glm-5", **overrides)
    oracle.load_state_dict(tiny_model("glm-5", index_topk_freq=1).state_dict(), strict=False)
    shared = load_target(ModelWeights(folder, overrides), devices=[CPU])
    torch.testing.assert_close(
        shared.lm_head(whole(shared, TOKENS)), oracle(TOKENS).logits, atol=1e-4, rtol=0
    )
    assert [layer.self_attn.indexer is None for layer in shared.layers] == [
        kind == "shared" for kind in oracle.config.indexer_types
    ]
    change = (
        (whole(shared, TOKENS) - whole(load_target(ModelWeights(str(folder)), devices=[CPU]), TOKENS))[0]
        .abs()
        .amax(-1)
    )
    assert change[:12].max() == 0  # up to top_k tokens, all are chosen
    assert change[12:].max() > 0.05


def test_a_shared_layer_of_deepseek_v32_reuses_the_selection_before_it(tiny_target):
    """transformers has no IndexCache for this family, so its indexers are rewired here."""
    oracle, chosen = tiny_model("v32"), []
    for layer, letter in zip(oracle.model.layers, "FFSSFSSS", strict=True):
        hook = (lambda *call: chosen.append(call[2])) if letter == "F" else (lambda *call: chosen[-1])
        layer.self_attn.indexer.register_forward_hook(hook)
    target = load_target(
        ModelWeights(str(tiny_target("v32")), {"index_topk_pattern": "FFSSFSSS"}), devices=[CPU]
    )
    torch.testing.assert_close(
        target.lm_head(whole(target, TOKENS)), oracle(TOKENS).logits, atol=1e-4, rtol=0
    )


def test_scoring_in_blocks_changes_nothing(tiny_target, monkeypatch):
    target = load_target(ModelWeights(str(tiny_target("glm-5"))), devices=[CPU])
    expected = whole(target, TOKENS)
    monkeypatch.setattr(sparse_attention, "SCORES_AT_ONCE", 500)
    monkeypatch.setattr("eagle3_mla.model.kernels.attention.SCORES_AT_ONCE", 500)
    torch.testing.assert_close(whole(target, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["v32", "glm-5"])
def test_each_branch_of_a_tree_equals_its_own_sequence_and_survives_compaction(tiny_target, family):
    target = load_target(ModelWeights(str(tiny_target(family))), devices=[CPU])
    cache, nodes = prefilled(target, 30), torch.tensor([[7, 8, 9, 10]])
    paths = [[0], [0, 1], [0, 2], [0, 2, 3]]
    sees = torch.tensor([[[node in path for node in range(4)] for path in paths]])
    final = feed(target, cache, nodes, torch.tensor([30]), torch.tensor([[30, 31, 31, 32]]), sees)
    for node, path in enumerate(paths):
        expected = whole(target, torch.cat([TOKENS[:, :30], nodes[:, path]], 1))[0, -1]
        torch.testing.assert_close(final[0, node], expected, atol=1e-4, rtol=0)

    cache.move_slots(torch.tensor([[32, 33]]), torch.tensor([[31, 32]]))
    rest, positions = TOKENS[:, 33:], torch.arange(33, 48)[None]
    after = feed(target, cache, rest, torch.tensor([33]), positions, causal(1, 15, CPU))
    expected = whole(target, torch.cat([TOKENS[:, :30], nodes[:, paths[-1]], rest], 1))[:, 33:]
    torch.testing.assert_close(after, expected, atol=1e-4, rtol=0)


def test_a_step_recorded_below_top_k_replays_rightly_above_it(tiny_target):
    target = load_target(ModelWeights(str(tiny_target("glm-5"))), devices=[CPU])
    cache = prefilled(target, 5)

    def step(token, start):
        return feed(target, cache, token, start, start[:, None], causal(1, 1, CPU), graph_safe=True)

    recorded = make_fx(step)(TOKENS[:, 5:6], torch.tensor([5]))  # refuses a read of the host
    steps = [recorded(TOKENS[:, place : place + 1], torch.tensor([place])) for place in range(6, 24)]
    torch.testing.assert_close(torch.cat(steps, 1), whole(target, TOKENS)[:, 6:24], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("v3", {"index_topk_freq": 2}, "no sparse attention for index_topk_freq"),
        ("v32", {"index_topk_pattern": "FSS"}, "each of its 8 layers"),
        ("glm-5", {"index_topk_freq": 1}, r"no tensor model\.layers\.2\.self_attn\.indexer"),
    ],
)
def test_index_cache_that_cannot_apply_is_refused(tiny_target, family, overrides, message):
    with pytest.raises(UserError, match=message):
        load_target(ModelWeights(str(tiny_target(family)), overrides))
