"""What `adapt` finds, and its report."""

import pandas as pd

from demur.data.performance import Performance
from demur.data.policy import Gate
from demur.model.card import ModelCard
from demur.report.comparison_verdicts import comparison_verdicts
from demur.report.comparisons import comparison_section, subgroup_section
from demur.report.findings.performance import FrozenTest, Triaged
from demur.report.findings.study import Study
from demur.report.findings.targets import SiteThresholds
from demur.report.model_card import card_rows, closing_sections, descriptions
from demur.report.page import Report, Section
from demur.report.sections import CROSS_FITTED, outcome_blocks, outcome_section, performance_section, targets_section
from demur.report.summary import MOST_RESULTS, Summary, Tested, result_in_words, sources_in_words, summary_of
from demur.report.text import TIER_NAMES, Terms, Verdict, share, worst_first
from demur.report.verdicts import (
    decided_sentence,
    discrimination_verdict,
    frozen_verdicts,
    independence_verdicts,
    policy_verdicts,
    recalibration_verdict,
)
from demur.studies.label_plan.next_step import NextStep, next_step_verdicts


class AdaptedSite(Study, SiteThresholds, Performance):
    """The performance is cross-fitted, and `frozen` is the parent's."""

    parent: str
    gate: Gate
    frozen: FrozenTest
    next_steps: list[NextStep]


def _decides_nothing(parent: FrozenTest, card: ModelCard) -> Verdict:
    tiers, text = parent.triage.tiers, "The new model decides nothing: every case goes to review."
    if any(tier.is_open for own in card.certificates for tier in own.policy.tiers.values()):
        text = f"The new model sends all {card.certificate.scope} to review."
    if not parent.triage.by_case.decided.count:
        return Verdict("closed", f"{text} Its parent decided none of these cases either.")
    failed = "".join(f" It fails {TIER_NAMES[name].lower()}'s target here." for name in parent.failed_tiers)
    return Verdict(
        "closed",
        f"{text} Its parent decided {share(parent.triage.by_case.decided.value)} of these {parent.cases} cases, ruling "
        f"out {tiers.rule_out.positives} of {parent.positives} positives and ruling in {tiers.rule_in.negatives} of "
        f"{parent.cases - parent.positives} negatives.{failed}",
    )


def adaptation_verdicts(found: AdaptedSite, card: ModelCard) -> list[Verdict]:
    decides = any(tier.is_open for tier in found.policy.tiers.values())
    decided = [Verdict("info", f"After adaptation, cross-fitted, {decided_sentence(found)}")] if decides else []
    verdicts = [
        *decided,
        *policy_verdicts(found, found.triage, "cross-fitted"),
        *independence_verdicts(found),
        *next_step_verdicts(found.next_steps),
        *comparison_verdicts(found, Terms.of(card)),
        recalibration_verdict(found.site_map, found.frozen, found),
        discrimination_verdict(found),
    ]
    first = [] if decides else [_decides_nothing(found.frozen, card)]
    return [*first, *worst_first(verdicts)]


def adaptation_summary(found: AdaptedSite, card: ModelCard) -> Summary:
    terms = Terms.of(card)
    tested_on = f"{found.cases:,} cases from {sources_in_words(found.sources)}, each with thresholds set on the others."
    summary = summary_of(found, card, [Tested(f"on {found.cohort}, after adaptation", found)], tested_on)
    before = result_in_words(Tested("before adaptation, on the same cases", found.frozen), terms)
    adapted, *others = summary.results[: MOST_RESULTS - 1]
    decides = found.triage.by_case.decided.count > 0
    summary.results[:] = worst_first([adapted, *others, before]) if decides else [adapted, *others, before]
    return summary


def adaptation_report(
    found: AdaptedSite, frozen_cases: Triaged, adapted: Triaged, extra: pd.DataFrame, card: ModelCard
) -> Report:
    terms, frozen = Terms.of(card), found.frozen
    curves = {"Frozen": frozen_cases.probability, "Adapted, cross-fitted": adapted.probability}
    columns = {"Adapted, cross-fitted": found, "Frozen": frozen}
    parent = [*frozen_verdicts(frozen), *outcome_blocks(frozen, terms, {})]
    sections = [
        outcome_section("Adapted: triage", CROSS_FITTED, adapted, found, terms, {}),
        targets_section(found, "cross-fitted", found.forecast),
        comparison_section(found, adapted, extra, terms),
        Section("Frozen: the parent model on these cases", parent),
        performance_section(adapted, columns, curves, card.certificate.policy),
        subgroup_section(found),
        *closing_sections(found, found, terms, card_rows(card)),
    ]
    subject, verdicts = f"{card.name}, at {found.cohort}", adaptation_verdicts(found, card)
    summary = adaptation_summary(found, card)
    return Report("Site adaptation", subject, verdicts, sections, descriptions(card, found), summary)
