"""An evaluation on captured features. Of the target it reads only the embedding and the output head."""

from collections.abc import Sequence
from pathlib import Path

import torch

from eagle3_mla.data.batches import PackLimits
from eagle3_mla.data.features import FeatureStore
from eagle3_mla.data.samples import Split
from eagle3_mla.data.stored_acceptance import stored_rounds
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.model.head_files import load_head, read_head_config
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.model.teacher import Teacher
from eagle3_mla.model.ttt import Unroll
from eagle3_mla.model.ttt_attention import choose_kernel
from eagle3_mla.progress import progress
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report, tally_rounds
from eagle3_mla.serving_eval.tree_shape import TreeShape

_LIMITS = PackLimits(tokens=16384, rows=4096)


def evaluate_features(
    checkpoint: Checkpoint,
    heads: Sequence[str],
    folder: Path,
    depth: int,
    limit: int | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Report:
    """A greedy chain of `depth` on the held-out samples, or on the others if the store has none."""
    store = FeatureStore(folder)
    for name in heads:
        wanted, stored = list(read_head_config(name, checkpoint).aux_layers), list(store.settings.aux_layers)
        if wanted != stored:
            raise UserError(
                f"The head {name} reads the layers {wanted}, but the features in {folder} hold {stored}."
            )
    store.check_target(checkpoint)
    split: Split = "held_out" if len(store["held_out"]) else "train"
    samples = range(len(store[split]))[:limit]

    results, labels, greedy = [], 0, 0
    with progress("Evaluation", len(heads) * len(samples), "samples") as bar:
        for name in heads:
            head = load_head(name, checkpoint).to(device)
            teacher = Teacher(checkpoint.ends().lm_head, head.vocabulary, dtype).to(device)
            unroll = Unroll(head, choose_kernel("auto", head.config.attention, device, dtype))
            result, labels, greedy, outside = HeadResult(name, TreeShape.of(depth)), 0, 0, 0
            for found in stored_rounds(unroll, teacher, store[split], samples, depth, _LIMITS):
                result.tallies += tally_rounds(found.sample, split, found.gains, found.contexts, depth)
                labels, greedy, outside = (
                    labels + found.labels,
                    greedy + found.greedy,
                    outside + found.outside,
                )
                bar.advance()
            result.outside_vocabulary = outside / labels if labels else None
            results.append(result)

    notes = ["No target was run, so there is no speedup."]
    if greedy < labels:
        notes.append(
            f"This is an estimate: the text leaves the target's greedy choice at {labels - greedy:,} of "
            f"{labels:,} tokens ({1 - greedy / labels:.1%}). It is exact on the target's own greedy text."
        )
    if split == "train":
        notes.append("The store has no held-out samples. A head that was trained on it scores too well here.")
    conditions = Conditions(
        checkpoint.files.name,
        "features",
        str(folder),
        len(samples),
        describe_device(device),
        dtype_name(dtype),
    )
    return Report(conditions, results, notes=notes, estimate=greedy < labels)
