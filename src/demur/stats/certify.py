"""Thresholds with a confidence bound behind them.

The bounds hold for independent cases, drawn like future ones, that played no part in choosing the
score. Several cases of one patient, or a target picked after seeing the result, void them.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import scipy

from demur.data.policy import Bound, ClosedBecause, RuleIn, RuleOut, SiteMap, Tier
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.binomial import errors_allowed, log_evidence, log_evidence_against, lower_bound, p_value, trials_needed
from demur.stats.calibration import apply_site_map

_Kind = Literal["certified", "expected", "empirical"]

_GROWTH = 1.02
_START_ERRORS = (0, 3, 12, 24, 48, 96, 192, 384, 768)
_LAST_START_SHARE = 0.5


def _boundaries(ranked: Floats) -> Ints:
    """The tier sizes that split no tie, ascending. The last is the number of cases."""
    return np.append(np.flatnonzero(ranked[1:] != ranked[:-1]) + 1, len(ranked))


class WrongClass(NamedTuple):
    """The patients of the class that a tier should not take, which a sensitivity or a specificity is a share of."""

    patients: int
    score: Floats
    """Of each patient who would be an error inside the tier. That leaves out those whom a gate stops, and adds those
    with no label."""


class _Side:
    """Cases as one tier sees them, most confident first. A tier is the first `size` of them.

    `errors[size]` counts the cases in such a tier that are of the wrong class or have no label, and `known_errors`
    only the labelled ones. `wrong_class` counts all the cases known to be of the class that the tier should not
    take, and `favoured` those that the calibrated probability puts on this tier's side of one half. `misses[size]`
    counts the tier's errors among `trials` patients of that class.
    """

    def __init__(
        self,
        label: Bools,
        score: Floats,
        rule_out: bool,
        even_odds: float,
        unknown: Bools,
        of_class: WrongClass | None,
        repeated: bool,
    ) -> None:
        order = np.argsort(score if rule_out else -score, kind="stable")
        wrong = (label == rule_out) & ~unknown
        self.score: Floats = score[order]
        self.errors: Ints = np.append(0, np.cumsum((wrong | unknown)[order]))
        self.known_errors: Ints = np.append(0, np.cumsum(wrong[order]))
        self.boundaries = _boundaries(self.score)
        self.wrong_class = int(wrong.sum())
        self.favoured = int(np.sum((score < even_odds) == rule_out))
        self.repeated = repeated
        self.trials, taken = of_class or (self.wrong_class, score[wrong | unknown])
        below = np.searchsorted(
            np.sort(taken), np.append(self.score, np.inf) if rule_out else np.append(np.inf, self.score)
        )
        self.misses: Ints = below if rule_out else len(taken) - below

    def widest(self, misses: int) -> int:
        """The largest tier with at most so many misses."""
        return int(self.boundaries[self.misses[self.boundaries] <= misses].max(initial=0))

    def p_rate(self, sizes: Ints, rate: float) -> Floats:
        """P-values against 'the tier's error rate is `rate` or more'."""
        return p_value(self.errors[sizes], sizes, rate, self.repeated)

    def p_useless(self, sizes: Ints) -> Floats:
        """P-values against 'the tier is no purer than the cohort' (Fisher's exact test).

        For repeated looks it is from two e-values, that the tier's risk is below the cohort's and the rest's above.
        """
        cases, inside, outside = len(self.score), self.errors[sizes], self.wrong_class - self.known_errors[sizes]
        if not self.repeated:
            return np.asarray(scipy.stats.hypergeom.sf(sizes - inside - 1, cases, cases - inside - outside, sizes))
        pure = np.clip(1 - (inside + outside) / cases, 1e-9, 1 - 1e-9)
        evidence = log_evidence(sizes - inside, inside, pure) + log_evidence_against(
            cases - sizes - outside, outside, pure
        )
        return np.asarray(np.exp(-np.maximum(evidence, 0)))

    def before_even_odds(self, sizes: Ints) -> int:
        """The largest of `sizes` that takes in no case which the model itself leans against, if one does."""
        return int(sizes[sizes <= self.favoured].max(initial=sizes.min())) if len(sizes) else 0


class _Choice(NamedTuple):
    """A tier's size, and the reason to give if that is 0."""

    size: int
    closed_because: ClosedBecause


@lru_cache(maxsize=256)
def starting_sizes(cases: int, target: float, level: float, repeated: bool = False) -> tuple[int, ...]:
    """Tier sizes at which a test sequence starts: the smallest that could pass with 0, 3, 12... errors."""
    for count in range(len(_START_ERRORS), 1, -1):
        if trials_needed(target, 1 - level / count, _START_ERRORS[count - 1], repeated) <= _LAST_START_SHARE * cases:
            return tuple(trials_needed(target, 1 - level / count, errors, repeated) for errors in _START_ERRORS[:count])
    return (trials_needed(target, 1 - level, repeated=repeated),)


