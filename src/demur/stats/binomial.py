"""Exact evidence on a proportion, from integer counts: bounds for one look, and e-values for repeated looks."""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import special

from demur.stats.arrays import Floats

_HORIZON = np.unique(np.geomspace(1, 20_000, 160).astype(int))
_FUTURES = 1000


def lower_bound(successes: int, trials: int, confidence: float) -> float:
    """The one-sided Clopper-Pearson lower limit of a proportion."""
    if successes == 0:
        return 0.0
    return float(scipy.stats.beta.ppf(1 - confidence, successes, trials - successes + 1))


@lru_cache(maxsize=256)
def exact_interval(successes: int, trials: int, confidence: float = 0.95) -> tuple[float, float]:
    """The two-sided Clopper-Pearson interval."""
    tail = (1 - confidence) / 2
    return lower_bound(successes, trials, 1 - tail), 1 - lower_bound(trials - successes, trials, 1 - tail)


def p_value(errors: Any, trials: Any, rate: float, repeated: bool = False) -> Floats:
    """Against an error rate of `rate` or more. If `repeated`, it holds however often it is taken as trials arrive."""
    if repeated:
        return np.exp(-np.maximum(log_evidence(trials - errors, errors, 1 - rate), 0))
    return np.asarray(scipy.stats.binom.cdf(errors, trials, rate))


@lru_cache(maxsize=4096)
def errors_allowed(trials: int, target: float, confidence: float, repeated: bool = False) -> int:
    """The most errors in `trials` that still show a success rate of `target`; -1 if even none is too many."""
    errors = np.arange(math.ceil(trials * (1 - target)) + 1)
    return int(np.sum(p_value(errors, trials, 1 - target, repeated) <= 1 - confidence)) - 1 if trials else -1


@lru_cache(maxsize=4096)
def trials_needed(target: float, confidence: float, errors: int = 0, repeated: bool = False) -> int:
    """The fewest trials in which `errors` errors still show a success rate of `target`."""

    def passes(trials: int) -> bool:
        return bool(p_value(errors, trials, 1 - target, repeated) <= 1 - confidence)

    return errors + 1 + bisect_left(range(errors + 1, math.ceil(100 * (errors + 1) / (1 - target))), True, key=passes)


def trials_for_average(target: float) -> int:
    """The fewest trials whose most extreme one can mark a success rate of `target` on average."""
    return math.ceil(1 / (1 - target) - 1 - 1e-6)


def best_target(trials: int, confidence: float, repeated: bool = False) -> float | None:
    """The highest of the customary targets that `trials` error-free trials could certify."""
    customary = (0.999, 0.995, 0.99, 0.98, 0.95, 0.9, 0.85, 0.8)
    return next((own for own in customary if trials_needed(own, confidence, repeated=repeated) <= trials), None)


def log_evidence(right: Any, wrong: Any, target: Any) -> Floats:
    """The log of the e-value for a rate above `target`. It rises with `right` and falls with `wrong`.

    The e-value is the likelihood of the counts, averaged evenly over the rates that beat the target, against their
    likelihood at the target. If the true rate is no better, the chance that it ever reaches `1 / level` is at most
    `level` (Ville's inequality).
    """
    with np.errstate(divide="ignore"):
        above = np.log(special.betainc(wrong + 1, right + 1, 1 - target))
    mixture = special.betaln(right + 1, wrong + 1) + above - np.log1p(-target)
    return np.asarray(mixture - right * np.log(target) - wrong * np.log1p(-target))


def log_evidence_against(right: Any, wrong: Any, target: Any) -> Floats:
    """The same, for a rate below `target`."""
    return log_evidence(wrong, right, 1 - target)


class Wait(NamedTuple):
    """The further trials after which half of futures have a verdict, and the share in which it is `holds`."""

    trials: int | None
    chance_to_hold: float


@lru_cache(maxsize=64)
def wait_for_verdict(right: int, wrong: int, target: float, level: float) -> Wait:
    """By simulation, with the true rate drawn from what the counts so far allow (Jeffreys's prior)."""
    rng = np.random.default_rng(0)
    rate = rng.beta(right + 0.5, wrong + 0.5, (_FUTURES, 1))
    more_right = rng.binomial(np.diff(_HORIZON, prepend=0), rate).cumsum(axis=1)
    counts = right + more_right, wrong + _HORIZON - more_right
    holds = log_evidence(*counts, target) >= -np.log(level)
    settled = holds | (log_evidence_against(*counts, target) >= -np.log(level))
    when = np.where(settled.any(axis=1), _HORIZON[settled.argmax(axis=1)], np.inf)
    median = np.quantile(when, 0.5, method="inverted_cdf")
    held = holds[np.arange(_FUTURES), settled.argmax(axis=1)]
    return Wait(int(median) if np.isfinite(median) else None, float(held.mean()))
