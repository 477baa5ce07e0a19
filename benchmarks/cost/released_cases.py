"""The cases that were measured on an H200, traced on the code that was measured.

`released.py` runs this with that release first on the path, so the imports below are that release's.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from unittest import mock

import torch

from benchmarks.cost.fake_cuda import fake_cuda
from benchmarks.cost.fake_gpu import CUDA, FakeGpu
from benchmarks.cost.trace import Trace
from benchmarks.decode import V2_LITE, SimulatedDecoder, random_target
from benchmarks.generated_target import INT4, KIMI, RandomCheckpoint
from benchmarks.training_case import Case, our_step
from eagle3_mla.model.attention_kernels import CudaFlashKernel
from eagle3_mla.model.head import build_head
from eagle3_mla.model.head_config import derive_head_config
from eagle3_mla.model.target.config import parse_target_config
from eagle3_mla.model.target.decoder import DecoderSettings, PlainDecoder
from eagle3_mla.model.target.streaming import stream_layers
from eagle3_mla.serving_eval.tree_shape import TreeShape
from eagle3_mla.train.optimizers import build_optimizer

PACKS = {"13 x 512": (13, 512, 0.6), "1 x 4,096": (1, 4096, 0.6), "1 x 32,768": (1, 32768, 0.125)}


def training(gpu: FakeGpu) -> Iterator[tuple[str, Trace]]:
    for name, sizes in PACKS.items():
        with mock.patch("eagle3_mla.train.learner.choose_kernel", return_value=CudaFlashKernel()):
            case = Case("kimi", *sizes, 4, "cuda", "bfloat16")
            step, learner = our_step(case, pack_tokens=32768, pack_rows=4096)
        learner.head.lm_head.weight.requires_grad_(False)
        yield name, gpu.trace(step)
    optimizer = build_optimizer(learner.head, learner.settings, torch.bfloat16)
    optimizer.step()  # makes the momentum
    step()
    yield "Muon", gpu.trace(optimizer.step)


def capture(gpu: FakeGpu) -> Iterator[tuple[str, Trace]]:
    shape = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 256}
    weights = RandomCheckpoint(KIMI | shape | {"quantization_config": INT4})
    tokens = torch.zeros(256 * 2048, dtype=torch.long)
    yield (
        "streamed layer",
        gpu.trace_layer(stream_layers(weights, tokens, [[2048]] * 256, CUDA, torch.bfloat16)),
    )


@torch.no_grad()
def decoding(gpu: FakeGpu) -> Iterator[tuple[str, Trace]]:
    target = random_target(parse_target_config(V2_LITE, "random"), CUDA, torch.bfloat16)
    head = build_head(derive_head_config(target.config, 32000), target.embedding).to(CUDA, torch.bfloat16)
    settings = DecoderSettings(1, 128 + 97)
    plain = PlainDecoder(target, settings)
    speculative = SimulatedDecoder(target, head, TreeShape.of(3), settings)
    plain.graph_safe = True
    speculative.graph_safe = True
    yield "decoding step", gpu.trace(lambda: plain.round(1, 192))
    yield "speculative round", gpu.trace(lambda: speculative.round(1, 192))


if __name__ == "__main__":
    with fake_cuda() as gpu:
        traces = {name: asdict(trace) for part in (training, capture, decoding) for name, trace in part(gpu)}
    print(json.dumps(traces))
