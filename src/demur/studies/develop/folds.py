"""The thyroid paper's fold-wise tables: classification (its Table 6) and triage (its Table 7)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.data.performance import Number, PolicyRates, Record
from demur.data.policy import PolicySettings
from demur.report.findings.performance import confusion_at, rates
from demur.report.findings.targets import Trial
from demur.stats.metrics import Ranking, brier, ece, mean_and_sd, youden_threshold
from demur.stats.policy import Scored


class OverFolds(Record):
    mean: Number
    sd: Number
    folds: list[Number]

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "OverFolds":
        mean, sd = mean_and_sd([value for value in values if value is not None])
        return OverFolds(mean=mean, sd=sd, folds=list(values))


class ClassificationByFold(Record):
    auroc: OverFolds
    average_precision: OverFolds
    youden_threshold: OverFolds
    accuracy: OverFolds
    sensitivity: OverFolds
    specificity: OverFolds
    mcc: OverFolds
    ece: OverFolds
    brier: OverFolds


class TriageByFold(PolicyRates[OverFolds]):
    capture_met: bool


class PaperTriageByFold(TriageByFold):
    retention: float


class BothPolicies(Record):
    paper: list[PaperTriageByFold]
    certified: TriageByFold


def classification_by_fold(trials: Sequence[Trial]) -> ClassificationByFold:
    """The Youden threshold comes from each trial's basis, never from its test cases."""
    tests = [trial.test for trial in trials]
    cuts = [youden_threshold(trial.basis.label, trial.basis.probability) for trial in trials]
    areas = [Ranking.of(test.label, test.probability).areas(np.arange(len(test))) for test in tests]
    tables = [confusion_at(test.label, test.probability, cut) for test, cut in zip(tests, cuts, strict=True)]
    return ClassificationByFold(
        auroc=OverFolds.of([auroc for auroc, _ in areas]),
        average_precision=OverFolds.of([precision for _, precision in areas]),
        youden_threshold=OverFolds.of(cuts),
        accuracy=OverFolds.of([table.accuracy for table in tables]),
        sensitivity=OverFolds.of([table.sensitivity for table in tables]),
        specificity=OverFolds.of([table.specificity for table in tables]),
        mcc=OverFolds.of([table.mcc for table in tables]),
        ece=OverFolds.of([ece(test.label, test.probability) for test in tests]),
        brier=OverFolds.of([brier(test.label, test.probability) for test in tests]),
    )


def _triage_by_fold(trials: Sequence[Trial], settings: PolicySettings) -> TriageByFold:
    by_fold = [rates(trial.test.label, trial.tiers(settings)).fields() for trial in trials]
    spread = PolicyRates[OverFolds](**{name: OverFolds.of([own[name].value for own in by_fold]) for name in by_fold[0]})
    return TriageByFold(**spread.fields(), capture_met=(spread.sensitivity.mean or 0) >= settings.paper.capture)


def both_policies(trials: Sequence[Trial], settings: PolicySettings, members: int) -> BothPolicies:
    """The paper's rule at each retention, without our gates, and the certified policy beside it."""

    def ungated(cases: Scored) -> Scored:
        return replace(cases, stopped=np.zeros(len(cases), dtype=bool))

    open_trials, paper = [Trial(ungated(trial.basis), ungated(trial.test)) for trial in trials], []
    for retention in sorted({*settings.paper.grid, settings.paper.retention}) if members > 1 else ():
        rule = settings.paper.model_copy(update={"retention": retention})
        found = _triage_by_fold(open_trials, settings.model_copy(update={"kind": "paper", "paper": rule}))
        paper.append(PaperTriageByFold(**found.fields(), retention=retention))
    return BothPolicies(
        paper=paper, certified=_triage_by_fold(trials, settings.model_copy(update={"kind": "certified"}))
    )
