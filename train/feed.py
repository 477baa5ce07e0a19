"""This rank's packs for each optimizer step, read ahead of the device."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.data.batches import PackLimits, Schedule, into_packs, share_out
from eagle3_mla.data.features import FeatureStore
from eagle3_mla.data.packing import build_pack, empty_pack
from eagle3_mla.data.samples import TokenStore
from eagle3_mla.model.head_config import HeadConfig
from eagle3_mla.model.ttt import Pack
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.learner import loss_scales

# Takes the head and the optimizer off the device for the length of a block. All ranks enter it together.
MakeRoom = Callable[[], AbstractContextManager[object]]


def feed_meaning(recipe: Recipe) -> dict[str, Any]:
    """The settings of `target` and `capture` that change what is learnt.

    With one pass over each window, every capture mode gives the same batches.
    """
    meaning: dict[str, Any] = {f"target.{k}": v for k, v in recipe.target.config_overrides.items()}
    if recipe.capture.passes > 1:
        windows = recipe.capture.model_dump(include={"passes", "disk_gb", "dtype", "fp8_aux"})
        meaning |= {f"capture.{key}": value for key, value in windows.items()}
    return meaning


@dataclass(frozen=True)
class Batch:
    """One optimizer step. Every rank has the same number of packs; the counts are those of all ranks."""

    packs: list[Pack]
    scales: Tensor
    tokens: int
    labels: int


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        tokens: TokenStore,
        features: FeatureStore,
        head: HeadConfig,
        rank: int,
        ranks: int,
    ) -> None:
        self.settings = settings = recipe.train
        self.head, self.rank, self.ranks = head, rank, ranks
        self.source, self.held_out = features["train"], features["held_out"]
        self.schedule = Schedule(tokens["train"], settings.batch_labels, recipe.seed, settings.span_labels)
        self.total_steps = settings.steps or math.ceil(settings.epochs * self.schedule.steps_per_epoch)
        self.tokens_per_step = (
            int(tokens["train"].lengths.sum()) / self.schedule.steps_per_epoch
        )  # on average

    def batches(self, steps: range, make_room: MakeRoom = nullcontext) -> Iterator[Batch]:
        """Each batch is read in a thread while the one before is trained on."""
        with ThreadPoolExecutor(1) as reader:
            ahead = [reader.submit(self.batch, step) for step in steps[:1]]
            for step in steps:
                batch = ahead.pop().result()
                if step + 1 in steps:
                    ahead.append(reader.submit(self.batch, step + 1))
                yield batch

    def batch(self, step: int) -> Batch:
        settings, lengths, depth = self.settings, self.schedule.samples.lengths, self.settings.ttt_steps
        spans = self.schedule.spans(step)
        limits = PackLimits(settings.pack_tokens, settings.pack_rows)
        plans = [list(into_packs(share, lengths, limits)) for share in share_out(spans, self.ranks)]
        mine = plans[self.rank] + [[]] * (max(map(len, plans)) - len(plans[self.rank]))
        hidden = self.head.hidden_size
        nothing = empty_pack(hidden * len(self.head.aux_layers), hidden, depth)
        packs = [build_pack(self.source, plan, depth) or nothing for plan in mine]
        scales = loss_scales(self.schedule.label_counts(spans, depth), settings.step_decay)
        if torch.cuda.is_available():  # pinned memory lets the copy to the device run beside its work
            packs, scales = [pack.map(Tensor.pin_memory) for pack in packs], scales.pin_memory()
        tokens = sum(int(lengths[sample]) for sample in {span.sample for span in spans})
        return Batch(packs, scales, tokens, sum(map(len, spans)))
