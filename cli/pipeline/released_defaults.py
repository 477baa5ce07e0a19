"""The defaults of a run from a release that did not record them, inferred from what the run stored."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.loading import Defaults, RecipeSource, flatten
from eagle3_mla.recipe.run_record import ORIGIN
from eagle3_mla.recipe.schema import RunFolder

# Those releases withheld or hashed these keys, and a user may have written them into a shipped recipe's file.
_TAKEN_FROM_THE_FILE = (
    "target.model",
    "target.revision",
    "data.path",
    "data.eval_path",
    "data.replay",
    "data.config",
    "data.split",
    "data.columns.",
    "data.speakers",
    "data.chat_template",
    "data.regenerate.model",
    "capture.dir",
    "capture.model",
    "capture.server_dir",
    "draft.init_from",
)


@cache
def _releases() -> dict[str, Any]:
    text = files("eagle3_mla.cli.pipeline").joinpath("released_defaults.yaml").read_text(encoding="utf-8")
    return dict(yaml.safe_load(text))


def released_schema() -> dict[str, Any]:
    """Return the default of each dotted key for a run whose record lacks it."""
    return flatten(_releases()["schema"])


def inferred_defaults(source: RecipeSource, run: RunFolder) -> Defaults:
    """Return the defaults of the release that agrees best with what the run stored.

    A folder that has stored no setting gets this release's.
    """
    current = source.current_defaults
    if not (stored := _stored_settings(run)):
        return current
    stored = {key: value for key, value in stored.items() if key not in source.given}
    candidates = [
        Defaults(released_schema(), flatten(recipes.get(source.shipped_name, {})) or current.shipped)
        for recipes in _releases()["recipes"].values()
    ]
    if not _has_first_formats(run):  # the first of equally good candidates is taken
        candidates.reverse()
    best = min(candidates, key=lambda each: len(_mismatched_keys(each, stored)))
    # A stored value that only today's file explains was written into that file before the run began.
    edited = _mismatched_keys(best, stored) - _mismatched_keys(current, stored)
    edited_in_file = edited | {key for key in current.shipped if key.startswith(_TAKEN_FROM_THE_FILE)}
    return Defaults(
        _with_keys_of(current.schema, edited, best.schema),
        _with_keys_of(current.shipped, edited_in_file, best.shipped),
    )


def _mismatched_keys(defaults: Defaults, stored: Mapping[str, Any]) -> set[str]:
    values = defaults.values
    return {key for key, value in stored.items() if values.get(key) != value}


def _with_keys_of(other: Mapping[str, Any], keys: set[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings`, with `keys` as `other` has them or lacks them."""
    kept = {key: value for key, value in settings.items() if key not in keys}
    return kept | {key: value for key, value in other.items() if key in keys}


def _stored_settings(run: RunFolder) -> dict[str, Any]:
    """Return the settings that the run's stages name in their manifests, by dotted key."""
    answers = _manifest(run.answers_file.parent)
    prepared = answers.get("inputs", {}) | _manifest(run.tokens_dir).get("details", {}).get("inputs", {})
    if "self_prompts" in answers:
        prepared["data.regenerate.self_prompts"] = answers["self_prompts"]
    origin = _manifest(run.path)
    trained = flatten(origin.get("recipe") or {}) if origin.get("format") == ORIGIN.name else {}
    # Tokens may have been prepared again since training began, and then the checkpoints count.
    return dict(prepared | trained if any(run.checkpoints_dir.glob("step-*")) else trained | prepared)


def _has_first_formats(run: RunFolder) -> bool:
    return any(_manifest(folder).get("version") == 1 for folder in (run.tokens_dir, run.answers_file.parent))


def _manifest(folder: Path) -> dict[str, Any]:
    with suppress(UserError, ValueError):  # the stage that wrote it reports damage
        return read_json(folder / "manifest.json")
    return {}
