"""Unpenalised logistic recalibration: `P(positive) = expit(slope * score + intercept)`.

A site map is such a line with a positive slope, so it keeps the ranks of the scores.
"""

import numpy as np
from scipy.special import expit

from demur.data.policy import SiteMap
from demur.stats.arrays import Bools, Floats, logit

_STEPS = 200
_TOLERANCE = 1e-10

CASES_FOR_INTERCEPT = 3
CASES_FOR_SLOPE = 15
_SLOPE_LIMITS = (0.05, 10.0)


def fit_intercept(label: Bools, score: Floats, start: float = 0.0, weights: Floats | None = None) -> float:
    """The intercept with the slope fixed at 1. NaN if there is one class."""
    if label.all() or not label.any():
        return float("nan")
    weights = np.ones(len(label)) if weights is None else weights
    positives = weights[label].sum()
    # The expected count rises with the intercept, so Newton's steps can be kept inside a bracket.
    base = float(np.log(positives / weights[~label].sum()))
    low, high = base - float(score.max()), base - float(score.min())
    intercept = min(max(start, low), high)
    for _ in range(_STEPS):
        fitted = expit(score + intercept)
        excess = (weights * fitted).sum() - positives
        low, high = (low, intercept) if excess > 0 else (intercept, high)
        step = float(excess / max((weights * fitted * (1 - fitted)).sum(), 1e-300))
        if step**2 < _TOLERANCE:
            return intercept - step
        intercept = intercept - step if low < intercept - step < high else (low + high) / 2
    return intercept


def fit_line(
    label: Bools, score: Floats, start: tuple[float, float] = (0.0, 0.0), weights: Floats | float = 1.0
) -> tuple[float, float]:
    """Slope and intercept. NaN if there is one class or the score separates them: no fit exists then."""
    positive, negative = score[label], score[~label]
    if not (len(positive) and len(negative)):
        return np.nan, np.nan
    if positive.min() >= negative.max() or negative.min() >= positive.max():
        return np.nan, np.nan
    line, step, best = np.array(start), np.zeros(2), -np.inf
    for _ in range(_STEPS):
        linear = line[0] * score + line[1]
        fitted = expit(linear)
        residual = weights * (label - fitted)
        likelihood = -(weights * np.logaddexp(0, np.where(label, -linear, linear))).sum()
        if likelihood < best - 1e-6:
            step /= 2
            line = line - step
            continue
        best, weight = likelihood, weights * fitted * (1 - fitted)
        moment = weight * score
        hessian = np.array([[(moment * score).sum(), moment.sum()], [moment.sum(), weight.sum()]])
        step = np.linalg.lstsq(hessian, np.array([(residual * score).sum(), residual.sum()]))[0]
        line = line + step
        if step @ step < _TOLERANCE:
            return float(line[0]), float(line[1])
    return np.nan, np.nan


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
