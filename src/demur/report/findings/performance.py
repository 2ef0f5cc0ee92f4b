"""Labelled predictions: their discrimination, calibration, risk-coverage and triage, and whether targets held."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from demur.data.checked import CheckedCohort
from demur.data.performance import (
    Areas,
    AtHalf,
    BinaryRates,
    CalibrationVerdict,
    Confusion,
    Counts,
    Headline,
    Interval,
    Metrics,
    Performance,
    Proportion,
    Rates,
    Record,
    Standing,
    TierCount,
    Tiers,
    Triage,
    UncertaintyScore,
)
from demur.data.policy import Metric, Policy, Tier, TierName
from demur.model.card import Certificate
from demur.model.decide import Decisions
from demur.stats import metrics
from demur.stats.arrays import Bools, Floats, Ints, Words, divide, logit
from demur.stats.binomial import exact_interval, lower_bound
from demur.stats.metrics import ECE_VARIANT, Estimate, bootstrap, confusion, ece_floor, resample_count
from demur.stats.policy import Scored, WithSizes, counted_patients
from demur.stats.uncertainty import RiskCoverage, binary_entropy

_AREA_DRAWS = 2_000_000
_UNDEFINED = Estimate(np.nan, np.nan, np.nan)

USUAL_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Triaged(WithSizes):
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
            ranking=np.where(decisions.nothing_found, 0, decisions.probability),
            mutual_information=decisions.mutual_information,
            variance=decisions.variance,
            stopped_by=decisions.stopped_by,
            tier=decisions.tier,
            reason=decisions.reason,
            unblinded=np.zeros(len(cases), dtype=bool),
            unknown=cases.unlabelled,
            size_mm=decisions.size_mm,
            nothing_found=decisions.nothing_found,
        )

    def with_probability(self, probability: Floats) -> "Triaged":
        ranking = np.where(self.nothing_found, 0, probability)
        return replace(self, probability=probability, log_odds=logit(probability), ranking=ranking)

    @property
    def has_score(self) -> Bools:
        return np.isfinite(self.probability)

    @property
    def scored(self) -> "Triaged":
        """The cases that have both a score and a known label. Those with nothing found count as a risk of 0."""
        cases = (self if self.has_score.all() else self[self.has_score]).labelled
        return replace(cases, probability=np.where(cases.nothing_found, 0, cases.probability))

    @property
    def has_estimate(self) -> Bools:
        """The cases that the calibration is judged on."""
        return self.has_score & ~self.nothing_found & ~self.unknown

    @property
    def units(self) -> "Triaged":
        return self[self.independent]

    @property
    def wrong(self) -> Bools:
        """At a threshold of one half."""
        return np.asarray((self.probability >= 0.5) != self.label)

    def for_policy(self) -> Scored:
        stopped, unknown = self.stopped_by != "", self.unknown | self.unblinded
        return Scored(
            self.label,
            self.probability,
            self.mutual_information,
            stopped,
            self.independent,
            unknown=unknown,
            size_mm=self.size_mm,
            nothing_found=self.nothing_found,
            patient=counted_patients(self.patient, self.attributed, self.stopped_by),
        )


def proportion(count: Any, total: Any, interval: bool = True) -> Proportion:
    """`count` of `total`. The exact interval is only for counts of independent patients."""
    count, total = int(count), int(total)
    low, high = exact_interval(count, total) if interval and total else (None, None)
    return Proportion(value=float(divide(count, total)), low=low, high=high, count=count, of=total)


def _standing(found: Interval, perfect: float, close: tuple[float, float], narrow: tuple[float, float]) -> Standing:
    """`fails` takes a fault that is both clear and large, and `holds` an interval that leaves no room for one."""
    if found.value is None or found.low is None or found.high is None:
        return "too_few"
    if not found.low <= perfect <= found.high and not close[0] <= found.value <= close[1]:
        return "fails"
    return "holds" if narrow[0] <= found.low and found.high <= narrow[1] else "too_few"


def _against_target(observed: Proportion, target: float, confidence: float) -> Standing:
    """By one-sided exact bounds."""
    if lower_bound(observed.count, observed.of, confidence) >= target:
        return "holds"
    highest = 1 - lower_bound(observed.of - observed.count, observed.of, confidence)
    return "fails" if highest < target else "too_few"


def calibration_standing(found: Metrics) -> Standing:
    both = {
        _standing(found.calibration_slope, 1, close=(0.8, 1.25), narrow=(2 / 3, 1.5)),
        _standing(found.calibration_intercept, 0, close=(-0.25, 0.25), narrow=(-0.5, 0.5)),
    }
    if "fails" in both:
        return "fails"
    return "holds" if both == {"holds"} else "too_few"


def _why_undefined(cases: Triaged, found: Metrics) -> list[str]:
    if not len(cases):
        return ["No case has a score, so no metric is defined."]
    reasons = []
    if len(np.unique(cases.label)) == 1:
        side = "positive" if cases.label[0] else "negative"
        reasons.append(
            f"Every case is {side}. AUROC, average precision and the calibration slope and intercept need both classes."
        )
    elif found.calibration_slope.value is None:
        reasons.append("The classes' probabilities do not overlap, or do not vary, so no calibration slope exists.")
    if any(metric.value is not None and metric.low is None for _, metric in found):
        reasons.append(
            "An interval is left out where there are under ten patients, or too few of one class to resample."
        )
    return reasons


def headline(cases: Triaged) -> Headline:
    cases, estimates = cases.scored, dict.fromkeys(Metrics.model_fields, _UNDEFINED)
    if len(cases):
        estimates |= metrics.discrimination(cases.label, cases.ranking, cases.patient)
    if len(estimated := cases[cases.has_estimate]):
        estimates |= metrics.calibration(estimated.label, estimated.probability, estimated.log_odds, estimated.patient)
    found = Metrics(**{name: Interval.of_estimate(estimate) for name, estimate in estimates.items()})
    prevalence = float(estimated.label.mean()) if len(estimated) else np.nan
    calibration = CalibrationVerdict(
        verdict=calibration_standing(found),
        ece_variant=ECE_VARIANT,
        ece_floor=ece_floor(estimated.probability) if len(estimated) else None,
        brier_of_prevalence=prevalence * (1 - prevalence),
    )
    return Headline(
        metrics=found,
        calibration=calibration,
        scored_cases=len(cases),
        nothing_found=int(cases.nothing_found.sum()),
        resamples=resample_count(len(cases)),
        undefined=_why_undefined(cases, found),
    )


def confusion_at(label: Bools, probability: Floats, threshold: float = 0.5) -> Confusion:
    return Confusion.model_validate(confusion(label, probability >= threshold))


def at_half(cases: Triaged) -> AtHalf:
    """The confusion matrix at 0.5: for every case, and with exact intervals for one case per patient."""
    cases, units = cases.scored, cases.scored.units
    cells = confusion_at(units.label, units.probability)
    by_patient = BinaryRates[Proportion](
        accuracy=proportion(cells.tp + cells.tn, len(units)),
        sensitivity=proportion(cells.tp, cells.tp + cells.fn),
        specificity=proportion(cells.tn, cells.tn + cells.fp),
        ppv=proportion(cells.tp, cells.tp + cells.fp),
        npv=proportion(cells.tn, cells.tn + cells.fn),
    )
    return AtHalf(by_case=confusion_at(cases.label, cases.probability), by_patient=by_patient)


def uncertainty_scores(cases: Triaged) -> dict[UncertaintyScore, Floats]:
    """Disagreement is left out where there is only one member."""
    doubt = expit(-np.abs(cases.log_odds))
    scores: dict[UncertaintyScore, Floats] = {"msp": doubt, "entropy": binary_entropy(doubt)}
    if np.isfinite(cases.variance).all() and cases.variance.any():
        scores["mutual_information"], scores["variance"] = cases.mutual_information, cases.variance
    scores["random"] = np.zeros(len(cases))
    return scores


def _areas(wrong: Bools, level: Ints, rows: Ints) -> Floats:
    curve = RiskCoverage.of_levels(wrong[rows], level[rows])
    return np.array([curve.aurc, curve.augrc])


def selective(cases: Triaged) -> dict[UncertaintyScore, Areas]:
    """AURC and AUGRC of each uncertainty score. Cohorts of over 10,000 cases get no intervals."""
    cases, found = cases.scored, {}
    if not len(cases):
        return {}
    count = min(_AREA_DRAWS // len(cases), 1000)
    for name, score in uncertainty_scores(cases).items():
        areas = partial(_areas, cases.wrong, np.unique(score, return_inverse=True)[1])
        if count >= 200:
            aurc, augrc = bootstrap(areas, cases.patient, count=count)
        else:
            aurc, augrc = (Estimate(area, np.nan, np.nan) for area in areas(np.arange(len(cases))))
        found[name] = Areas(aurc=Interval.of_estimate(aurc), augrc=Interval.of_estimate(augrc))
    return found


def counts(cases: Triaged) -> Counts:
    return Counts(
        cases=len(cases),
        patients=len(np.unique(cases.patient[cases.attributed])),
        positives=int(cases.label.sum()),
        prevalence=float(cases.label.mean()),
    )


def rates(label: Bools, tier: Words, interval: bool = False, unknown: Bools | None = None) -> Rates:
    """The share of cases in each tier, and the policy's accuracy.

    An `unknown` label is an error if its case is decided, and otherwise counts only toward the shares.
    """

    def share(hits: Bools) -> Proportion:
        return proportion(hits.sum(), len(hits), interval)

    out, into = tier == "rule_out", tier == "rule_in"
    known = np.full(len(label), True) if unknown is None else ~unknown
    positive, negative = np.where(known, label, out), np.where(known, ~label, into)
    return Rates(
        decided=share(out | into),
        rule_out=share(out),
        review=share(~out & ~into),
        rule_in=share(into),
        sensitivity=share(~out[positive]),
        npv=share(negative[out]),
        ppv=share(positive[into]),
        specificity=share(~into[negative]),
        prevalence=share(label[known]),
    )


def performance(cases: Triaged) -> Performance:
    """Every figure of the cases whose label is known."""
    cases = cases.labelled
    units = cases.units

    def in_tier(name: str) -> TierCount:
        inside, units_inside = cases.label[cases.tier == name], units.label[units.tier == name]
        risk = proportion(units_inside.sum(), len(units_inside))
        return TierCount(cases=len(inside), positives=int(inside.sum()), negatives=int(np.sum(~inside)), risk=risk)

    triage = Triage(
        tiers=Tiers(rule_out=in_tier("rule_out"), review=in_tier("review"), rule_in=in_tier("rule_in")),
        reasons=dict(Counter(cases.reason[cases.tier == "review"]).most_common()),
        by_case=rates(cases.label, cases.tier),
        by_patient=rates(units.label, units.tier, interval=True),
    )
    return Performance(
        **counts(cases).fields(),
        **headline(cases).fields(),
        at_half=at_half(cases),
        selective=selective(cases),
        triage=triage,
    )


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


def check_target(tier: Tier, rates: Rates, ceiling: float) -> TargetCheck:
    """`rates` count one case per patient."""
    confidence, observed = tier.confidence or USUAL_CONFIDENCE, rates.of_metric(tier.metric)
    above_ceiling = tier.metric == "sensitivity" and _against_target(rates.npv, 1 - ceiling, confidence) == "fails"
    standing = "fails" if above_ceiling else _against_target(observed, tier.target, confidence)
    return TargetCheck(
        verdict=standing if tier.is_open else "closed",
        metric=tier.metric,
        target=tier.target,
        confidence=confidence,
        observed=observed,
        above_ceiling=above_ceiling,
    )


def policy_test(cases: Triaged, policy: Policy, ceiling: float) -> FrozenTest:
    """The labelled cases' figures and each tier's verdict. A target holds only if no unknown label could undo it."""
    found, units = performance(cases), cases.units
    at_worst = rates(units.label, units.tier, unknown=units.unknown | units.unblinded)
    checks = {name: check_target(tier, found.triage.by_patient, ceiling) for name, tier in policy.tiers.items()}
    for name, tier in policy.tiers.items():
        if checks[name].verdict == "holds" and check_target(tier, at_worst, ceiling).verdict != "holds":
            checks[name] = checks[name].model_copy(update={"verdict": "too_few"})
    return FrozenTest(**found.fields(), verdicts=checks)


def frozen_test(cases: Triaged, certificate: Certificate) -> FrozenTest:
    return policy_test(cases, certificate.policy, certificate.settings.rule_out.ceiling)
