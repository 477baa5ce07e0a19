"""A pilot's result on a terminal."""

from eagle3_mla.console import say, show
from eagle3_mla.serving_eval.forecast.result import PilotResult, Prediction
from eagle3_mla.serving_eval.report.tables import Rows
from eagle3_mla.serving_eval.report.terminal import table


def print_pilot(result: PilotResult) -> None:
    sampling = f"at temperature {result.temperature:g}" if result.temperature else "greedy"
    say(
        f"\nMeasured on {result.held_out_conversations:,} held-out conversations, as a chain of "
        f"{result.depth}, {sampling}. In brackets: the 95% interval."
    )
    show(table(_measured(result)))
    say("Expected from a curve through these, at multiples of the largest part and on all of the data:")
    show(table(_expected(result)))
    if result.start:
        say(
            "The gain compares both heads on the same conversations. So its interval is narrower than the "
            "length's, and it can differ a little from the difference of the two lengths."
        )
    say(
        f"Modelled, for the whole job on {result.hardware}, and serving on {result.serve_on} at batch size "
        f"{result.batch_size}, prefill included:"
    )
    show(table(_costs(result)))
    say(describe_best(result))
    for note in result.notes:
        say(note)
    say(f"Advice: {advise(result)}")


def advise(result: PilotResult) -> str:
    """Say whether to train, and on how much of the recipe's data."""
    whole = result.whole
    best = result.best_supervised_tokens.estimate
    if whole.gain and whole.gain.low <= 0:
        return "Do not fine-tune on this data, because the interval of its gain includes 0."
    if best == 0:
        return "Do not train, because the faster server is not expected to repay the training."
    amount = f"all of the recipe's {count(whole.supervised_tokens)} supervised tokens"
    if best < whole.supervised_tokens:
        amount = f"about {count(best)} of the recipe's {count(whole.supervised_tokens)} supervised tokens"
    if (speedup := whole.speedup) and speedup.low < 1:
        return (
            f"Measure a head on a real server first. The savings above assume a speedup of "
            f"{speedup.estimate:.2f}x at batch size {result.batch_size} (--batch-size), but it may be as low "
            f"as {speedup.low:.2f}x, which is slower than no head. If a head helps there, train on {amount}."
        )
    return f"Train on {amount}."


def describe_best(result: PilotResult) -> str:
    """Say where more data stops paying."""
    best = result.best_supervised_tokens
    horizon = f"Over {result.serving_hours:,g} hours of serving (--serving-hours),"
    if best.estimate == 0:
        doubt = f" The interval allows that {count(best.high)} supervised tokens do." if best.high else ""
        return f"{horizon} no amount of data is expected to repay its training.{doubt}"
    furthest = result.furthest_supervised_tokens
    low = f"as few as {count(best.low)}" if best.low else "nothing"
    if best.estimate == furthest:
        doubt = f" The interval allows that the best is {low}." if best.low < furthest else ""
        return (
            f"{horizon} more data still pays at {count(furthest)} supervised tokens, which is as far as this "
            f"pilot looks.{doubt}"
        )
    high = count(best.high) + (" or more" if best.high == furthest else "")
    return (
        f"{horizon} more data stops paying at about {count(best.estimate)} supervised tokens "
        f"({count(best.low)} to {high}): a further doubling costs more GPU-hours than it saves."
    )


def count(tokens: float) -> str:
    """Return a number of tokens with three digits, as in 1.25M."""
    rounded = float(f"{tokens:.3g}")
    unit, size = next(((unit, size) for unit, size in _UNITS if rounded >= size), ("", 1))
    return f"{rounded / size:g}{unit}"


_UNITS = (("B", 1e9), ("M", 1e6), ("k", 1e3))


def _measured(result: PilotResult) -> Rows:
    rows = [["The starting head", "", f"{result.start:.2f}"]] if result.start else []
    rows += [
        [count(part.supervised_tokens), f"{part.steps:,}", f"{part.acceptance_length:.2f}"]
        for part in result.parts
    ]
    return Rows(["Supervised tokens", "Steps", "Acceptance length"], [rows])


def _expected(result: PilotResult) -> Rows:
    def cells(each: Prediction) -> dict[str, str | None]:
        return {
            "Data": _name(each),
            "Supervised tokens": count(each.supervised_tokens),
            "Acceptance length": f"{each.acceptance_length:.2f}",
            "Over the starting head": f"{each.gain:+.2f}" if each.gain else None,
        }

    return _rows(list(map(cells, result.predictions)))


def _costs(result: PilotResult) -> Rows:
    def cells(each: Prediction) -> dict[str, str | None]:
        repaid = each.repaid_after_hours
        return {
            "Data": _name(each),
            "Speedup": each.speedup.as_speedup() if each.speedup else None,
            "Hours": _figure(each.hours),
            "GPU-hours": _figure(each.gpu_hours),
            "Cost": None if each.cost is None else f"{each.cost:,.2f}",
            "Repaid after": "never" if repaid is None else f"{_figure(repaid)} h",
        }

    found = _rows(list(map(cells, result.predictions)))
    if result.start_speedup:
        start = ["0x (start)", result.start_speedup.as_speedup()]
        found.sections.insert(0, [start + [""] * (len(found.header) - len(start))])
    return found


def _rows(rows: list[dict[str, str | None]]) -> Rows:
    """Return a table of the columns that have values."""
    header = [title for title, cell in rows[0].items() if cell is not None]
    return Rows(header, [[[str(row[title]) for title in header] for row in rows]])


def _name(prediction: Prediction) -> str:
    times = f"{float(f'{prediction.times:.2g}'):,g}x"
    return f"{times} (all)" if prediction.is_whole else times


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value >= 0.01 else "under 0.01"