def certified_sizes(
    boundaries: Ints, p_of: Callable[[Ints], Floats], target: float, level: float, repeated: bool = False
) -> Ints:
    """The tier sizes that pass. With probability `1 - level`, none of them misses its target.

    This is Learn-then-Test, so the error rate need not be monotone in the threshold. `boundaries` are the sizes
    that split no tie, ascending; the last is the number of cases. Candidates and starting points never depend on
    the labels. Testing follows the fallback procedure (Wiens, 2003): each starting point owns a share of the error
    level, a candidate that passes hands its level on to the next, and one that fails loses it. So one unlucky
    error among the most confident cases costs a share, not the tier.
    """
    cases = int(boundaries[-1])
    starts = np.array(starting_sizes(cases, target, level, repeated))
    if starts[0] > cases:
        return boundaries[:0]
    steps = int(np.log(cases / starts[0]) / np.log(_GROWTH)) + 1
    wanted = np.concatenate([starts, np.minimum(starts[0] * _GROWTH ** np.arange(steps), cases), [cases]])
    sizes = np.unique(boundaries[np.searchsorted(boundaries, wanted)])
    owned = np.bincount(np.searchsorted(sizes, starts), minlength=len(sizes)) * level / len(starts)
    passed, carried = np.zeros(len(sizes), dtype=bool), 0.0
    for index, p in enumerate(p_of(sizes)):
        carried += owned[index]
        passed[index] = carried > 0 and p <= carried
        carried *= passed[index]
    return sizes[passed]


