"""The percentile bootstrap over patients."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from demur.stats.arrays import Floats, Ints

RESAMPLES = 2000
_DRAW_BUDGET = 10**8
_MIN_RESAMPLES = 200
_MIN_PATIENTS = 10
_MIN_DEFINED = 0.9


class Estimate(NamedTuple):
    """A value with its 95% interval. NaN stands for undefined."""

    value: float
    low: float
    high: float


def resample_count(cases: int) -> int:
    """2,000 resamples up to 50,000 cases, then fewer, down to 200."""
    return int(np.clip(_DRAW_BUDGET // max(cases, 1), _MIN_RESAMPLES, RESAMPLES))


def resamples(patient: Ints, count: int, seed: int) -> Iterator[Ints]:
    """Row numbers of `count` resamples. A patient's cases are drawn together."""
    rng = np.random.default_rng(seed)
    sizes = np.unique(patient, return_counts=True)[1]
    order, starts = np.argsort(patient, kind="stable"), sizes.cumsum() - sizes
    for _ in range(count):
        drawn = rng.integers(len(sizes), size=len(sizes))
        if len(sizes) == len(patient):
            yield drawn
        else:
            taken = sizes[drawn]
            yield order[np.repeat(starts[drawn] - (taken.cumsum() - taken), taken) + np.arange(taken.sum())]


def bootstrap(
    statistic: Callable[[Ints], Floats], patient: Ints, seed: int = 0, count: int | None = None
) -> list[Estimate]:
    """Intervals for each value that `statistic(rows)` returns.

    There is no interval for fewer than ten patients, nor for a value that is undefined in over a
    tenth of the resamples: those that are left would not be a fair sample. An interval
    is widened, if need be, to hold its value.
    """
    values = statistic(np.arange(len(patient)))
    estimates = [Estimate(float(value), np.nan, np.nan) for value in values]
    if len(np.unique(patient)) < _MIN_PATIENTS:
        return estimates
    draws = np.array([statistic(rows) for rows in resamples(patient, count or resample_count(len(patient)), seed)])
    for index, column in enumerate(draws.T):
        defined = column[np.isfinite(column)]
        if np.isfinite(values[index]) and len(defined) >= _MIN_DEFINED * len(column):
            value, (low, high) = float(values[index]), np.quantile(defined, [0.025, 0.975]).tolist()
            estimates[index] = Estimate(value, min(low, value), max(high, value))
    return estimates
