"""A test of a tier's error rate that holds at every threshold at once.

Cases are sorted from the most to the least confident. A tier passes if it has at most `errors[step]`
errors in at least `sizes[step]` cases, for some step. The steps are set so that a sequence of cases
that each err at exactly the rate under test passes anywhere with no more than the error level.

That sequence is the worst case. Whatever the true risks, the right cases can be moved forward until the
risk is constant, which only adds right cases to each tier that is too impure, and so only helps it pass.
"""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy

from demur.stats.arrays import Ints

_ERRORS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200])
_LEVELS_TRIED = 24
NEVER = np.iinfo(np.int32).max


class Staircase(NamedTuple):
    errors: Ints
    sizes: Ints

    def size_needed(self, errors: Ints) -> Ints:
        """The fewest cases in which so many errors pass."""
        return np.asarray(np.append(self.sizes, NEVER)[np.searchsorted(self.errors, errors)])


def chance_of_passing(steps: Staircase, rate: float) -> float:
    """For cases that each err with probability `rate`. It is exact."""
    counts = np.arange(steps.errors[-1] + 1)
    gains = scipy.stats.binom.pmf(counts, np.diff(steps.sizes, prepend=0)[:, None], rate)
    not_yet, passed = (counts == 0).astype(float), 0.0
    for allowed, gain in zip(steps.errors, gains, strict=True):
        not_yet = np.convolve(not_yet, gain)[: len(counts)]
        passed += not_yet[: allowed + 1].sum()
        not_yet[: allowed + 1] = 0
    return float(passed)


@lru_cache(maxsize=256)
def _sizes_by_level(rate: float, level: float) -> Ints:
    """`(levels, errors)`: the size of each step if it alone were tested at each level, from `level` down."""
    levels = level * np.geomspace(1, 1 / (2 * len(_ERRORS)), _LEVELS_TRIED)[:, None]
    return np.asarray(scipy.stats.nbinom.ppf(1 - levels, _ERRORS + 1, rate) + _ERRORS + 1, dtype=int)


@lru_cache(maxsize=4096)
def staircase(steps: int, rate: float, level: float) -> Staircase:
    """The lowest staircase of so many steps, each as hard as the others, that spends no more than `level`."""
    tried = [Staircase(_ERRORS[:steps], sizes[:steps]) for sizes in _sizes_by_level(rate, level)]
    return tried[bisect_left(tried, True, key=lambda own: chance_of_passing(own, rate) <= level)]


def steps_within(cases: Ints, most_errors: Ints, rate: float, level: float) -> Ints:
    """How many steps are worth a share of the level: those that so many cases could reach. It uses no label."""
    reached = np.searchsorted(_sizes_by_level(rate, level)[_LEVELS_TRIED // 4], cases, side="right")
    return np.asarray(np.maximum(np.minimum(reached, np.searchsorted(_ERRORS, most_errors, side="right")), 1))
