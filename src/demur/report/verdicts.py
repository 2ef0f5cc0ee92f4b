"""The verdicts on a model, as sentences. Reports, the console and `metrics.json` show these and decide nothing."""

from demur.data.performance import Headline, Performance, Rates, Triage
from demur.data.policy import Policy, SiteMap, Tier, TierName
from demur.errors import option
from demur.io.sites import FEW_SITES, in_a_row
from demur.model.card import Certificate, ModelCard
from demur.report.findings.performance import FrozenTest, TargetCheck, check_target
from demur.report.findings.sites import Sites
from demur.report.findings.study import CohortDescription
from demur.report.findings.targets import Thresholds
from demur.report.text import (
    BIOPSIED,
    METRIC_NAMES,
    TIER_NAMES,
    Verdict,
    estimate,
    goal_in_words,
    label_scope,
    number,
    percent,
    ppv_caveat,
    rate,
    share,
    supported,
    threshold,
    worst_first,
)
from demur.stats.calibration import CASES_FOR_INTERCEPT


def discrimination_verdict(found: Headline, development: Headline | None = None, subject: str = "AUROC") -> Verdict:
    auroc = found.metrics.auroc
    if auroc.value is None:
        return Verdict("too_few", found.undefined[0])
    text = f"{subject} is {estimate(auroc)}"
    if development:
        text += f", against {number(development.metrics.auroc.value)} for the model's own cases"
    if auroc.high is not None and auroc.high < 0.5:
        return Verdict("fails", f"{text}. That is worse than chance. Is the right class positive?")
    if auroc.low is not None and auroc.low <= 0.5:
        return Verdict("fails", f"{text}. That is not shown to beat chance.")
    return Verdict("info", f"{text}.")


def calibration_verdict(found: Headline, subject: str = "the calibration") -> Verdict:
    standing, metrics, opening_subject = found.calibration.verdict, found.metrics, subject[0].upper() + subject[1:]
    opening = {
        "holds": f"{opening_subject} holds",
        "fails": f"{opening_subject} fails, so the probabilities can't be taken at face value",
        "too_few": f"There are too few cases, or too few errors, to tell whether {subject} holds",
    }[standing]
    return Verdict(
        standing,
        f"{opening}: slope {estimate(metrics.calibration_slope, 2)}, intercept "
        f"{estimate(metrics.calibration_intercept, 2)}, ECE {number(metrics.ece.value)}.",
    )


def decided_sentence(found: Performance) -> str:
    rates = found.triage.by_case
    return (
        f"{share(rates.decided.value)} of {found.cases} cases are decided without review: "
        f"{share(rates.rule_out.value)} ruled out and {share(rates.rule_in.value)} ruled in."
    )


def _beside(name: TierName, rates: Rates) -> str:
    """A rule-out figure means little without the NPV and the prevalence."""
    npv = f"NPV {share(rates.npv.value)}, " if name == "rule_out" and rates.npv.of else ""
    return f"({npv}prevalence {share(rates.prevalence.value)})"


def open_tier_sentence(name: TierName, tier: Tier, policy: Policy) -> str:
    goal = goal_in_words(tier) + (f" among the cases {BIOPSIED}" if policy.biopsied_only else "")
    backing = f"set for {goal} with no confidence bound"
    if tier.confidence:
        backing = f"certified for {goal} at {percent(tier.confidence)} confidence (evidence: {policy.backing})"
    elif tier.lower_bound:
        backing = (
            f"set to meet {goal} on average, with no certificate. These cases support {supported(tier)} (evidence: "
            f"{policy.backing})"
        )
    side = "below" if name == "rule_out" else "from"
    opening = f"{TIER_NAMES[name]} is open {side} a probability of {threshold(tier.threshold)}"
    if name == "rule_in" and policy.min_size_mm:
        opening += f", except for lesions under {policy.min_size_mm:g} mm"
    return f"{opening}, {backing}.{ppv_caveat(tier, policy)}"


def label_verdicts(policy: Policy) -> list[Verdict]:
    """What the labels' sources and gaps mean for the promises."""
    verdicts = [Verdict("info", label_scope(policy))] if any(tier.is_open for tier in policy.tiers.values()) else []
    if policy.unknown:
        text = (
            f"{policy.unknown} of {policy.units} labels are missing or were not given blind. The thresholds count each "
            "as the worst outcome."
        )
        verdicts.append(Verdict("too_few", text))
    return verdicts


