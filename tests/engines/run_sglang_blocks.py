"""Runs under the engine's Python: a block head in SGLang's own classes, as `run_sglang.py` runs EAGLE-3.

SGLang's: the arguments, configs, layer choice, loader, the target's and the head's forward passes, the
context's latents, the Markov and confidence heads and the selector. Here: the cache, the attention product
under each layer's own mask settings, and the left-to-right loop of DSpark.
"""

import os
from unittest import mock

import run_sglang as common
import torch
from forking import answer_cases
from sglang.srt.arg_groups import speculative_hook
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models.dflash import DFlashDraftModel
from sglang.srt.models.dspark import DSparkDraftModel


class BlockAttention(common.DenseAttention):
    def forward_decode(self, q, k, v, layer, batch, save_kv_cache=True):
        latents = torch.cat([*self.latents[layer.layer_id], k])
        behind = batch.positions[:, None] - torch.arange(len(latents))
        seen = (behind >= 0) | (layer.attn_type != AttentionType.DECODER)
        if layer.sliding_window_size > -1:
            seen &= behind <= layer.sliding_window_size
        scores = q.view(len(q), layer.tp_q_head_num, -1) @ latents[:, 0].T * layer.scaling
        weights = scores.masked_fill(~seen[:, None], -torch.inf).softmax(-1)
        return (weights @ latents[:, 0, : layer.v_head_dim]).flatten(1)


class OnAGpu:
    """A view of the arguments for the two handlers that refuse a CPU and check all else."""

    device = "cuda"

    def __init__(self, arguments, view=speculative_hook.resolving_view):
        self._view = view(arguments)

    def __getattr__(self, name):
        return getattr(self._view, name)


@torch.no_grad()
def first_round(case):
    os.environ["SGLANG_RAGGED_VERIFY_MODE"] = "compact"  # so that the confidence head is built
    torch.compiler.set_stance("force_eager")
    for name in ("_handle_dspark", "_handle_dflash"):
        handler = mock.patch.object(speculative_hook, "resolving_view", OnAGpu)(
            getattr(speculative_hook, name)
        )
        setattr(speculative_hook, name, handler)
    common.poison_before_loading(DFlashDraftModel)
    arguments, aux, target, head = common.load(case["arguments"])
    target.set_dflash_layers_to_capture(aux.dflash_target_layer_ids)
    unfilled = [name for name, parameter in head.named_parameters() if parameter.isnan().any()]
    depth = arguments.speculative_num_draft_tokens - 1
    replies = [] if unfilled else [draft(target, head, prompt, depth) for prompt in case["prompts"]]
    return {"layers": list(target.model.layers_to_capture), "unfilled": unfilled, "replies": replies}


def draft(target, head, prompt, depth):
    with forward_context(ForwardContext(common.DenseAttention())):
        logits, states = common.forward(target, prompt)
    anchor, backend, context = logits.argmax()[None], BlockAttention(), head.project_target_hidden(states)
    for index, layer in enumerate(head.layers):
        latents = layer.self_attn.project_context_kv(torch.arange(len(prompt)), context)
        backend.latents[index].append(torch.cat(latents, -1))
    rows = depth + (not getattr(head, "sample_from_anchor", False))
    head.set_block_size(rows)
    batch = common.batch_of([int(anchor)] + [head.draft_config.mask_token_id] * (rows - 1), len(prompt))
    with forward_context(ForwardContext(backend)):
        embedded = target.model.embed_tokens(batch.input_ids)
        hidden = head(batch.input_ids, batch.positions, batch, embedded).hidden_states[-depth:]
    head.lm_head = target.lm_head
    return (by_markov_head if isinstance(head, DSparkDraftModel) else by_selector)(head, hidden, anchor)


def by_markov_head(head, hidden, anchor):
    (base, features), tokens, scores = head.compute_base_logits(hidden), [anchor], []
    for logits in base:
        scores.append(logits + head.markov_head.step_bias(tokens[-1], hidden_states=None, state=None)[0][0])
        tokens.append(scores[-1].argmax()[None])
    found = {"drafts": torch.cat(tokens[1:]), "scores": torch.stack(scores)}
    if head.confidence_head:
        inputs = {"anchor_tokens": anchor, "draft_tokens": found["drafts"][None]}
        found["confidence"] = head.compute_confidence(**inputs, confidence_features=features)[0][0]
    return found


def by_selector(head, hidden, anchor):
    ids, logits = (part[None] for part in head.compute_candidates(hidden))
    selector, greedy = (
        head.candidate_selector,
        {"temperatures": torch.ones(1), "greedy_mask": torch.ones(1).bool()},
    )
    lattice = selector.build_lattice(
        candidate_ids=ids, unary_logits=logits, hidden_states=hidden[None], anchor_token_ids=anchor
    )
    drafts, path = selector.sample_path(
        candidate_ids=ids, scores=lattice, uniforms=torch.zeros(ids.shape[:2]), **greedy
    )
    before = torch.cat([torch.zeros(1).long(), path[0, :-1].argmax(-1)])
    scores = torch.full((len(hidden), head.config.vocab_size), -torch.inf)
    return {"drafts": drafts[0], "scores": scores.scatter(1, ids[0], lattice[0, range(len(hidden)), before])}


if __name__ == "__main__":
    answer_cases(first_round)
