"""From a trace to seconds, at an H100's rates."""

from collections import Counter
from dataclasses import astuple, dataclass

from benchmarks.cost.trace import Launch, Trace
from eagle3_mla.model.cost.rates import H100_RATES, ISSUE_SECONDS, PAGEABLE_COPY_SPEED, PINNED_COPY_SPEED

_PARTS = {"product": "products", "attention": "attention", "other": "other"}  # the rest are copies
_SPEEDS = {"pinned copy": PINNED_COPY_SPEED, "pageable copy": PAGEABLE_COPY_SPEED}


@dataclass(frozen=True)
class Cost:
    """The cost of a trace. The first five fields are seconds, and add up to the whole."""

    products: float = 0.0
    attention: float = 0.0
    copies: float = 0.0  # between the host and the GPU, as far as the GPU waits for them
    other: float = 0.0
    gaps: float = 0.0  # the fitted cost of each launch, and waiting for the host
    side_copies: float = 0.0  # seconds of all copies on other streams, hidden or not
    host: float = 0.0  # seconds in which the host is busy
    launches: int = 0

    @property
    def seconds(self) -> float:
        return self.products + self.attention + self.copies + self.other + self.gaps

    @property
    def overhead(self) -> float:
        """The share of everything but products and attention."""
        return 1 - (self.products + self.attention) / self.seconds

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


def launch_seconds(launch: Launch) -> float:
    """Return the time of a launch's arithmetic or of its bytes, whichever is longer."""
    rate = H100_RATES.flops
    if launch.kind == "attention":
        rate = (
            H100_RATES.triton_attention_flops
            if launch.name.startswith("Triton")
            else H100_RATES.flash_attention_flops
        )
    computing = launch.flops / (H100_RATES.float32_flops if launch.float32 else rate)
    return max(computing, launch.bytes / _SPEEDS.get(launch.kind, H100_RATES.memory_speed))


def price(trace: Trace, in_graph: bool = False, fitted: bool = True) -> Cost:
    """Play the trace on a clock for the host and one for each stream.

    The copies of other threads are taken to be issued early enough, so they count only if together they
    outlast the rest. Those from pageable memory keep the host from issuing anything else. Without `fitted`,
    launches and the host cost nothing.
    """
    gap = H100_RATES.operation_seconds if fitted else 0
    issuing = ISSUE_SECONDS if fitted and not in_graph else 0
    parts: Counter[str] = Counter()
    clocks = {"host": 0.0, "main": 0.0, "side": 0.0}
    ends = {}
    background = 0.0
    for place, launch in enumerate(trace.launches):
        seconds = launch_seconds(launch)
        if launch.stream != "main" and launch.kind in _SPEEDS:
            parts["side_copies"] += seconds
        if launch.stream == "background":
            background += seconds
            if fitted and launch.kind == "pageable copy":
                parts["host"] += seconds
            continue
        clocks["host"] += issuing
        parts.update(host=issuing, launches=1)
        ready = max(clocks[launch.stream], ends.get(launch.after, 0.0))
        start = max(ready, clocks["host"])
        if launch.stream == "main":
            parts.update(copies=ready - clocks["main"], gaps=start - ready + gap)
            parts[_PARTS.get(launch.kind, "copies")] += seconds
        ends[place] = start + gap + seconds
        clocks[launch.stream] = ends[place]
        if launch.blocks_host:
            clocks["host"] = ends[place]
    parts["copies"] += max(clocks["main"], clocks["side"], background, parts["host"]) - clocks["main"]
    return Cost(**parts)


def by_operation(trace: Trace) -> list[tuple[str, int, float]]:
    """Return each operation's name, launches and seconds, the slowest first."""
    launches = Counter[str]()
    seconds = Counter[str]()
    for launch in trace.launches:
        name = launch.name + ("" if launch.stream == "main" else ", on another stream")
        launches[name] += 1
        seconds[name] += launch_seconds(launch)
    return [(name, launches[name], time) for name, time in seconds.most_common()]
