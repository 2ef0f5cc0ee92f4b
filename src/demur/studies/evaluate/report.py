"""What `evaluate` finds, and its report."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from demur.data.performance import Performance
from demur.data.policy import Policy
from demur.model.card import ModelCard, Named
from demur.report.comparison_verdicts import comparison_verdicts
from demur.report.comparisons import comparison_section, sites_section, subgroup_section
from demur.report.figures import BLUE, GREY, ORANGE, panels
from demur.report.findings.performance import FrozenTest, Triaged
from demur.report.findings.sequential import Sequential, SequentialTarget, sequential_verdicts
from demur.report.findings.study import Study
from demur.report.model_card import card_rows, closing_sections, descriptions
from demur.report.page import Chart, Gallery, Pictures, Report, Section, Table
from demur.report.sections import evidence_blocks, half_section, outcome_section, performance_section, selective_section
from demur.report.summary import Summary, Tested, sources_in_words, summary_of, tested_at_sites, worst_tested_first
from demur.report.text import NONE, TIER_NAMES, Terms, Verdict, goal_in_words, worst_first
from demur.report.verdicts import (
    calibration_verdict,
    decided_sentence,
    discrimination_verdict,
    frozen_verdicts,
    independence_verdicts,
    site_verdicts,
)
from demur.studies.evaluate.robustness import Disturbed, robustness_section, robustness_verdicts

_SHOWN = (1e-2, 1e4)


def _paths(targets: dict[str, SequentialTarget]) -> Figure:
    figure, axes = panels(len(targets), 3.1)
    for axis, (title, own) in zip(axes, targets.items(), strict=True):
        axis.plot(own.path.patients, np.clip(own.path.supporting, *_SHOWN), color=BLUE, label="That it holds")
        axis.plot(own.path.patients, np.clip(own.path.opposing, *_SHOWN), "--", color=ORANGE, label="That it fails")
        axis.axhline(own.needed, linestyle=":", color=GREY, label="Needed for a verdict")
        axis.set(xlabel="Patients, in order of arrival", ylabel="Evidence (e-value)", yscale="log", title=title)
        axis.set_ylim(_SHOWN[0] / 2, _SHOWN[1] * 2)
        axis.yaxis.set_major_formatter("{x:,g}")
        axis.legend(loc="upper left")
    return figure


def sequential_section(found: Sequential | None) -> Section:
    targets = {
        f"{TIER_NAMES[name]}: {goal_in_words(own)}": own
        for name, own in (found.targets.items() if found else ())
        if own.verdict != "closed"
    }
    if not targets:
        return Section("The evidence so far", [])
    rows = [
        [
            title,
            *map(str, (own.right, own.wrong, own.awaited_in_tier)),
            *(f"{value:.3g}" for value in (own.supporting, own.opposing, own.needed)),
            f"{own.more_patients:,}" if own.more_patients else NONE,
        ]
        for title, own in targets.items()
    ]
    header = ["Target", "Right", "Wrong", "Awaited in the tier", "Evidence for", "Against", "Needed", "More patients"]
    table = (
        "Each patient's first row counts. An e-value of 20 is a bet against the target's limit that has grown twenty "
        "times, which luck alone ever does in at most one pilot in twenty."
    )
    chart = "A verdict stands while a line is above the dotted one. Awaited labels are taken to go against each line."
    return Section(
        "The evidence so far", [Table(table, header, rows), Chart("evidence", chart, partial(_paths, targets))]
    )


class Evaluation(Study, FrozenTest):
    model: str
    policy: Policy
    development: Performance | None
    """None without a certificate in force, as the model's own figures are then of another kind of case."""
    robustness: list[Disturbed]
    sequential: Sequential | None
    """If it is there, `verdicts` are its own."""


def evaluation_verdicts(found: Evaluation, terms: Terms) -> list[Verdict]:
    own = [*frozen_verdicts(found, found.development), *site_verdicts(found.sites)]
    if found.sequential:
        own = [*sequential_verdicts(found.sequential, terms), discrimination_verdict(found, found.development)]
        if not found.sequential.awaited:
            own.append(calibration_verdict(found, "the frozen calibration"))
    verdicts = worst_first([*comparison_verdicts(found, terms), *own])
    verdicts += [Verdict("info", decided_sentence(found)), *independence_verdicts(found)]
    verdicts += robustness_verdicts(found.robustness)
    if any(verdict.status == "fails" for verdict in own):
        advice = "Do not rely on this model here as it is. demur adapt recalibrates it and sets thresholds for a site."
        verdicts.append(Verdict("fails", advice))
    return verdicts


def evaluation_summary(found: Evaluation, card: ModelCard) -> Summary:
    whole = Tested("at all sites together" if found.sites else f"on {found.cohort}", found)
    tested = worst_tested_first([*tested_at_sites(found.sites), whole])
    tested_on = f"{found.cases:,} cases from {sources_in_words(found.sources)}."
    if found.sites and found.cohort in found.descriptions:
        study = Named(name=found.cohort, description=found.descriptions[found.cohort])
        tested_on = f"{sources_in_words([study])}: {tested_on}"
    return summary_of(found, card, tested, tested_on)


def evaluation_report(
    found: Evaluation, cases: Triaged, extra: pd.DataFrame, card: ModelCard, mistakes: Pictures
) -> Report:
    terms = Terms.of(card)
    adaptation = card.certificate.adaptation
    own_figures = "At adaptation" if adaptation else "In development"
    title = "Its parent's own" if adaptation and adaptation.plan else own_figures
    beside = {title: found.development} if found.development else {}
    gallery = [Gallery("The wrong answers that the model was surest of. Check their labels and boxes first.", mistakes)]
    sections = [
        sequential_section(found.sequential),
        outcome_section(
            "Triage with the frozen policy", "Nothing was fitted on these cases.", cases, found, terms, beside
        ),
        sites_section(found.sites),
        comparison_section(found, cases, extra, terms),
        performance_section(
            cases, {"This cohort": found, **beside}, {"Frozen model": cases.probability}, card.certificate.policy
        ),
        half_section(found, beside),
        selective_section(cases, found, beside),
        subgroup_section(found),
        robustness_section(found.robustness),
        Section("The most confident mistakes", gallery),
        Section("The frozen thresholds", evidence_blocks(card.certificate.policy) if card.certificate.in_force else []),
        *closing_sections(found, found, terms, card_rows(card)),
    ]
    subject, verdicts = f"{card.name}, on {found.cohort}", evaluation_verdicts(found, terms)
    summary = evaluation_summary(found, card)
    return Report("External test", subject, verdicts, sections, descriptions(card, found), summary)
