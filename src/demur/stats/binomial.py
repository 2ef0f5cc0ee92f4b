"""Exact binomial bounds, always on integer counts."""

import math

import numpy as np
import scipy


def exact_interval(successes: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided Clopper-Pearson interval."""
    tail = (1 - confidence) / 2
    return lower_bound(successes, trials, 1 - tail), 1 - lower_bound(trials - successes, trials, 1 - tail)


def lower_bound(successes: int, trials: int, confidence: float) -> float:
    """The one-sided Clopper-Pearson lower limit of a proportion."""
    if successes == 0:
        return 0.0
    return float(scipy.stats.beta.ppf(1 - confidence, successes, trials - successes + 1))


def errors_allowed(trials: int, target: float, confidence: float) -> int:
    """The most errors in `trials` that still show a success rate of `target`; -1 if even none is too many."""
    if trials == 0:
        return -1
    errors = int(scipy.stats.binom.ppf(1 - confidence, trials, 1 - target))
    return errors if scipy.stats.binom.cdf(errors, trials, 1 - target) <= 1 - confidence else errors - 1


def trials_needed(target: float, confidence: float, errors: int = 0) -> int:
    """The fewest trials in which `errors` errors still show a success rate of `target`."""
    if errors == 0:
        return math.ceil(math.log(1 - confidence) / math.log(target))
    # The number of successes before error `errors + 1` is negative binomial.
    return int(scipy.stats.nbinom.ppf(confidence, errors + 1, 1 - target)) + errors + 1


def trials_for_average(target: float) -> int:
    """The fewest trials whose most extreme one can mark a success rate of `target` on average."""
    return math.ceil(1 / (1 - target) - 1 - 1e-6)


def best_target(trials: int, confidence: float) -> float | None:
    """The highest of the customary targets that `trials` error-free trials could certify."""
    customary = np.array([0.999, 0.995, 0.99, 0.98, 0.95, 0.9, 0.85, 0.8])
    within = customary[customary <= lower_bound(trials, trials, confidence)]
    return float(within[0]) if len(within) else None
