"""A model, not a measurement: today's CUDA code path, traced without a GPU and priced at an H100's rates.

    make bench-model
    python -m benchmarks.cost.model [PART ...] [--kernels torch|triton] [--details]
    python -m benchmarks.cost.model --released

`triton` takes our Triton kernel wherever an operation has one, else its first candidate. `trace.py`
counts the work, and `pricing.py` turns it into time. A pack "alone" is a step of its own, so it also pays for
casting the weights and waits for its copy. Decoding gets no credit where two tokens choose the same expert.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from rich.console import Console
from rich.table import Table

from benchmarks.cost import cases, planned, released
from benchmarks.cost.cases import FULL
from benchmarks.cost.fake_gpu import FakeGpu
from benchmarks.cost.modelled import Untried, modelled_gpu, warm_trace
from benchmarks.cost.pricing import Cost, by_operation, price
from benchmarks.cost.trace import Trace
from eagle3_mla.console import say, show
from eagle3_mla.model.cost.rates import H100_RATES
from eagle3_mla.train.plan.hours import Hours

LONG_CONTEXTS = 0.5  # more than the default, so that even a step of four samples has some


@dataclass
class Priced:
    """What was found for one setting of `kernels`."""

    setting: str
    costs: dict[str, Cost] = field(default_factory=dict)
    traces: dict[str, Trace] = field(default_factory=dict)
    figures: dict[tuple[str, str], str] = field(default_factory=dict)  # by their name and goal

    def add(self, name: str, trace: Trace, in_graph: bool = False) -> Cost:
        self.traces[name] = trace
        self.costs[name] = price(trace, in_graph)
        return self.costs[name]


def training(gpu: FakeGpu, found: Priced) -> None:
    for case in FULL.packs:
        name = cases.pack_name(case)
        cost = found.add(f"Pack {name}", *warm_trace(gpu, cases.pack(case, FULL)))
        # A step casts the weights once, and copies each later pack in beside the one before.
        (two,) = warm_trace(gpu, cases.pack(replace(case, sequences=2 * case.sequences), FULL))
        further = price(two) - cost
        found.costs[f"Further pack {name}"] = further
        shares = f"{cost.overhead:.1%}; {further.overhead:.1%}"
        found.figures[f"Not products or attention, {name}: alone; in a step", "15%"] = shares

    chats = FULL.packs[0]
    shapes = (replace(chats, sequences=count, length=6656 // count) for count in (2, 13, 52))
    launches = [price(*warm_trace(gpu, cases.pack(case, FULL))).launches for case in shapes]
    found.figures["Launches for 2, 13 and 52 samples", "equal"] = ", ".join(map(str, launches))

    gradients, update = warm_trace(gpu, *cases.optimizer_step(FULL))
    muon = found.add("Muon", update).seconds
    found.figures["Muon, of the release's measured time", "50%"] = f"{1e3 * muon / released.MUON_MS:.1%}"
    found.add("Gradients of a step on chats", gradients)
    share = FULL.chat_step.our_operations / (price(gradients).seconds + muon) / H100_RATES.flops
    found.figures["Optimizer step on chats, of the matmul rate", "65%"] = f"{share:.1%}"
    peak = max(gradients.peak_bytes, update.peak_bytes)
    found.figures["Its peak memory", ""] = f"{peak / 1e9:.1f} GB"


def blocks(gpu: FakeGpu, found: Priced) -> None:
    """Price the step of `training` for block heads of the published size."""
    for sizes in cases.block_steps(FULL):
        kind = sizes.chat_step.config.kind
        gradients, update = warm_trace(gpu, *cases.optimizer_step(sizes))
        cost = found.add(f"Gradients of a step, {kind}", gradients)
        muon = found.add(f"Muon, {kind}", update)
        found.figures[f"Not products or attention in a step, {kind}", "15%"] = f"{cost.overhead:.1%}"
        found.figures[f"Seconds of an optimizer step, {kind}", ""] = f"{cost.seconds + muon.seconds:.2f}"
        peak = max(gradients.peak_bytes, update.peak_bytes)
        found.figures[f"Its peak memory, {kind}", ""] = f"{peak / 1e9:.1f} GB"


def long_contexts(gpu: FakeGpu, found: Priced) -> None:
    """Price what `train.long_contexts` adds to an optimizer step, on chats and on samples of 32k tokens."""
    long_samples = replace(FULL.packs[-1], sequences=4)
    dspark = next(cases.block_steps(FULL)).chat_step
    for case in (FULL.chat_step, long_samples, dspark):
        name = f"{case.config.kind}, {cases.pack_name(case)}"
        seconds = []
        for share in (0, LONG_CONTEXTS):
            sizes = replace(FULL, chat_step=replace(case, long_contexts=share))
            gradients, update = warm_trace(gpu, *cases.optimizer_step(sizes))
            cost = found.add(f"Gradients, {name}, {share:.0%} long", gradients)
            seconds.append(cost.seconds + price(update).seconds)
        found.figures[f"Time that long contexts add, {name}", "10%"] = f"{seconds[1] / seconds[0] - 1:.1%}"


def capture(gpu: FakeGpu, found: Priced) -> None:
    """Price capture in the streaming window that `plan` gives the recipe kimi-k2.5 on one 80 GB GPU."""
    plan = planned.billion_tokens(found.setting)
    window = plan.stream_tokens - plan.stream_tokens % FULL.batch_tokens
    trace = gpu.trace_layer(cases.streamed_layers(FULL, 1, window))
    seconds = found.add("Streamed layer of Kimi-K2.5", trace).seconds
    found.figures["Streaming window, tokens", "2.5M"] = f"{window / 1e6:.2f}M"
    per_hour = 3600 * window / 1e9
    hours = FULL.streamed.layers * seconds / per_hour, plan.size.all_layer_bytes / 3e9 / per_hour
    found.figures["A billion tokens, hours: 61 such layers; a 3 GB/s disk", "35"] = "{:.1f}; {:.1f}".format(
        *hours
    )
    found.figures["The same by `plan`, with the host and the disk", "35"] = f"{Hours(plan).capture.total:.1f}"
    found.figures["With two passes of training", "47"] = (
        f"{Hours(plan).capture.total + Hours(plan).training.total:.1f}"
    )


def decoding(gpu: FakeGpu, found: Priced) -> None:
    passes = Trace()  # of the head and of the target, without the rest of a round
    traces = warm_trace(gpu, *cases.decoding_rounds(FULL, lambda _: gpu.copying_into(passes)))
    passes.launches.clear()  # those of the warm-up
    step = found.add("V2-Lite: decoding step", next(traces), in_graph=True)
    chain = found.add("V2-Lite: round of a chain of 3", next(traces), in_graph=True)
    found.figures["V2-Lite: launches in a decoding step", "450"] = str(step.launches)
    found.figures["Plain decoding, tokens/s", "350 on an H200"] = f"{1 / step.seconds:.0f}"
    found.figures["Speedup at an acceptance length of 3", ""] = f"{3 * step.seconds / chain.seconds:.2f}x"
    share = price(passes, in_graph=True).seconds / chain.seconds
    found.figures["Of the speedup that drafting and verifying alone would give", "90%"] = f"{share:.1%}"


PARTS: dict[str, Callable[[FakeGpu, Priced], None]] = {
    part.__name__: part for part in (training, blocks, long_contexts, capture, decoding)
}


_COST_TABLE_WIDTH = 140  # in a log's 80 columns, the cases' names would be cut


def cost_table(setting: str, costs: dict[str, Cost]) -> Table:
    columns = ("All", "Products", "Attention", "Copies", "Other", "Gaps", "Share", "Launches", "Side", "Host")
    table = Table(f"kernels={setting}: modelled ms", *columns, box=None, pad_edge=False)
    for name, cost in costs.items():
        parts = (cost.seconds, cost.products, cost.attention, cost.copies, cost.other, cost.gaps)
        cells = [*map(_ms, parts), f"{cost.overhead:.1%}", f"{cost.launches:,}"]
        table.add_row(name, *cells, _ms(cost.side_copies), _ms(cost.host))
    return table


def details_table(name: str, trace: Trace) -> Table:
    table = Table(name, "Launches", "Modelled ms", box=None)
    for operation, launches, seconds in by_operation(trace)[:30]:
        table.add_row(operation, f"{launches:,}", f"{1e3 * seconds:.2f}")
    return table


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:z,.{2 if seconds < 0.01 else 1 if seconds < 1 else 0}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--kernels", choices=["torch", "triton"], help="default: both")
    parser.add_argument("--details", action="store_true", help="also each case's dearest operations")
    parser.add_argument("--released", action="store_true", help="check the model against measurements")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if args.released:
        return released.check()
    say("This is a model: nothing here ran on a GPU. `make gpu-check` measures the same cases.")
    results = {
        setting: Priced(setting) for setting in ([args.kernels] if args.kernels else ["torch", "triton"])
    }
    for setting, found in results.items():
        for part in args.parts or PARTS:
            with modelled_gpu(Untried(setting)) as gpu:
                PARTS[part](gpu, found)
        for name, trace in found.traces.items() if args.details else ():
            show(details_table(name, trace))
        Console(width=_COST_TABLE_WIDTH).print(cost_table(setting, found.costs))
    say(
        "Copies: what the GPU waits for. Gaps: the fitted cost of launches, and waiting for the host. Share: "
        "of everything but products and attention. Side: copies on other streams. Host: Python's own time."
    )
    table = Table("Modelled", "Goal", *(f"kernels={setting}" for setting in results))
    for key in found.figures:
        table.add_row(*key, *(each.figures[key] for each in results.values()))
    if found.figures:
        show(table)


if __name__ == "__main__":
    main()
