"""Evidence on a proportion that may be looked at after every patient.

An e-value is the likelihood of the counts under rates better than the target, averaged evenly over those
rates, against their likelihood at the target. If the true rate is no better, the chance that it ever reaches
`1 / level` is at most `level` (Ville's inequality). It depends on the counts alone, not on their order.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from demur.stats.arrays import Floats

_HORIZON = np.unique(np.geomspace(1, 20_000, 160).astype(int))
_FUTURES = 1000


def log_evidence(right: Any, wrong: Any, target: float) -> Floats:
    """The log of the e-value for a rate above `target`. It rises with `right` and falls with `wrong`."""
    with np.errstate(divide="ignore"):
        above = np.log(special.betainc(wrong + 1, right + 1, 1 - target))
    mixture = special.betaln(right + 1, wrong + 1) + above - np.log1p(-target)
    return np.asarray(mixture - right * np.log(target) - wrong * np.log1p(-target))


def log_evidence_against(right: Any, wrong: Any, target: float) -> Floats:
    """The same, for a rate below `target`."""
    return log_evidence(wrong, right, 1 - target)


class Wait(NamedTuple):
    """The further trials after which half of futures have a verdict, and the share in which it is `holds`."""

    trials: int | None
    chance_to_hold: float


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
