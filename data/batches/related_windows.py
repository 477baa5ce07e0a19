"""Training windows that keep related samples together, so that their prefix is captured once.

The sharing order is cut into families, such as the requests of a few conversations. Each epoch deals the
families out to windows at random, and shuffles the samples within each.
"""

import numpy as np

from eagle3_mla.data.batches.schedule import Schedule
from eagle3_mla.data.batches.window_budget import WindowBudget
from eagle3_mla.data.stores.prefixes import shared_images, sharing_of_split

_CUT_RATIO = 8  # a family ends once it has this many times the tokens that the next would share with it
MIN_FAMILIES = 8  # in a window, so that its batches are mixed


class RelatedWindows:
    def __init__(self, schedule: Schedule, budget: WindowBudget) -> None:
        self._schedule = schedule
        samples = schedule.samples
        capacity = budget.capacity
        self._capacity = capacity
        order, shared = sharing_of_split(samples)
        lengths = samples.lengths[order]
        unshared_size = budget.unshared_size(samples)[order]
        sharing_savings = budget.sharing_savings(lengths, shared, shared_images(samples, order, shared))
        firsts = []
        self._sizes = list[float]()
        tokens = 0
        for place, common in enumerate(shared.tolist()):
            is_full = (
                place
                and self._sizes[-1] + unshared_size[place] - sharing_savings[place] > capacity / MIN_FAMILIES
            )
            if is_full or tokens >= _CUT_RATIO * common:
                firsts.append(place)
                self._sizes.append(unshared_size[place])
                tokens = int(lengths[place]) - common
            else:
                self._sizes[-1] += unshared_size[place] - sharing_savings[place]
                tokens += int(lengths[place]) - common
        self._families = [family[samples.labels[family] > 0] for family in np.split(order, firsts[1:])]

    def plan(self, epoch: int) -> tuple[list[np.ndarray], list[int], float] | None:
        """Return each step's samples, the windows' bounds among the steps, and the largest window's size.

        None if the windows are too small to hold a step each.
        """
        schedule = self._schedule
        rng = np.random.default_rng([self._schedule.seed, epoch, 2])
        dealt = list[list[np.ndarray]]()
        sizes = list[float]()
        for family in rng.permutation(len(self._families)):
            if not len(self._families[family]):
                continue
            if not dealt or sizes[-1] + self._sizes[family] > self._capacity:
                dealt.append([])
                sizes.append(0)
            dealt[-1].append(self._families[family])
            sizes[-1] += self._sizes[family]
        total = schedule.steps_per_epoch
        if len(dealt) > total or max(sizes) > self._capacity:
            return None
        windows = [rng.permutation(np.concatenate(families)) for families in dealt]
        steps = list[np.ndarray]()
        bounds = [0]
        labels = 0
        left = sum(map(len, windows))
        for number, window in enumerate(windows, 1):
            labels = labels + schedule.labels_of(window)
            left = left - len(window)
            # Every window gets a step or more, and every step a sample or more.
            least = max(bounds[-1] + 1, total - left)
            most = min(bounds[-1] + len(window), total - (len(windows) - number))
            bounds.append(min(max(round(total * labels / schedule.labels_per_epoch), least), most))
            steps += schedule.cut(window, bounds[-1] - bounds[-2])
        return steps, bounds, max(sizes)
