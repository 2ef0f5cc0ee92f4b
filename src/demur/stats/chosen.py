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

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
from scipy import special

from demur.data.policy import CHOSEN_BY_SCORE, Evidence, Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Strata, Tier
from demur.stats.arrays import Bools, Floats, Ints, PerCase, logit
from demur.stats.calibration import apply_site_map, even_odds, fit_site_map
from demur.stats.policy import Scored, SiteFit, fit_site, with_counts

_ERRORS = np.array([0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200])
_LEVELS_TRIED = 24
NEVER = np.iinfo(np.int32).max

LOW, MIDDLE, HIGH = range(3)
_PREVALENCE_SHARE = 0.1
"""Of the error level, for the bound on the prevalence that a tier must beat."""
_HIGHEST_RUNG, _RUNG, _RUNGS = 0.95, 0.85, 24

_ROUNDS_OFF = 1e-12
"""Nearer than this to 0 or 1, a site map may give different scores one value."""


class Staircase(NamedTuple):
    """A test of a tier's error rate that holds at every threshold at once.

    A tier passes if it has at most `errors[step]` errors in at least `sizes[step]` cases, for some step. Cases
    that each err at exactly the rate under test pass anywhere with no more than the error level. They are the
    worst case: whatever the true risks, the right cases can be moved forward until the risk is constant, which
    only adds right cases to each tier that is too impure, and so only helps it pass.
    """

    errors: Ints
    sizes: Ints

    def size_needed(self, errors: Ints) -> Ints:
        """The fewest cases in which so many errors pass."""
        return np.asarray(np.append(self.sizes, NEVER)[np.searchsorted(self.errors, errors)])


def chance_of_passing(steps: Staircase, rate: float) -> float:
    """For cases that each err with probability `rate`. It is exact."""
    counts = np.arange(steps.errors[-1] + 1)
    gains = scipy.stats.binom.pmf(counts, np.diff(steps.sizes, prepend=0)[:, None], rate)
    not_yet, passed = (counts == 0).astype(float), 0.0
    for allowed, gain in zip(steps.errors, gains, strict=True):
        not_yet = np.convolve(not_yet, gain)[: len(counts)]
        passed += not_yet[: allowed + 1].sum()
        not_yet[: allowed + 1] = 0
    return float(passed)


@lru_cache(maxsize=256)
def _sizes_by_level(rate: float, level: float) -> Ints:
    """`(levels, errors)`: the size of each step if it alone were tested at each level, from `level` down."""
    levels = level * np.geomspace(1, 1 / (2 * len(_ERRORS)), _LEVELS_TRIED)[:, None]
    return np.asarray(scipy.stats.nbinom.ppf(1 - levels, _ERRORS + 1, rate) + _ERRORS + 1, dtype=int)


@lru_cache(maxsize=4096)
def staircase(steps: int, rate: float, level: float) -> Staircase:
    """The lowest staircase of so many steps, each as hard as the others, that spends no more than `level`."""
    tried = [Staircase(_ERRORS[:steps], sizes[:steps]) for sizes in _sizes_by_level(rate, level)]
    return tried[bisect_left(tried, True, key=lambda own: chance_of_passing(own, rate) <= level)]


