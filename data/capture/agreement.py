"""How well the target predicts the replies of each model and source, which exposes other models' replies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from eagle3_mla.console import printable, say
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.perplexity import Plausibility, measure
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.tokens import SPLITS, Split, TokenStore
from eagle3_mla.errors import UserError

_MAX_GROUPS = 16
_MAX_SAMPLES = 32  # this and the next limit what is read of each group
_MAX_TOKENS = 65536
_LABELS = 1024
SampleRef = tuple[Split, int]


@dataclass(frozen=True)
class Agreement:
    source: str
    model: str | None
    samples: int  # how many samples the figures are from
    figures: Plausibility | None  # None if none of the group's samples has been captured

    def __str__(self) -> str:
        name = printable(self.source) + (f", model {self.model}" if self.model else "")
        if not self.figures:
            return f"{name}: not measured, since none of its samples is in the store"
        return (
            f"{name}: {self.figures.agreement:.0%} of {self.figures.labels:,} tokens in {self.samples:,} "
            f"sample(s), perplexity {self.figures.perplexity:,.2f}"
        )


def report_agreement(store: FeatureStore, tokens: TokenStore, inspector: Inspector) -> None:
    """Print the figures of the largest groups. The capture check covers a single one."""
    groups: dict[tuple[str, str | None], list[SampleRef]] = defaultdict(list)
    if len(tokens.source_names) > 1 or tokens.details.get("models"):
        for split in SPLITS:
            named = zip(tokens[split].sources.tolist(), tokens.names(split, "models"), strict=True)
            for index, (source, model) in enumerate(named):
                groups[tokens.source_names[source], model].append((split, index))
    if len(groups) < 2:
        return
    splits = {split: StoredFeatures(store, store.keys_of(tokens[split])) for split in SPLITS}
    present = {split: features.present for split, features in splits.items()}
    found = []
    for source, model in sorted(groups, key=lambda group: -len(groups[group]))[:_MAX_GROUPS]:
        stored = [(split, index) for split, index in groups[source, model] if present[split][index]]
        features = list(_sample_features(splits, stored))
        figures = measure(features, inspector.output_head, _LABELS)
        found.append(Agreement(source, model, len(features), figures))
    lines = [f"  {agreement}" for agreement in found]
    if len(groups) > len(found):
        lines.append(f"  {len(groups) - len(found):,} smaller groups are not measured")
    advice = (
        "If one share is well below the others, another model may have written those replies. data.where "
        "leaves them out, and data.regenerate replaces them."
    )
    say("\n".join(["Supervised tokens that are the target's first choice:", *lines, advice]))


def _sample_features(splits: Mapping[Split, StoredFeatures], refs: Sequence[SampleRef]) -> Iterator[Features]:
    """Yield samples drawn at random, without their aux states."""
    read = 0
    for number in np.random.default_rng(0).permutation(len(refs))[:_MAX_SAMPLES]:
        split, index = refs[number]
        with suppress(UserError):  # training captures a damaged shard again
            item = splits[split][index]
            read += len(item.aux)
            yield replace(item, aux=item.aux.new_empty(0))
        if read >= _MAX_TOKENS:
            return
