"""The sections that several reports share: the metrics, a policy's outcomes, its evidence and its alternatives."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from demur.data.performance import Headline, Performance, Rates
from demur.data.policy import GATE_REASONS, Policy
from demur.report import figures
from demur.report.findings.performance import Triaged
from demur.report.findings.targets import LabellingForecast, Thresholds
from demur.report.page import Block, Chart, Section, Table
from demur.report.text import (
    NONE,
    REASONS,
    SCORE_NAMES,
    TIER_NAMES,
    Terms,
    counted,
    estimate,
    evidence_in_words,
    goal_in_words,
    label_scope,
    number,
    percent,
    rate,
    share,
    supported,
    threshold,
)
from demur.stats.arrays import Bools, Floats

_METRICS = {
    "auroc": ("AUROC", "1 ranks perfectly; 0.5 is chance"),
    "average_precision": ("Average precision", "1 is perfect; chance is the prevalence"),
    "ece": ("ECE", "0 is perfect"),
    "brier": ("Brier score", "0 is perfect"),
    "calibration_slope": ("Calibration slope", "1 is perfect; below 1 is overconfident"),
    "calibration_intercept": ("Calibration intercept", "0 is perfect; above 0, risk is underestimated"),
    "observed_expected": ("Observed : expected", "1 is perfect; above 1, risk is underestimated"),
}
_BINARY_RATES = ("Accuracy", "Sensitivity", "Specificity", "PPV", "NPV")
RATES = {
    "decided": "Decided without review",
    "sensitivity": "Sensitivity: positives not ruled out",
    "npv": "NPV of rule-out",
    "ppv": "PPV of rule-in",
    "specificity": "Specificity: negatives not ruled in",
    "prevalence": "Prevalence",
}
CROSS_FITTED = (
    "Each case's probability and tier come from a map and thresholds fitted on the other four fifths of the patients."
)


def metrics_table(columns: Mapping[str, Headline]) -> Table:
    results = list(columns.values())
    rows = [[*words, *(estimate(getattr(own.metrics, name)) for own in results)] for name, words in _METRICS.items()]
    floors = (number(own.calibration.ece_floor) for own in results)
    briers = (number(own.calibration.brier_of_prevalence) for own in results)
    rows.append(["For comparison", "ECE of a perfect model on this many cases", *floors])
    rows.append(["For comparison", "Brier score of the prevalence alone", *briers])
    caption = (
        f"With 95% intervals from {results[0].resamples:,} bootstrap resamples of patients. ECE is of the "
        f"{results[0].calibration.ece_variant}; its interval allows for its upward bias."
    )
    if lowest := results[0].nothing_found:
        caption += f" Cases with no lesion found ({lowest:,}) rank lowest, and are left out of the calibration."
    return Table(caption, ["Metric", "How to read it", *columns], rows, 2)


def performance_section(
    cases: Triaged, columns: Mapping[str, Headline], curves: Mapping[str, Floats], policy: Policy
) -> Section:
    """The first of `columns` are the findings of `cases`. `curves` are the probabilities for reliability plots."""
    found, scored = next(iter(columns.values())), cases.scored
    blocks: list[Block] = [metrics_table(columns), *found.undefined]
    if len(scored) < len(cases):
        blocks.append(
            f"{len(cases) - len(scored)} cases, such as unreadable ones, have no score. They count in the tiers only."
        )
    defined = found.metrics.auroc.value is not None
    if defined:
        caption = "The closer a curve runs to the top, the better the model ranks positives above negatives."
        blocks.append(Chart("roc_and_precision", caption, partial(figures.roc_and_precision, scored, found.metrics)))
    if (estimated := cases.has_estimate).any():
        kept = {title: probability[estimated] for title, probability in curves.items()}
        caption = (
            "Points on the diagonal mean that probabilities match what happened. Bars are 95% intervals over cases; "
            "the grey numbers count them."
        )
        blocks.append(Chart("reliability", caption, partial(figures.reliability, cases.label[estimated], kept)))
        caption = "Where each outcome's probabilities fall. Cases between the two thresholds go to review."
        blocks.append(Chart("risk_distribution", caption, partial(figures.risk_distribution, cases[estimated], policy)))
    if defined:
        caption = "Decision curve: the model is of use at the risks where its line is above both others."
        blocks.append(Chart("decision_curve", caption, partial(figures.decision_curve, scored)))
    return Section("Discrimination and calibration", blocks)


def half_section(found: Performance, beside: Mapping[str, Performance]) -> Section:
    cells, results = found.at_half.by_case, {"Here": found, **beside}
    matrix = [["Positive", str(cells.tp), str(cells.fn)], ["Negative", str(cells.fp), str(cells.tn)]]
    by_case = [
        [title, *(share(getattr(own.at_half.by_case, title.lower())) for own in results.values())]
        for title in _BINARY_RATES
    ]
    by_case.append(["MCC", *(number(own.at_half.by_case.mcc) for own in results.values())])
    by_patient = [
        [title, *(counted(getattr(own.at_half.by_patient, title.lower())) for own in results.values())]
        for title in _BINARY_RATES
    ]
    tables = [
        Table("The confusion matrix.", ["Reference standard", "Called positive", "Called negative"], matrix),
        Table("Its rates, over every case.", ["", *results], by_case),
        Table("Over one case for each patient, with exact 95% intervals.", ["", *results], by_patient),
    ]
    return Section("If every case were decided at 0.5", tables)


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


def _flow_chart(cases: Triaged, terms: Terms) -> Chart:
    def step(tier: str, text: str, chosen: Bools) -> tuple[str, str, int, int]:
        return tier, text, int(np.sum(chosen & cases.label)), int(np.sum(chosen & ~cases.label))

    def reviewed(*reasons: str) -> list[tuple[str, str, int, int]]:
        given = (reason for reason in reasons if reason in cases.reason)
        return [step("review", f"Review: {REASONS[reason]}", cases.reason == reason) for reason in given]

    decided = [step(name, terms.tier(name), cases.tier == name) for name in TIER_NAMES]
    steps = [
        *reviewed("no_certificate", *GATE_REASONS, "disagreement"),
        *decided,
        *reviewed("too_small", "tier_closed", "gray_zone"),
    ]
    caption = (
        "The flow of cases, top to bottom: each coloured bar leaves at that gate or tier, and the pale bar goes on."
    )
    return Chart("flow", caption, partial(figures.flow, steps))


def _rates_table(caption: str, columns: Mapping[str, Rates]) -> Table:
    rows = [[title, *(counted(getattr(own, name)) for own in columns.values())] for name, title in RATES.items()]
    return Table(caption, ["", *columns], rows)


def outcome_blocks(
    found: Performance, terms: Terms, beside: Mapping[str, Performance], title: str = "Here"
) -> list[Block]:
    """A table counts cases or patients, never both."""
    tiers, results = found.triage.tiers, {title: found, **beside}
    each_is_a_patient = all(own.triage.by_patient.decided.of == own.cases for own in results.values())
    rows = [
        [
            terms.tier(name),
            *map(str, (tier.cases, tier.positives, tier.negatives)),
            share(tier.cases / found.cases),
            rate(tier.risk) if each_is_a_patient else share(tier.positives / tier.cases if tier.cases else None),
        ]
        for name, tier in (("rule_out", tiers.rule_out), ("review", tiers.review), ("rule_in", tiers.rule_in))
    ]
    header = ["Tier", "Cases", "Positive", "Negative", "Share of cases", "Share positive"]
    blocks = [Table(f"Tier by reference standard. The positive class is {terms.positive_class}.", header, rows)]
    caption = "The policy's figures, with exact 95% intervals."
    if not each_is_a_patient:
        by_case = {title: own.triage.by_case for title, own in results.items()}
        blocks.append(_rates_table("The policy's figures, over every case.", by_case))
        caption = "The same over one seeded case for each patient, which is what exact 95% intervals and bounds count."
    return [*blocks, _rates_table(caption, {title: own.triage.by_patient for title, own in results.items()})]


def outcome_section(
    title: str, opening: str, cases: Triaged, found: Performance, terms: Terms, beside: Mapping[str, Performance]
) -> Section:
    return Section(title, [opening, *outcome_blocks(found, terms, beside), _flow_chart(cases, terms)])


def evidence_blocks(policy: Policy) -> list[Block]:
    rows = []
    for name, tier in policy.tiers.items():
        goal, confidence = (goal_in_words(tier), percent(tier.confidence) if tier.confidence else "none")
        if tier.lower_bound:
            goal += f" on average; {supported(tier)}"
        seen = (
            [str(tier.in_tier), str(tier.errors), share(1 - tier.errors / tier.in_tier)] if tier.in_tier else [NONE] * 3
        )
        rows.append([TIER_NAMES[name], goal, confidence, threshold(tier.threshold), *seen])
    positive = share(policy.positives / policy.units if policy.units else None)
    caption = f"Set on {policy.units} cases that passed the gates (unit: {policy.unit}), {positive} of them positive."
    if policy.max_prevalence:
        caption = f"Set on {policy.units} known positives, one for each patient."
    elif counted := policy.rule_out.counted:
        caption += (
            f" Sensitivity counts one case of each of {counted} positive patients; one that a gate stops is caught."
        )
    if policy.unknown:
        caption += f" {policy.unknown} have a missing or unblinded label, which counts as an error in either tier."
    if policy.max_mutual_information is not None:
        caption += f" Cases with mutual information above {policy.max_mutual_information:.3g} nats go to review."
    evidence = evidence_in_words(policy.evidence)
    if policy.bound_evidence:
        evidence += f" {evidence_in_words(policy.bound_evidence)}"
    if policy.kind in ("certified", "expected"):
        evidence += " A bound speaks only for cases drawn like these, and each tier's confidence is its own."
    if policy.kind == "certified" and policy.looks == "many":
        evidence += " It allows for trying again as labels arrive."
    evidence += f" {label_scope(policy)}"
    header = ["Tier", "Target", "Confidence", "Threshold", "In the tier", "Errors", "NPV or PPV"]
    return [evidence, Table(caption, header, rows, 2)]


def targets_section(found: Thresholds, how: str, forecast: LabellingForecast | None = None) -> Section:
    """`how` is the report's word for figures from thresholds that other folds set."""
    rows = []
    for row in found.targets:
        shares = map(share, (row.final_share, row.share, row.observed if row.share else None, row.decided))
        rows.append([TIER_NAMES[row.tier], goal_in_words(row), threshold(row.threshold), *shares, row.flags])
    header = ["Tier", "Target", "Threshold", "In tier", "In tier*", "Achieved*", "Decided*", "Option"]
    caption = (
        f"Certified targets against the share decided, changing one tier at a time. *{how.capitalize()}: with "
        "thresholds from the other folds. A target that you choose after reading this table is exploratory: confirm "
        "it on new cases."
    )
    chosen = [at for at, row in enumerate(found.targets) if row.chosen]
    blocks = [*evidence_blocks(found.policy), Table(caption, header, rows, 2, chosen)]
    if forecast:
        caption = (
            "What more labels would buy, by simulating cohorts like this one with labels drawn from the recalibrated "
            "probabilities. It is a forecast, not a bound."
        )
        blocks.append(Chart("labelling_forecast", caption, partial(figures.labelling_forecast, forecast)))
    return Section("Thresholds and their evidence", blocks)
