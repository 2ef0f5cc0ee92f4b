"""Learn-then-Test for a tier's error rate, which need not be monotone in the threshold.

Cases are sorted from the most to the least confident, and a candidate tier is the first so many.
Candidates and starting points depend on the number of cases, the ties and the target, never on the
labels. Testing follows the fallback procedure (Wiens, 2003): each starting point owns a share of
the error level, a candidate that passes hands its level on to the next, and one that fails loses
it. So one unlucky error among the most confident cases costs a share, not the tier.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from demur.stats.arrays import Floats, Ints
from demur.stats.binomial import trials_needed

_GROWTH = 1.02
_START_ERRORS = (0, 3, 12, 24, 48, 96, 192, 384, 768)
_LAST_START_SHARE = 0.5


@lru_cache(maxsize=256)
def starting_sizes(cases: int, target: float, level: float) -> tuple[int, ...]:
    """Tier sizes at which a test sequence starts: the smallest that could pass with 0, 3, 12... errors."""
    for count in range(len(_START_ERRORS), 1, -1):
        if trials_needed(target, 1 - level / count, _START_ERRORS[count - 1]) <= _LAST_START_SHARE * cases:
            return tuple(trials_needed(target, 1 - level / count, errors) for errors in _START_ERRORS[:count])
    return (trials_needed(target, 1 - level),)


def certified_sizes(boundaries: Ints, p_value: Callable[[Ints], Floats], target: float, level: float) -> Ints:
    """The tier sizes that pass. With probability `1 - level`, none of them misses its target.

    `boundaries` are the sizes that split no tie, ascending; the last is the number of cases.
    """
    cases = int(boundaries[-1])
    starts = np.array(starting_sizes(cases, target, level))
    if starts[0] > cases:
        return boundaries[:0]
    steps = int(np.log(cases / starts[0]) / np.log(_GROWTH)) + 1
    wanted = np.concatenate([starts, np.minimum(starts[0] * _GROWTH ** np.arange(steps), cases), [cases]])
    sizes = np.unique(boundaries[np.searchsorted(boundaries, wanted)])
    owned = np.bincount(np.searchsorted(sizes, starts), minlength=len(sizes)) * level / len(starts)
    passed, carried = np.zeros(len(sizes), dtype=bool), 0.0
    for index, p in enumerate(p_value(sizes)):
        carried += owned[index]
        passed[index] = carried > 0 and p <= carried
        carried *= passed[index]
    return sizes[passed]
