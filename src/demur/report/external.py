"""The reports of `evaluate`, `adapt` and `assess`."""

from collections.abc import Sequence

from PIL import Image

from demur.findings.cases import Triaged
from demur.findings.commands import Adaptation, Assessment, Evaluation
from demur.findings.verdicts import adaptation_verdicts, assessment_verdicts, evaluation_verdicts, frozen_verdicts
from demur.report.blocks import Gallery, Report, Section, Terms
from demur.report.metric_sections import half_section, performance_section, selective_section, subgroup_section
from demur.report.model_card import card_rows, closing_sections, cohort_section, terms_of
from demur.report.triage_sections import evidence_blocks, outcome_blocks, outcome_section, targets_section
from demur.schema.model import ModelCard

_CROSS_FITTED = (
    "Each case's probability and tier come from a map and thresholds fitted on the other four fifths of the patients."
)


def evaluation_report(
    found: Evaluation, cases: Triaged, card: ModelCard, mistakes: Sequence[tuple[Image.Image, str]]
) -> Report:
    terms = terms_of(card)
    beside = {"At adaptation" if card.provenance.parent else "In development": found.development}
    gallery = [Gallery("The wrong answers that the model was surest of. Check their labels and boxes first.", mistakes)]
    sections = [
        outcome_section(
            "Triage with the frozen policy", "Nothing was fitted on these cases.", cases, found, terms, beside
        ),
        performance_section(cases, {"This cohort": found, **beside}, {"Frozen model": cases.probability}, card.policy),
        half_section(found, beside),
        selective_section(cases, found, beside),
        subgroup_section(found),
        Section("The most confident mistakes", gallery if mistakes else []),
        Section("The frozen thresholds", evidence_blocks(card.policy)),
        cohort_section(found, found),
        *closing_sections(card_rows(card)),
    ]
    return Report("External test", f"Model {found.model} on {found.cohort}", evaluation_verdicts(found), sections)


def adaptation_report(found: Adaptation, frozen_cases: Triaged, adapted: Triaged, card: ModelCard) -> Report:
    terms, frozen = terms_of(card), found.frozen
    curves = {"Frozen": frozen_cases.probability, "Adapted, cross-fitted": adapted.probability}
    sections = [
        outcome_section("Adapted: triage", _CROSS_FITTED, adapted, found, terms, {}),
        targets_section(found, found.forecast),
        Section(
            "Frozen: the parent model on these cases", [*frozen_verdicts(frozen), *outcome_blocks(frozen, terms, {})]
        ),
        performance_section(adapted, {"Adapted, cross-fitted": found, "Frozen": frozen}, curves, card.policy),
        cohort_section(found, found),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "Site adaptation", f"Model {found.parent} adapted to {found.cohort}", adaptation_verdicts(found), sections
    )


def assessment_report(found: Assessment, given: Triaged, recalibrated: Triaged, terms: Terms) -> Report:
    policy, site_map = found.policy, found.site_map
    curves = {"As given": given.probability, "Recalibrated, cross-fitted": recalibrated.probability}
    mapped = f"expit({site_map.slope:.6g} × logit(p) + {site_map.intercept:.6g})" if site_map else "None."
    card = [
        ("Model", "Not seen by demur. Only its scores were assessed."),
        ("Positive class", terms.positive_class),
        ("Recalibration", mapped),
        (
            "Policy",
            f"{policy.kind.capitalize()}, evidence: {policy.evidence}. Thresholds apply to the probabilities as given.",
        ),
    ]
    sections = [
        outcome_section("What a certified policy would give", _CROSS_FITTED, given, found, terms, {}),
        targets_section(found, found.forecast),
        performance_section(
            given, {"As given": found, "Recalibrated, cross-fitted": found.recalibrated}, curves, policy
        ),
        half_section(found, {}),
        selective_section(given, found, {}),
        subgroup_section(found),
        cohort_section(found, found),
        *closing_sections(card, own_model=False),
    ]
    return Report("Assessment of scores", found.cohort, assessment_verdicts(found), sections)
