"""The temperature at which a run's head is judged, and the one at which its replies were written."""

import statistics
from collections import Counter
from collections.abc import Mapping
from typing import Any

from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe import Recipe

UNNAMED_TEMPERATURE = "(none named)"
_HOTTER_SHARE = 0.1  # of a source's rows may lie above `highest_temperature`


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


def highest_temperature(tokens: TokenStore | None, recipe: Mapping[str, Any]) -> float:
    """Return a temperature that at most a tenth of any source's replies were written above.

    A request that names none counts as 1, or as a higher temperature that the recipe gives. So does a
    regenerated answer, for which the logs may not speak.
    """
    regenerate = recipe.get("data", {}).get("regenerate", {})
    given = regenerate.get("temperature"), recipe.get("serving", {}).get("temperature")
    unknown = max([1.0, *filter(None, given)])
    counts = tokens.details.get("tally", {}) if tokens else {}
    rows: Counter[float] = Counter()
    for name, count in counts.get("temperatures", {}).items():
        rows[unknown if name == UNNAMED_TEMPERATURE else float(name)] += count
    if not rows:
        return unknown
    smallest_source = min(filter(None, (sum(sides.values()) for sides in counts["sources"].values())))
    logged = sorted(rows.elements(), reverse=True)[int(_HOTTER_SHARE * smallest_source)]
    return logged if regenerate.get("backend") == "none" else max(logged, unknown)