def policy_verdicts(found: Thresholds, triage: Triage, how: str) -> list[Verdict]:
    """For thresholds that were just set: each tier's backing, and its `triage` of cases that did not set it.

    `how` is the report's word for those cases' figures.
    """
    verdicts, rates = [], triage.by_case
    for name, tier in found.policy.tiers.items():
        in_tier = rates.share_in(name)
        if tier.threshold is None:
            verdicts.append(Verdict("closed", " ".join(found.closed[name])))
            continue
        text = open_tier_sentence(name, tier, found.policy)
        if in_tier.count:
            text += (
                f" {how.capitalize()}, the {METRIC_NAMES[tier.metric]} was {share(rates.of_metric(tier.metric).value)}"
            )
        else:
            text += " With one fold fewer it stayed closed, so no figure here shows it at work"
        text += f" {_beside(name, rates)}."
        if (tier.threshold > 0.5) == (name == "rule_out") and tier.threshold != 0.5:
            text += (
                " Its threshold lies on the far side of one half: the target holds for the tier as a whole, not for "
                "each case in it."
            )
        if (check := check_target(tier, triage.by_patient, ceiling=1)).verdict == "fails":
            seen = f"wrong for {check.observed.of - check.observed.count} of {check.observed.of} patients"
            verdicts.append(Verdict("fails", f"{TIER_NAMES[name]} misses its target ({seen}). {text}"))
        else:
            verdicts.append(Verdict("holds" if tier.confidence else "info", text))
    return [*verdicts, *label_verdicts(found.policy)]


def _target_verdict(name: TierName, check: TargetCheck, rates: Rates) -> Verdict:
    tier, goal, observed = TIER_NAMES[name], goal_in_words(check), check.observed
    if check.verdict == "closed":
        return Verdict("closed", f"{tier} is closed in this model, so there is no target to test.")
    if not rates.share_in(name).count:
        return Verdict("too_few", f"No patient reached {tier.lower()}, so these cases do not test it.")
    seen = "no patient here bears on it"
    if observed.of:
        seen = f"it is {rate(observed)}, {observed.count} of {observed.of} patients {_beside(name, rates)}"
    if check.above_ceiling:
        missed = rates.npv.of - rates.npv.count
        return Verdict(
            "fails",
            f"{tier} fails: {missed} of the {rates.npv.of} patients that it ruled out were positive, which is "
            f"above its ceiling on risk. As for its target of {goal}, {seen}.",
        )
    opening = {
        "holds": f"{tier} reaches its target of {goal}",
        "fails": f"{tier} fails its target of {goal}",
        "too_few": f"There are too few patients to tell whether {tier.lower()} reaches {goal}",
    }[check.verdict]
    text = f"{opening}: {seen}."
    if check.verdict != "too_few" and (observed.low or 0) < check.target < (observed.high or 0):
        text += " It is close: the verdict rests on a one-sided bound, and that interval is two-sided."
    return Verdict(check.verdict, text)


def target_verdicts(found: FrozenTest) -> list[Verdict]:
    """For frozen thresholds on new cases: holds, fails, or too few cases to tell."""
    return [_target_verdict(name, check, found.triage.by_patient) for name, check in found.verdicts.items()]


def frozen_verdicts(found: FrozenTest, development: Headline | None = None) -> list[Verdict]:
    calibration = calibration_verdict(found, "the frozen calibration")
    return worst_first([calibration, *target_verdicts(found), discrimination_verdict(found, development)])


def failures(found: FrozenTest) -> str:
    """The sentences of every verdict that fails. Empty if none does."""
    verdicts = [*target_verdicts(found), discrimination_verdict(found), calibration_verdict(found)]
    return " ".join(verdict.text for verdict in verdicts if verdict.status == "fails")


def _pooled_verdict(found: Sites) -> Verdict:
    if not (auroc := found.pooled.get("auroc")):
        return Verdict("too_few", "Fewer than two sites have an AUROC, so nothing can be said of sites in general.")
    text = f"Over {len(auroc.inputs)} sites, the mean AUROC is {estimate(auroc.mean)}, by random effects."
    if auroc.new_site is None:
        return Verdict("too_few", f"{text} Two sites can't say what to expect at a new one; that needs three.")
    reach = f"{number(auroc.new_site.low)} to {number(auroc.new_site.high)}"
    return Verdict("info", f"{text} At a new site like these, expect {reach} (a 95% prediction interval).")


