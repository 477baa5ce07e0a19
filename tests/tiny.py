"""Tiny random targets, saved by transformers, with a byte-level tokenizer and a chat template."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
END = 256
VOCAB = 272  # padded beyond the tokenizer's, as real vocabularies are
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

PLAIN = {"rope_type": "default", "rope_theta": 50000.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
MISTRAL = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
    "beta_slow": 1.0,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.3,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 3.0, 5.0, 8.0],
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": None,
}
_MLA = {
    **_COMMON,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
# With few indexer heads many scores are exactly 0, and the choice among equals is anyone's.
_SPARSE = {**_MLA, "index_topk": 12, "index_n_heads": 32, "index_head_dim": 12}
_ONE_GROUP = {"n_group": 1, "topk_group": 1, "rope_parameters": PLAIN, "v_head_dim": 20}
FAMILIES = {
    "v3": ("deepseek_v3", {**_MLA, "rope_parameters": YARN}),
    "v3-plain": ("deepseek_v3", {**_MLA, "rope_parameters": PLAIN, "n_group": 1, "topk_group": 1}),
    "v3-longrope": ("deepseek_v3", {**_MLA, "rope_parameters": LONGROPE, "q_lora_rank": None}),
    "v3-halves": ("deepseek_v3", {**_MLA, "rope_parameters": PLAIN, "rope_interleave": False}),
    "v2": ("deepseek_v2", {**_MLA, "rope_parameters": YARN, "topk_method": "group_limited_greedy"}),
    "v2-lite": ("deepseek_v2", {**_MLA, "rope_parameters": YARN, "q_lora_rank": None, "n_shared_experts": 2}),
    "v32": ("deepseek_v32", {**_SPARSE, "rope_parameters": YARN}),
    "glm-flash": ("glm4_moe_lite", {**_MLA, **_ONE_GROUP}),
    "glm-5": ("glm_moe_dsa", {**_SPARSE, **_ONE_GROUP, "index_topk_freq": 3}),
    "llama": (
        "llama",
        {**_COMMON, "num_key_value_heads": 2, "rope_parameters": PLAIN, "tie_word_embeddings": True},
    ),
    "llama3": ("llama", {**_COMMON, "num_key_value_heads": 1, "rope_parameters": LLAMA3}),
    "llama-yarn": ("llama", {**_COMMON, "num_key_value_heads": 4, "rope_parameters": YARN}),
}
# Read from Mistral's own files only, so it is not among the families that transformers saves for us.
_MISTRAL = ("mistral4", {**_MLA, **_ONE_GROUP, "rope_parameters": MISTRAL, "rms_norm_eps": 1e-6})


def tiny_tokenizer(template=TEMPLATE, special=SPECIAL):
    alphabet = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0])
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(family, seed=0, **changes):
    """A transformers model whose norm weights, routers and routing biases are all far from their defaults."""
    model_type, settings = _MISTRAL if family == "mistral" else FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy({**settings, **changes}))
    build = transformers.AutoModelForCausalLM.from_config
    model = (transformers.Mistral4ForCausalLM if family == "mistral" else build)(config).eval()
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        elif ".gate." in name:
            tensor.normal_(0, 0.3)
    return model


def save_tiny_target(folder, family, seed=0, **changes):
    tiny_model(family, seed, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def load_oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
