"""The temperature at which a run's head is judged."""

import statistics
from collections import Counter
from collections.abc import Mapping

from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe import Recipe

UNNAMED_TEMPERATURE = "(none named)"


def serving_temperature(recipe: Recipe) -> float:
    """Return `serving.temperature`, or else that of the logs behind the run's tokens, or else 0."""
    if recipe.serving.temperature is not None:
        return recipe.serving.temperature
    counts = TokenStore(recipe.tokens_dir).details.get("tally", {})
    return logged_temperature(counts.get("temperatures", {})) or 0.0


def logged_temperature(rows: Mapping[str, int]) -> float | None:
    """Return the median of the requests that name a temperature, given the rows at each. None if none does.

    Acceptance falls as the temperature rises, so the median stands for the middle of a mixture. Unlike the
    mean, it is a temperature that some requests have.
    """
    named = Counter({float(name): count for name, count in rows.items() if name != UNNAMED_TEMPERATURE})
    return statistics.median_high(named.elements()) if named else None
