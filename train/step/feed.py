"""This rank's packs for each optimizer step, read ahead of the device."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.batches.packing import Span, build_pack
from eagle3_mla.data.batches.rolling_windows import RollingWindows
from eagle3_mla.data.batches.schedule import PackLimits, into_packs, share_out
from eagle3_mla.data.batches.shared_packing import SharedPacking, in_sharing_order
from eagle3_mla.data.capture.mending import Mender
from eagle3_mla.data.capture.modes import MakeRoom, open_supply
from eagle3_mla.data.features.sample import Features, with_layers
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.train import LossName
from eagle3_mla.train.step.pack_loss import scales_of, trained_steps
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample, VocabularySampler


def feed_identity(recipe: Recipe) -> dict[str, Any]:
    """The settings of `target` and `capture` that change what is learnt.

    With one pass and without `whole_conversations`, every capture mode gives the same batches.
    """
    identity: dict[str, Any] = {f"target.{k}": v for k, v in recipe.target.config_overrides.items()}
    if recipe.capture.keeps_conversations:
        identity |= {"capture.whole_conversations": True, "capture.shard_tokens": recipe.capture.shard_tokens}
    if recipe.capture.passes > 1 or recipe.capture.keeps_conversations:
        windows = recipe.capture.model_dump(include={"passes", "disk_gb", "dtype", "fp8_aux"})
        identity |= {f"capture.{key}": value for key, value in windows.items()}
    return identity


@dataclass(frozen=True)
class Batch:
    """One optimizer step. The packs are this rank's, and may be none; the counts are those of all ranks."""

    packs: list[Pack]
    loss: LossName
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
        shares = not target or target.config.shares_prefixes
        self.windows = RollingWindows(
            recipe, tokens, head.hidden_size, len(self._stored_layers), stride, shares
        )
        self.schedule, self.total_steps = self.windows.schedule, self.windows.total_steps
        self.tokens_per_step = int(tokens["train"].lengths.sum()) / self.schedule.steps_per_epoch  # a mean
        # The layers before an unrolled head's last run on every token.
        self._can_share = (bool(head.block) or head.layers == 1) and shares
        self.supply = open_supply(recipe, tokens["train"], features, target)
        self._mender.running_backend = self.supply.running_backend()

    def batches(self, steps: range, make_room: MakeRoom = nullcontext, share: bool = True) -> Iterator[Batch]:
        """Ask for a batch only when all ranks have trained on the one before: its window may be deleted.

        Without `share`, each pack stands alone and has the aux states of all its tokens.
        """
        first = steps.start
        with closing(self.supply):
            while first < steps.stop:
                window = self.windows.at(first)
                self.supply.ready(window.samples, make_room)
                yield from self._read_ahead(
                    range(first, min(window.steps.stop, steps.stop)), make_room, share
                )
                first = window.steps.stop
        if steps.stop >= self.total_steps:
            self.supply.finish()

    def _read_ahead(self, steps: range, make_room: MakeRoom, share: bool) -> Iterator[Batch]:
        """Each batch is read in a thread while the one before is trained on."""
        device = torch.cuda.current_device() if torch.cuda.is_available() else None
        with ThreadPoolExecutor(1) as reader:
            if device is not None:  # a new thread starts on the first GPU
                reader.submit(torch.cuda.set_device, device)
            ahead = [reader.submit(self.batch, step, share) for step in steps[:1]]

            def take(step: int) -> Batch:
                return ahead.pop().result() if ahead else self.batch(step, share)

            for step in steps:
                batch = self._mender.read(partial(take, step), make_room)
                if step + 1 in steps:
                    ahead.append(reader.submit(self.batch, step + 1, share))
                yield batch

    def batch(self, step: int, share: bool = True) -> Batch:
        settings, lengths, head = self.settings, self.schedule.samples.lengths, self.head
        spans, depth = self.windows.spans(step), trained_steps(head, settings)
        loss = settings.loss_at(step, self.total_steps)
        if share and loss == "e2e_tv":
            spans = [replace(span, whole_chains=True) for span in spans]
        share = share and self._can_share
        packs = self._packs(spans, depth, share)
        scales = scales_of(self.schedule.label_counts(spans, depth), loss, settings.step_decay, head)
        if torch.cuda.is_available():  # pinned memory lets the copy to the device run beside its work
            # Unshared, a long sample's packs are views of one tensor. Pinning would copy its prefix for each.
            packs = [
                p.map(Tensor.pin_memory) if share or len(p.aux) <= settings.pack_tokens else p for p in packs
            ]
            scales = scales.pin_memory()
        samples, vocabulary = {span.sample for span in spans}, None
        if self._sampler:
            text = np.concatenate([self.schedule.samples[sample].tokens for sample in samples])
            vocabulary = self._sampler.draw(step, text)
        tokens = sum(int(lengths[sample]) for sample in samples)
        return Batch(packs, loss, scales, tokens, sum(map(len, spans)), vocabulary)

    def _packs(self, spans: list[Span], depth: int, share: bool) -> list[Pack]:
        samples, limits = (
            self.schedule.samples,
            PackLimits(self.settings.pack_tokens, self.settings.pack_rows),
        )
        mine = share_out(in_sharing_order(spans, samples), self.ranks)[self.rank]
        plans, needed = into_packs(mine, samples.lengths, limits), list(dict.fromkeys(s.sample for s in mine))
        stored = self.supply.reader(needed)

        def read(sample: int, first_row: int) -> Features:
            return with_layers(stored(sample, first_row), self._stored_layers, self.head.aux_layers)

        if share:
            return SharedPacking(samples, read, depth, limits.tokens).packs(plans)
        source = {sample: read(sample, 0) for sample in needed}
        return [pack for plan in plans if (pack := build_pack(source, plan, depth))]
