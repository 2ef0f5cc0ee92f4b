"""The report of `adapt` after a plan. Chosen cases are no fair sample, so each figure is weighted or is the pool's."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from demur.data.performance import Number, PolicyRates, Record
from demur.data.policy import TIERS, Gate, Policy, SiteMap, Strata, TierName
from demur.model.card import ModelCard
from demur.report.model_card import card_rows, card_section, descriptions
from demur.report.page import Report, Section, Table
from demur.report.sections import RATES, evidence_blocks
from demur.report.summary import Summary, Thousand, promises, thousands_from
from demur.report.text import TIER_NAMES, Verdict, goal_in_words, share
from demur.report.verdicts import label_verdicts, open_tier_sentence
from demur.stats.arrays import Bools, Floats, Ints, Words, divide
from demur.stats.chosen import Answers
from demur.studies.label_plan.forecast import stratum_names
from demur.studies.label_plan.next_step import NextStep, next_step_verdicts


class StratumCount(Record):
    pool: int
    positive: int
    negative: int
    missing: int


class PlannedAdaptation(Record):
    """`estimated` is for the new model and `frozen` for its parent. `cases` are those of the plan that have a label."""

    parent: str
    plan: str
    cohort: str
    cases: int
    missing: int
    effective_cases: float
    strata: Strata | None
    counts: list[StratumCount]
    policy: Policy
    site_map: SiteMap | None
    gate: Gate
    estimated: PolicyRates[Number]
    frozen: PolicyRates[Number]
    thousands: list[Thousand]
    closed: dict[TierName, list[str]]
    next_steps: list[NextStep]


def stratum_counts(answers: Answers, stratum: Ints, pool: Sequence[int]) -> list[StratumCount]:
    def count(marks: Bools, own: int) -> int:
        return int(np.sum(marks & (stratum == own)))

    return [
        StratumCount(
            pool=patients,
            positive=count(answers.positive, own),
            negative=count(answers.negative, own),
            missing=count(~answers.known, own),
        )
        for own, patients in enumerate(pool)
    ]


def estimated_rates(answers: Answers, weights: Floats, tier: Words, pool_tier: Words) -> PolicyRates[Number]:
    """The tiers' shares are the pool's. The rest are weighted, and are of patients who pass the gates."""

    def among(hits: Bools, cases: Bools) -> float:
        return float(divide(weights[hits & cases].sum(), weights[cases].sum()))

    out, into = tier == "rule_out", tier == "rule_in"
    return PolicyRates[Number](
        decided=float(np.mean(pool_tier != "review")),
        **{name: float(np.mean(pool_tier == name)) for name in TIERS},
        sensitivity=among(~out, answers.positive),
        npv=among(answers.negative, out),
        ppv=among(answers.positive, into),
        specificity=among(~into, answers.negative),
        prevalence=among(answers.positive, answers.known),
    )


def planned_thousands(answers: Answers, weights: Floats, tier: Words, policy: Policy) -> list[Thousand]:
    """What the picture could be at worst comes from rule-out's certified target."""
    if not (answers.positive.any() and answers.negative.any()):
        return []
    positives, negatives = (
        [float(weights[side & (tier == name)].sum()) for name in TIERS] for side in (answers.positive, answers.negative)
    )
    out, worst_miss = policy.rule_out, 0.0
    if out.is_open:
        ruled_out = (positives[0] + negatives[0]) / sum(positives)
        worst_miss = min((1 - out.target) * (1 if out.metric == "sensitivity" else ruled_out), 1)
    return thousands_from(positives, negatives, worst_miss)


def why_closed_by_plan(name: TierName, policy: Policy, missing: int, opens_without_missing: bool) -> list[str]:
    tier = policy.tiers[name]
    goal = goal_in_words(tier)
    why = {
        "too_few": f"these labels are too few to show {goal} in a tier that is pure enough",
        "one_class": "the labels do not include both classes",
    }.get(tier.closed_because or "", f"even the most confident cases hold too many errors to show {goal}")
    if missing:
        why += f", with {missing} missing labels counted against it"
    if opens_without_missing:
        why = f"a missing label counts against it, and {missing} are missing"
    return [f"{TIER_NAMES[name]} is closed: {why}."]


