"""Pool one figure over sites whose true values differ: REML, with Hartung and Knapp's interval."""

from typing import NamedTuple

import numpy as np
import scipy

from demur.stats.arrays import Floats

SITES_TO_PREDICT = 3
_GRID = 200


class Pooled(NamedTuple):
    """The mean over sites with its 95% interval, and where a new site's true value should lie 95 times in 100.

    The prediction is NaN with under three sites.
    """

    mean: float
    low: float
    high: float
    between_variance: float
    new_low: float
    new_high: float


def between_variance(estimates: Floats, variances: Floats) -> float:
    """Tau squared, by restricted maximum likelihood. A grid comes first, as the likelihood can have two peaks."""

    def loss(between: float) -> float:
        weights = 1 / (variances + between)
        residuals = estimates - np.average(estimates, weights=weights)
        return float(-np.log(weights).sum() + np.log(weights.sum()) + (weights * residuals**2).sum())

    largest = max(float(np.ptp(estimates)) ** 2, float(variances.max()))
    grid = np.append(0, np.geomspace(1e-8 * largest, largest, _GRID))
    best = int(np.argmin([loss(between) for between in grid]))
    if best == 0:
        return 0.0
    bounds = grid[best - 1], grid[min(best + 1, _GRID)]
    return float(scipy.optimize.minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 1e-12}).x)


def pool(estimates: Floats, variances: Floats) -> Pooled:
    """Two or more independent estimates, on a scale where they are about normal.

    Hartung and Knapp scale the mean's variance by how far the sites scatter. Sites that agree by
    chance would shrink it to nothing, so it is only ever scaled up (Knapp and Hartung, 2003). The
    prediction is that of Higgins, Thompson and Spiegelhalter (2009).
    """
    sites, between = len(estimates), between_variance(estimates, variances)
    weights = 1 / (variances + between)
    mean = float(np.average(estimates, weights=weights))
    scatter = float((weights * (estimates - mean) ** 2).sum()) / (sites - 1)
    variance = max(scatter, 1) / weights.sum()
    reach = float(scipy.stats.t.ppf(0.975, sites - 1) * np.sqrt(variance))
    new_reach = np.nan
    if sites >= SITES_TO_PREDICT:
        new_reach = float(scipy.stats.t.ppf(0.975, sites - 2) * np.sqrt(between + variance))
    return Pooled(mean, mean - reach, mean + reach, between, mean - new_reach, mean + new_reach)


def logit_auroc_by_counts(auroc: float, positives: int, negatives: int) -> tuple[float, float]:
    """The logit and its variance from the counts alone (Newcombe, 2006), for where a bootstrap sees no errors.

    An AUROC of 0 or 1 is drawn in by half a pair.
    """
    half_a_pair = 0.5 / (positives * negatives + 1)
    area, extra = float(np.clip(auroc, half_a_pair, 1 - half_a_pair)), (positives + negatives) / 2 - 1
    spread = 1 + extra * (1 - area) / (2 - area) + extra * area / (1 + area)
    return float(np.log(area / (1 - area))), spread / (positives * negatives * area * (1 - area))
