"""An evaluation on captured features. Of the target it reads only the embedding and the output head."""

from collections.abc import Sequence
from pathlib import Path

import torch

from eagle3_mla.console import progress
from eagle3_mla.data.batches.offline_acceptance import stored_rounds
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import Split
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.head_files.folder import load_head, read_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.kernel_choice import choose_kernel
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report, question_rounds
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


def evaluate_features(
    weights: ModelWeights,
    heads: Sequence[str],
    folders: Sequence[Path],
    depth: int,
    limit: int | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Report:
    """A greedy chain of `depth` on the held-out samples, or on the others if the store has none."""
    stores = _stores_of(heads, folders, weights)
    store = stores[0]
    split: Split = "held_out" if len(store["held_out"]) else "train"
    samples = range(len(store[split]))[:limit]

    results, labels, greedy = [], 0, 0
    with progress("Evaluation", len(heads) * len(samples), "samples") as bar:
        for name, store in zip(heads, stores, strict=True):
            head = load_head(name, weights, experts_dtype=dtype).to(device)
            teacher = Teacher(weights.shared_tensors().lm_head, head.vocabulary, dtype).to(device)
            unroll = Unroll(head, choose_kernel("auto", head.config.attention, device, dtype))
            result, labels, greedy, outside = HeadResult(name, TreeShape.of(depth)), 0, 0, 0
            for found in stored_rounds(unroll, teacher, store[split], samples, depth):
                result.by_question += question_rounds(found.sample, split, found.gains, found.contexts, depth)
                labels, greedy, outside = (
                    labels + found.labels,
                    greedy + found.greedy,
                    outside + found.outside,
                )
                bar.advance()
            result.outside_vocabulary = outside / labels if labels else None
            results.append(result)
            del head, teacher, unroll  # the device may not hold two heads

    notes = ["No target was run, so there is no speedup."]
    if greedy < labels:
        notes.append(
            f"This is an estimate: the text leaves the target's greedy choice at {labels - greedy:,} of "
            f"{labels:,} tokens ({1 - greedy / labels:.1%}). It is exact on the target's own greedy text."
        )
    if split == "train":
        notes.append("The store has no held-out samples. A head that was trained on it scores too well here.")
    conditions = Conditions(
        weights.files.name,
        "features",
        " and ".join(map(str, folders)),
        len(samples),
        describe_device(device),
        dtype_name(dtype),
    )
    return Report(conditions, results, notes=notes, estimate=greedy < labels)


def _stores_of(heads: Sequence[str], folders: Sequence[Path], weights: ModelWeights) -> list[FeatureStore]:
    """For each head, the first store with the states that it reads. All must hold the same text."""
    stores, chosen = [FeatureStore(folder) for folder in folders], []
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
    for store in stores:
        store.check_target(weights)
        if store not in chosen:
            raise UserError(f"No head needs the features in {store.folder}. Leave them out.")
        if store.settings.tokens != stores[0].settings.tokens:
            raise UserError(
                f"{stores[0].folder} and {store.folder} hold different text, on which heads cannot be "
                "compared. Capture both with the same data settings and seed."
            )
    return chosen
