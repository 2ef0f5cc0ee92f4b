"""Did a frozen policy's targets hold on new cases?"""

from typing import Literal

from demur.data.performance import Performance, Proportion, Rates, Record, Standing
from demur.data.policy import Metric, Policy, Tier, TierName
from demur.model.card import ModelCard
from demur.report.findings.cases import Triaged
from demur.report.findings.performance import performance
from demur.stats.binomial import lower_bound

USUAL_CONFIDENCE = 0.95


class TargetCheck(Record):
    verdict: Standing | Literal["closed"]
    metric: Metric
    target: float
    confidence: float
    observed: Proportion
    above_ceiling: bool
    """The tier's risk is shown to be above the ceiling that came with its sensitivity, so it fails on that."""


class FrozenTest(Performance):
    """A frozen model on labelled cases that played no part in it."""

    verdicts: dict[TierName, TargetCheck]

    @property
    def failed_tiers(self) -> list[TierName]:
        return [name for name, check in self.verdicts.items() if check.verdict == "fails"]


def _standing(observed: Proportion, target: float, confidence: float) -> Standing:
    """By one-sided exact bounds."""
    if lower_bound(observed.count, observed.of, confidence) >= target:
        return "holds"
    highest = 1 - lower_bound(observed.of - observed.count, observed.of, confidence)
    return "fails" if highest < target else "too_few"


def check_target(tier: Tier, rates: Rates, ceiling: float) -> TargetCheck:
    """`rates` count one case per patient."""
    confidence, observed = tier.confidence or USUAL_CONFIDENCE, rates.of_metric(tier.metric)
    above_ceiling = tier.metric == "sensitivity" and _standing(rates.npv, 1 - ceiling, confidence) == "fails"
    standing = "fails" if above_ceiling else _standing(observed, tier.target, confidence)
    return TargetCheck(
        verdict=standing if tier.is_open else "closed",
        metric=tier.metric,
        target=tier.target,
        confidence=confidence,
        observed=observed,
        above_ceiling=above_ceiling,
    )


def frozen_test(cases: Triaged, card: ModelCard) -> FrozenTest:
    return policy_test(cases, card.policy, card.policy_settings.rule_out.ceiling)


def policy_test(cases: Triaged, policy: Policy, ceiling: float) -> FrozenTest:
    found = performance(cases)
    checks = {name: check_target(tier, found.triage.by_patient, ceiling) for name, tier in policy.tiers.items()}
    return FrozenTest(**found.fields(), verdicts=checks)
