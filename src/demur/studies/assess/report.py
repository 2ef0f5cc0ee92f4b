"""What `assess` finds, and its report."""

import pandas as pd

from demur.data.performance import Headline, Performance
from demur.model.card import Named
from demur.report.comparison_verdicts import comparison_verdicts
from demur.report.comparisons import comparison_section, sites_section, subgroup_section
from demur.report.findings.performance import Triaged
from demur.report.findings.study import Study
from demur.report.findings.targets import SiteThresholds
from demur.report.model_card import closing_sections, descriptions
from demur.report.page import Report
from demur.report.sections import (
    CROSS_FITTED,
    half_section,
    outcome_section,
    performance_section,
    selective_section,
    targets_section,
)
from demur.report.text import Terms, Verdict, worst_first
from demur.report.verdicts import (
    calibration_verdict,
    decided_sentence,
    discrimination_verdict,
    independence_verdicts,
    policy_verdicts,
    recalibration_verdict,
    site_verdicts,
)


class Assessment(Study, SiteThresholds, Performance):
    """The metrics are of the scores as given, and the tiers are cross-fitted."""

    recalibrated: Headline


def assessment_report(
    found: Assessment, given: Triaged, recalibrated: Triaged, extra: pd.DataFrame, terms: Terms, about: Named
) -> Report:
    policy, site_map = found.policy, found.site_map
    curves = {"As given": given.probability, "Recalibrated, cross-fitted": recalibrated.probability}
    mapped = f"expit({site_map.slope:.6g} × logit(p) + {site_map.intercept:.6g})" if site_map else "None."
    model = " ".join(filter(None, [about.name and f"{about.name}.", about.description, "demur saw only its scores."]))
    backing = f"{policy.kind.capitalize()}, evidence: {policy.evidence}."
    card = [
        ("Model", model),
        ("Positive class", terms.positive_class),
        ("Recalibration", mapped),
        ("Policy", f"{backing} Thresholds apply to the probabilities as given."),
    ]
    verdicts = [
        *comparison_verdicts(found, terms),
        discrimination_verdict(found),
        calibration_verdict(found, "the calibration of the scores as given"),
        *site_verdicts(found.sites),
        *independence_verdicts(found),
        *policy_verdicts(found, found.triage, "cross-fitted"),
        Verdict("info", f"With such a policy, cross-fitted, {decided_sentence(found)}"),
        recalibration_verdict(found.site_map, found, found.recalibrated),
    ]
    title = f"What {'a certified' if policy.kind == 'certified' else 'this'} policy would give"
    columns = {"As given": found, "Recalibrated, cross-fitted": found.recalibrated}
    sections = [
        outcome_section(title, CROSS_FITTED, given, found, terms, {}),
        targets_section(found, "cross-fitted", found.forecast),
        sites_section(found.sites),
        comparison_section(found, given, extra, terms),
        performance_section(given, columns, curves, policy),
        half_section(found, {}),
        selective_section(given, found, {}),
        subgroup_section(found),
        *closing_sections(found, found, terms, card, own_model=False),
    ]
    subject = f"{about.name}, on {found.cohort}" if about.name else found.cohort
    return Report("Assessment of scores", subject, worst_first(verdicts), sections, descriptions(None, found))
