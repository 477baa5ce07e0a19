"""Acceptance at a temperature: decoded, and as `eval-accept --features` expects it from stored text.

    python -m benchmarks.sampled_acceptance --prompts spec_bench.jsonl

The stored text is the target's answers to the same prompts, once sampled and once greedy.
"""

import argparse
from dataclasses import replace

import numpy as np
from rich.table import Table

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.console import show
from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.serving_eval.evaluate.workload import BUILT_IN_PROMPTS, Workload, WorkloadSettings
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder, load_head_beside
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="runs/quickstart/head")
    parser.add_argument("--prompts", default=BUILT_IN_PROMPTS)
    parser.add_argument("--limit", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-p", type=float, default=0.95)
    args = parser.parse_args()
    weights = TargetSpec(args.target).open()
    shape = TreeShape.of(3)
    target = load_target(weights)
    head = load_head_beside(args.draft, weights, target)
    questions = WorkloadSettings(args.prompts, args.limit, max_new_tokens=64)
    workload = Workload.load(args.target, weights.config.max_positions, questions)
    requests = list(workload.first_turns.values())
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    sampling = Sampling(args.temperature, args.top_p)

    def settings(sampling: Sampling) -> DecoderSettings:
        return DecoderSettings(32, longest, workload.stop_tokens, sampling)

    def stored(sampling: Sampling) -> list[Features]:
        samples = []
        for reply in generate_all(PlainDecoder(target, settings(sampling)), requests):
            tokens = np.array([*reply.request.prompt, *reply.tokens], np.int32)
            samples.append(Sample(tokens, np.arange(len(tokens)) >= len(reply.request.prompt)))
        return list(capture_resident(target, samples, head.config.aux_layers, 4096))

    texts = stored(sampling), stored(Sampling())
    unroll = Unroll(head)
    teacher = Teacher(weights.shared_tensors().lm_head, head.vocabulary, target.dtype).to(target.device)
    table = Table(f"Drafts, {shape}", "Decoded", "Expected from sampled text", "From greedy text")
    for name, each in (("Likeliest", sampling), ("Sampled", replace(sampling, sample_drafts=True))):
        replies = generate_all(SpeculativeDecoder(target, head, shape, settings(each)), requests)
        found = [Acceptance.of((gain for reply in replies for gain in reply.gains), shape.depth)]
        for text in texts:
            drafts = stored_drafts(unroll, teacher, text, range(len(text)), shape.depth, sampling=each)
            found.append(Acceptance(tuple(sum(one.rounds(shape.depth).sum(0) for one in drafts))))
        table.add_row(name, *(f"{one.length:.3f}" for one in found))
    show(table)


if __name__ == "__main__":
    main()
