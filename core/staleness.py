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
        """One phrase for each difference. Without any, the stored output can be used."""
        before, now = stored.settings, json.loads(json.dumps(self.settings))  # tuples are stored as lists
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


def _weights_differ(one: Digests, other: Digests) -> bool:
    """A machine that only trains has few of the weight files, so the ones on both sides are compared."""
    common = one.keys() & other.keys()
    pairs = [(one[file], other[file]) for file in common]
    return not pairs or any(a != b and sampled_part(a) != b and a != sampled_part(b) for a, b in pairs)


def sampled_part(digest: str) -> str:
    """Version 1 of every format knows a weight file by a sample of its bytes. A digest begins with that."""
    return digest.partition("-")[0]


def refuse_conflicts(conflicts: Iterable[str | None], overwrite: bool) -> None:
    """A conflict says why a stage's costly output cannot be used. Only `overwrite` may replace it."""
    if (found := list(filter(None, conflicts))) and not overwrite:
        raise UserError("\n".join(found))
