"""Thresholds with a confidence bound behind them.

The bounds hold for independent cases, drawn like future ones, that played no part in choosing the
score. Several cases of one patient, or a target picked after seeing the result, void them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from demur.schema.model import SiteMap
from demur.schema.policy import ClosedBecause, RuleIn, RuleOut, Tier
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.binomial import errors_allowed, trials_needed
from demur.stats.learn_then_test import certified_sizes, starting_sizes
from demur.stats.site import apply_site_map

_Kind = Literal["certified", "empirical"]


def _boundaries(ranked: Floats) -> Ints:
    """The tier sizes that split no tie, ascending. The last is the number of cases."""
    return np.append(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1, len(ranked))


@dataclass(frozen=True)
class _Side:
    """Cases as one tier sees them, most confident first. A tier is the first `size` of them."""

    score: Floats
    errors: Ints
    """`errors[size]` counts the cases of the wrong class in a tier of that size."""
    boundaries: Ints
    favoured: int
    """How many cases the calibrated probability puts on this tier's side of one half."""

    @classmethod
    def of(cls, label: Bools, score: Floats, rule_out: bool, even_odds: float) -> "_Side":
        order = np.argsort(score if rule_out else -score, kind="stable")
        ranked = score[order]
        favoured = np.sum((score < even_odds) == rule_out)
        return cls(ranked, np.append(0, np.cumsum(label[order] == rule_out)), _boundaries(ranked), int(favoured))

    def widest(self, errors: int) -> int:
        """The largest tier with at most so many errors."""
        return int(self.boundaries[self.errors[self.boundaries] <= errors].max(initial=0))

    def p_rate(self, sizes: Ints, rate: float) -> Floats:
        """P-values against 'the tier's error rate is `rate` or more'."""
        return np.asarray(stats.binom.cdf(self.errors[sizes], sizes, rate))

    def p_useless(self, sizes: Ints) -> Floats:
        """P-values against 'the tier is no purer than the cohort' (Fisher's exact test)."""
        cases = len(self.score)
        right = cases - self.errors[-1]
        return np.asarray(stats.hypergeom.sf(sizes - self.errors[sizes] - 1, cases, right, sizes))

    def before_even_odds(self, sizes: Ints) -> int:
        """The largest of `sizes` that takes in no case which the model itself leans against, if one does."""
        return int(sizes[sizes <= self.favoured].max(initial=sizes.min())) if len(sizes) else 0


class _Choice(NamedTuple):
    """A tier's size, and the reason to give if that is 0."""

    size: int
    closed_because: ClosedBecause


