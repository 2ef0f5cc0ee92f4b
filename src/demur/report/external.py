"""The reports of `evaluate`, `adapt` and `assess`."""

from collections.abc import Sequence

import pandas as pd
from PIL import Image

from demur.findings.cases import Triaged
from demur.findings.commands import Adaptation, Assessment, Evaluation
from demur.findings.summary import adaptation_summary, evaluation_summary
from demur.findings.terms import Terms
from demur.findings.verdicts import adaptation_verdicts, assessment_verdicts, evaluation_verdicts, frozen_verdicts
from demur.report.blocks import Gallery, Report, Section
from demur.report.comparisons import comparison_section, subgroup_section
from demur.report.found import robustness_section
from demur.report.metric_sections import half_section, performance_section, selective_section
from demur.report.model_card import card_rows, characteristics_section, closing_sections, cohort_section, descriptions
from demur.report.sequential import sequential_section
from demur.report.sites import sites_section
from demur.report.triage_sections import evidence_blocks, outcome_blocks, outcome_section, targets_section
from demur.schema.model import ModelCard, Named

_CROSS_FITTED = (
    "Each case's probability and tier come from a map and thresholds fitted on the other four fifths of the patients."
)


def evaluation_report(
    found: Evaluation, cases: Triaged, extra: pd.DataFrame, card: ModelCard, mistakes: Sequence[tuple[Image.Image, str]]
) -> Report:
    terms = Terms.of(card)
    own_figures = "At adaptation" if card.provenance.parent else "In development"
    beside = {"Its parent's own" if card.provenance.plan else own_figures: found.development}
    gallery = [Gallery("The wrong answers that the model was surest of. Check their labels and boxes first.", mistakes)]
    sections = [
        sequential_section(found.sequential),
        outcome_section(
            "Triage with the frozen policy", "Nothing was fitted on these cases.", cases, found, terms, beside
        ),
        sites_section(found.sites),
        comparison_section(found, cases, extra, terms),
        performance_section(cases, {"This cohort": found, **beside}, {"Frozen model": cases.probability}, card.policy),
        half_section(found, beside),
        selective_section(cases, found, beside),
        subgroup_section(found),
        robustness_section(found.robustness),
        Section("The most confident mistakes", gallery if mistakes else []),
        Section("The frozen thresholds", evidence_blocks(card.policy)),
        cohort_section(found, found, terms),
        characteristics_section(found.characteristics),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "External test",
        f"{card.name}, on {found.cohort}",
        evaluation_verdicts(found, terms),
        sections,
        descriptions(card, found),
        evaluation_summary(found, card),
    )


def adaptation_report(
    found: Adaptation, frozen_cases: Triaged, adapted: Triaged, extra: pd.DataFrame, card: ModelCard
) -> Report:
    terms, frozen = Terms.of(card), found.frozen
    curves = {"Frozen": frozen_cases.probability, "Adapted, cross-fitted": adapted.probability}
    sections = [
        outcome_section("Adapted: triage", _CROSS_FITTED, adapted, found, terms, {}),
        targets_section(found, "cross-fitted", found.forecast),
        comparison_section(found, adapted, extra, terms),
        Section(
            "Frozen: the parent model on these cases", [*frozen_verdicts(frozen), *outcome_blocks(frozen, terms, {})]
        ),
        performance_section(adapted, {"Adapted, cross-fitted": found, "Frozen": frozen}, curves, card.policy),
        subgroup_section(found),
        cohort_section(found, found, terms),
        characteristics_section(found.characteristics),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "Site adaptation",
        f"{card.name}, at {found.cohort}",
        adaptation_verdicts(found, terms),
        sections,
        descriptions(card, found),
        adaptation_summary(found, card),
    )


def assessment_report(
    found: Assessment, given: Triaged, recalibrated: Triaged, extra: pd.DataFrame, terms: Terms, about: Named
) -> Report:
    policy, site_map = found.policy, found.site_map
    curves = {"As given": given.probability, "Recalibrated, cross-fitted": recalibrated.probability}
    mapped = f"expit({site_map.slope:.6g} × logit(p) + {site_map.intercept:.6g})" if site_map else "None."
    card = [
        (
            "Model",
            " ".join(filter(None, [about.name and f"{about.name}.", about.description, "demur saw only its scores."])),
        ),
        ("Positive class", terms.positive_class),
        ("Recalibration", mapped),
        (
            "Policy",
            f"{policy.kind.capitalize()}, evidence: {policy.evidence}. Thresholds apply to the probabilities as given.",
        ),
    ]
    sections = [
        outcome_section(
            f"What {'a certified' if policy.kind == 'certified' else 'this'} policy would give",
            _CROSS_FITTED,
            given,
            found,
            terms,
            {},
        ),
        targets_section(found, "cross-fitted", found.forecast),
        sites_section(found.sites),
        comparison_section(found, given, extra, terms),
        performance_section(
            given, {"As given": found, "Recalibrated, cross-fitted": found.recalibrated}, curves, policy
        ),
        half_section(found, {}),
        selective_section(given, found, {}),
        subgroup_section(found),
        cohort_section(found, found, terms),
        characteristics_section(found.characteristics),
        *closing_sections(card, own_model=False),
    ]
    subject = f"{about.name}, on {found.cohort}" if about.name else found.cohort
    return Report(
        "Assessment of scores", subject, assessment_verdicts(found, terms), sections, descriptions(None, found)
    )
