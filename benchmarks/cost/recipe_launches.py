"""The Triton launches of a shipped recipe: its training, capture and decoding, run on the fake GPU."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.cost.cases import host_weights
from benchmarks.cost.fake_gpu import CUDA
from benchmarks.cost.modelled import Untried, modelled_gpu
from benchmarks.real_configs import offline_recipe
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.kernels.choice.operation import TRITON, NotApplicable
from eagle3_mla.model.kernels.triton.launch import KernelCall
from eagle3_mla.model.kernels.varlen_attention import CudnnVarlen
from eagle3_mla.model.layers.experts import ExpertsConfig
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.streaming.layer_pass import stream_layers
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.train.first_weights.head import head_config, is_trained
from eagle3_mla.train.step.chunked_loss import Objective, head_loss
from eagle3_mla.train.step.optimizers import build_optimizer
from eagle3_mla.train.step.pack_loss import PackLoss, loss_scales
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample
from eagle3_mla.train.step.step_loss import StepLoss

_LOSSES = ("kl", "lk_likelihood", "lk_hybrid", "ce_l1")
# Its pack has 64 tokens and 32 rows. Aligned sizes let Triton pipeline most, which takes most shared memory.
_SAMPLE = Sample(np.zeros(66, np.int32), np.arange(66) > 32)


@dataclass(frozen=True)
class Widths:
    """All of a recipe that its kernels depend on. Several recipes may have the same."""

    target: TargetConfig  # cut to a few dense layers and one with experts
    head: HeadConfig
    trained: frozenset[str]
    ttt_steps: int

    @classmethod
    def of(cls, name: str) -> "Widths":
        with TemporaryDirectory() as folder:
            recipe = offline_recipe(name, Path(folder))
            weights = TargetSpec.of_recipe(recipe).open(config_only=True)
            head = head_config(recipe, weights)
            target = weights.config
        layers = len(head.aux_layers) + 1
        experts = target.experts and replace(target.experts, first_layer=layers - 1)
        target = replace(target, layers=layers, experts=experts)
        head_experts = _fewer(head.experts)
        head_experts = head_experts and replace(head_experts, first_layer=0)
        block = head.block and replace(head.block, mask_token=0)
        head = replace(head, aux_layers=tuple(range(2, layers + 1)), experts=head_experts, block=block)
        with torch.device("meta"):
            names = [name for name, _ in _head(head).named_parameters()]
        trained = frozenset(name for name in names if is_trained(name, recipe.draft))
        return cls(target, head, trained, method_of(head).trained_steps(recipe.train))


def _fewer(experts: ExpertsConfig | None) -> ExpertsConfig | None:
    """Reduce the number of experts.

    Training and capture run experts one by one, and none of their kernels depends on their number.
    """
    return experts and replace(experts, routed=2, active=2, groups=1, active_groups=1)


def launches(widths: Widths, dtype: torch.dtype, architecture: int, chooser: Untried) -> list[KernelCall]:
    """Return the launches, with those of `kernels=auto`'s trials for the cases that are new to `chooser`."""
    calls: list[KernelCall] = []
    known = len(chooser.cases)
    with modelled_gpu(chooser, architecture, calls.append):
        _train(widths, dtype)
        _capture(widths, dtype)
        if not family_of(widths.target).decoding_obstacle:
            _decode(widths, dtype)
        # Kernels of ours also merge the libraries' attention. cuDNN stands for all, by its shapes alone.
        with mock.patch.multiple(
            CudnnVarlen, require=lambda: CudnnVarlen, forward=_attention_shapes, backward=_gradient_shapes
        ):
            for case in itertools.islice(chooser.cases, known, None):  # a trial may add cases
                for name in case.operation.candidates:
                    if name.startswith(TRITON) or name == "cudnn":
                        with suppress(NotApplicable):
                            case.trial()(case.operation.version(name))
    return calls


def _attention_shapes(_: object, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)


def _gradient_shapes(_: object, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (q, k, v)]


def _head(config: HeadConfig) -> Head:
    vocabulary = torch.arange(config.draft_vocab_size, device="cpu")
    return build_head(config, torch.empty(config.vocab_size, config.hidden_size), vocabulary)


def _train(widths: Widths, dtype: torch.dtype) -> None:
    config = widths.head
    steps = widths.ttt_steps
    with torch.device(CUDA):
        head = _head(config)
    for name, weight in head.named_parameters():
        weight.requires_grad_(name in widths.trained)
    states = torch.empty(66, len(config.aux_layers) * config.hidden_size, dtype=torch.bfloat16)
    features = Features(_SAMPLE, states, states[:32, : config.hidden_size])
    pack = build_pack([features], [Span(0, 0, 32)], steps).to(CUDA)
    scales = loss_scales(np.ones(steps), 0.8).to(CUDA)
    settings = TrainSettings(ttt_steps=steps, dtype=dtype_name(dtype))
    pack_loss = PackLoss(head, head.embedding, settings, CUDA)
    StepLoss(pack_loss)([pack], scales, scales)[0].backward()
    build_optimizer(head, settings, dtype).step()
    outputs = torch.empty(steps, len(pack.rows), config.hidden_size, dtype=dtype, device=CUDA)
    for loss, sample in _objectives():
        inputs = (
            outputs,
            head.lm_head.weight,
            pack.final,
            pack.weights,
            scales,
            scales,
            sample,
            pack.label_tokens,
        )
        head_loss(Objective(loss), pack_loss.teacher, *inputs)


def _objectives() -> Iterator[tuple[str, VocabularySample | None]]:
    yield from ((loss, None) for loss in _LOSSES)
    yield "kl", VocabularySample(torch.arange(2560), torch.zeros(2560)).to(CUDA)


@torch.no_grad()
def _capture(widths: Widths, dtype: torch.dtype) -> None:
    weights = host_weights(replace(widths.target, experts=_fewer(widths.target.experts)))
    list(stream_layers(weights, torch.zeros(16, dtype=torch.long), [[16]], CUDA, dtype))
    target = load_target(weights, dtype_name(dtype), [CUDA], dequantize=True)
    list(capture_resident(target, [_SAMPLE], widths.head.aux_layers, 8192))


@torch.no_grad()
def _decode(widths: Widths, dtype: torch.dtype) -> None:
    """Decode with every class of token count, and in a context in which sparse attention selects."""
    target = load_target(host_weights(widths.target), dtype_name(dtype), [CUDA])
    with torch.device(CUDA):
        head = _head(widths.head).to(CUDA, dtype).requires_grad_(False)
    decoder = SpeculativeDecoder(target, head, TreeShape.of(3), DecoderSettings(32, 4096))
    with mock.patch.object(decoder, "raise_not_finite"):  # the fake GPU answers False to every question
        decoder.start(0, [Request(range(128), 8)])
    decoder.graph_safe = True
    for rows, context in ((1, 192), (8, 4096), (32, 4096)):
        decoder.round(rows, context)
        PlainDecoder.round(decoder, rows, context)