def _by_order_statistic(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """Sensitivity or specificity, then a second bound, at the same confidence, on the tier's risk.

    Every tier up to the order statistic keeps the target, but a narrower tier need not be purer. So
    the risk is tested in a fixed sequence, from the widest tier inward, which ends at the first failure.
    """
    allowed = errors_allowed(int(side.errors[-1]), goal.target, goal.confidence)
    if allowed < 0:
        return _Choice(0, "too_few")
    widest, level = side.widest(allowed), 1 - goal.confidence
    usable = usable[usable <= widest]
    if not len(usable):
        return _Choice(0, "risk")
    size = int(usable[-1])
    sequence = side.boundaries[(size <= side.boundaries) & (side.boundaries <= widest)]
    if isinstance(goal, RuleIn):
        return _Choice(size if np.all(side.p_useless(sequence) <= level) else 0, "risk")
    ceiling = goal.ceiling

    def p_value(sizes: Ints) -> Floats:
        return np.maximum(side.p_rate(sizes, ceiling), side.p_useless(sizes))

    # Half of the level goes to that sequence. The other half looks for a narrower tier, which may be
    # pure enough where the widest is not.
    if np.all(p_value(sequence) <= level / 2):
        return _Choice(size, "risk")
    certified = certified_sizes(side.boundaries, p_value, 1 - ceiling, level / 2)
    return _Choice(int(certified[np.isin(certified, usable)].max(initial=0)), "risk")


def _by_learn_then_test(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """NPV or PPV. A rare disease gives any tier a high NPV, so rule-out must also beat the prevalence."""

    def p_value(sizes: Ints) -> Floats:
        p = side.p_rate(sizes, 1 - goal.target)
        return np.maximum(p, side.p_useless(sizes)) if isinstance(goal, RuleOut) else p

    cases, level = len(side.score), 1 - goal.confidence
    if cases - side.errors[-1] < trials_needed(goal.target, goal.confidence):
        return _Choice(0, "too_few")
    certified = certified_sizes(side.boundaries, p_value, goal.target, level)
    if len(certified) and usable.max(initial=0) < starting_sizes(cases, goal.target, level)[0]:
        return _Choice(0, "too_few")
    return _Choice(side.before_even_odds(certified[np.isin(certified, usable)]), "errors")


def _at_face_value(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """The widest tier whose observed figure meets the target. No bound stands behind it."""
    errors, slack = side.errors[usable], 1 - goal.target + 1e-12
    if goal.metric in ("npv", "ppv"):
        meets = (errors <= slack * usable) & (usable <= side.favoured)
        return _Choice(int(usable[meets].max(initial=0)), "errors")
    meets = (errors <= slack * side.errors[-1]) & (errors * len(side.score) < side.errors[-1] * usable)
    if isinstance(goal, RuleOut):
        meets &= errors <= goal.ceiling * usable
    return _Choice(int(usable[meets].max(initial=0)), "risk")


@dataclass(frozen=True)
class _Search:
    """The search for one tier.

    The sizes that pass are certified all at once, and `usable` and `room` only pick among them. So
    both may depend on the labels at no cost to the bound.
    """

    side: _Side
    goal: RuleOut | RuleIn
    kind: _Kind
    usable: Ints
    """The sizes, ascending, that a deployed threshold can cut off exactly."""

    @classmethod
    def of(
        cls, label: Bools, score: Floats, goal: RuleOut | RuleIn, kind: _Kind, even_odds: float, site: SiteMap | None
    ) -> "_Search":
        rule_out = isinstance(goal, RuleOut)
        side = _Side.of(label, score, rule_out, even_odds)
        # Near 0 and 1, a site map rounds distinct scores to one value, and no threshold parts them again.
        usable = _boundaries(apply_site_map(site, side.score))
        # Rule-out's threshold is the score of the first case that it leaves out, so there must be one.
        return cls(side, goal, kind, usable[:-1] if rule_out else usable)

    def within(self, room: int) -> _Choice:
        """The tier to deploy, if it may take no more than `room` cases."""
        if self.side.errors[-1] in (0, len(self.side.score)):
            return _Choice(0, "one_class")
        usable = self.usable[self.usable <= room]
        if self.kind == "empirical":
            return _at_face_value(self.side, self.goal, usable)
        if self.goal.metric in ("npv", "ppv"):
            return _by_learn_then_test(self.side, self.goal, usable)
        return _by_order_statistic(self.side, self.goal, usable)

    def tier(self, choice: _Choice) -> Tier:
        goal, is_open = self.goal, choice.size > 0
        at_threshold = choice.size if isinstance(goal, RuleOut) else choice.size - 1
        return Tier(
            threshold=float(self.side.score[at_threshold]) if is_open else None,
            metric=goal.metric,
            target=goal.target,
            confidence=goal.confidence if self.kind == "certified" else None,
            closed_because=None if is_open else choice.closed_because,
        )


def choose_tier(
    label: Bools, score: Floats, goal: RuleOut | RuleIn, kind: _Kind = "certified", even_odds: float = 0.5
) -> Tier:
    """One tier's threshold, from one gate-passing case per patient, with no regard to the other tier.

    Rule-out is `score < threshold` and rule-in is `score >= threshold`. `even_odds` is the score
    at which the calibrated probability is one half.
    """
    search = _Search.of(label, score, goal, kind, even_odds, site=None)
    return search.tier(search.within(len(score)))


def choose_tiers(
    label: Bools,
    score: Floats,
    rule_out: RuleOut,
    rule_in: RuleIn,
    kind: _Kind = "certified",
    even_odds: float = 0.5,
    site_map: SiteMap | None = None,
) -> tuple[Tier, Tier]:
    """Rule-out and rule-in, as `choose_tier` gives them unless they overlap.

    Cases that both would take go to review: each tier falls back to the widest of its own certified
    sizes that stays clear of them, and closes if it has none. Every threshold cuts these cases at the
    same place before and after `site_map`.
    """
    cases = len(score)
    low = _Search.of(label, score, rule_out, kind, even_odds, site_map)
    high = _Search.of(label, score, rule_in, kind, even_odds, site_map)
    out, into = low.within(cases), high.within(cases)
    if out.size + into.size > cases:
        out, into = low.within(cases - into.size), high.within(cases - out.size)
    return low.tier(out), high.tier(into)
