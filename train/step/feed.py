"""This rank's packs for each optimizer step, read ahead of the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.rolling_windows import RollingWindows
from eagle3_mla.data.batches.schedule import PackLimits, into_packs, share_out
from eagle3_mla.data.capture.mending import Mender
from eagle3_mla.data.capture.modes import MakeRoom, open_supply
from eagle3_mla.data.stores.features import AuxSubset, FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.step.pack_loss import loss_scales, trained_steps
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample, VocabularySampler


def feed_identity(recipe: Recipe) -> dict[str, Any]:
    """The settings of `target` and `capture` that change what is learnt.

    With one pass over each window, every capture mode gives the same batches.
    """
    identity: dict[str, Any] = {f"target.{k}": v for k, v in recipe.target.config_overrides.items()}
    if recipe.capture.passes > 1:
        windows = recipe.capture.model_dump(include={"passes", "disk_gb", "dtype", "fp8_aux"})
        identity |= {f"capture.{key}": value for key, value in windows.items()}
    return identity


@dataclass(frozen=True)
class Batch:
    """One optimizer step. The packs are this rank's, and may be none; the counts are those of all ranks."""

    packs: list[Pack]
    scales: Tensor
    tokens: int
    labels: int
    vocabulary: VocabularySample | None = None


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        tokens: TokenStore,
        features: FeatureStore,
        head: HeadConfig,
        rank: int,
        ranks: int,
        sampler: VocabularySampler | None = None,
        target: ModelWeights | None = None,
        mender: Mender | None = None,
    ) -> None:
        self.settings, self.head, self.rank, self.ranks = recipe.train, head, rank, ranks
        self._sampler, self._mender = sampler, mender or Mender(recipe, tokens, features, target)
        self._stored_layers, stride = (
            features.settings.aux_layers,
            recipe.train.anchor_every if head.block else 1,
        )
        self.windows = RollingWindows(recipe, tokens, head.hidden_size, len(self._stored_layers), stride)
        self.schedule, self.total_steps = self.windows.schedule, self.windows.total_steps
        self.tokens_per_step = int(tokens["train"].lengths.sum()) / self.schedule.steps_per_epoch  # a mean
        self.supply = open_supply(recipe, tokens["train"], features, target)

    def batches(self, steps: range, make_room: MakeRoom = nullcontext) -> Iterator[Batch]:
        """Ask for a batch only when all ranks have trained on the one before: its window may be deleted."""
        first = steps.start
        with closing(self.supply):
            while first < steps.stop:
                window = self.windows.at(first)
                self.supply.ready(window.samples, make_room)
                yield from self._read_ahead(range(first, min(window.steps.stop, steps.stop)), make_room)
                first = window.steps.stop
        if steps.stop >= self.total_steps:
            self.supply.finish()

    def _read_ahead(self, steps: range, make_room: MakeRoom) -> Iterator[Batch]:
        """Each batch is read in a thread while the one before is trained on."""
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        with ThreadPoolExecutor(1) as reader:
            if device is not None:  # a new thread starts on the first GPU
                reader.submit(torch.cuda.set_device, device)
            ahead = [reader.submit(self.batch, step) for step in steps[:1]]

            def take(step: int) -> Batch:
                return ahead.pop().result() if ahead else self.batch(step)

            for step in steps:
                batch = self._mender.read(partial(take, step), make_room)
                if step + 1 in steps:
                    ahead.append(reader.submit(self.batch, step + 1))
                yield batch

    def batch(self, step: int) -> Batch:
        settings, lengths, head = self.settings, self.schedule.samples.lengths, self.head
        spans, depth = self.windows.spans(step), trained_steps(head, settings)
        limits = PackLimits(settings.pack_tokens, settings.pack_rows)
        mine = list(into_packs(share_out(spans, self.ranks)[self.rank], lengths, limits))
        needed = sorted({span.sample for plan in mine for span in plan})
        stored = AuxSubset(self.supply.features(needed), self._stored_layers, head.aux_layers)
        source = {sample: stored[sample] for sample in needed}
        packs = [pack for plan in mine if (pack := build_pack(source, plan, depth))]
        scales = loss_scales(self.schedule.label_counts(spans, depth), settings.step_decay, bool(head.block))
        if torch.cuda.is_available():  # pinned memory lets the copy to the device run beside its work
            # A long sample's packs are views of one tensor. Pinning would copy its prefix for each of them.
            packs = [p.map(Tensor.pin_memory) if len(p.aux) <= settings.pack_tokens else p for p in packs]
            scales = scales.pin_memory()
        samples, vocabulary = {span.sample for span in spans}, None
        if self._sampler:
            text = np.concatenate([self.schedule.samples[sample].tokens for sample in samples])
            vocabulary = self._sampler.draw(step, text)
        tokens = sum(int(lengths[sample]) for sample in samples)
        return Batch(packs, scales, tokens, sum(map(len, spans)), vocabulary)
