"""How many labelled patients would open a tier? A simulation, so a forecast and never a bound."""

from dataclasses import dataclass

import numpy as np
import scipy

from demur.data.policy import PolicySettings
from demur.stats.arrays import Bools, Floats
from demur.stats.policy import Scored, fit_policy, tiers_of

_SIZES = (50, 75, 100, 150, 200, 300, 400, 500, 750, 1000, 1500, 2000, 3000, 5000, 10000)
_REPEATS = 40
LIKELY = 0.8


@dataclass(frozen=True)
class Forecast:
    """For each number of labelled patients: the mean share decided, and how often each tier opens."""

    patients: list[int]
    decided: list[float]
    opens: dict[str, list[float]]

    def needed(self, tier: str, have: int) -> int | None:
        """The smallest cohort larger than `have` at which `tier` opens four times in five."""
        sizes = zip(self.patients, self.opens[tier], strict=True)
        return next((size for size, chance in sizes if size > have and chance >= LIKELY), None)


def smoothed_risk(label: Bools, probability: Floats) -> Floats:
    """Halfway between the recalibrated probability, which may be too stiff at its ends, and the isotonic
    fit, which is too sure there."""
    _, level, sizes = np.unique(probability, return_inverse=True, return_counts=True)
    steps = scipy.optimize.isotonic_regression(np.bincount(level, label) / sizes, weights=sizes).x
    return np.asarray((probability + steps[level]) / 2)


def forecast(probability: Floats, stopped: Bools, settings: PolicySettings, seed: int) -> Forecast:
    """Draw cohorts like this one, with labels drawn from the locally calibrated `probability`.

    Reusing the observed labels would be too hopeful: a stretch with no error in 30 cases would
    still have none in 3,000.
    """
    rng = np.random.default_rng(seed)
    outcomes = np.empty((len(_SIZES), _REPEATS, 3))
    for row, size in enumerate(_SIZES):
        for repeat in range(_REPEATS):
            drawn = rng.integers(len(probability), size=size)
            risk = probability[drawn]
            cases = Scored(rng.random(size) < risk, risk, np.zeros(size), stopped[drawn], np.full(size, True))
            policy = fit_policy(cases, settings, "exact")
            decided = np.mean(tiers_of(policy, cases) != "review")
            outcomes[row, repeat] = decided, policy.rule_out.is_open, policy.rule_in.is_open
    decided, out, into = outcomes.mean(axis=1).T.tolist()
    return Forecast(list(_SIZES), decided, {"rule_out": out, "rule_in": into})