def _parent_here(found: PlannedAdaptation) -> str:
    own = found.frozen
    if not own.decided:
        return "Its parent decided none here either."
    return (
        f"Its parent decides {share(own.decided)} here, at an estimated sensitivity of {share(own.sensitivity)} and "
        f"specificity of {share(own.specificity)}, with no bound for this site."
    )


def decided_in_pool(found: PlannedAdaptation) -> Verdict:
    own = found.estimated
    if not own.decided:
        return Verdict("closed", f"The new model decides nothing: every case goes to review. {_parent_here(found)}")
    return Verdict(
        "info",
        f"The new model decides {share(own.decided)} of the pool without review: {share(own.rule_out)} ruled out and "
        f"{share(own.rule_in)} ruled in.",
    )


def planned_verdicts(found: PlannedAdaptation) -> list[Verdict]:
    verdicts = [decided_in_pool(found)]
    for name, tier in found.policy.tiers.items():
        if not tier.is_open:
            verdicts.append(Verdict("closed", " ".join(found.closed[name])))
            continue
        seen = f"Planned patients in it: {tier.in_tier}, counting {tier.errors} of the other class or with no label."
        status: Literal["holds", "too_few"] = "holds" if found.policy.evidence == "exact" else "too_few"
        verdicts.append(Verdict(status, f"{open_tier_sentence(name, tier, found.policy)} {seen}"))
    verdicts += [*label_verdicts(found.policy), *next_step_verdicts(found.next_steps)]
    if found.site_map is None:
        verdicts.append(Verdict("too_few", "Nothing is recalibrated, as one class has too few labels."))
    elif found.strata:
        text = (
            f"The prevalence, about {share(found.estimated.prevalence, 0)}, and the recalibrated probabilities are "
            f"rough: weighted, these labels are worth {found.effective_cases:.0f} random ones. No bound rests on them."
        )
        verdicts.append(Verdict("too_few", text))
    return verdicts


def planned_summary(found: PlannedAdaptation, card: ModelCard) -> Summary:
    own = found.estimated
    result = Verdict(
        "info",
        f"At {found.cohort}, it would decide {share(own.decided, 0)} of cases: {share(own.rule_out, 0)} ruled out and "
        f"{share(own.rule_in, 0)} ruled in.",
    )
    if not own.decided:
        result = Verdict("closed", f"At {found.cohort}, it decides nothing: every case would go to a person.")
    promised, not_promised = promises(card, {}, unnamed_here=False)
    return Summary(
        card=card,
        tested_on=f"No further patients yet. Those {found.cases:,} were drawn by a plan that was fixed beforehand.",
        results=[result],
        pictured="on the patients that set its thresholds, which flatter it, weighted to stand for the site",
        thousands=found.thousands,
        promised=promised,
        not_promised=not_promised,
    )


def planned_report(found: PlannedAdaptation, card: ModelCard) -> Report:
    counts = [
        [name, *map(str, (own.pool, own.positive, own.negative, own.missing))]
        for name, own in zip(stratum_names(found.strata), found.counts, strict=True)
    ]
    rates = [
        [title, share(getattr(found.estimated, name)), share(getattr(found.frozen, name))]
        for name, title in RATES.items()
    ]
    estimates = (
        "The share decided is the pool's. The rest are weighted estimates for patients who pass the gates, with no "
        "bound. They flatter the new model, whose thresholds these labels set. AUROC and calibration need a random "
        "sample, and demur evaluate."
    )
    sections = [
        Section("Thresholds and their evidence", evidence_blocks(found.policy)),
        Section(
            "The labels", [Table(f"Plan {found.plan}.", ["Score", "Pool", "Positive", "Negative", "Missing"], counts)]
        ),
        Section("Estimates for this site", [Table(estimates, ["", "New model", "Its parent"], rates)]),
        card_section(card_rows(card)),
    ]
    subject, verdicts = f"{card.name}, at {found.cohort}", planned_verdicts(found)
    summary = planned_summary(found, card)
    return Report("Site adaptation, by plan", subject, verdicts, sections, descriptions(card, None), summary)
