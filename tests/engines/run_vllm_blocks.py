"""Runs under the engine's Python: a DSpark head in vLLM's own classes, whose runner needs a GPU.

vLLM's: the speculative and model configs, the layer choice, the loader, the head's context latents and
forward pass, and the speculator's Markov loop with its confidence. Here: the CUDA kernels that these call,
the block's ids and positions, and the target's states, which `test_vllm.py` compares with vLLM's.
"""

import tempfile
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from forking import answer_cases
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import SpeculativeConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.model_loader import get_model
from vllm.models.kimi_k3.nvidia import dspark_mla, mla
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config
from vllm.v1.worker.workspace import init_workspace_manager

SLOTS = 128


class Kernels:
    """In place of an attention back end, for one sequence whose slots are its positions."""

    def __init__(self, scale, kv_lora_rank, **others):
        self.scale, self.latent = scale, kv_lora_rank

    def do_kv_cache_update(self, latent, rope, cache, slots, *others):
        cache[slots] = torch.cat([latent, rope[:, 0]], -1)

    def forward_mqa(self, queries, cache, metadata, layer):
        assert layer.non_causal_multi_token_decode
        seen = cache[: metadata.length]
        return (queries @ seen.T * self.scale).softmax(-1) @ seen[:, : self.latent], None


def rotate_and_cache(q_latent, q_rope, latent, k_rope, cache, slots, positions, cos_sin_cache):
    turn = torch.complex(*cos_sin_cache[positions].chunk(2, -1))[:, None]
    q_rope, k_rope = (
        torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turn).flatten(-2)
        for x in (q_rope, k_rope)
    )
    cache[slots] = torch.cat([latent, k_rope[:, 0]], -1)
    return torch.cat([q_latent, q_rope], -1)


def norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], eps=eps) * weight


def replace_kernels():
    torch.accelerator.empty_cache = lambda: None  # as the CPU worker does
    pack = layer_utils.dispatch_cpu_unquantized_gemm  # on a CPU it would free weights that a GPU keeps
    layer_utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: pack(layer, remove_weight=False)
    mla.get_attn_backend = lambda *_, **__: SimpleNamespace(get_impl_cls=lambda: Kernels)
    mla.get_mla_prefill_backend = MagicMock()
    mla.fused_q_kv_rmsnorm = lambda q, kv, for_q, for_kv, eps: (norm(q, for_q, eps), norm(kv, for_kv, eps))
    mla.fused_mla_decode_q_concat_kv_cache_insert = rotate_and_cache
    dspark_mla.ops = SimpleNamespace(
        rms_norm=lambda out, x, weights, eps: out.copy_(norm(x, weights[:, None], eps)),
        rotary_embedding=dspark_mla.ops.rotary_embedding,
    )
    dspark_mla.K3DSparkModel._has_uniform_block_layout = lambda *_: (
        False
    )  # the cache is written layer by layer


@torch.inference_mode()
def first_round(case):
    replace_kernels()
    config = EngineArgs(
        case["target"], dtype="float32", enforce_eager=True, max_model_len=SLOTS
    ).create_engine_config()
    speculative = config.speculative_config = SpeculativeConfig(
        **case["speculative"],
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    layers = get_eagle3_aux_layers_from_config(speculative)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device("cpu"))
        target = get_model(vllm_config=config)
        head = get_model(vllm_config=config, model_config=speculative.draft_model_config)  # refuses a gap
        head.model.embed_tokens, head.lm_head = target.model.embed_tokens, target.lm_head
        given = load_file(case["states"])
        replies = [
            draft(
                head,
                given[f"streams {index}"][:, list(layers)].flatten(1),
                anchor,
                speculative.num_speculative_tokens,
            )
            for index, anchor in enumerate(given["anchors"])
        ]
    return {"layers": list(layers), "unfilled": [], "replies": replies}


def draft(head, aux, anchor, depth):
    attentions, context = [layer.self_attn for layer in head.model.layers], torch.arange(len(aux))
    for attention in attentions:
        attention.kv_cache = torch.zeros(SLOTS, attention.head_size)
    head.precompute_and_store_context_kv(head.combine_hidden_states(aux), context, context)
    rows = depth + (not getattr(head.config, "sample_from_anchor", True))
    ids, positions = (
        F.pad(anchor[None], (0, rows - 1), value=head.config.mask_token_id),
        len(aux) + torch.arange(rows),
    )
    metadata = SimpleNamespace(num_actual_tokens=rows, num_decode_tokens=rows, length=len(aux) + rows)
    names = [attention.layer_name for attention in attentions]
    mla.get_forward_context = lambda: SimpleNamespace(
        attn_metadata=dict.fromkeys(names, metadata), slot_mapping=dict.fromkeys(names, positions)
    )
    scores = []
    speculator = SimpleNamespace(
        model=head,
        num_speculative_steps=depth,
        input_buffers=SimpleNamespace(input_ids=ids),
        sample_indices=torch.arange(rows)[-depth:],
        sample_idx_mapping=torch.zeros(depth),
        sample_pos=torch.zeros(depth),
        draft_tokens=torch.zeros(1, depth).long(),
        draft_token_confidence_probs=torch.zeros(1, depth),
        use_confidence_head=True,
        _anchor_idx=torch.zeros(1).long(),
        _draft_topk=None,
        _sample_logits=lambda logits, *_: scores.append(logits[0]) or logits.argmax(-1),
    )
    DSparkSpeculator._sample_sequential(speculator, 1, head(ids, positions))
    drafts, confidence = speculator.draft_tokens[0], speculator.draft_token_confidence_probs[0]
    return {"drafts": drafts, "scores": torch.stack(scores), "confidence": confidence}


if __name__ == "__main__":
    answer_cases(first_round)
