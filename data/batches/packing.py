"""From spans of samples to a pack of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from eagle3_mla.data.stores.features import FeatureSource
from eagle3_mla.model.ttt.pack import Pack, RowRange


@dataclass(frozen=True)
class Span:
    """The labels `start` to `stop` of a sample, counted among its labels."""

    sample: int
    start: int
    stop: int
    weight: float = 1.0
    # Drafts start at the labels `phase`, `phase + stride` and so on: the anchors.
    stride: int = 1
    phase: int = 0

    def __len__(self) -> int:
        return self.stop - self.start

    def trained(self, depth: np.ndarray, steps: int) -> np.ndarray:
        """[steps, the span's labels]: whether a label is trained at a step. `depth` is from `depths`."""
        step, labels = np.arange(steps)[:, None], np.arange(self.start, self.stop)
        return (step <= depth[labels]) & ((labels - step) % self.stride == self.phase)


def depths(label_positions: np.ndarray) -> np.ndarray:
    """How many labels precede each one in its reply. A label is trained at the steps up to its depth."""
    index = np.arange(len(label_positions))
    begins = np.diff(label_positions, prepend=-1) != 1
    return index - np.maximum.accumulate(index * begins)


def build_pack(source: FeatureSource, spans: Sequence[Span], steps: int) -> Pack | None:
    """None if the spans hold no label to train on, as when the capture of their samples failed."""
    parts, runs, anchors, start, earlier_labels = [], [], [], 0, 0
    for span in spans:
        features = source[span.sample]
        positions = features.sample.label_positions
        if not len(span) or not len(positions):
            continue
        depth = depths(positions)
        # A span that begins inside a reply needs the rows that reach its first labels at later steps.
        labels = slice(span.start - min(int(depth[span.start]), steps - 1), span.stop)
        trained = np.pad(span.trained(depth, steps), ((0, 0), (span.start - labels.start, 0)))
        if not trained.any():
            continue
        step, label = trained.nonzero()
        anchors += (np.unique(label - step) + earlier_labels).tolist()
        rows = positions[labels] - 1
        length = int(rows[-1]) + 1  # tokens after the last trained row are never attended to
        for run in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1):
            runs.append(RowRange(start, start + int(run[0]), len(run)))
        parts.append(
            (
                torch.from_numpy(features.sample.tokens[1 : length + 1].astype(np.int64)),
                features.aux[:length],
                torch.arange(length),
                torch.from_numpy(rows + start),
                features.final[labels],
                torch.from_numpy(features.sample.tokens[rows + 2].astype(np.int64)),
                torch.from_numpy(trained.T.astype(np.float32) * span.weight),
            )
        )
        start, earlier_labels = start + length, earlier_labels + len(rows)
    if not parts:
        return None
    # The packs of one long sample each hold its whole prefix. Without `cat` they stay views of it.
    tokens, aux, token_positions, all_rows, final, label_tokens, weights = (
        torch.cat(part) if len(part) > 1 else part[0] for part in zip(*parts, strict=True)
    )
    weights = weights.T.contiguous()
    return Pack(
        tokens, aux, token_positions, all_rows, final, label_tokens, weights, tuple(runs), (*anchors,)
    )