def _by_order_statistic(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """Sensitivity or specificity, then a second bound, at the same confidence, on the tier's risk.

    Every tier up to the order statistic keeps the target, but a narrower tier need not be purer. So
    the risk is tested in a fixed sequence, from the widest tier inward, which ends at the first failure.
    """
    allowed = errors_allowed(side.trials, goal.target, goal.confidence, side.repeated)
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

    def p_of(sizes: Ints) -> Floats:
        return np.maximum(side.p_rate(sizes, ceiling), side.p_useless(sizes))

    # Half of the level goes to that sequence. The other half looks for a narrower tier, which may be
    # pure enough where the widest is not.
    if np.all(p_of(sequence) <= level / 2):
        return _Choice(size, "risk")
    certified = certified_sizes(side.boundaries, p_of, 1 - ceiling, level / 2, side.repeated)
    return _Choice(int(certified[np.isin(certified, usable)].max(initial=0)), "risk")


def _by_learn_then_test(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """NPV or PPV. A rare disease gives any tier a high NPV, so rule-out must also beat the prevalence."""

    def p_of(sizes: Ints) -> Floats:
        p = side.p_rate(sizes, 1 - goal.target)
        return np.maximum(p, side.p_useless(sizes)) if isinstance(goal, RuleOut) else p

    cases, level = len(side.score), 1 - goal.confidence
    if cases - side.errors[-1] < trials_needed(goal.target, goal.confidence, repeated=side.repeated):
        return _Choice(0, "too_few")
    certified = certified_sizes(side.boundaries, p_of, goal.target, level, side.repeated)
    if len(certified) and usable.max(initial=0) < starting_sizes(cases, goal.target, level, side.repeated)[0]:
        return _Choice(0, "too_few")
    return _Choice(side.before_even_odds(certified[np.isin(certified, usable)]), "errors")


def _errors_on_average(side: _Side, goal: RuleOut | RuleIn) -> int:
    """A new case of the wrong class is as likely to fall in any of the n + 1 gaps between those seen."""
    return math.floor((side.trials + 1) * (1 - goal.target) + 1e-9) - 1


def _pure_at_face_value(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> Bools:
    errors = side.errors[usable]
    purer = errors * len(side.score) < side.wrong_class * usable
    return np.asarray(purer & (errors <= goal.ceiling * usable) if isinstance(goal, RuleOut) else purer)


def _on_average(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """Conformal risk control. The checks on the tier's risk only ever narrow it.

    The ceiling counts one more error than was seen, or a useless model would pass it with a few lucky cases.
    """
    if (allowed := _errors_on_average(side, goal)) < 0:
        return _Choice(0, "too_few")
    meets = (side.misses[usable] <= allowed) & _pure_at_face_value(side, goal, usable)
    if isinstance(goal, RuleOut):
        meets &= side.errors[usable] + 1 <= goal.ceiling * (usable + 1) + 1e-9
    return _Choice(int(usable[meets].max(initial=0)), "risk")


def _at_face_value(side: _Side, goal: RuleOut | RuleIn, usable: Ints) -> _Choice:
    """The widest tier whose observed figure meets the target. No bound stands behind it."""
    errors, slack = side.errors[usable], 1 - goal.target + 1e-12
    if goal.metric in ("npv", "ppv"):
        meets = (errors <= slack * usable) & (usable <= side.favoured)
        return _Choice(int(usable[meets].max(initial=0)), "errors")
    meets = (errors <= slack * side.wrong_class) & _pure_at_face_value(side, goal, usable)
    return _Choice(int(usable[meets].max(initial=0)), "risk")


class _TierSearch:
    """The search for one tier.

    The sizes that pass are certified all at once, and `usable` and `room` only pick among them. So
    both may depend on the labels at no cost to the bound.
    """

    def __init__(
        self,
        label: Bools,
        score: Floats,
        goal: RuleOut | RuleIn,
        kind: _Kind,
        even_odds: float,
        site: SiteMap | None,
        unknown: Bools | None,
        too_small: Bools | None,
        of_class: WrongClass | None,
        repeated: bool,
    ) -> None:
        rule_out = isinstance(goal, RuleOut)
        if too_small is not None and not rule_out:
            # They rank last, where no threshold reaches them, and so still count among the cases not ruled in.
            score = np.where(too_small, -np.inf, score)
        self.goal, self.kind = goal, kind
        unknown = np.zeros_like(label) if unknown is None else unknown
        self.side = _Side(label, score, rule_out, even_odds, unknown, of_class, repeated)
        # The sizes that a deployed threshold can cut off exactly. Near 0 and 1, a site map rounds distinct scores
        # to one value, and no threshold parts them again.
        usable = _boundaries(apply_site_map(site, self.side.score))
        # Rule-out's threshold is the score of the first case that it leaves out, so there must be one.
        self.usable = usable[:-1] if rule_out else usable[usable <= np.sum(score > -np.inf)]

    def within(self, room: int) -> _Choice:
        """The tier to deploy, if it may take no more than `room` cases."""
        if self.side.wrong_class == 0 or self.side.errors[-1] == len(self.side.score):
            return _Choice(0, "one_class")
        usable = self.usable[self.usable <= room]
        if self.kind == "empirical":
            return _at_face_value(self.side, self.goal, usable)
        if self.goal.metric in ("npv", "ppv"):
            return _by_learn_then_test(self.side, self.goal, usable)
        return (_on_average if self.kind == "expected" else _by_order_statistic)(self.side, self.goal, usable)

    def _bound_on_average(self) -> Bound:
        trials, confidence = self.side.trials, self.goal.confidence
        right = trials - _errors_on_average(self.side, self.goal)
        return Bound(value=lower_bound(right, trials, confidence), confidence=confidence)

    def tier(self, choice: _Choice) -> Tier:
        goal, is_open = self.goal, choice.size > 0
        at_threshold = choice.size if isinstance(goal, RuleOut) else choice.size - 1
        on_average = self.kind == "expected" and goal.metric in ("sensitivity", "specificity")
        return Tier(
            threshold=float(self.side.score[at_threshold]) if is_open else None,
            metric=goal.metric,
            target=goal.target,
            confidence=None if on_average or self.kind == "empirical" else goal.confidence,
            lower_bound=self._bound_on_average() if on_average and is_open else None,
            closed_because=None if is_open else choice.closed_because,
            counted=self.side.trials if goal.metric in ("sensitivity", "specificity") else None,
        )


def choose_tier(
    label: Bools,
    score: Floats,
    goal: RuleOut | RuleIn,
    kind: _Kind = "certified",
    even_odds: float = 0.5,
    unknown: Bools | None = None,
    too_small: Bools | None = None,
    of_class: WrongClass | None = None,
    repeated: bool = False,
) -> Tier:
    """One tier's threshold, from one gate-passing case per patient, with no regard to the other tier.

    Rule-out is `score < threshold` and rule-in is `score >= threshold`. `even_odds` is the score
    at which the calibrated probability is one half. Rule-in takes no case that is `too_small`.
    With `repeated`, the bound holds however often it is tried as the cases grow.
    """
    search = _TierSearch(label, score, goal, kind, even_odds, None, unknown, too_small, of_class, repeated)
    return search.tier(search.within(len(score)))


def choose_tiers(
    label: Bools,
    score: Floats,
    rule_out: RuleOut,
    rule_in: RuleIn,
    kind: _Kind = "certified",
    even_odds: float = 0.5,
    site_map: SiteMap | None = None,
    unknown: Bools | None = None,
    too_small: Bools | None = None,
    of_classes: tuple[WrongClass | None, WrongClass | None] = (None, None),
    repeated: bool = False,
) -> tuple[Tier, Tier]:
    """Rule-out and rule-in, as `choose_tier` gives them unless they overlap.

    Cases that both would take go to review: each tier falls back to the widest of its own certified
    sizes that stays clear of them, and closes if it has none. Every threshold cuts these cases at the
    same place before and after `site_map`. A case whose label is `unknown` counts as whichever class would
    make each tier look worse.
    """
    cases = len(score)
    low = _TierSearch(label, score, rule_out, kind, even_odds, site_map, unknown, too_small, of_classes[0], repeated)
    high = _TierSearch(label, score, rule_in, kind, even_odds, site_map, unknown, too_small, of_classes[1], repeated)
    out, into = low.within(cases), high.within(cases)
    below, above = low.tier(out).threshold, high.tier(into).threshold
    if below is not None and above is not None and above < below:
        out, into = low.within(int(np.sum(score < above))), high.within(int(np.sum(high.side.score >= below)))
    return low.tier(out), high.tier(into)
