"""Kimi-K3 for one sequence, a token and an expert at a time. The recurrence is flash-linear-attention's."""

import torch
import torch.nn.functional as F
from fla.ops.kda.naive import naive_recurrent_kda

from tests.fixtures.kimi_k3 import BLOCK, LAYERS


def _under(weights, prefix):
    return {
        name.removeprefix(prefix).removesuffix(".weight"): w
        for name, w in weights.items()
        if name.startswith(prefix)
    }


def _norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def _mix(parts, w, name):
    stacked = torch.stack(parts)
    return ((_norm(stacked, w[f"{name}_res_norm"]) @ w[f"{name}_res_proj"].T).softmax(0) * stacked).sum(0)


def _block(x, w, names=("gate_proj", "up_proj", "down_proj")):
    gate, up = x @ w[names[0]].T, x @ w[names[1]].T
    return (1.5 * (gate / 1.5).tanh() * gate.sigmoid() * 2.5 * (up / 2.5).tanh()) @ w[names[2]].T


def _delta(x, w):
    def convolved(part):
        padded = F.pad((x @ w[f"{part}_proj"].T).T, (3, 0))
        return F.silu(F.conv1d(padded, w[f"{part}_conv1d"], groups=48)).T.view(1, -1, 3, 16)

    q, k = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in map(convolved, "qk"))
    gates = (x @ w["f_a_proj"].T @ w["f_b_proj"].T + w["dt_bias"]).view(1, -1, 3, 16)
    decay = -5 * (w["A_log"][:3, None].exp() * gates).sigmoid()
    read, _ = naive_recurrent_kda(q, k, convolved("v"), decay, (x @ w["b_proj"].T).sigmoid()[None])
    return (_norm(read[0], w["o_norm"]).flatten(1) * (x @ w["g_proj"].T).sigmoid()) @ w["o_proj"].T


def _mla(x, w):
    q = (_norm(x @ w["q_a_proj"].T, w["q_a_layernorm"]) @ w["q_b_proj"].T).view(-1, 4, 20)
    latent, shared = (x @ w["kv_a_proj_with_mqa"].T).split([16, 8], 1)
    k, v = (_norm(latent, w["kv_a_layernorm"]) @ w["kv_b_proj"].T).view(-1, 4, 22).split([12, 10], 2)
    k = torch.cat([k, shared[:, None].expand(-1, 4, -1)], 2)
    attended = F.scaled_dot_product_attention(*(part.transpose(0, 1) for part in (q, k, v)), is_causal=True)
    return (attended.transpose(0, 1).flatten(1) * (x @ w["g_proj"].T).sigmoid()) @ w["o_proj"].T


def _experts(x, w):
    scores, latent = (x @ w["gate"].T).sigmoid(), x @ w["routed_expert_down_proj"].T
    chosen = (scores + w["gate.e_score_correction_bias"]).topk(2).indices
    shares = F.normalize(torch.zeros_like(scores).scatter(1, chosen, 1) * scores, p=1)
    total = sum(
        shares[:, e, None] * _block(latent, _under(w, f"experts.{e}."), ("w1", "w3", "w2")) for e in range(6)
    )
    return _norm(total, w["routed_expert_norm"]) @ w["routed_expert_up_proj"].T + _block(
        x, _under(w, "shared_experts.")
    )


def k3_states(weights, tokens):
    """Each layer's aux state under both definitions, and the final state."""
    running, blocks = weights["model.embed_tokens.weight"][tokens], []
    states = {"mixture": [], "block_sum": []}
    for layer in range(LAYERS):
        w = _under(weights, f"model.layers.{layer}.")
        states["block_sum"].append(running)
        states["mixture"].append(mixture := _mix([*blocks, running], w, "self_attention"))
        if layer % BLOCK == 0:
            blocks, running = [*blocks, running], 0
        attention = _under(w, "self_attn.")
        running = running + (_delta if "A_log" in attention else _mla)(
            _norm(mixture, w["input_layernorm"]), attention
        )
        x = _norm(_mix([*blocks, running], w, "mlp"), w["post_attention_layernorm"])
        running = running + (
            _experts(x, _under(w, "block_sparse_moe.")) if layer else _block(x, _under(w, "mlp."))
        )
    w = _under(weights, "model.")
    return states, _norm(_mix([*blocks, running], w, "output_attn"), w["norm"])
