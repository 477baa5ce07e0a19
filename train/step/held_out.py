"""Acceptance on the held-out samples, with each rank taking its share of them."""

from dataclasses import dataclass

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.data.batches.offline_acceptance import stored_rounds
from eagle3_mla.data.batches.schedule import PackLimits
from eagle3_mla.data.stores.features import FeatureSource
from eagle3_mla.train.step.trainer import Trainer


@dataclass(frozen=True)
class HeldOut:
    samples: int
    acceptance_length: float
    acceptance_by_position: list[float]
    greedy_share: float  # the share of the labels at which the text follows the target's best token

    @property
    def is_estimate(self) -> bool:
        """A decoder's rounds are known exactly only on the target's own greedy text."""
        return self.greedy_share < 1

    def describe(self) -> str:
        positions = " ".join(f"{share:.0%}" for share in self.acceptance_by_position)
        length = f"{'estimated ' * self.is_estimate}held-out acceptance length {self.acceptance_length:.3f}"
        return f"{length}, by position {positions}"

    def caveat(self) -> str:
        return (
            "Held-out acceptance is an estimate, since the text is not the target's greedy output "
            f"({int(self.greedy_share * 100)}% of its tokens are). eval-accept measures it by decoding."
        )


def measure_held_out(trainer: Trainer, source: FeatureSource, samples: int) -> HeldOut | None:
    """A greedy chain as deep as the TTT unroll, on the first `samples`. None if they hold no label."""
    settings, pack_loss, ranks = trainer.settings, trainer.pack_loss, trainer.ranks
    limits, depth = PackLimits(settings.pack_tokens, settings.pack_rows), settings.ttt_steps
    share = range(ranks.rank, samples, ranks.count)
    with trainer.backend.unsharded():
        mine = list(stored_rounds(pack_loss.unroll, pack_loss.teacher, source, share, depth, limits))
    rounds = [sample for part in ranks.gather(mine) for sample in part]
    acceptance = Acceptance.of((gain for sample in rounds for gain in sample.gains), depth)
    if acceptance.length is None:
        return None
    greedy_share = sum(sample.greedy for sample in rounds) / sum(sample.labels for sample in rounds)
    return HeldOut(samples, acceptance.length, acceptance.by_position, greedy_share)
