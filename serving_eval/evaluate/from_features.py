"""An evaluation on captured features. Of the target it reads only the embedding and the output head."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.console import progress
from eagle3_mla.data.batches.offline_acceptance import stored_rounds
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.run_samples import open_features, run_of, trained_on
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import Sample, Split, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.head_files.folder import load_head, read_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.kernel_choice import choose_kernel
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report, question_rounds
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


@dataclass(frozen=True)
class StoredText:
    """The samples that some heads are measured on."""

    origin: str  # the folders that were named
    stores: dict[str, FeatureStore]  # by head: the one with the states that it reads
    split: Split
    indices: Sequence[int]
    sources: Sequence[str]  # of every sample in the split
    seen: dict[str, set[int]]  # the held-out samples that each head trained on, where that is known
    doubts: list[str]  # what else the reader should know of these samples

    def sample(self, index: int) -> Sample:
        return next(iter(self.stores.values()))[self.split][index].sample


def evaluate_features(
    weights: ModelWeights,
    heads: Sequence[str],
    folders: Sequence[Path],
    depth: int,
    limit: int | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Report:
    """A greedy chain of `depth` on the held-out samples that no head trained on."""
    text = stored_text(weights, heads, folders)
    count, seen = len(text.indices), set().union(*text.seen.values())
    if len(seen) == count:
        raise UserError(
            f"The heads trained on all {count:,} samples that {text.origin} holds out, so those would prove "
            "nothing. Give --features the folder of a run that holds out other samples."
        )
    fair = [index for index in text.indices if index not in seen][:limit]
    report = evaluate_text(weights, replace(text, indices=fair), depth, device, dtype)
    left_out = [
        f"{len(samples):,} of {count:,} samples are left out: {head} trained on them."
        for head, samples in text.seen.items()
        if samples
    ]
    report.notes.extend(["No target was run, so there is no speedup.", *left_out, *text.doubts])
    return report


def stored_text(weights: ModelWeights, heads: Sequence[str], folders: Sequence[Path]) -> StoredText:
    """A run's held-out samples, or its others if it has none. Each of `folders` is a store or a run."""
    stores, selection = _stores_of(heads, folders, weights)
    store, whose = stores[0], selection.run or stores[0].folder
    split: Split = "held_out" if len(store["held_out"]) else "train"
    keys, seen, doubts = store[split].keys, {}, []
    known = (*store.current_selections(), *store.selections.all())
    shared = any(each.digests != selection.digests for each in known)
    if shared:
        doubts.append(f"The store holds other selections too. These are the held-out samples of {whose}.")
    for head in heads if split == "held_out" else ():
        if (trained := trained_on(store, head, keys)) is not None:
            seen[head] = set(np.flatnonzero(trained).tolist())
        elif shared or run_of(head):
            doubts.append(f"What {head} trained on is not known here. It may have seen these samples.")
    sources = _held_out_sources(selection) if split == "held_out" else None
    by_head, origin = dict(zip(heads, stores, strict=True)), " and ".join(map(str, folders))
    return StoredText(origin, by_head, split, range(len(keys)), sources or [split] * len(keys), seen, doubts)


def evaluate_text(
    weights: ModelWeights, text: StoredText, depth: int, device: torch.device, dtype: torch.dtype
) -> Report:
    results, labels, greedy = [], 0, 0
    with progress("Evaluation", len(text.stores) * len(text.indices), "samples") as bar:
        for name, store in text.stores.items():
            head = load_head(name, weights, experts_dtype=dtype).to(device)
            teacher = Teacher(weights.shared_tensors().lm_head, head.vocabulary, dtype).to(device)
            unroll = Unroll(head, choose_kernel("auto", head.config.attention, device, dtype))
            result, labels, greedy, outside = HeadResult(name, TreeShape.of(depth)), 0, 0, 0
            for found in stored_rounds(unroll, teacher, store[text.split], text.indices, depth):
                source = text.sources[found.sample]
                result.by_question += question_rounds(
                    found.sample, source, found.gains, found.contexts, depth
                )
                labels += found.labels
                greedy += found.greedy
                outside += found.outside
                bar.advance()
            result.outside_vocabulary = outside / labels if labels else None
            results.append(result)
            del head, teacher, unroll  # the device may not hold two heads

    notes = []
    if greedy < labels:
        notes.append(
            f"This is an estimate: the text leaves the target's greedy choice at {labels - greedy:,} of "
            f"{labels:,} tokens ({1 - greedy / labels:.1%}). It is exact on the target's own greedy text."
        )
    if text.split == "train":
        notes.append("The store has no held-out samples. A head that was trained on it scores too well here.")
    conditions = Conditions(
        weights.files.name,
        "features",
        text.origin,
        len(text.indices),
        describe_device(device),
        dtype_name(dtype),
    )
    return Report(conditions, results, notes=notes, estimate=greedy < labels)


def _held_out_sources(selection: Selection) -> list[str] | None:
    """The data source of each sample, if the run has several and its tokens are still these."""
    with suppress(UserError):
        tokens = TokenStore(RunFolder(selection.run).tokens_dir) if selection.run else None
        if tokens and tokens.digests == selection.digests and len(tokens.source_names) > 1:
            return [tokens.source_names[number] for number in tokens["held_out"].sources]
    return None


def _stores_of(
    heads: Sequence[str], folders: Sequence[Path], weights: ModelWeights
) -> tuple[list[FeatureStore], Selection]:
    """For each head, the first store with the states that it reads. All must have the same text selected."""
    opened = [open_features(folder, heads) for folder in folders]
    stores, text, chosen = [store for store, _ in opened], opened[0][1], []
    for name in heads:
        wanted = list(read_head_config(name, weights).aux_layers)
        match = next((store for store in stores if list(store.settings.aux_layers) == wanted), None)
        if match is None:
            held = " and ".join(
                f"in {store.folder} hold {list(store.settings.aux_layers)}" for store in stores
            )
            raise UserError(
                f"The head {name} reads the layers {wanted}, but the features {held}. Add the --features "
                "of a run with such a head."
            )
        chosen.append(match)
    for store, selection in opened:
        store.check_target(weights)
        if store not in chosen:
            raise UserError(f"No head needs the features in {store.folder}. Leave them out.")
        if selection.digests != text.digests:
            raise UserError(
                f"{stores[0].folder} and {store.folder} hold different text, on which heads cannot be "
                "compared. Capture both with the same data settings and seed."
            )
    return chosen, text
