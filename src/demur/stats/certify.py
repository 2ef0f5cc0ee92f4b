"""Thresholds with a confidence bound behind them.

The bounds hold for independent cases, drawn like future ones, that played no part in choosing the
score. Several cases of one patient, or a target picked after seeing the result, void them.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from demur.schema.policy import ClosedBecause, RuleIn, RuleOut, Tier
from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.binomial import errors_allowed, trials_needed
from demur.stats.learn_then_test import certified_sizes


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
        boundaries = np.append(np.flatnonzero(np.diff(ranked)) + 1, len(score))
        favoured = np.sum((score < even_odds) == rule_out)
        return cls(ranked, np.append(0, np.cumsum(label[order] == rule_out)), boundaries, int(favoured))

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


def _by_order_statistic(side: _Side, goal: RuleOut | RuleIn) -> tuple[int, ClosedBecause]:
    """Sensitivity or specificity, then the check that the tier is of some use."""
    allowed = errors_allowed(int(side.errors[-1]), goal.target, goal.confidence)
    if allowed < 0:
        return 0, "too_few"
    size, level = side.widest(allowed), 1 - goal.confidence
    if size == 0:
        return 0, "risk"
    if isinstance(goal, RuleIn):
        return (size if side.p_useless(np.array([size]))[0] <= level else 0), "risk"
    ceiling = goal.ceiling

    def p_value(sizes: Ints) -> Floats:
        return np.maximum(side.p_rate(sizes, ceiling), side.p_useless(sizes))

    # Half of the level tries the widest tier. The other half looks for a narrower one, which keeps
    # the sensitivity and may be pure enough where the widest is not.
    if p_value(np.array([size]))[0] <= level / 2:
        return size, "risk"
    sizes = certified_sizes(side.boundaries, p_value, 1 - ceiling, level / 2)
    return int(sizes[sizes <= size].max(initial=0)), "risk"


def _by_learn_then_test(side: _Side, goal: RuleOut | RuleIn) -> tuple[int, ClosedBecause]:
    """NPV or PPV. A rare disease gives any tier a high NPV, so rule-out must also beat the prevalence."""

    def p_value(sizes: Ints) -> Floats:
        p = side.p_rate(sizes, 1 - goal.target)
        return np.maximum(p, side.p_useless(sizes)) if isinstance(goal, RuleOut) else p

    if len(side.score) - side.errors[-1] < trials_needed(goal.target, goal.confidence):
        return 0, "too_few"
    return side.before_even_odds(certified_sizes(side.boundaries, p_value, goal.target, 1 - goal.confidence)), "errors"


def _at_face_value(side: _Side, goal: RuleOut | RuleIn) -> tuple[int, ClosedBecause]:
    """The widest tier whose observed figure meets the target. No bound stands behind it."""
    sizes, errors, slack = side.boundaries, side.errors[side.boundaries], 1 - goal.target + 1e-12
    if goal.metric in ("npv", "ppv"):
        return int(sizes[(errors <= slack * sizes) & (sizes <= side.favoured)].max(initial=0)), "errors"
    meets = (errors <= slack * side.errors[-1]) & (errors * len(side.score) < side.errors[-1] * sizes)
    if isinstance(goal, RuleOut):
        meets &= errors <= goal.ceiling * sizes
    return int(sizes[meets].max(initial=0)), "risk"


def choose_tier(
    label: Bools,
    score: Floats,
    goal: RuleOut | RuleIn,
    kind: Literal["certified", "empirical"] = "certified",
    even_odds: float = 0.5,
) -> Tier:
    """One tier's threshold, from one gate-passing case per patient.

    Rule-out is `score < threshold` and rule-in is `score >= threshold`. `even_odds` is the score
    at which the calibrated probability is one half.
    """
    rule_out = isinstance(goal, RuleOut)
    confidence = goal.confidence if kind == "certified" else None
    closed = Tier(threshold=None, metric=goal.metric, target=goal.target, confidence=confidence)
    if label.all() or not label.any():
        return closed.model_copy(update={"closed_because": "one_class"})
    side = _Side.of(label, score, rule_out, even_odds)
    if kind == "empirical":
        size, reason = _at_face_value(side, goal)
    elif goal.metric in ("npv", "ppv"):
        size, reason = _by_learn_then_test(side, goal)
    else:
        size, reason = _by_order_statistic(side, goal)
    if size == 0:
        return closed.model_copy(update={"closed_because": reason})
    threshold = side.score[min(size, len(score) - 1)] if rule_out else side.score[size - 1]
    return closed.model_copy(update={"threshold": float(threshold)})
