"""`adapt` from a list of known positives and an unlabelled pool: its findings and its report."""

import numpy as np

from demur.data.performance import Record
from demur.data.policy import Gate, Policy, RuleOut
from demur.errors import InputError, option
from demur.model.card import ModelCard
from demur.report.model_card import card_rows, card_section, descriptions
from demur.report.page import Bullets, Report, Section, Table
from demur.report.sections import evidence_blocks
from demur.report.summary import Summary, promises
from demur.report.text import Verdict, goal_in_words, label_scope, percent, share
from demur.report.verdicts import open_tier_sentence
from demur.stats.arrays import Floats
from demur.stats.binomial import best_target, trials_needed
from demur.stats.known_positives import least_share
from demur.stats.policy import CAUGHT_BY
from demur.studies.scored import ScoredCohort

_ASSUMED = (
    "The list has every positive patient of some period, or a random sample of them. A registry that lacks the small "
    "or the missed ones makes the sensitivity too high.",
    "Its images were taken, chosen and boxed as the pool's are, before the diagnosis was known, and each shows the "
    "disease. Calipers, or a biopsy needle, would give a case away.",
    "The pool is a fair sample of the cases that the model will meet, with its positives left in.",
)


class FromKnownPositives(Record):
    """The counts are of patients. `stopped` ones go to review, and `ruled_out` is a share of the pool."""

    parent: str
    cohort: str
    pool: int
    pool_stopped: int
    positives: int
    positives_stopped: int
    positives_ruled_out: int
    ruled_out: float
    risk_at_most: float | None
    policy: Policy
    gate: Gate


def patients_scores(cases: ScoredCohort, gate: Gate) -> Floats:
    """One for each patient, infinite where a gate stops it. A file that can't be scored says nothing of the gate."""
    decided = cases.before_any_site_map(gate)
    counts = cases.cases.patients.independent & np.isin(decided.stopped_by, ("", *CAUGHT_BY))
    if not counts.any():
        raise InputError(f"No case of {cases.cases.cohort.name} can be scored.")
    return np.where(decided.stopped_by == "", decided.probability, np.inf)[counts]


def check_known_positives(known: ScoredCohort, pool: ScoredCohort, max_prevalence: float) -> None:
    name = known.cases.cohort.name
    if negatives := int(np.sum(~known.cases.label & ~known.cases.unlabelled)):
        raise InputError(f"{negatives} of the known positives in {name} have a negative label.")
    cases = pool.cases
    drawn = cases.patients.drawn
    if (least := float(np.mean((cases.label | cases.seen_in(known.cases.fingerprints))[drawn]))) > max_prevalence:
        raise InputError(
            f"{option('max_prevalence', max_prevalence)} is too low: {share(least)} of the pool's patients are on the "
            "list of known positives or have a positive label, and others may be positive too."
        )
    if known.scope != pool.scope:
        raise InputError(
            f"The known positives are {known.scope.cases}, and the pool has {pool.scope.cases}. They must be alike: "
            f"box both or neither, or add {option('find', True)}."
        )


def findings_of(positives: Floats, pool: Floats, card: ModelCard, parent: str, cohort: str) -> FromKnownPositives:
    policy, goal = card.certificate.policy, card.certificate.settings.rule_out
    threshold = policy.rule_out.threshold or 0
    ruled_out = float(np.mean(pool < threshold))
    return FromKnownPositives(
        parent=parent,
        cohort=cohort,
        pool=len(pool),
        pool_stopped=int(np.isinf(pool).sum()),
        positives=len(positives),
        positives_stopped=int(np.isinf(positives).sum()),
        positives_ruled_out=int(np.sum(positives < threshold)),
        ruled_out=ruled_out,
        risk_at_most=(1 - goal.target) * (policy.max_prevalence or 1) / ruled_out if ruled_out else None,
        policy=policy,
        gate=card.certificate.gate,
    )


def _why_closed(found: FromKnownPositives, goal: RuleOut) -> str:
    if found.policy.rule_out.closed_because == "too_few":
        needed = trials_needed(goal.target, goal.confidence, repeated=found.policy.looks == "many")
        text = f"{goal_in_words(goal)} needs {needed} known positives, and there are {found.positives}."
        best = best_target(found.positives, goal.confidence, found.policy.looks == "many")
        return f"{text} They are enough for {option('overrides', {'policy.rule_out.target': best})}" if best else text
    needed_share = share(min(least_share(goal, found.policy.max_prevalence or 1), 1))
    return (
        f"to keep its risk under the prevalence and the {percent(goal.ceiling)} ceiling it must take over "
        f"{needed_share} of the pool, and at {goal_in_words(goal)} it is not shown to. Known positives suit a "
        "rare disease, and demur plan a common one."
    )


def _result(found: FromKnownPositives, goal: RuleOut) -> Verdict:
    if not found.policy.rule_out.is_open:
        return Verdict("closed", f"The new model decides nothing. Rule-out is closed: {_why_closed(found, goal)}")
    return Verdict(
        "info",
        f"The new model rules out {share(found.ruled_out)} of the pool's {found.pool:,} patients. The risk among them "
        f"is at most about {share(found.risk_at_most)}, provided that at most "
        f"{percent(found.policy.max_prevalence or 1)} of the pool is positive.",
    )


def known_positives_report(found: FromKnownPositives, card: ModelCard) -> Report:
    policy, result = found.policy, _result(found, card.certificate.settings.rule_out)
    unchecked = "With no negative label, rule-in stays closed and the probabilities are not checked for this site."
    verdicts = [result, Verdict("closed", unchecked)]
    if policy.rule_out.is_open:
        certified = open_tier_sentence("rule_out", policy.rule_out, policy)
        verdicts[1:1] = [
            Verdict("holds" if policy.evidence == "exact" else "too_few", certified),
            Verdict("info", label_scope(policy)),
        ]
    rows = [
        ["Known positives", *map(str, (found.positives, found.positives_stopped, found.positives_ruled_out))],
        ["The pool", *map(str, (found.pool, found.pool_stopped, round(found.ruled_out * found.pool)))],
    ]
    counts = Table(
        "One case for each patient. A positive that a gate stops is not missed.",
        ["", "Patients", "Stopped by a gate", "Ruled out"],
        rows,
    )
    sections = [
        Section(
            "What this assumes",
            [Bullets([*_ASSUMED, f"At most {percent(policy.max_prevalence or 1)} of the pool is positive."])],
        ),
        Section("Thresholds and their evidence", [counts, *evidence_blocks(policy)]),
        card_section(card_rows(card)),
    ]
    promised, not_promised = promises(card, {}, unnamed_here=False)
    summary = Summary(
        card=card,
        tested_on=f"No further patients yet. Its threshold rests on {found.positives:,} known positives.",
        results=[result],
        pictured="",
        thousands=[],
        promised=promised,
        not_promised=[*not_promised, "That its probabilities are right at this site."],
    )
    subject = f"{card.name}, at {found.cohort}"
    return Report(
        "Site adaptation, from known positives", subject, verdicts, sections, descriptions(card, None), summary
    )
