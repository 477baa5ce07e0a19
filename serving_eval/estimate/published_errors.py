"""How far the cost model is from published measurements. Every estimate takes its range from that."""

import functools
from importlib.resources import files
from typing import Any

import yaml

PUBLISHED_ERRORS = "published_errors.yaml"  # written by benchmarks/speedup_estimate.py


def round_factors(batch_size: int) -> tuple[float, float]:
    """Return the least and the most that a round has cost in plain steps, as multiples of the model's cost.

    They are those of all published cases up to the first listed batch size that is not below this one.
    """
    loads = _stored()["round"]
    load = next((each for each in loads if batch_size <= each["batch_size"]), loads[-1])
    return load["least"], load["most"]


def pass_error() -> float:
    """Return the largest error in the time of a plain step, which also stands for that of a prefill."""
    return float(_stored()["plain step"])


def describe_errors(largest_batch: int) -> str:
    checked = _stored()["round"][-1]["batch_size"]
    text = f"Each range covers the model's errors on {_stored()['cases']} published measurements."
    if largest_batch > checked:
        text += (
            f" None of them has more than {checked} requests at once, so beyond that it may be too narrow."
        )
    return text


@functools.cache
def _stored() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath(PUBLISHED_ERRORS).read_bytes())
