"""What a report says of the probabilities themselves."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from demur.data.performance import BinaryRates, Headline, Interval, Metrics, Performance
from demur.data.policy import Policy
from demur.report import figures
from demur.report.blocks import Block, Chart, Section, Table
from demur.report.findings.cases import Triaged
from demur.report.text import NONE, SCORE_NAMES, counted, estimate, number, share
from demur.stats.arrays import Floats

_METRICS: list[tuple[str, str, Callable[[Metrics], Interval]]] = [
    ("AUROC", "1 ranks perfectly; 0.5 is chance", lambda found: found.auroc),
    ("Average precision", "1 is perfect; chance is the prevalence", lambda found: found.average_precision),
    ("ECE", "0 is perfect", lambda found: found.ece),
    ("Brier score", "0 is perfect", lambda found: found.brier),
    ("Calibration slope", "1 is perfect; below 1 is overconfident", lambda found: found.calibration_slope),
    (
        "Calibration intercept",
        "0 is perfect; above 0, risk is underestimated",
        lambda found: found.calibration_intercept,
    ),
    ("Observed : expected", "1 is perfect; above 1, risk is underestimated", lambda found: found.observed_expected),
]
_BINARY_RATES = ("Accuracy", "Sensitivity", "Specificity", "PPV", "NPV")
T = TypeVar("T")


def metrics_table(columns: Mapping[str, Headline]) -> Table:
    results = list(columns.values())
    rows = [[title, meaning, *(estimate(pick(own.metrics)) for own in results)] for title, meaning, pick in _METRICS]
    floors = (number(own.calibration.ece_floor) for own in results)
    briers = (number(own.calibration.brier_of_prevalence) for own in results)
    rows.append(["For comparison", "ECE of a perfect model on this many cases", *floors])
    rows.append(["For comparison", "Brier score of the prevalence alone", *briers])
    caption = (
        f"With 95% intervals from {results[0].resamples:,} bootstrap resamples of patients. ECE is of the "
        f"{results[0].calibration.ece_variant}; its interval allows for its upward bias."
    )
    return Table(caption, ["Metric", "How to read it", *columns], rows, 2)


def performance_section(
    cases: Triaged, columns: Mapping[str, Headline], curves: Mapping[str, Floats], policy: Policy
) -> Section:
    """The first of `columns` are the findings of `cases`. `curves` are the probabilities for reliability plots."""
    found, scored = next(iter(columns.values())), cases.scored
    blocks: list[Block] = [metrics_table(columns), *found.undefined]
    if len(scored) < len(cases):
        blocks.append(
            f"{len(cases) - len(scored)} blank or unreadable cases have no score. They count in the tiers only."
        )
    defined = found.metrics.auroc.value is not None
    if defined:
        caption = "The closer a curve runs to the top, the better the model ranks positives above negatives."
        blocks.append(Chart("roc_and_precision", caption, partial(figures.roc_and_precision, scored, found.metrics)))
    if len(scored):
        kept = {title: probability[cases.has_score] for title, probability in curves.items()}
        caption = (
            "Points on the diagonal mean that probabilities match what happened. Bars are 95% intervals over cases; "
            "the grey numbers count them."
        )
        blocks.append(Chart("reliability", caption, partial(figures.reliability, scored.label, kept)))
        caption = "Where each outcome's probabilities fall. Cases between the two thresholds go to review."
        blocks.append(Chart("risk_distribution", caption, partial(figures.risk_distribution, scored, policy)))
    if defined:
        caption = "Decision curve: the model is of use at the risks where its line is above both others."
        blocks.append(Chart("decision_curve", caption, partial(figures.decision_curve, scored)))
    return Section("Discrimination and calibration", blocks)


def _binary_rates(rates: BinaryRates[T]) -> tuple[T, ...]:
    return rates.accuracy, rates.sensitivity, rates.specificity, rates.ppv, rates.npv


def half_section(found: Performance, beside: Mapping[str, Performance]) -> Section:
    cells, results = found.at_half.by_case, {"Here": found, **beside}
    matrix = [["Positive", str(cells.tp), str(cells.fn)], ["Negative", str(cells.fp), str(cells.tn)]]
    by_case = [
        [*map(share, _binary_rates(own.at_half.by_case)), number(own.at_half.by_case.mcc)] for own in results.values()
    ]
    by_patient = [list(map(counted, _binary_rates(own.at_half.by_patient))) for own in results.values()]
    return Section(
        "If every case were decided at 0.5",
        [
            Table("The confusion matrix.", ["Reference standard", "Called positive", "Called negative"], matrix),
            Table(
                "Its rates, over every case.", ["", *results], list(zip([*_BINARY_RATES, "MCC"], *by_case, strict=True))
            ),
            Table(
                "Over one case for each patient, with exact 95% intervals.",
                ["", *results],
                list(zip(_BINARY_RATES, *by_patient, strict=True)),
            ),
        ],
    )


def selective_section(cases: Triaged, found: Performance, beside: Mapping[str, Performance]) -> Section:
    if not found.selective:
        return Section("Risk and coverage", [])
    rows = []
    for name, areas in found.selective.items():
        rows.append([SCORE_NAMES[name], estimate(areas.aurc, 4), estimate(areas.augrc, 4)])
        for theirs in (other.selective.get(name) for other in beside.values()):
            rows[-1] += [number(theirs.aurc.value, 4), number(theirs.augrc.value, 4)] if theirs else [NONE, NONE]
    header = ["Score", "AURC", "AUGRC", *(f"{title}: {area}" for title in beside for area in ("AURC", "AUGRC"))]
    caption = (
        "Cases are kept from the most to the least certain. A lower curve means that the score puts the mistakes last."
    )
    chart = Chart("risk_coverage", caption, partial(figures.risk_coverage, cases.scored))
    caption = "Areas under the two curves, for errors at 0.5. Lower is better. Entropy ranks cases as MSP does."
    return Section("Risk and coverage", [chart, Table(caption, header, rows)])
