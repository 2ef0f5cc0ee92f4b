"""Certify rule-out from known positives and an unlabelled pool, with no negative label.

Sensitivity depends on the positives' scores alone. The tier's risk then follows from its share of the pool:

    risk = (1 - sensitivity) * prevalence / share

The positives must be consecutive or drawn at random, and imaged as the pool is. Nothing here can check that.
"""

import numpy as np

from demur.data.policy import ClosedBecause, Evidence, Policy, PolicySettings, RuleOut, Tier
from demur.stats.arrays import Floats
from demur.stats.binomial import errors_allowed, p_value

_POOL_SHARE = 0.1
"""The error level of the bound on the tier's share, as a part of the goal's."""


def least_share(goal: RuleOut, max_prevalence: float) -> float:
    """A tier that keeps the target and takes more than this has a risk under both the prevalence and the ceiling."""
    return (1 - goal.target) * max(max_prevalence / goal.ceiling, 1)


def fit_known_positives(
    positives: Floats, pool: Floats, settings: PolicySettings, max_prevalence: float, evidence: Evidence
) -> Policy:
    """Both have one score for each patient, which is infinite if a gate stops the case."""
    goal, repeated = settings.rule_out, settings.looks == "many"
    allowed = errors_allowed(len(positives), goal.target, goal.confidence, repeated)
    threshold = min(float(np.sort(positives)[max(allowed, 0)]), 1.0)
    inside, needed = int(np.sum(pool < threshold)), least_share(goal, max_prevalence)
    closed: ClosedBecause | None = None
    if allowed < 0:
        closed = "too_few"
    elif needed >= 1 or p_value(len(pool) - inside, len(pool), 1 - needed, repeated) > _POOL_SHARE * (
        1 - goal.confidence
    ):
        closed = "risk"
    out, into = (
        Tier(threshold=None, metric=own.metric, target=own.target, confidence=own.confidence)
        for own in settings.goals.values()
    )
    found = {"threshold": None if closed else threshold, "closed_because": closed, "counted": len(positives)}
    return Policy(
        kind="certified",
        looks=settings.looks,
        evidence=evidence,
        unit="one known positive per patient",
        units=len(positives),
        positives=len(positives),
        max_prevalence=max_prevalence,
        max_mutual_information=None,
        rule_out=out.model_copy(update=found),
        rule_in=into.model_copy(update={"closed_because": "one_class"}),
    )
