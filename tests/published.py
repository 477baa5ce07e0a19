"""Heads on disk: ours, changed on purpose, and in the spellings of other trainers."""

import json

import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.heads import random_head

IDS = "eagle_aux_hidden_state_layer_ids"
# The smallest sizes for which the engines have GPU kernels.
KERNEL_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 128}


def saved_head(target, folder, dtype=torch.float32, **options):
    head = random_head(target, **options)
    save_head(head, folder, ModelWeights(str(target)), dtype)
    return head


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, drop=(), **changes):
    config = {key: value for key, value in read_config(folder).items() if key not in drop}
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def edit_tensors(folder, changes=None, drop=(), rename=lambda name: name):
    tensors = {**read_tensors(folder), **(changes or {})}
    kept = {rename(name): tensor.contiguous() for name, tensor in tensors.items() if name not in drop}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


def pair_halves(folder):
    """Rewrite the rotary rows as a trainer with Llama's pairing would have learnt them."""
    config, tensors = read_config(folder), read_tensors(folder)
    width, changes = config["qk_rope_head_dim"], {}
    for name, groups in (("q_b_proj", config["num_attention_heads"]), ("kv_a_proj_with_mqa", 1)):
        key = f"layers.0.self_attn.{name}.weight"
        rows = tensors[key].unflatten(0, (groups, -1))
        plain, rotary = rows[:, :-width], rows[:, -width:]
        changes[key] = torch.cat([plain, rotary[:, 0::2], rotary[:, 1::2]], 1).flatten(0, 1)
    edit_tensors(folder, changes)


def _by_output(folder):
    return [layer - 1 for layer in read_config(folder)[IDS]]


def as_torchspec(folder, target):
    nested = {IDS: _by_output(folder), "use_aux_hidden_state": True, "use_mtp_layernorm": False}
    drop = (IDS, "eagle3_mla_format_version", "max_position_embeddings", "tie_word_embeddings")
    edit_config(folder, drop, eagle_config=nested)
    edit_tensors(folder, rename=lambda name: name.replace("layers.0.", "midlayer."))


def as_modelopt(folder, target):
    nested = {IDS: _by_output(folder), "next_layer_regular": True, "parallel_draft_step": 1}
    drop = (IDS, "eagle3_mla_format_version", "draft_vocab_size")
    edit_config(folder, drop, eagle_config=nested, num_nextn_predict_layers=0, pruned_heads=None)
    edit_tensors(folder, drop=("embed_tokens.weight", "t2d"))


def as_nemo(folder, target):
    """The target's own config with the head's sizes, `model.` before the names, and an index of shards."""
    ours, config = read_config(folder), read_config(target)
    sizes = ("q_lora_rank", "num_attention_heads", "draft_vocab_size", "fc_norm", "norm_output")
    config |= {key: ours[key] for key in (*sizes, *KERNEL_SIZES)}
    config |= {"architectures": ["LlamaEagle3DraftModel"], "target_hidden_size": ours["hidden_size"]}
    (folder / "config.json").write_text(json.dumps(config))
    edit_tensors(folder, rename=lambda n: n if n in ("lm_head.weight", "d2t", "t2d") else f"model.{n}")
    shard = "model-00001-of-00001.safetensors"
    index = {"weight_map": dict.fromkeys(read_tensors(folder), shard)}
    (folder / "model.safetensors").rename(folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def as_alias(folder, target):
    edit_config(folder, architectures=["Eagle3DeepseekV3ForCausalLM"])
