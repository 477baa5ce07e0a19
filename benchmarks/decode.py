"""Our plain and speculative decoding beside transformers' `generate` and its prompt lookup, in one run.

    python -m benchmarks.decode --draft runs/quickstart/head

The four take turns on each prompt, and all their times include the prefill. On a GPU it also runs
random weights at DeepSeek-V2-Lite's size, with a simulated acceptance length.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.table import Table
from torch import Tensor

from eagle3_mla.console import say, show
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.devices import describe_device, dtype_name, synchronize
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.model import Target
from eagle3_mla.model.target.tensor_names import parameter_dtype
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.serving_eval.evaluate.round_time import time_round
from eagle3_mla.serving_eval.evaluate.side_by_side import HeadUnderTest, Runtime, Timing, time_side_by_side
from eagle3_mla.serving_eval.evaluate.workload import BUILT_IN_PROMPTS, Workload, WorkloadSettings
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder, load_head_beside
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

V2_LITE = {
    "model_type": "deepseek_v2", "vocab_size": 102400, "hidden_size": 2048, "intermediate_size": 10944,
    "num_hidden_layers": 27, "num_attention_heads": 16, "max_position_embeddings": 163840,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "first_k_dense_replace": 1, "n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2,
    "moe_intermediate_size": 1408, "q_lora_rank": None,
}  # fmt: skip


class SimulatedDecoder(SpeculativeDecoder):
    """A decoder that does all of a chain's work, and then accepts exactly two drafts."""

    def verify(self, tokens: Tensor, positions: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        choices, aux = super().verify(tokens, positions, *others)
        refusal = (tokens[:, 3:4] + 1) % self.target.config.vocab_size
        return torch.cat([tokens[:, 1:3], refusal, choices[:, 3:]], 1), aux


def random_target(config: TargetConfig, device: torch.device, dtype: torch.dtype) -> Target:
    """Return a target with random weights, for timing a model whose own are not at hand."""
    with torch.device("meta"):
        target = Target(config, [(device, config.layers)])
    weights = {}
    for name, wanted in target.named_parameters():
        tensor = torch.empty_like(wanted, device=device, dtype=parameter_dtype(name, dtype))
        weights[name] = tensor.fill_(1) if "norm" in name else tensor.normal_(0, 0.02)
    target.requires_grad_(False).load_state_dict(weights, assign=True)
    return target.to(device).eval()


def random_pair(config: dict[str, object], device: torch.device, dtype: torch.dtype) -> tuple[Target, Head]:
    target = random_target(parse_target_config(config, "random"), device, dtype)
    head = build_head(
        derive_head_config(target.config, min(32000, target.config.vocab_size)), target.embedding
    )
    head.initialize(torch.Generator().manual_seed(0))
    return target, head.to(device, dtype).requires_grad_(False)


def simulated_figures(
    config: dict[str, object], device: torch.device, dtype: torch.dtype, prompt: int = 128, reply: int = 97
) -> list[tuple[str, str]]:
    target, head = random_pair(config, device, dtype)
    settings = DecoderSettings(1, prompt + reply)
    context = prompt + reply // 2

    def speculative() -> SimulatedDecoder:
        return SimulatedDecoder(target, head, TreeShape.of(3), settings)

    plain = Timing(CudaGraphRounds.best(PlainDecoder(target, settings)))
    graphed = Timing(CudaGraphRounds.best(speculative()))
    eager = Timing(CudaGraphRounds.best(speculative(), eager=True))
    time_side_by_side(
        [plain, graphed, eager], [[Request(range(start, start + prompt), reply)] for start in range(3)]
    )
    rates = [side.speed.tokens_per_second for side in (plain, graphed, eager)]
    length = graphed.speed.tokens / graphed.timings.rounds
    parts = time_round(speculative(), context)
    ideal = length * plain.timings.decode_seconds / plain.timings.rounds / (parts.verify + parts.draft)
    speedup = rates[1] / rates[0]
    return [
        ("Plain decoding, random weights, batch 1", f"{rates[0]:,.0f} tokens/s ({plain.rounds.mode})"),
        (
            f"Speedup at a simulated acceptance length of {length:.1f}",
            f"{speedup:.2f}x, {speedup / ideal:.0%} of the ideal",
        ),
        (f"Speculative round: {graphed.rounds.mode} over eager", f"{rates[1] / rates[2]:.1f}x"),
    ]


def compare(args: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM

    weights = TargetSpec(args.target).open()
    target = load_target(weights, args.dtype)
    shape = TreeShape.of(args.depth, args.topk, args.tree_tokens)
    settings = WorkloadSettings(args.prompts, max_new_tokens=args.max_new_tokens, timed=args.timed)
    workload = Workload.load(args.target, weights.config.max_positions, settings)
    requests = [request for (request,) in workload.timed_requests(1)]
    runtime = Runtime(target, workload, compile=args.compile)
    draft = HeadUnderTest(args.draft, load_head_beside(args.draft, weights, target), shape)
    model = AutoModelForCausalLM.from_pretrained(args.target, dtype=target.dtype).to(target.device)

    def ours(rounds: CudaGraphRounds, request: Request) -> list[int]:
        return generate_all(rounds.decoder, [request], rounds)[0].tokens

    def theirs(request: Request, **options: int) -> list[int]:
        prompt = torch.tensor([request.prompt], device=target.device)
        limits = {"max_new_tokens": request.max_new_tokens, "eos_token_id": list(workload.stop_tokens)}
        output = model.generate(
            prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits, **options
        )
        return output[0, prompt.shape[1] :].tolist()

    ways: dict[str, Callable[[Request], list[int]]] = {
        "transformers": theirs,
        "transformers, prompt lookup": partial(theirs, prompt_lookup_num_tokens=10),
        "ours, plain": partial(ours, runtime.rounds(None, requests, 1)),
        f"ours, {shape}": partial(ours, runtime.rounds(draft, requests, 1)),
    }
    for way in ways.values():
        for request in (
            requests
            if args.compile or target.device.type == "cuda"
            else [Request(requests[0].prompt, min(8, args.max_new_tokens))]
        ):
            way(request)  # rounds are recorded or compiled for each context bucket when it is first met
    elapsed = dict.fromkeys(ways, 0.0)
    outputs = {name: [] for name in ways}
    for request, order in zip(requests, itertools.cycle([1, -1])):
        for name in list(ways)[::order]:
            start = time.perf_counter()
            outputs[name].append(ways[name](request))
            synchronize(target.device)
            elapsed[name] += time.perf_counter() - start

    rates = {name: sum(map(len, outputs[name])) / elapsed[name] for name in ways}
    table = Table("Decoder", "Tokens/s", "Over transformers", "Over our plain", "Same output")
    for name, rate in rates.items():
        same = sum(a == b for a, b in zip(outputs[name], outputs["transformers"], strict=True))
        ratios = (f"{rate / rates[base]:.2f}x" for base in ("transformers", "ours, plain"))
        table.add_row(name, f"{rate:.1f}", *ratios, f"{same} of {len(requests)}")
    show(table)
    say(f"{args.target}; {describe_device(target.device)}; {dtype_name(target.dtype)}; batch size 1; greedy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="runs/quickstart/head")
    parser.add_argument("--prompts", default=BUILT_IN_PROMPTS)
    parser.add_argument("--timed", type=int, default=4, help="prompts, spread over the file")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--topk", type=int, default=1)
    parser.add_argument("--tree-tokens", type=int)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--compile", action="store_true")
    compare(parser.parse_args())
    if torch.cuda.is_available():
        for label, value in simulated_figures(V2_LITE, torch.device("cuda", 0), torch.bfloat16):
            say(f"V2-Lite's size. {label}: {value}")


if __name__ == "__main__":
    main()
