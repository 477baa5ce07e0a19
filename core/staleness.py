"""Whether what a stage stored earlier is what a recipe asks for now."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from eagle3_mla.errors import UserError

Digests = Mapping[str, str]


@dataclass(frozen=True)
class Identity:
    """What a stage's output is made from. Checkpoints store these fields under these names.

    A part that is None is not compared: the stage does not depend on it, or it is not known yet.
    """

    settings: Mapping[str, Any]  # flat, under the names that a message shows
    tokens: Digests | None = None  # of each split of the token store
    target_config: str | None = None
    target_weights: Digests | None = None  # of each weight file that is on this machine

    def changes_since(self, stored: "Identity") -> list[str]:
        """Return one phrase for each difference. Without any, the stored output can be used."""
        before = stored.settings
        now = json.loads(json.dumps(self.settings))  # tuples are stored as lists
        changes = [
            f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
            for key in sorted({*before, *now})
            if before.get(key) != now.get(key)
        ]
        if self.tokens is not None and self.tokens != stored.tokens:
            changes.append("the tokens differ (data, seed, tokenizer or chat template)")
        if self.target_config is not None and self.target_config != stored.target_config:
            changes.append("the config of the target differs")
        elif self.target_weights is not None and _weights_differ(
            self.target_weights, stored.target_weights or {}
        ):
            changes.append("the weights of the target differ")
        return changes


def _weights_differ(now: Digests, stored: Digests) -> bool:
    """Compare the files that are on both sides, since a machine that only trains has few of them.

    A digest is a list of hashes joined by hyphens, and a stored one may have only the first of them.
    """
    common = now.keys() & stored.keys()
    return not common or any(not f"{now[file]}-".startswith(f"{stored[file]}-") for file in common)


@dataclass(frozen=True)
class Status:
    """What a stage finds of its output. Asking a stage for its status writes nothing."""

    is_current: bool = False  # the output is the recipe's, and nothing of it is replaced
    conflict: str | None = None  # why costly output cannot be used; only `--overwrite` may replace it


CURRENT = Status(is_current=True)
PENDING = Status()  # the stage has work to do, and loses nothing by it


def refuse_conflicts(statuses: Iterable[Status], overwrite: bool) -> None:
    if (conflicts := [status.conflict for status in statuses if status.conflict]) and not overwrite:
        raise UserError("\n".join(conflicts))
