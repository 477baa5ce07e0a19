"""The work that `make bench-model` prices and `make gpu-check` measures.

Each function prepares its case and returns the work itself. Run that once before timing it: the first run
chooses kernels and makes the optimizer's state.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.decode import V2_LITE, SimulatedDecoder, random_pair
from benchmarks.generated_target import FORMATS, KIMI, SMALL, RandomWeights
from benchmarks.training_case import HEADS, Case, our_step
from benchmarks.whole_job import JobSize
from eagle3_mla.model.decoding.plain import DecoderSettings, Phase, PlainDecoder
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.streaming.layer_pass import stream_layers
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.train.step.optimizers import build_optimizer

Work = Callable[[], object]


@dataclass(frozen=True)
class Sizes:
    packs: tuple[Case, ...]  # each fills one pack: chats, one sample, and one long sample
    chat_step: Case  # an optimizer step of several packs
    pack_rows: int
    streamed: TargetConfig  # the target that is captured
    sample_tokens: int  # of the samples that are captured
    batch_samples: int
    decoded: dict[str, Any]  # the target that decodes
    job: JobSize

    @property
    def batch_tokens(self) -> int:
        return self.sample_tokens * self.batch_samples

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", 0) if self.chat_step.device == "cuda" else torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.chat_step.dtype)


def _kimi(sequences: int, length: int, supervised: float) -> Case:
    return Case("kimi", sequences, length, supervised, 4, "cuda", "bfloat16", frozen_output_head=True)


# The step has the default 16,384 labels, and the batch the 8,192 tokens of the recipe kimi-k2.5.
FULL = Sizes(
    packs=(_kimi(13, 512, 0.6), _kimi(1, 4096, 0.6), _kimi(1, 32768, 0.125)),
    chat_step=_kimi(53, 512, 0.6),
    pack_rows=4096,
    streamed=parse_target_config(KIMI | FORMATS["INT4"], "Kimi-K2.5"),
    sample_tokens=2048,
    batch_samples=4,
    decoded=V2_LITE,
    # Kimi's width and vocabulary, which the host's work depends on, in 9 GB of weights.
    job=JobSize(KIMI | FORMATS["INT4"] | {"num_hidden_layers": 7, "n_routed_experts": 8}, 512, 53),
)
_TINY_TARGET = SMALL | {
    "vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8,
    "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "moe_intermediate_size": 32,
}  # fmt: skip
_TINY_PACK = Case("tiny", 2, 16, 0.5, 2, frozen_output_head=True)
# For a dry run on a CPU.
TINY = Sizes(
    packs=(_TINY_PACK,),
    chat_step=replace(_TINY_PACK, sequences=3),
    pack_rows=16,
    streamed=parse_target_config(_TINY_TARGET | FORMATS["INT4"], "tiny"),
    sample_tokens=16,
    batch_samples=2,
    decoded=_TINY_TARGET,
    job=JobSize(
        _TINY_TARGET | FORMATS["INT4"] | {"vocab_size": 320},
        20,
        2,
        ("draft.vocab_size=128", "train.dtype=float32"),
    ),
)


def block_steps(sizes: Sizes) -> Iterator[Sizes]:
    """Yield the step on chats for each kind of block head."""
    for name in HEADS:
        if name.startswith(f"{sizes.chat_step.head}-"):
            yield replace(sizes, chat_step=replace(sizes.chat_step, head=name, steps=7))


def pack_name(case: Case) -> str:
    return f"{case.sequences} x {case.length:,}"


def pack(case: Case, sizes: Sizes, **settings: object) -> Work:
    """Return a pack's forward and backward as a step of its own, with the weights' cast and first copy."""
    return our_step(case, pack_tokens=max(case.length, 16384), pack_rows=sizes.pack_rows, **settings)[0]


def optimizer_step(sizes: Sizes) -> tuple[Work, Work]:
    """Return the two halves of a step on chat data: the gradients with their clipping, then Muon's update."""
    step, pack_loss = our_step(sizes.chat_step, pack_rows=sizes.pack_rows)
    optimizer = build_optimizer(pack_loss.head, pack_loss.settings, pack_loss.dtype)

    def gradients() -> None:
        step()
        nn.utils.clip_grad_norm_(pack_loss.head.parameters(), pack_loss.settings.max_grad_norm)

    return gradients, optimizer.step


def host_weights(config: TargetConfig) -> RandomWeights:
    """Return the target's weights on the host, with a small vocabulary, which no layer depends on."""
    weights = RandomWeights(SMALL)
    weights.config = replace(config, vocab_size=256)
    return weights


def expert_layers(config: TargetConfig, layers: int) -> TargetConfig:
    """Return the same target with this many layers, none of them dense if it has experts."""
    return replace(config, layers=layers, experts=config.experts and replace(config.experts, first_layer=0))


def streamed_layers(sizes: Sizes, layers: int, window: int) -> Iterator[Tensor]:
    """Run `stream_layers` over the whole batches that `window` tokens hold. All have the same tokens.

    No disk takes part.
    """
    weights = host_weights(expert_layers(sizes.streamed, layers))
    batches = [[sizes.sample_tokens] * sizes.batch_samples] * (window // sizes.batch_tokens)
    tokens = torch.randint(256, (sizes.batch_tokens,)).repeat(len(batches))
    return stream_layers(weights, tokens, batches, sizes.device, sizes.dtype)


def decoding_rounds(sizes: Sizes, phase: Phase = nullcontext) -> tuple[Work, Work]:
    """Return a plain step and a round with three drafts, at batch size 1, as a CUDA graph records them."""
    target, head = random_pair(sizes.decoded, sizes.device, sizes.dtype)
    settings = DecoderSettings(1, 128 + 97)
    plain = PlainDecoder(target, settings)
    chain = SimulatedDecoder(target, head, TreeShape.of(3), settings)
    plain.graph_safe = True
    chain.graph_safe = True
    chain.phase = phase
    return torch.no_grad()(lambda: plain.round(1, 192)), torch.no_grad()(lambda: chain.round(1, 192))
