"""How one method does on one shifted cohort: the rows of `results.csv`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import entr

from demur.data.cohort import Problem
from demur.data.performance import Interval, Record
from demur.data.policy import Policy
from demur.report.findings.performance import Triaged
from demur.report.findings.study import ClassCount
from demur.report.text import Verdict, number, share
from demur.stats.arrays import Bools, Floats, Ints, divide
from demur.stats.binomial import exact_interval
from demur.stats.metrics import Estimate, Ranking, bootstrap, brier, ece, fpr_at_tpr
from demur.stats.uncertainty import RiskCoverage, binary_entropy
from demur.studies.benchmark.suite import FEW_SHOT, INTERNAL, MEAN_COLOUR

ALL = "all"
_RESAMPLES = 1000
_MEASURES = ("accuracy", "entropy", "auroc", "aupr", "fpr", "ece", "brier", "augrc")
Row = tuple[str, str, Estimate]
"""Subset, metric and estimate."""

_COLOUR_SUFFICES = 0.9


@dataclass(frozen=True)
class Outcome:
    """A method's answers on a cohort. `scores` are its OOD scores, higher for stranger cases."""

    cases: Triaged
    classes: np.ndarray
    tier_without_gate: np.ndarray
    scores: Mapping[str, Floats]


def _measures(label: Bools, probability: Floats) -> Floats:
    wrong, entropy = (probability >= 0.5) != label, binary_entropy(probability)
    areas = Ranking.of(label, probability).areas(np.arange(len(label)))
    calibration = ece(label, probability), brier(label, probability)
    return np.array(
        [
            1 - wrong.mean(),
            entropy.mean(),
            *areas,
            fpr_at_tpr(label, probability),
            *calibration,
            RiskCoverage.of(wrong, entropy).augrc,
        ]
    )


def _share(hits: Bools, patient: Ints) -> Estimate:
    """A bootstrap of no hits, or of all, claims certainty, so those get the exact interval over patients."""
    if hits.all() or not hits.any():
        patients = len(np.unique(patient))
        return Estimate(float(hits.mean()), *exact_interval(patients * int(hits.all()), patients))
    return bootstrap(lambda rows: np.array([hits[rows].mean()]), patient, count=_RESAMPLES)[0]


def _classification(cases: Triaged, tier_without_gate: np.ndarray, subset: str) -> Iterator[Row]:
    estimates = bootstrap(
        lambda rows: _measures(cases.label[rows], cases.probability[rows]), cases.patient, count=_RESAMPLES
    )
    found = dict(zip(_MEASURES, estimates, strict=True)) | {"accuracy": _share(~cases.wrong, cases.patient)}
    if subset != ALL:
        found = {"sensitivity" if cases.label[0] else "specificity": found["accuracy"], "entropy": found["entropy"]}
    wrong_tier = np.where(cases.label, "rule_out", "rule_in")
    found |= {
        "cases": Estimate(len(cases), np.nan, np.nan),
        "reviewed": _share(cases.tier == "review", cases.patient),
        "wrong_unreviewed": _share(cases.tier == wrong_tier, cases.patient),
        "wrong_unreviewed_count": Estimate(int(np.sum(cases.tier == wrong_tier)), np.nan, np.nan),
        "wrong_unreviewed_without_gate": _share(tier_without_gate == wrong_tier, cases.patient),
    }
    return ((subset, metric, estimate) for metric, estimate in found.items())


def _separation(strange: Bools, score: Floats, patient: Ints) -> list[Estimate]:
    ranking = Ranking.of(strange, score)
    return bootstrap(
        lambda rows: np.append(ranking.areas(rows), fpr_at_tpr(strange[rows], score[rows])), patient, count=_RESAMPLES
    )


def _detection(shifted: Outcome, chosen: Bools, internal: Outcome, subset: str) -> Iterator[Row]:
    """Telling the shifted cases, as positives, from the internal test's by each score."""
    strange = np.repeat([False, True], [len(internal.cases), chosen.sum()])
    patient = np.append(internal.cases.patient, shifted.cases.patient[chosen] + internal.cases.patient.max() + 1)
    for name, own in shifted.scores.items():
        estimates = _separation(strange, np.append(internal.scores[name], own[chosen]), patient)
        for metric, estimate in zip(("auroc", "aupr", "fpr"), estimates, strict=True):
            yield subset, f"ood_{metric}_{name}", estimate


def shift_rows(outcome: Outcome, internal: Outcome) -> Iterator[Row]:
    subsets = {str(name): outcome.classes == name for name in np.unique(outcome.classes)}
    for subset, chosen in [(ALL, np.full(len(outcome.cases), True)), *subsets.items()]:
        yield from _classification(outcome.cases[chosen], outcome.tier_without_gate[chosen], subset)
        if outcome is not internal:
            yield from _detection(outcome, chosen, internal, subset)


def few_shot_rows(tasks: Sequence[tuple[Ints, Floats]], binary: bool) -> Iterator[Row]:
    """Means over tasks, each given as its queries' true places and probabilities. Intervals resample the tasks.

    Tasks that do not set positives against negatives have accuracy and entropy only.
    """
    if binary:
        values = np.array([_measures(answers == 1, probability[:, 1]) for answers, probability in tasks])
    else:
        values = np.array([[np.mean(p.argmax(axis=1) == answers), entr(p).sum(axis=1).mean()] for answers, p in tasks])
    estimates = bootstrap(
        lambda rows: divide(values[rows].sum(axis=0), len(rows)), np.arange(len(tasks)), count=_RESAMPLES
    )
    return ((ALL, metric, estimate) for metric, estimate in zip(_MEASURES, estimates, strict=False))


class Measure(Interval):
    """A row of `results.csv`."""

    method: str
    cohort: str
    subset: str
    metric: str


class SuiteCohort(Record):
    name: str
    purpose: str
    positive: list[str]
    classes: list[ClassCount]


class Benchmark(Record):
    cases: int
    suite: str
    cohorts: list[SuiteCohort]
    methods: dict[str, dict[str, Any]]
    policies: dict[str, Policy]
    results: list[Measure]
    left_out: list[Problem]


def benchmark_verdicts(found: Benchmark) -> list[Verdict]:
    values = {(row.method, row.cohort, row.metric): row.value or 0 for row in found.results if row.subset == ALL}
    shifts, verdicts = [cohort.name for cohort in found.cohorts if cohort.purpose.endswith("shift")], []
    for method in (method for method in found.methods if method != FEW_SHOT):
        sizes = {shift: values[method, shift, "cases"] for shift in shifts}
        reviewed, wrong, ungated = (
            sum(values[method, shift, metric] * size for shift, size in sizes.items())
            for metric in ("reviewed", "wrong_unreviewed", "wrong_unreviewed_without_gate")
        )
        cases = sum(sizes.values())
        text = (
            f"{method}: {wrong:.0f} wrong answers pass unreviewed among {cases:.0f} shifted cases, with "
            f"{share(reviewed / cases, 0)} sent to review. Without the familiarity gate, {ungated:.0f} would."
        )
        verdicts.append(Verdict("info", text))
    if (colour := values.get((MEAN_COLOUR, INTERNAL, "auroc"), 0)) >= _COLOUR_SUFFICES:
        text = (
            f"Mean colour alone gives an internal AUROC of {number(colour)}, so a high internal score proves "
            "little here."
        )
        verdicts.append(Verdict("too_few", text))
    return verdicts
