"""Random heads and samples, and a dense head written apart from the product's, as a reference."""

import json
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

from eagle3_mla.data.stores.features import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.head_files.eagle3_config import head_to_json
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.target.checkpoint import ModelWeights


def random_head(target_folder, draft_vocab_size=100, seed=0, **options):
    target = ModelWeights(str(target_folder))
    generator = torch.Generator().manual_seed(seed)
    config = derive_head_config(target.config, draft_vocab_size, **options)
    vocabulary = (
        torch.randperm(config.vocab_size, generator=generator)[: config.draft_vocab_size].sort().values
    )
    head = build_head(config, target.shared_tensors().embedding, vocabulary)
    with torch.no_grad():
        for weight in head.parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5, generator=generator)
            else:
                weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)
    return head


def random_features(masks, hidden=32, aux_layers=3, seed=0):
    """One sample for each mask, written as a string in which x is a supervised token."""
    generator = torch.Generator().manual_seed(seed)
    features = []
    for mask in masks:
        tokens = torch.randint(256, (len(mask),), generator=generator, dtype=torch.int32).numpy()
        sample = Sample(tokens, np.array([char == "x" for char in mask]))
        aux = torch.randn(len(mask), aux_layers * hidden, generator=generator)
        features.append(
            Features(sample, aux, torch.randn(len(sample.label_positions), hidden, generator=generator))
        )
    return features


def write_conversations(path, count=40, seed=0):
    words = ["red", "fish", "blue", "bird", "one", "two", "sings", "swims"]
    draw = random.Random(seed)
    with path.open("w") as file:
        for _ in range(count):
            question, answer = (" ".join(draw.choices(words, k=draw.randint(2, 9))) for _ in range(2))
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            file.write(json.dumps({"messages": messages}) + "\n")
    return path


def dense_logits(head, tokens, aux, steps):
    """[steps, rows, draft vocabulary] for every row of one sequence, with a whole score matrix.

    It reads only the head's tensors and exported config, and takes its RoPE from transformers.
    """
    config = head_to_json(head.config, torch.float32)
    weights = {
        name.removeprefix("layers.0.").removesuffix(".weight"): w for name, w in head.named_parameters()
    }
    heads, nope, latent = config["num_attention_heads"], config["qk_nope_head_dim"], config["kv_lora_rank"]
    keys = ("rope_theta", "rope_scaling", "qk_rope_head_dim", "max_position_embeddings")
    rotary = DeepseekV3RotaryEmbedding(DeepseekV3Config(**{key: config[key] for key in keys}))
    yarn = config["rope_scaling"]
    mscale = 1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"]) if yarn else 1
    scale = mscale**2 / math.sqrt(nope + config["qk_rope_head_dim"])

    def norm(x, name):
        return x * (x.pow(2).mean(-1, keepdim=True) + config["rms_norm_eps"]).rsqrt() * weights[name]

    def times(x, name):
        return x @ weights[name].T

    def rotate(x, positions):
        cos, sin = (part[0, :, None, : x.shape[-1] // 2] for part in rotary(x, positions[None]))
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)

    rows = len(tokens)
    if config["fc_norm"]:
        parts = aux.split(config["hidden_size"], -1)
        aux = torch.cat([norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)], -1)
    state, padded = times(aux, "fc"), F.pad(torch.as_tensor(tokens).long(), (0, steps))
    all_keys, all_values, visible, logits = [], [], [], []
    for step in range(steps):
        positions = torch.arange(rows) + step
        x = torch.cat(
            [norm(head.embedding[padded[positions + 1]], "input_layernorm"), norm(state, "hidden_norm")], -1
        )
        q = times(norm(times(x, "self_attn.q_a_proj"), "self_attn.q_a_layernorm"), "self_attn.q_b_proj")
        q = q.view(rows, heads, -1)
        q = torch.cat([q[..., :nope], rotate(q[..., nope:], positions)], -1)
        compressed = times(x, "self_attn.kv_a_proj_with_mqa")
        kv = times(norm(compressed[:, :latent], "self_attn.kv_a_layernorm"), "self_attn.kv_b_proj")
        kv = kv.view(rows, heads, -1)
        shared = rotate(compressed[:, None, latent:], positions).expand(-1, heads, -1)
        all_keys.append(torch.cat([kv[..., :nope], shared], -1))
        all_values.append(kv[..., nope:])
        visible.append(torch.eye(rows).bool() if step else torch.ones(rows, rows).tril().bool())
        scores = torch.einsum("qhd,khd->hqk", q, torch.cat(all_keys)) * scale
        scores = scores.masked_fill(~torch.cat(visible, 1), -torch.inf)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1), torch.cat(all_values))
        state = state + times(attended.flatten(1), "self_attn.o_proj")
        x = norm(state, "post_attention_layernorm")
        state = state + times(F.silu(times(x, "mlp.gate_proj")) * times(x, "mlp.up_proj"), "mlp.down_proj")
        logits.append(times(norm(state, "norm"), "lm_head"))
        if config["norm_output"]:
            state = norm(state, "norm")
    return torch.stack(logits)
