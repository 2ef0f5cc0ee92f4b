"""What `benchmark` finds, and its verdicts."""

from typing import Any

from demur.benchmarking.measures import ALL
from demur.cohorts.cohort import Problem
from demur.findings.description import ClassCount
from demur.findings.text import number, share
from demur.findings.verdict import Verdict
from demur.schema.findings import Interval, Record
from demur.schema.policy import Policy
from demur.schema.suite import FEW_SHOT, INTERNAL, MEAN_COLOUR

_COLOUR_SUFFICES = 0.9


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
