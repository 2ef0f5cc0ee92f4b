"""Two yes-or-no calls on the same independent patients."""

from typing import NamedTuple

import numpy as np
import scipy

from demur.stats.arrays import Bools


class PairedDifference(NamedTuple):
    """The first's rate less the second's, with a 95% interval. NaN if there are no patients."""

    value: float
    low: float
    high: float
    p_value: float


def paired_difference(first: Bools, second: Bools) -> PairedDifference:
    """Bonett and Price's (2012) interval, which stays sound with few disagreements, and McNemar's exact test."""
    patients, only_first, only_second = len(first), int(np.sum(first & ~second)), int(np.sum(second & ~first))
    if not patients:
        return PairedDifference(np.nan, np.nan, np.nan, np.nan)
    ahead, behind = (only_first + 1) / (patients + 2), (only_second + 1) / (patients + 2)
    reach = scipy.stats.norm.ppf(0.975) * np.sqrt((ahead + behind - (ahead - behind) ** 2) / (patients + 2))
    p_value = min(2 * scipy.stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5), 1)
    low, high = np.clip([ahead - behind - reach, ahead - behind + reach], -1, 1).tolist()
    return PairedDifference((only_first - only_second) / patients, low, high, float(p_value))