def steps_within(cases: Ints, most_errors: Ints, rate: float, level: float) -> Ints:
    """How many steps are worth a share of the level: those that so many cases could reach. It uses no label."""
    reached = np.searchsorted(_sizes_by_level(rate, level)[_LEVELS_TRIED // 4], cases, side="right")
    return np.asarray(np.maximum(np.minimum(reached, np.searchsorted(_ERRORS, most_errors, side="right")), 1))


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


def draw_more(
    stratum: Ints, drawn: Bools, chances: Floats, rises: Floats, count: int, rng: np.random.Generator
) -> tuple[Ints, Floats] | None:
    """`count` further cases, as `draw` gives them from the same `rng`. The `chances` go up in proportion to `rises`.

    A stratum may have been widened, by cases that had a lower chance. None if `count` can't even make up for that.
    """
    priority = np.where(drawn, np.inf, (rng.random(len(stratum)) - chances[stratum]) / rises[stratum])
    order = np.argsort(priority)
    first_left_out = priority[order[count]] if count < len(order) else np.inf
    if first_left_out < 0:
        return None
    return rng.permutation(order[:count]), np.minimum(chances + first_left_out * rises, 1)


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


@dataclass(frozen=True)
class Answers(PerCase):
    """Every case of a plan. One that is neither positive nor negative has no label."""

    score: Floats
    positive: Bools
    negative: Bools
    nothing_found: Bools = field(default_factory=lambda: np.zeros(0, dtype=bool), kw_only=True)

    def __post_init__(self) -> None:
        if not len(self.nothing_found):
            object.__setattr__(self, "nothing_found", np.zeros(len(self.score), dtype=bool))

    @property
    def known(self) -> Bools:
        return self.positive | self.negative

    def weights(self, strata: Strata | None) -> Floats:
        """How many of the pool's patients each labelled case stands for. The others get 0."""
        if strata is None:
            return self.known.astype(float)
        stratum = stratum_of(self.score, strata.cuts)
        labelled = np.bincount(stratum[self.known], minlength=3)
        return np.asarray(self.known * (np.array(strata.pool) / np.maximum(labelled, 1))[stratum])


def _chosen_tier(answers: Answers, strata: Strata, goal: RuleOut | RuleIn, site_map: SiteMap | None) -> Tier:
    """The widest certified tier that a threshold can cut off. `answers` are by rising score."""
    rule_out, score = isinstance(goal, RuleOut), answers.score
    stratum, rates, pool = stratum_of(score, strata.cuts), np.array(strata.chances), np.array(strata.pool)
    sample = Sample(stratum[None], answers.positive[None], answers.negative[None], rates, pool)
    if not rule_out:
        sample, score = sample.mirrored(), score[::-1]
    found, inside = certified_tiers(sample, goal), int(np.sum(sample.stratum == LOW))
    last, following = score[:inside], score[1 : inside + 1]
    if rule_out:
        thresholds = np.append(following[: inside - 1], strata.cuts[0])[:inside]
        cuts_cleanly = apply_site_map(site_map, last) < apply_site_map(site_map, thresholds)
    else:
        thresholds, mapped = last, apply_site_map(site_map, last)
        cuts_cleanly = (np.append(following, -1)[:inside] < last) & (np.minimum(mapped, 1 - mapped) > _ROUNDS_OFF)
    usable = np.flatnonzero(found.passes[0, :inside] & cuts_cleanly)
    favoured = usable[(last[usable] < even_odds(site_map)) == rule_out]
    if goal.metric in ("npv", "ppv"):
        usable = favoured if len(favoured) else usable[:1]
    return Tier(
        threshold=float(thresholds[usable[-1]]) if len(usable) else None,
        metric=goal.metric,
        target=goal.target,
        confidence=goal.confidence,
        closed_because=None if len(usable) else "too_few" if found.too_few[0] else "errors",
    )


def fit_planned(answers: Answers, strata: Strata | None, settings: PolicySettings, evidence: Evidence) -> SiteFit:
    """`strata` is None for a plain random sample. Either way, a missing label counts against its tier."""
    answers = answers[np.argsort(answers.score, kind="stable")]
    known, log_odds = answers.known, logit(answers.score)
    cases = replace(
        Scored.of_patients(answers.positive, answers.score), unknown=~known, nothing_found=answers.nothing_found
    )
    if strata is None:
        return fit_site(cases, log_odds, settings.model_copy(update={"kind": "certified"}), evidence)
    mapped = known & ~answers.nothing_found
    site_map = fit_site_map(answers.positive[mapped], log_odds[mapped], answers.weights(strata)[mapped])
    out, into = (_chosen_tier(answers, strata, goal, site_map) for goal in settings.goals.values())
    policy = Policy(
        kind="certified",
        evidence=evidence,
        unit=CHOSEN_BY_SCORE,
        units=len(answers),
        positives=int(answers.positive.sum()),
        unknown=int(np.sum(~known)),
        max_mutual_information=None,
        rule_out=with_counts(out, cases, rule_out=True),
        rule_in=with_counts(into, cases, rule_out=False),
    )
    return SiteFit(site_map, policy)
