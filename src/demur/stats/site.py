"""Site adaptation: one increasing map of the ensemble's logit, so that ranks are kept."""

import numpy as np
from scipy.special import expit

from demur.data.policy import SiteMap
from demur.stats.arrays import Bools, Floats, logit
from demur.stats.logistic import fit_intercept, fit_line

CASES_FOR_INTERCEPT = 3
CASES_FOR_SLOPE = 15
_SLOPE_LIMITS = (0.05, 10.0)


def effective_cases(weights: Floats) -> float:
    """How many unweighted cases would say as much (Kish)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def fit_site_map(label: Bools, log_odds: Floats, weights: Floats | None = None) -> SiteMap | None:
    """An intercept from 3 cases of the rarer class, a slope too from 15, and None from fewer."""
    rarer = min(label.sum(), (~label).sum())
    if rarer < CASES_FOR_INTERCEPT:
        return None
    weights = np.ones(len(label)) if weights is None else weights / weights.mean()
    enough = min(effective_cases(weights[side]) for side in (label, ~label)) >= CASES_FOR_SLOPE
    slope = fit_line(label, log_odds, weights=weights)[0] if enough else np.nan
    slope = 1.0 if np.isnan(slope) else float(np.clip(slope, *_SLOPE_LIMITS))
    return SiteMap(slope=slope, intercept=fit_intercept(label, slope * log_odds, weights=weights))


def mapped_log_odds(site: SiteMap | None, log_odds: Floats) -> Floats:
    return log_odds if site is None else site.slope * log_odds + site.intercept


def apply_site_map(site: SiteMap | None, probability: Floats) -> Floats:
    return probability if site is None else np.asarray(expit(mapped_log_odds(site, logit(probability))))


def even_odds(site: SiteMap | None) -> float:
    """The probability that the map takes to one half."""
    return 0.5 if site is None else float(expit(-site.intercept / site.slope))
