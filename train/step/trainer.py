"""One optimizer step over all ranks."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.launch import Launch
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.kinds import assemble
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.parallel.ddp import DdpBackend
from eagle3_mla.train.parallel.deepspeed_zero import ZeroBackend
from eagle3_mla.train.parallel.fsdp import FsdpBackend
from eagle3_mla.train.parallel.ranks import Ranks
from eagle3_mla.train.parallel.sharded_optimizer import ShardedOptimizer
from eagle3_mla.train.step.feed import Batch
from eagle3_mla.train.step.optimizers import build_optimizer, learning_rate_factor
from eagle3_mla.train.step.pack_loss import PackLoss, step_means
from eagle3_mla.train.step.step_loss import StepLoss, copied_to
from eagle3_mla.train.step.stop_signals import StopSignals

_BACKENDS = {"ddp": DdpBackend, "fsdp": FsdpBackend, "deepspeed": ZeroBackend}


@dataclass(frozen=True)
class StepResult:
    """The result of a step. It is the same on every rank."""

    skipped: Literal["non-finite", "nothing supervised"] | None
    loss: float
    by_ttt_step: dict[str, list[float]]
    grad_norm: float  # before clipping
    learning_rate: float
    data_wait_seconds: float  # of the rank that waited longest
    signal: int  # one that some rank has received, or 0


class Trainer:
    """The head with its loss, its optimizer and the parallel back end."""

    def __init__(
        self,
        settings: TrainSettings,
        seed: int,
        head: Head,
        target_lm_head: Tensor,
        launch: Launch,
        ranks: Ranks,
    ) -> None:
        self.settings = settings
        self.seed = seed
        self.head = head
        self.ranks = ranks
        self.pack_loss = PackLoss(head, target_lm_head, self.settings, ranks.device)
        self.optimizer = ShardedOptimizer(
            build_optimizer(head, self.settings, self.pack_loss.dtype), head, ranks
        )
        self.backend = _BACKENDS[launch.backend](StepLoss(self.pack_loss, ranks.count), ranks)
        self._copies = torch.cuda.Stream(ranks.device) if ranks.device.type == "cuda" else None
        self.optimizer.take_weights(self.backend)

    def step(
        self, batch: Batch, step: int, total: int, alpha: list[float], waited: float, signals: StopSignals
    ) -> StepResult:
        """Train on one batch.

        `step` counts from 0. All ranks learn how long this one `waited`, and of its `signals`.
        """
        ranks = self.ranks
        device = self.ranks.device
        # The random state follows from the step, like the order of the data, so a checkpoint need hold none.
        torch.manual_seed(int(np.random.default_rng([self.seed, step, ranks.rank]).integers(1 << 62)))
        self.pack_loss.set_loss(batch.loss)
        alphas, scales = (x.to(device, non_blocking=True) for x in (torch.tensor(alpha), batch.scales))
        shared = (scales, alphas, batch.vocabulary.to(device)) if batch.vocabulary else (scales, alphas)

        packs = (pack.decoded() for pack in copied_to(device, batch.packs, self._copies))
        loss, sums = self.backend.compute_gradients(packs, *shared)
        squared_norm = self.optimizer.take_gradients(self.backend)
        notes = torch.zeros(2, ranks.count)
        notes[:, ranks.rank] = torch.tensor([waited, signals.received])
        loss, sums, squared_norm, notes = self._totals(
            loss, sums, squared_norm, notes.to(device, non_blocking=True)
        )

        norm = squared_norm.sqrt()
        rate = self.optimizer.set_learning_rate(learning_rate_factor(step, total, self.settings))
        skipped: Literal["non-finite", "nothing supervised"] | None = None
        if not (math.isfinite(loss) and math.isfinite(norm) and sums.isfinite().all()):
            skipped = "non-finite"
        elif not sums[-1].any():  # momentum alone would move the weights
            skipped = "nothing supervised"
        else:
            self.optimizer.step(self.backend, norm, self.settings.max_grad_norm)
        self.optimizer.drop_gradients()
        self.backend.end_step()
        means = {name: values.tolist() for name, values in step_means(sums).items()}
        return StepResult(
            skipped, float(loss), means, float(norm), rate, float(notes[0].max()), int(notes[1].max())
        )

    def _totals(self, *tensors: Tensor) -> list[Tensor]:
        """Sum the tensors over the ranks, onto the CPU.

        It is the step's one exchange of figures and its one host read.
        """
        flat = self.ranks.all_reduce(torch.cat([tensor.flatten() for tensor in tensors])).cpu()
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]

    def gather_head(self) -> Head | None:
        """Return a head for a checkpoint, on the first rank's CPU. All ranks must call this.

        It holds nothing on the device, so it can be written while the trainer is offloaded. A checkpoint
        has no embedding.
        """
        weights = {}
        for name, weight in self.head.named_parameters():
            whole = self.backend.full_weight(weight)
            if self.ranks.rank == 0:
                weights[name] = whole.cpu()
        if not weights:
            return None
        weights |= {name: frozen.cpu() for name, frozen in self.head.named_buffers() if ".experts." in name}
        vocabulary = self.head.vocabulary.to("cpu", copy=True)
        return assemble(self.head.config, weights, self.head.embedding.to("meta"), vocabulary)

    def tensors(self) -> list[Tensor]:
        """Return all that training holds on the device between two steps."""
        return [*self.backend.tensors(), *self.optimizer.tensors()]
