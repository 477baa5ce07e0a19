"""Whether the GPU-hours that a better head saves in serving repay those that it takes to train."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from eagle3_mla.serving_eval.forecast.lengths import Floats


@dataclass(frozen=True)
class Payback:
    speedup: Callable[[Floats], Floats]  # over a server without a head, at each acceptance length
    served: Floats  # [DRAWS, 1]: the length of the head that is served today, or 1
    serving_gpus: int

    def saved_share(self, lengths: Floats) -> Floats:
        """Return the share of today's serving time that heads of these lengths [DRAWS, sizes] save.

        A head that slows the server down is not served.
        """
        return 1 - np.maximum(self.speedup(self.served), 1) / np.maximum(self.speedup(lengths), 1)

    def hours_to_repay(self, lengths: Floats, gpu_hours: float) -> float | None:
        """Return the hours of serving after which a head's training is repaid, or None if it never is."""
        share = float(np.median(self.saved_share(lengths)))
        return gpu_hours / (share * self.serving_gpus) if share > 0 else None

    def best_sizes(
        self, sizes: ArrayLike, lengths: Floats, gpu_hours: ArrayLike, serving_hours: float
    ) -> Floats:
        """Return, for each draw, the size that saves most beyond its cost. It is 0 if none saves anything."""
        net = serving_hours * self.serving_gpus * self.saved_share(lengths) - np.asarray(gpu_hours)
        return np.where(net.max(1) > 0, np.asarray(sizes, float)[net.argmax(1)], 0)
