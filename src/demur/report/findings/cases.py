"""Labelled predictions as the analyses read them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.data.checked import CheckedCohort
from demur.data.performance import Proportion
from demur.model.decide import Decisions
from demur.stats.arrays import Bools, Floats, Ints, WithLabels, Words, divide, logit
from demur.stats.binomial import exact_interval
from demur.stats.policy import Scored


@dataclass(frozen=True)
class Triaged(WithLabels):
    """Cases in key order. Blank and unreadable ones have a tier, and NaN for their scores."""

    patient: Ints
    attributed: Bools
    """False for a case that may be another patient's."""
    independent: Bools
    """The one case of each patient that exact bounds count."""
    probability: Floats
    log_odds: Floats
    ranking: Floats
    """Orders the cases as the probability does, without the ties that rounding makes at 0 and 1."""
    mutual_information: Floats
    variance: Floats
    stopped_by: Words
    tier: Words
    reason: Words
    unblinded: Bools
    """The label came from someone who had seen the model's answer. Metrics use it, and no bound trusts it."""

    @classmethod
    def of(cls, cases: CheckedCohort, decisions: Decisions) -> "Triaged":
        return cls(
            label=cases.label,
            patient=cases.group,
            attributed=~cases.patients.unattributed,
            independent=cases.patients.independent,
            probability=decisions.probability,
            log_odds=logit(decisions.probability),
            ranking=decisions.probability,
            mutual_information=decisions.mutual_information,
            variance=decisions.variance,
            stopped_by=decisions.stopped_by,
            tier=decisions.tier,
            reason=decisions.reason,
            unblinded=np.zeros(len(cases), dtype=bool),
            unknown=cases.unlabelled,
        )

    def with_probability(self, probability: Floats) -> "Triaged":
        return replace(self, probability=probability, log_odds=logit(probability), ranking=probability)

    @property
    def has_score(self) -> Bools:
        return np.isfinite(self.probability)

    @property
    def scored(self) -> "Triaged":
        """The cases that have both a score and a known label."""
        return (self if self.has_score.all() else self[self.has_score]).labelled

    @property
    def units(self) -> "Triaged":
        return self[self.independent]

    @property
    def wrong(self) -> Bools:
        """At a threshold of one half."""
        return np.asarray((self.probability >= 0.5) != self.label)

    def for_policy(self) -> Scored:
        stopped, unknown = self.stopped_by != "", self.unknown | self.unblinded
        return Scored(self.label, self.probability, self.mutual_information, stopped, self.independent, unknown=unknown)


def proportion(count: Any, total: Any, interval: bool = True) -> Proportion:
    """`count` of `total`. The exact interval is only for counts of independent patients."""
    count, total = int(count), int(total)
    low, high = exact_interval(count, total) if interval and total else (None, None)
    return Proportion(value=float(divide(count, total)), low=low, high=high, count=count, of=total)
