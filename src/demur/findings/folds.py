"""The thyroid paper's fold-wise tables: classification (its Table 6) and triage (its Table 7)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.findings.cases import Finding
from demur.findings.targets import Trial, tried
from demur.findings.triage import rates
from demur.schema.policy import PolicySettings
from demur.stats.discrimination import Ranking, confusion, youden_threshold
from demur.stats.metrics import mean_and_sd
from demur.stats.policy import Scored
from demur.stats.reliability import brier, ece


def _over_folds(folds: Sequence[dict[str, float]]) -> Finding:
    columns = {name: [fold[name] for fold in folds] for name in folds[0]}
    return {
        name: dict(zip(("mean", "sd"), mean_and_sd(values), strict=True), folds=values)
        for name, values in columns.items()
    }


def classification_row(trial: Trial) -> dict[str, float]:
    """The Youden threshold comes from the trial's basis, never from its test cases."""
    label, probability = trial.test.label, trial.test.probability
    threshold = youden_threshold(trial.basis.label, trial.basis.probability)
    auroc, precision = Ranking.of(label, probability).areas(np.arange(len(label)))
    table = confusion(label, probability >= threshold)
    return {
        "auroc": auroc,
        "average_precision": precision,
        "youden_threshold": threshold,
        **{name: table[name] for name in ("accuracy", "sensitivity", "specificity", "mcc")},
        "ece": ece(label, probability),
        "brier": brier(label, probability),
    }


def classification_by_fold(trials: Sequence[Trial]) -> Finding:
    return _over_folds([classification_row(trial) for trial in trials])


def _triage_by_fold(trials: Sequence[Trial], settings: PolicySettings, seed: int) -> Finding:
    results = (rates(test.label, tier) for test, tier in tried(trials, settings, seed))
    found = _over_folds([{name: rate["value"] for name, rate in result.items()} for result in results])
    return found | {"capture_met": bool(found["sensitivity"]["mean"] >= settings.paper.capture)}


def both_policies(trials: Sequence[Trial], settings: PolicySettings, seed: int, members: int) -> Finding:
    """The paper's rule at each retention, without our familiarity gate, and the certified policy beside it."""

    def ungated(cases: Scored) -> Scored:
        return replace(cases, unfamiliar=np.zeros(len(cases), dtype=bool))

    open_trials = [Trial(ungated(trial.basis), ungated(trial.test)) for trial in trials]
    paper = []
    for retention in sorted({*settings.paper.grid, settings.paper.retention}) if members > 1 else ():
        rule = settings.model_copy(
            update={"kind": "paper", "paper": settings.paper.model_copy(update={"retention": retention})}
        )
        paper.append({"retention": retention} | _triage_by_fold(open_trials, rule, seed))
    return {
        "paper": paper,
        "certified": _triage_by_fold(trials, settings.model_copy(update={"kind": "certified"}), seed),
    }
