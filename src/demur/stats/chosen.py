"""Certify tiers from labels that were spent where they count.

Two cuts part the scores into a low, a middle and a high stratum, and cases of each are drawn at a rate
of their own. The labelled cases are then independent draws from the population, tilted by those rates.
Each tier lies within its own stratum, where the tilt is even, so its error rate is tested as in any sample.

Sensitivity needs no share of the pool. If a tier held `1 - target` of all positives, then of the labelled
positives that lie in it or beyond its stratum, each would lie in it with a probability of at least

    own * (1 - target) / (own * (1 - target) + other * target),

where `own` is its stratum's rate and `other` the higher of the other two. So an exact binomial test says how
many errors the tier may hold. Specificity mirrors this.

The cuts and rates must be fixed without the cases that can be drawn. Arrays have a first axis of sites,
so that the planner's simulated sites go through the very code that certifies a real one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from demur.data.policy import RuleIn, RuleOut
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.staircase import NEVER, staircase, steps_within

LOW, MIDDLE, HIGH = range(3)
_PREVALENCE_SHARE = 0.1
"""Of the error level, for the bound on the prevalence that a tier must beat."""
_HIGHEST_RUNG, _RUNG, _RUNGS = 0.95, 0.85, 24


def stratum_of(score: Floats, cuts: tuple[float, float]) -> Ints:
    return np.searchsorted(cuts, score, side="right")


def draw(stratum: Ints, rates: Floats, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Exactly `count` cases in random order, and each stratum's chance of being drawn (priority sampling).

    Given the first priority that is left out, those drawn are independent, with just these chances.
    """
    priority = rng.random(len(stratum)) / rates[stratum]
    order = np.argsort(priority)
    first_left_out = priority[order[count]] if count < len(order) else np.inf
    return rng.permutation(order[:count]), np.minimum(first_left_out * rates, 1)


@dataclass(frozen=True)
class Sample:
    """`(sites, cases)`, by rising score. A case that is neither positive nor negative has no label."""

    stratum: Ints
    positive: Bools
    negative: Bools
    rates: Floats
    pool: Ints
    """How many of the pool's cases lie in each stratum."""

    def mirrored(self) -> "Sample":
        """Rule-in sees this as rule-out sees the original."""
        stratum, positive, negative = HIGH - self.stratum[:, ::-1], self.negative[:, ::-1], self.positive[:, ::-1]
        return Sample(stratum, positive, negative, self.rates[::-1], self.pool[::-1])


def _lower_bound(successes: Ints, trials: Ints, level: float) -> Floats:
    bound = special.betaincinv(np.maximum(successes, 1), trials - successes + 1, level)
    return np.where(successes > 0, bound, 0)


def _least_prevalence(sample: Sample, level: float) -> Floats:
    """From the positives beyond the low stratum: each stratum's share of the pool, times its risk."""
    least = np.zeros(len(sample.stratum))
    for stratum in (MIDDLE, HIGH):
        inside = sample.stratum == stratum
        risk = _lower_bound((inside & sample.positive).sum(axis=1), inside.sum(axis=1), level / 4)
        least += risk * _lower_bound(sample.pool[stratum], sample.pool.sum(), level / 4)
    return least


def errors_allowed(caught: Ints, own_rate: float, other_rate: float, target: float, level: float) -> Ints:
    """The most errors that a tier may hold, given the positives `caught` beyond its stratum; -1 if none may."""
    in_tier = own_rate * (1 - target) / (own_rate * (1 - target) + other_rate * target)
    counts, which = np.unique(caught, return_inverse=True)
    errors = np.arange(min(int(counts.max() * in_tier / (1 - in_tier)) + 1, 1000))[:, None]
    passes = (counts > 0) & (special.bdtr(errors, errors + counts, in_tier) <= level)
    return np.asarray(passes.sum(axis=0)[which] - 1)


def _highest_risk(sample: Sample, goal: RuleOut | RuleIn) -> tuple[Floats, float]:
    """The error rate that each site's tier must be shown to stay under, and the level that is left for that.

    It is taken down to a ladder, as each rate needs a staircase of its own.
    """
    level = 1 - goal.confidence
    if goal.metric == "ppv":
        return np.full(len(sample.stratum), 1 - goal.target), level
    if isinstance(goal, RuleIn):
        ceiling = _HIGHEST_RUNG
    else:
        ceiling = goal.ceiling if goal.metric == "sensitivity" else 1 - goal.target
    ladder = np.append(0, ceiling * _RUNG ** np.arange(_RUNGS)[::-1])
    prevalence = _least_prevalence(sample, level * _PREVALENCE_SHARE)
    return ladder[np.searchsorted(ladder, prevalence, side="right") - 1], level * (1 - _PREVALENCE_SHARE)


class Certified(NamedTuple):
    passes: Bools
    """`(sites, cases)`: whether the tier that ends with that case is certified. All of them are, at once."""
    too_few: Bools
    """Whether not even a stratum without errors would have done."""


def certified_tiers(sample: Sample, goal: RuleOut | RuleIn) -> Certified:
    """For rule-in, give the sample mirrored. A missing label is an error inside the tier, and no help outside."""
    own, sites = sample.stratum == LOW, len(sample.stratum)
    errors, sizes = np.cumsum(~sample.negative, axis=1), np.arange(1, own.shape[1] + 1)
    labelled, allowed = own.sum(axis=1), np.full(sites, NEVER)
    if goal.metric in ("sensitivity", "specificity"):
        caught = (sample.positive & ~own).sum(axis=1)
        allowed = errors_allowed(
            caught, sample.rates[LOW], sample.rates[MIDDLE:].max(), goal.target, 1 - goal.confidence
        )
    risk, level = _highest_risk(sample, goal)
    passes, too_few = np.zeros(own.shape, dtype=bool), np.full(sites, True)
    for rate in np.unique(risk[risk > 0]).tolist():
        steps = np.where(risk == rate, steps_within(labelled, allowed, rate, level), 0)
        for count in np.unique(steps[steps > 0]).tolist():
            test, alike = staircase(count, rate, level), steps == count
            passes[alike] = sizes >= test.size_needed(errors[alike])
            too_few[alike] = labelled[alike] < test.sizes[0]
    return Certified(passes & own & (errors <= allowed[:, None]), too_few | (allowed < 0))
