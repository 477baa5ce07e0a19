"""The serving temperature: the recipe's, or that of the logged requests."""

from types import SimpleNamespace

import pytest

from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.prepare.temperature import UNNAMED_TEMPERATURE, highest_temperature, serving_temperature
from tests.fixtures.chats import assistant, recipe_for, user, write_rows
from tests.fixtures.stages import prepare, regenerate


@pytest.fixture
def logs(tmp_path, tiny_target):
    def make(temperatures, **data):
        rows = [
            {
                "request": {"messages": [user(f"Q{number}")], "temperature": temperature},
                "response": {"choices": [{"message": assistant(f"A{number}")}]},
            }
            for number, temperature in enumerate(temperatures)
        ]
        return recipe_for(tmp_path, tiny_target(), path=write_rows(tmp_path / "rows.jsonl", rows), **data)

    return make


@pytest.mark.parametrize(
    ("temperatures", "expected"),
    [
        ([None, None], 0),
        ([0.699999988, "0.7"], 0.7),
        ([0, 0, 0.6, 1, 1], 0.6),  # neither the commonest nor the mean
        ([0, 1], 1),
        ([0, 0, 1], 0),
        ([None, None, None, 0.3], 0.3),
        ([21.5, 30], 0),  # the weather
    ],
)
def test_the_default_is_the_median_of_the_requests_that_name_one(logs, temperatures, expected):
    prepare(recipe := logs(temperatures))
    assert serving_temperature(recipe) == expected


def test_prepare_shows_the_mixture_and_the_recipe_overrules_it(logs, capsys):
    store = prepare(recipe := logs([1, 1, 0.2, None]))
    assert row_counts_of(store).temperatures == {"1": 2, "0.2": 1, "(none named)": 1}
    assert "temperature: 1 2 (50%); 0.2 1 (25%); (none named) 1 (25%)" in capsys.readouterr().out
    assert serving_temperature(recipe.changed({"serving.temperature": 0})) == 0


@pytest.mark.integration
@pytest.mark.parametrize(("logged", "expected"), [(0.9, 0.9), (None, 0)])
def test_regeneration_leaves_it_to_the_requests(logs, logged, expected):
    settings = {"backend": "local", "temperature": 0.3, "max_new_tokens": 4}
    regenerate(recipe := logs([logged] * 3, regenerate=settings))
    prepare(recipe)
    assert serving_temperature(recipe) == expected


@pytest.mark.parametrize(
    ("rows", "sources", "regenerate", "expected"),
    [
        ({}, [100], {}, 1),
        ({"0.3": 95, "1.5": 5}, [100], {}, 0.3),
        ({"0.3": 95, "1.5": 5}, [95, 5], {}, 1.5),  # the hot requests may be a source of their own
        ({"0": 70, UNNAMED_TEMPERATURE: 30}, [100, 0], {}, 1),
        ({"0.3": 100}, [100], {"backend": "local"}, 1),
        ({"0.3": 100}, [100], {"backend": "local", "temperature": 1.2}, 1.2),
    ],
)
def test_the_highest_temperature_covers_most_replies_of_every_source(rows, sources, regenerate, expected):
    counts = {"temperatures": rows, "sources": {n: {"train": size} for n, size in enumerate(sources)}}
    recipe = {"data": {"regenerate": {"backend": "none", **regenerate}}}
    assert highest_temperature(SimpleNamespace(details={"tally": counts}), recipe) == expected
