"""A batch of predictions against a model's reference."""

from dataclasses import asdict

from demur.schema.findings import Number, Record
from demur.schema.model import Reference
from demur.stats import drift


class DriftCheck(Record):
    name: str
    reference: float
    batch: float
    effect: float
    min_effect: float
    p_value: float
    level: float
    alarm: bool


class PrevalenceEstimate(Record):
    estimate: Number
    reference: float
    valid_only_if: str = "nothing but the prevalence has changed"
    contradicted: bool


class Drift(Record):
    patients: int
    alarm: bool
    false_alarm_rate: float
    tests: list[DriftCheck]
    prevalence: PrevalenceEstimate


def drift_findings(batch: drift.Batch, reference: Reference) -> Drift:
    tests = [DriftCheck(**asdict(test), alarm=test.alarm) for test in drift.drift_tests(reference, batch)]
    prevalence = PrevalenceEstimate(
        estimate=drift.em_prevalence(batch.probability[~batch.stopped], reference.prevalence),
        reference=reference.prevalence,
        contradicted=any(test.alarm for test in tests if test.name in ("unfamiliarity", "stopped")),
    )
    return Drift(
        patients=len(batch),
        alarm=any(test.alarm for test in tests),
        false_alarm_rate=drift.FALSE_ALARM_RATE,
        tests=tests,
        prevalence=prevalence,
    )
