"""What `--tune` concludes from a head's load curve: when to turn the head off, and the engines' commands."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.engines.commands import PARALLELISM, ServeOptions, serve_commands
from eagle3_mla.serving_eval.engines.drafting_flags import ADAPTIVE_NEEDS, DraftingOptions
from eagle3_mla.serving_eval.engines.findings import SGLANG, TENSORRT, VLLM, Effect, verdict
from eagle3_mla.serving_eval.engines.rules import inspect_head
from eagle3_mla.serving_eval.report.results import HeadResult, LoadPoint
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_Commands = Callable[[TreeShape, DraftingOptions], dict[str, str]]  # by engine
_Offer = tuple[str, str, str]  # an engine, what it is to draft, and its command


def recommend(
    result: HeadResult, target: ModelWeights, sample_drafts: bool, data_parallel: bool = False
) -> None:
    """Fill in the `advice` and the `commands` of a head whose load curve has its trials."""
    curve = result.load_curve
    result.advice.append(_when_it_pays(result))
    if mixed := [point.batch_size for point in curve if point.lost_in_tuning and (point.speedup or 0) > 1]:
        result.advice[0] += f" At {_sizes(mixed)} it was faster here, but not on the tuning questions."
    if not any(point.pays for point in curve):
        return
    found = inspect_head(result.name, target)
    largest = max(point.batch_size for point in curve)
    launch = replace(
        ServeOptions.of(target, found.config), largest_batch=largest, data_parallel=data_parallel
    )

    def commands(shape: TreeShape, drafting: DraftingOptions) -> dict[str, str]:
        options = replace(
            launch, drafting=replace(drafting, sampled=sample_drafts, adaptive=bool(shape.verified))
        )
        return serve_commands(
            target.files.source, result.name, shape.depth, shape.topk, shape.tokens, options
        )

    one_depth = data_parallel or method_of(found.config).depth is not None  # the engines fix a block's length
    fixed = [point for point in curve if point.pays and point.shape and (one_depth or point.shape.topk > 1)]
    offers = list(_fixed_shapes(fixed, commands, launch.takes_trees))
    offers += [] if one_depth else _scheduled_chains(curve, commands)
    for engine in commands(TreeShape.of(), DraftingOptions()):
        effect = verdict(found.findings, engine)
        own = [offer for offer in offers if offer[0] == engine]
        if effect >= Effect.MISREADS:
            result.advice.append(f"{engine} gets no command: it {effect}. `eagle3-mla check` says why.")
            continue
        if not own:
            result.advice.append(f"{engine} gets no command: its flags cannot draft only what pays.")
        caveat = ", not known to work" if effect else ""
        for _, drafts, command in own:
            result.commands[f"{engine} ({drafts}{caveat})"] = command
    if result.commands:
        result.advice.append(PARALLELISM)
    if result.commands and data_parallel:
        result.advice.append(
            "Under data parallelism the engines keep one depth: take that for your usual load."
        )


def _when_it_pays(result: HeadResult) -> str:
    sizes = [point.batch_size for point in result.load_curve]
    losing = [point.batch_size for point in result.load_curve if not point.pays]
    limit = result.turn_off_above
    if losing == sizes:
        return f"Do not speculate: the head does not pay at {_sizes(sizes)}."
    if not losing:
        return f"The head pays at {_sizes(sizes)}. Try larger ones to find where it stops."
    if limit is not None and losing[0] > limit:
        return f"Turn the head off above batch size {limit}: it does not pay at {_sizes(losing)}."
    return f"Turn the head off at {_sizes(losing)}. It pays at the others that were tried."


def _sizes(sizes: Sequence[int]) -> str:
    return f"batch size{'s' if len(sizes) > 1 else ''} {', '.join(map(str, sizes))}"


def _fixed_shapes(points: Sequence[LoadPoint], commands: _Commands, takes_trees: bool) -> Iterator[_Offer]:
    """Yield the offers for a server that drafts one shape at every load, as it must with a tree."""
    for engine in commands(TreeShape.of(), DraftingOptions()):
        sizes: dict[TreeShape, list[int]] = {}
        for point in points:
            for shape in _shapes_in(engine, point, takes_trees):
                sizes.setdefault(shape, []).append(point.batch_size)
        for shape, own in sizes.items():
            drafts = f"{shape}, {ADAPTIVE_NEEDS}" if shape.verified else str(shape)
            yield (
                engine,
                f"{drafts}, for a server that stays at {_sizes(own)}",
                commands(shape, DraftingOptions())[engine],
            )


def _shapes_in(engine: str, point: LoadPoint, takes_trees: bool) -> Iterator[TreeShape]:
    """Yield the shapes that this engine can draft at this load.

    Only SGLang drafts trees. Only vLLM verifies fewer drafts by a flag alone, and not on every GPU.
    """
    assert point.shape
    if point.shape.verified:
        if depth := _best_chain(point):
            yield TreeShape.of(depth)
        if engine == VLLM:
            yield point.shape
    elif point.shape.topk == 1 or (engine == SGLANG and takes_trees):
        yield point.shape


def _scheduled_chains(curve: Sequence[LoadPoint], commands: _Commands) -> Iterator[_Offer]:
    depths = [_best_chain(point) for point in curve]
    if not (used := [depth for depth in depths if depth]):
        return
    drafting = DraftingOptions(
        tuple((point.batch_size, depth) for point, depth in zip(curve, depths, strict=True))
    )
    deepest = TreeShape.of(max(used))
    for engine, command in commands(deepest, drafting).items():
        if engine != TENSORRT:
            yield engine, "chains by batch size" if drafting.ranges else str(deepest), command
        elif depths[: len(used)] == used:  # it gets one depth, up to one batch size
            shallowest = TreeShape.of(min(used))
            yield engine, str(shallowest), commands(shallowest, drafting)[engine]


def _best_chain(point: LoadPoint) -> int:
    """Return the best chain's depth, or 0 if no chain is known to be faster at this batch size."""
    chain = next((trial for trial in point.trials if trial.shape.is_plain_chain), None)
    if not (point.pays and chain):
        return 0
    return chain.shape.depth if chain.shape == point.shape or (chain.measured_speedup or 0) > 1 else 0
