"""The reports of `evaluate`, `adapt` and `assess`."""

from collections.abc import Sequence

from PIL import Image

from demur.findings.cases import Finding, Triaged
from demur.report.blocks import Gallery, Report, Section, Terms, Verdict
from demur.report.metric_sections import (
    calibration_verdict,
    discrimination_verdict,
    half_section,
    performance_section,
    selective_section,
    subgroup_section,
)
from demur.report.model_card import card_rows, closing_sections, cohort_section, terms_of
from demur.report.text import number
from demur.report.triage_sections import (
    decided_sentence,
    evidence_blocks,
    outcome_blocks,
    outcome_section,
    policy_verdicts,
    target_verdicts,
    targets_section,
)
from demur.schema.model import ModelCard, SiteMap
from demur.schema.policy import Policy
from demur.stats.site import CASES_FOR_INTERCEPT

_CROSS_FITTED = (
    "Each case's probability and tier come from a map and thresholds fitted on the other four fifths of the patients."
)


def _recalibration_verdict(site_map: SiteMap | None, before: Finding, after: Finding) -> Verdict:
    if site_map is None:
        return Verdict(
            "too_few",
            f"Nothing is recalibrated: that needs at least {CASES_FOR_INTERCEPT} cases of each class that "
            "pass the gate.",
        )
    change = " and ".join(
        f"{title} from {number(before['metrics'][name]['value'])} to {number(after['metrics'][name]['value'])}"
        for name, title in (("ece", "ECE"), ("brier", "the Brier score"))
    )
    alone = number(after["calibration"]["brier_of_prevalence"])
    return Verdict(
        "info",
        f"Recalibration takes {change}, cross-fitted (the prevalence alone scores {alone}). The ranking is unchanged.",
    )


def evaluation_report(
    found: Finding, cases: Triaged, card: ModelCard, mistakes: Sequence[tuple[Image.Image, str]]
) -> Report:
    terms, own = terms_of(card), card.provenance.findings
    beside = {"At adaptation" if card.provenance.parent else "In development": own}
    verdicts = [
        *(Verdict("fails", warning) for warning in found["warnings"]),
        calibration_verdict(found, "The frozen calibration"),
        *target_verdicts(found),
        discrimination_verdict(found, own),
        Verdict("info", decided_sentence(found)),
    ]
    if any(verdict.status == "fails" for verdict in verdicts[len(found["warnings"]) :]):
        verdicts.append(
            Verdict(
                "fails",
                "Do not rely on this model here as it is. demur adapt recalibrates it and sets thresholds "
                "for this site.",
            )
        )
    gallery = [Gallery("The wrong answers that the model was surest of. Check their labels and boxes first.", mistakes)]
    sections = [
        outcome_section(
            "Triage with the frozen policy", "Nothing was fitted on these cases.", cases, found, terms, beside
        ),
        performance_section(cases, {"This cohort": found} | beside, {"Frozen model": cases.probability}, card.policy),
        half_section(found, beside),
        selective_section(cases, found, beside),
        subgroup_section(found),
        Section("The most confident mistakes", gallery if mistakes else []),
        Section("The frozen thresholds", evidence_blocks(card.policy)),
        cohort_section(found),
        *closing_sections(card_rows(card)),
    ]
    return Report("External test", f"Model {found['model']} on {found['cohort']}", verdicts, sections, found["notices"])


def adaptation_report(found: Finding, frozen_cases: Triaged, adapted: Triaged, card: ModelCard) -> Report:
    terms, frozen = terms_of(card), found["frozen"]
    verdicts = [
        _recalibration_verdict(card.site_map, frozen, found),
        *policy_verdicts(card.policy, found),
        Verdict("info", f"After adaptation, cross-fitted, {decided_sentence(found)}"),
        discrimination_verdict(found),
    ]
    before = [
        calibration_verdict(frozen, "The frozen calibration"),
        *target_verdicts(frozen),
        *outcome_blocks(frozen, terms, {}),
    ]
    curves = {"Frozen": frozen_cases.probability, "Adapted, cross-fitted": adapted.probability}
    sections = [
        outcome_section("Adapted: triage", _CROSS_FITTED, adapted, found, terms, {}),
        targets_section(card.policy, found),
        Section("Frozen: the parent model on these cases", before),
        performance_section(adapted, {"Adapted, cross-fitted": found, "Frozen": frozen}, curves, card.policy),
        cohort_section(found),
        *closing_sections(card_rows(card)),
    ]
    return Report(
        "Site adaptation", f"Model {found['parent']} adapted to {found['cohort']}", verdicts, sections, found["notices"]
    )


def assessment_report(
    found: Finding, given: Triaged, recalibrated: Triaged, policy: Policy, site_map: SiteMap | None, terms: Terms
) -> Report:
    after = found["recalibrated"]
    verdicts = [
        discrimination_verdict(found),
        calibration_verdict(found, "The calibration of the scores as given"),
        _recalibration_verdict(site_map, found, after),
        *policy_verdicts(policy, found),
        Verdict("info", f"With such a policy, cross-fitted, {decided_sentence(found)}"),
    ]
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
        targets_section(policy, found),
        performance_section(given, {"As given": found, "Recalibrated, cross-fitted": after}, curves, policy),
        half_section(found, {}),
        selective_section(given, found, {}),
        subgroup_section(found),
        cohort_section(found),
        *closing_sections(card, own_model=False),
    ]
    return Report("Assessment of scores", found["cohort"], verdicts, sections, found["notices"])
