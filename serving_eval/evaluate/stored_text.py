"""Choosing the stored samples that heads are evaluated on, with their sources and conversations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eagle3_mla.data.lineage import Lineage
from eagle3_mla.data.prepare.temperature import highest_temperature
from eagle3_mla.data.stores.features import RunFeatures
from eagle3_mla.data.stores.run_samples import open_features, run_of
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import Sample, Split, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.schema import RunFolder


@dataclass(frozen=True)
class StoredText:
    """The samples that some heads are measured on."""

    origin: str  # the folders that were named
    features: dict[str, RunFeatures]  # by head: those with the states that it reads
    split: Split
    indices: Sequence[int]
    sources: Sequence[str]  # of every sample in the split
    all_sources: (
        Sequence[str] | None
    )  # that the run should be judged on, with samples or not; None if unknown
    seen: dict[str, set[int]]  # the held-out samples that each head trained on, where that is known
    doubts: list[str]  # what else the reader should know of these samples
    modes: Mapping[int, str]  # of the samples whose mode is known
    conversations: Sequence[int] | None = None  # of every sample in the split, if its tokens are at hand
    written_at: float = 1.0  # the replies' temperature was at most this

    def conversation(self, index: int) -> int:
        """Return the number of the sample's conversation. Where that is not known, each has its own."""
        return index if self.conversations is None else self.conversations[index]

    def sample(self, index: int) -> Sample:
        return next(iter(self.features.values()))[self.split][index].sample


def stored_text(weights: ModelWeights, heads: Sequence[str], folders: Sequence[Path]) -> StoredText:
    """Return a run's held-out samples, or its training samples if it holds none out.

    Each of `folders` is a store or a run.
    """
    chosen = _features_of(heads, folders, weights)
    store = chosen[0].store
    selection = chosen[0].selection
    whose = selection.run or store.folder
    split: Split = "held_out" if len(chosen[0]["held_out"]) else "train"
    keys = chosen[0][split].keys
    seen = {}
    doubts = []
    known = (*store.current_selections(), *store.selections.all())
    shared = any(each.digests != selection.digests for each in known)
    if shared:
        doubts.append(f"The store holds other runs' samples too. These are the held-out samples of {whose}.")
    index = weights.config.index
    for pattern in sorted({str(each.settings.index_pattern) for each in chosen}):
        if index and pattern != index.pattern:
            doubts.append(f"The features were captured with the IndexCache {pattern}, not {index.pattern}.")
    for head in heads if split == "held_out" else ():
        if (trained := Lineage(head).trained_on(store, keys)) is not None:
            seen[head] = set(np.flatnonzero(trained).tolist())
        elif shared or run_of(head):
            doubts.append(f"What {head} trained on is not known here. It may have seen these samples.")
    found = _held_out_sources(selection, len(keys)) if split == "held_out" else None
    if split == "held_out" and not found:
        doubts.append(f"The tokens of {whose} are not at hand, so its data sources are not told apart.")
    sources, all_sources = found or ([split] * len(keys), None)
    by_head = dict(zip(heads, chosen, strict=True))
    origin = " and ".join(map(str, folders))
    tokens = _tokens_of(selection)
    modes = {index: mode for index, mode in enumerate(tokens.names(split, "modes") if tokens else ()) if mode}
    numbers = tokens[split].conversations.tolist() if tokens else None
    indices = range(len(keys))
    written_at = highest_temperature(tokens, _recipe_of(selection))
    return StoredText(
        origin, by_head, split, indices, sources, all_sources, seen, doubts, modes, numbers, written_at
    )


def _held_out_sources(selection: Selection, count: int) -> tuple[list[str], list[str]] | None:
    """Return the data source of each held-out sample, and all those that the run should be judged on.

    Only the run's tokens tell several sources apart. Returns None if they are needed and not at hand.
    """
    if selection.run is None:
        return None
    data = _recipe_of(selection).get("data", {})
    paths, replays, eval_paths = (_count(data.get(key)) for key in ("path", "replay", "eval_path"))
    only_one = ["held_out"] * count, ["held_out"]
    if tokens := _tokens_of(selection):
        names = tokens.source_names
        held_out = [names[number] for number in tokens["held_out"].sources]
        # An evaluation set stands in for the sources of data.path.
        judged = names[paths : paths + replays] if eval_paths else names
        trained = {names[number] for number in np.unique(tokens["train"].sources)}
        return only_one if len(names) == 1 else (held_out, sorted({*held_out, *trained.intersection(judged)}))
    self_prompts = bool(data.get("regenerate", {}).get("self_prompts"))
    return only_one if replays + (eval_paths or paths + self_prompts) == 1 else None


def _recipe_of(selection: Selection) -> Mapping[str, Any]:
    """Return the recorded recipe of the selection's run. It is empty if there is no record."""
    origin = find_origin(str(selection.run)) if selection.run else None
    return (origin.recipe or {}) if origin else {}


def _tokens_of(selection: Selection) -> TokenStore | None:
    """Return the token store of the selection's run, if it still holds these samples."""
    with suppress(UserError):
        if selection.run and (tokens := TokenStore(RunFolder(selection.run).tokens_dir)):
            return tokens if tokens.digests == selection.digests else None
    return None


def _count(sources: Any) -> int:
    """Count the sources that one key of a recorded recipe lists."""
    return len(sources) if isinstance(sources, list) else int(sources is not None)


def _features_of(heads: Sequence[str], folders: Sequence[Path], weights: ModelWeights) -> list[RunFeatures]:
    """Return for each head the smallest features that hold its layers. All must be of the same samples."""
    opened = [open_features(folder, heads) for folder in folders]
    chosen = []
    for name in heads:
        head = read_head_config(name, weights)
        wanted = list(head.aux_layers)
        holding = [each for each in opened if {*wanted} <= {*each.settings.aux_layers}]
        if holding and not (
            holding := [s for s in holding if head.aux_state in (None, s.settings.aux_state)]
        ):
            raise UserError(
                f"The head {name} was trained with target.aux_state={head.aux_state}, and the features were "
                "captured with the other definition."
            )
        match = min(holding, key=lambda each: len(each.settings.aux_layers), default=None)
        if match is None:
            held = " and ".join(
                f"in {each.store.folder} hold {list(each.settings.aux_layers)}" for each in opened
            )
            raise UserError(
                f"The head {name} reads the layers {wanted}, but the features {held}. Add the --features "
                "of a run with such a head, or with these layers in its capture.aux_layers."
            )
        chosen.append(match)
    for features in opened:
        store = features.store
        store.check_target(weights)
        if features not in chosen:
            raise UserError(f"No head needs the features in {store.folder}. Leave them out.")
        if features.selection.digests != opened[0].selection.digests:
            raise UserError(
                f"{opened[0].store.folder} and {store.folder} hold different text, on which heads cannot be "
                "compared. Capture both with the same data settings and seed."
            )
    return chosen
