"""A batch of predictions against a model's reference."""

from dataclasses import asdict
from typing import Any

import pandas as pd

from demur.findings.cases import Finding
from demur.schema.model import Reference
from demur.stats import drift
from demur.stats.arrays import Floats


def _watched(rows: pd.DataFrame) -> tuple[Any, Any, Any, Any]:
    return (
        rows.unfamiliarity.to_numpy(),
        rows.probability.to_numpy(),
        rows.tier.to_numpy(object),
        rows.reason.to_numpy(object),
    )


def reference_of(rows: pd.DataFrame, prevalence: float, more_probabilities: Floats | None = None) -> Reference:
    """`rows` are predictions for one case per patient. A larger sample of probabilities may replace theirs."""
    unfamiliarity, own, tier, reason = _watched(rows)
    probability = own if more_probabilities is None else more_probabilities
    return drift.summarise(unfamiliarity, probability, tier, reason, prevalence)


def drift_findings(rows: pd.DataFrame, reference: Reference) -> Finding:
    """`rows` are predictions for one case per patient."""
    tests = drift.drift_tests(reference, *_watched(rows))
    passed = rows.probability[rows.probability.notna() & (rows.reason != "unfamiliar")].to_numpy()
    return {
        "patients": len(rows),
        "alarm": any(test.alarm for test in tests),
        "false_alarm_rate": drift.FALSE_ALARM_RATE,
        "tests": [asdict(test) | {"alarm": test.alarm} for test in tests],
        "prevalence": {
            "estimate": drift.em_prevalence(passed, reference.prevalence),
            "reference": reference.prevalence,
            "valid_only_if": "nothing but the prevalence has changed",
            "contradicted": any(test.alarm for test in tests if test.name in ("unfamiliarity", "stopped")),
        },
    }
