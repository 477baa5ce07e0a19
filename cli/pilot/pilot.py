"""A pilot from its recipe to its result, for the command and the Python interface alike."""

import math

import numpy as np

from eagle3_mla.atomic import atomic_file
from eagle3_mla.cli.pilot.measuring import Measurement
from eagle3_mla.cli.pilot.pricing import Pricing, PricingOptions
from eagle3_mla.cli.pilot.training import TrainedParts, trained_parts
from eagle3_mla.cli.pipeline.run_defaults import with_run_defaults
from eagle3_mla.cli.status.run_status import pilot_result_file
from eagle3_mla.console import human_bytes, say, timestamps
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import write_json
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.forecast.curve import Curves
from eagle3_mla.serving_eval.forecast.output import print_pilot
from eagle3_mla.serving_eval.forecast.payback import Payback
from eagle3_mla.serving_eval.forecast.plot import pilot_plot
from eagle3_mla.serving_eval.forecast.result import Interval, MeasuredPart, PilotResult, Prediction
from eagle3_mla.train.checkpoints.store import Checkpoints

_TIMES = (1, 2, 4, 10)
_DOUBLINGS = 6  # how far beyond the largest part the best size is looked for
_FEW_STEPS = 8
_SAME_SIZE = 0.03  # a row this near to the recipe's own data is left out


def pilot(
    recipe: Recipe,
    *,
    share: float | None = None,
    hardware: str | None = None,
    price: float | None = None,
    serve_on: str | None = None,
    batch_size: int = 16,
    serving_hours: float = 720,
    overwrite: bool = False,
) -> PilotResult | None:
    """Train on parts of the recipe's data, and predict what more would buy.

    The arguments are the options of `eagle3-mla pilot`. Of several ranks, only the first gets the result.
    """
    if share is not None and not 0 < share <= 1:
        raise UserError(f"--share is {share:g}, and must be above 0 and at most 1. An eighth is 0.125.")
    for option, value in (
        ("--price", price),
        ("--batch-size", batch_size),
        ("--serving-hours", serving_hours),
    ):
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{option} is {value:g}, and must be above 0.")
    recipe = with_run_defaults(recipe)
    options = PricingOptions.checked(recipe, hardware, price, serve_on, batch_size, serving_hours)
    with (
        use_kernels(recipe.kernels, recipe.pilot_dir / "kernels"),
        trained_parts(recipe, share, overwrite) as trained,
    ):
        if trained is None:
            return None
        measured = Measurement(trained)
        curves = Curves.fit(
            [0] * bool(measured.start) + trained.parts.labels, measured.lengths, measured.depth
        )
        result = _result(recipe, trained, measured, curves, options)
        plot = recipe.pilot_dir / "curve.png"
        with atomic_file(plot) as scratch:
            scratch.write_bytes(pilot_plot(result, curves))
        write_json(pilot_result_file(recipe), result.as_json())
    with timestamps(False):
        print_pilot(result)
        say(f"The plot is {plot}. The recipe's run will reuse what the pilot has answered and captured.")
    return result


def _result(
    recipe: Recipe, trained: TrainedParts, measured: Measurement, curves: Curves, options: PricingOptions
) -> PilotResult:
    pricing = Pricing(recipe, trained, measured.depth, options)
    payback = Payback(pricing.speedups, curves.lowest, options.deployment.count or 1)
    largest = trained.parts.labels[-1]
    whole = trained.parts.pool.whole_labels
    others = (times * largest for times in _TIMES)
    sizes = sorted([whole, *(size for size in others if abs(size / whole - 1) > _SAME_SIZE)])
    predictions = []
    for size, cost in zip(sizes, pricing.costs(sizes), strict=True):
        lengths = curves.at([size])
        length = Interval.of(lengths)
        gpu_hours = cost.gpu_hours or 0
        predictions.append(
            Prediction(
                times=size / largest,
                is_whole=size == whole,
                supervised_tokens=size,
                acceptance_length=length,
                gain=Interval.of(lengths - curves.lowest) if measured.start else None,
                speedup=pricing.speedup_range(length),
                hours=cost.hours,
                gpu_hours=gpu_hours,
                cost=cost.cost,
                repaid_after_hours=payback.hours_to_repay(lengths, gpu_hours),
            )
        )
    doublings = [largest * 2**power for power in range(_DOUBLINGS + 1)]
    costs = [cost.gpu_hours or 0 for cost in pricing.costs(doublings)]
    best = payback.best_sizes(doublings, curves.at(doublings), costs, options.serving_hours)

    intervals = list(map(Interval.of, measured.lengths.resampled.T, measured.lengths.measured))
    start = intervals.pop(0) if measured.start else None
    parts = []
    for labels, run, length in zip(trained.parts.labels, trained.runs, intervals, strict=True):
        checkpoints = Checkpoints(run.checkpoints_dir)
        state = checkpoints.progress(checkpoints.all()[-1])
        parts.append(MeasuredPart(labels, state.total_steps, state.train_seconds, length))
    return PilotResult(
        depth=measured.depth,
        temperature=measured.temperature,
        held_out_conversations=measured.conversations,
        start=start,
        start_speedup=pricing.speedup_range(start) if start else None,
        parts=parts,
        predictions=predictions,
        best_supervised_tokens=Interval.of(best),
        furthest_supervised_tokens=doublings[-1],
        hardware=options.hardware or "this machine's GPU",
        serve_on=str(options.deployment),
        batch_size=options.batch_size,
        serving_hours=options.serving_hours,
        notes=[*measured.notes, *pricing.notes, *_notes(recipe, trained, parts)],
    )


def _notes(recipe: Recipe, trained: TrainedParts, parts: list[MeasuredPart]) -> list[str]:
    notes = []
    if parts[0].steps < _FEW_STEPS:
        notes.append(
            f"The parts trained for only {', '.join(str(part.steps) for part in parts)} steps. A long run "
            "may end well above the interval, so use a larger --share before you decide against training."
        )
    if (times := trained.parts.pool.whole_labels / parts[-1].supervised_tokens) > _TIMES[-1]:
        notes.append(f"The recipe has {times:,.0f} times the pilot's data. So far out, the curve is a guess.")
    if recipe.capture.mode != "stored":
        size = human_bytes(np.sum([shard.size for shard in trained.store.shards]))
        notes.append(f"{recipe.features_dir} keeps {size} of features, beside what the run's windows take.")
    return notes
