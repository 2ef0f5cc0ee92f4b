"""What a report says of a policy: its outcomes, its evidence and its alternatives."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from demur.data.performance import Performance, PolicyRates, Rates
from demur.data.policy import GATE_REASONS, Policy
from demur.report import figures
from demur.report.blocks import Block, Chart, Section, Table
from demur.report.findings.cases import Triaged
from demur.report.findings.site import LabellingForecast
from demur.report.findings.targets import Thresholds
from demur.report.text import (
    EVIDENCE,
    METRIC_NAMES,
    NONE,
    REASONS,
    TIER_NAMES,
    Terms,
    counted,
    percent,
    rate,
    share,
    supported,
    threshold,
)
from demur.stats.arrays import Bools

RATES: dict[str, Callable[[PolicyRates[Any]], Any]] = {
    "Decided without review": lambda rates: rates.decided,
    "Sensitivity: positives not ruled out": lambda rates: rates.sensitivity,
    "NPV of rule-out": lambda rates: rates.npv,
    "PPV of rule-in": lambda rates: rates.ppv,
    "Specificity: negatives not ruled in": lambda rates: rates.specificity,
    "Prevalence": lambda rates: rates.prevalence,
}

_CROSS_FITTED = (
    "Each case's probability and tier come from a map and thresholds fitted on the other four fifths of the patients."
)


def _flow_chart(cases: Triaged, terms: Terms) -> Chart:
    def step(tier: str, text: str, chosen: Bools) -> tuple[str, str, int, int]:
        return tier, text, int(np.sum(chosen & cases.label)), int(np.sum(chosen & ~cases.label))

    def reviewed(*reasons: str) -> list[tuple[str, str, int, int]]:
        given = (reason for reason in reasons if reason in cases.reason)
        return [step("review", f"Review: {REASONS[reason]}", cases.reason == reason) for reason in given]

    decided = [step(name, terms.tier(name), cases.tier == name) for name in TIER_NAMES]
    steps = [*reviewed(*GATE_REASONS, "disagreement"), *decided, *reviewed("tier_closed", "gray_zone")]
    caption = (
        "The flow of cases, top to bottom: each coloured bar leaves at that gate or tier, and the pale bar goes on."
    )
    return Chart("flow", caption, partial(figures.flow, steps))


def _rates_table(caption: str, columns: Mapping[str, Rates]) -> Table:
    return Table(
        caption,
        ["", *columns],
        [[title, *(counted(pick(own)) for own in columns.values())] for title, pick in RATES.items()],
    )


def outcome_blocks(found: Performance, terms: Terms, beside: Mapping[str, Performance]) -> list[Block]:
    """A table counts cases or patients, never both."""
    tiers, results = found.triage.tiers, {"Here": found, **beside}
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
    blocks: list[Block] = [
        Table(f"Tier by reference standard. The positive class is {terms.positive_class}.", header, rows)
    ]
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
        goal, confidence = (
            f"{percent(tier.target)} {METRIC_NAMES[tier.metric]}",
            percent(tier.confidence) if tier.confidence else "none",
        )
        if tier.lower_bound:
            goal += f" on average; {supported(tier)}"
        seen = (
            [str(tier.in_tier), str(tier.errors), share(1 - tier.errors / tier.in_tier)] if tier.in_tier else [NONE] * 3
        )
        rows.append([TIER_NAMES[name], goal, confidence, threshold(tier.threshold), *seen])
    positive = share(policy.positives / policy.units if policy.units else None)
    caption = f"Set on {policy.units} cases that passed the gates (unit: {policy.unit}), {positive} of them positive."
    if policy.max_mutual_information is not None:
        caption += f" Cases with mutual information above {policy.max_mutual_information:.3g} nats go to review."
    evidence = EVIDENCE[policy.evidence]
    if policy.bound_evidence:
        evidence += f" {EVIDENCE[policy.bound_evidence]}"
    if policy.kind in ("certified", "expected"):
        evidence += " A bound speaks only for cases drawn like these, and each tier's confidence is its own."
    header = ["Tier", "Target", "Confidence", "Threshold", "In the tier", "Errors", "NPV or PPV"]
    return [evidence, Table(caption, header, rows, 2)]


def targets_section(found: Thresholds, how: str, forecast: LabellingForecast | None = None) -> Section:
    """`how` is the report's word for figures from thresholds that other folds set."""
    rows = [
        [
            TIER_NAMES[row.tier],
            f"{percent(row.target)} {METRIC_NAMES[row.metric]}",
            threshold(row.threshold),
            share(row.final_share),
            share(row.share),
            share(row.observed) if row.share else NONE,
            share(row.decided),
            row.flags,
        ]
        for row in found.targets
    ]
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
