"""What a head would buy on a server, before there is one: the speedup by load and by acceptance length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.serving_eval.estimate.load_curve import EstimatedServer
from eagle3_mla.serving_eval.estimate.published_errors import describe_errors
from eagle3_mla.serving_eval.estimate.published_heads import PublishedHead
from eagle3_mla.serving_eval.report.ranges import Range
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_LENGTHS = 4  # the columns of the table


@dataclass(frozen=True)
class LengthSpeedup:
    acceptance_length: float
    speedup: Range  # of the whole server, prefill included
    decoding_speedup: Range  # without prefill, as `eval-accept` counts it


@dataclass(frozen=True)
class LoadSpeedups:
    batch_size: int
    drafts: int
    context: float
    cache_fits: bool
    prefill_share: float  # of the server's time without a head
    break_even_length: Range
    by_length: list[LengthSpeedup]


def speedups_by_load(
    server: EstimatedServer, head: HeadConfig, batch_sizes: Sequence[int]
) -> list[LoadSpeedups]:
    """Return the speedups of a block head's whole block, or else of the default chain."""
    shape = TreeShape.of(method_of(head).depth or TreeShape.of().depth)
    spacing = math.ceil(shape.depth / 2) / _LENGTHS if shape.depth > 1 else 0.25
    first = 2 if shape.depth > 2 else 1 + spacing
    lengths = [first + spacing * column for column in range(_LENGTHS)]
    return [
        LoadSpeedups(
            size,
            shape.depth,
            server.cost.context,
            server.cache_fits(size),
            server.prefill_share(size),
            server.break_even_length(head, shape, size),
            [
                LengthSpeedup(
                    length,
                    server.speedup(head, shape, length, size),
                    server.decoding_speedup(head, shape, length, size),
                )
                for length in lengths
            ],
        )
        for size in batch_sizes
    ]


def describe_speedups(server: EstimatedServer, loads: Sequence[LoadSpeedups]) -> Iterator[str]:
    requests = server.requests
    yield f"Modelled speedup on {server.deployment}, with a chain of {loads[0].drafts}, prefill included."
    yield (
        f"A request adds {requests.prompt:,.0f} tokens to what the prefix cache holds, and gets a reply of "
        f"{requests.reply:,.0f} at a context of {server.cost.context:,.0f}."
    )
    lengths = [f"At length {each.acceptance_length:g}" for each in loads[0].by_length]
    rows = [["Requests", "Prefill", "Break-even length", *lengths]]
    for load in loads:
        speedups = [each.speedup.as_speedup() for each in load.by_length]
        rows.append(
            [str(load.batch_size), f"{load.prefill_share:.0%}", str(load.break_even_length), *speedups]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield "Prefill is its share of the server's time without a head. No head shortens it."
    yield describe_errors(max(load.batch_size for load in loads))
    yield from server.cache_notes([load.batch_size for load in loads])


def describe_published(heads: Sequence[PublishedHead]) -> Iterator[str]:
    if not heads:
        yield "We know of no published acceptance length for this target."
        return
    yield "Published acceptance lengths, on other people's prompts:"
    for each in heads:
        lengths = ", ".join(f"{length:.2f} ({task})" for task, length in each.lengths.items())
        yield f"  {each.target} with {each.head}, chain of {each.drafts}: {lengths}"
        yield f"    from {each.source}"