def _at_many_sites(found: Sites) -> list[Verdict]:
    """Counts in place of names."""
    unseen, verdicts = " that the model had not seen" if found.left_out else "", []
    if found.auroc:
        text = f"With each case's site left out of training, AUROC is {estimate(found.auroc)}."
        verdicts.append(Verdict("info", text))
    for name, own in found.targets.items():
        if own.judged:
            text = (
                f"{TIER_NAMES[name]} could be judged at {own.judged} sites{unseen}. It met its target at {own.met}, "
                f"and is shown to fail at {own.fails}."
            )
            verdicts.append(Verdict("fails" if own.fails else "info", text))
    if off := [site.name for site in found.results if site.calibration.verdict == "fails"]:
        text = f"The calibration fails at {len(off)} of {len(found.results)} sites: {in_a_row(off)}."
        verdicts.append(Verdict("fails", text))
    if found.untested:
        why = next(iter(found.untested.values()))
        verdicts.append(Verdict("too_few", f"{in_a_row(list(found.untested))} could not be left out. {why}"))
    return [*verdicts, _pooled_verdict(found)]


def site_verdicts(found: Sites | None) -> list[Verdict]:
    """Each site's failures, then how the sites rank."""
    if found is None:
        return []
    if len(found.results) + len(found.untested) > FEW_SITES:
        return _at_many_sites(found)
    how = ", left out of training" if found.left_out else ""
    verdicts = [Verdict("fails", f"At {site.name}{how}: {failures(site)}") for site in found.results if failures(site)]
    defined = (site for site in found.results if site.metrics.auroc.value is not None)
    ranked = sorted(defined, key=lambda site: site.metrics.auroc.value or 0)
    if ranked:
        opening = "With each site left out of training" if found.left_out else "Site by site"
        areas = [f"{estimate(site.metrics.auroc)} at {site.name}" for site in ranked]
        verdicts.append(Verdict("info", f"{opening}, AUROC is {in_a_row(areas)}."))
    if one_class := [site.name for site in found.results if site.metrics.auroc.value is None]:
        verdicts.append(Verdict("too_few", f"There is no AUROC for {in_a_row(one_class)}: it needs both classes."))
    verdicts += [Verdict("too_few", f"{name} could not be left out. {why}") for name, why in found.untested.items()]
    return [*verdicts, _pooled_verdict(found)]


def independence_verdicts(found: CohortDescription) -> list[Verdict]:
    if not found.without_patient:
        return []
    cases, where = sum(own.cases for own in found.sources), [own.name for own in found.sources if own.without_patient]
    which = "No case has a" if found.without_patient == cases else f"{found.without_patient} of {cases} cases have no"
    at = f" (at {in_a_row(where)})" if len(where) < len(found.sources) else ""
    text = (
        f"{which} patient id{at}, so independence is assumed: each image, or group of images, is taken for "
        "another patient. If some share one, the results are too good and the bounds too narrow."
    )
    return [Verdict("too_few", text)]


def recalibration_verdict(site_map: SiteMap | None, before: Headline, after: Headline) -> Verdict:
    if site_map is None:
        needs = f"at least {CASES_FOR_INTERCEPT} cases of each class that pass the gate"
        return Verdict("too_few", f"Nothing is recalibrated: that needs {needs}.")
    return Verdict(
        "info",
        f"Recalibration takes ECE from {number(before.metrics.ece.value)} to {number(after.metrics.ece.value)} and the "
        f"Brier score from {number(before.metrics.brier.value)} to {number(after.metrics.brier.value)}, cross-fitted "
        f"(the prevalence alone scores {number(after.calibration.brier_of_prevalence)}). The ranking is unchanged.",
    )


def _state(certificate: Certificate) -> str:
    opened = [TIER_NAMES[name].lower() for name, tier in certificate.policy.tiers.items() if tier.is_open]
    return f"{certificate.scope} ({f'{in_a_row(opened)} open' if opened else 'both tiers closed'})"


def scope_verdicts(card: ModelCard, adapted: bool) -> list[Verdict]:
    """Which certificate a report is of, wherever the model has one for other cases too, or none for these."""
    own, *others = card.certificates
    if not own.in_force:
        text = f"The model has no certificate for {own.scope}, so it decides none of them. "
        text += f"It has one for {'; '.join(str(other.scope) for other in others if other.in_force)}. "
        text += "demur adapt can earn one for these."
        return [Verdict("closed", text)]
    if not adapted:
        has_other_kinds = any(other.scope.cases != own.scope.cases for other in others)
        return [Verdict("info", f"This concerns the model's certificate for {own.scope}.")] if has_other_kinds else []
    text = f"This concerns the certificate for {own.scope}."
    if renewed := [_state(other) for other in others if other.in_force]:
        text += f" The same cases also set those for {'; '.join(renewed)}."
    if card.withholds_rule_in:
        text += f" A single frame's found box is ruled in only with {option('each_has_lesion', True)}."
    if closed := [other.scope.cases for other in others if not other.in_force]:
        text += f" These cases say nothing of {in_a_row(closed)}, so the new model sends all of those to review."
    return [Verdict("info", text)] if others else []
