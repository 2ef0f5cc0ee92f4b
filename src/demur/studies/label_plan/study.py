"""What the labels of a plan certify."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from demur.data.policy import Evidence, Policy, PolicySettings, TierName
from demur.data.settings import Overrides
from demur.errors import InputError, flag, option
from demur.model.card import Adaptation, Certificate, Scope
from demur.progress import Notices
from demur.report.findings.study import label_sources
from demur.report.text import TIER_NAMES, goal_in_words, share
from demur.stats import drift
from demur.stats.arrays import Bools, Floats, Ints, Words
from demur.stats.calibration import apply_site_map, effective_cases
from demur.stats.chosen import Answers, stratum_of
from demur.stats.policy import SiteFit, assign
from demur.stats.rounds import ROUND_SHARES, fit_rounds, is_on_the_ladder, weaker_targets
from demur.studies.label_plan.findings import (
    PlannedAdaptation,
    estimated_rates,
    planned_thousands,
    stratum_counts,
    why_closed_by_plan,
)
from demur.studies.label_plan.forecast import TierOutlook
from demur.studies.label_plan.next_step import (
    Commands,
    NextStep,
    best_first,
    closed_tiers,
    flags_for,
    from_chosen_labels,
)
from demur.studies.label_plan.stored import Plan
from demur.studies.scored import ScoredCohort, renewed
from demur.studies.study import changed_policy, unblinded

_FUTURES = 100
_FEW_MISSING = 0.1


def refuse_a_least_size(*settings: PolicySettings) -> None:
    if any(own.rule_in.min_size_mm for own in settings):
        raise InputError(
            "A plan keeps no sizes, so neither it nor its model can have policy.rule_in.min_size_mm. To use that, "
            "label a random sample and run demur adapt with no plan."
        )


def planned_settings(plan: Plan, overrides: Overrides, notices: Notices) -> PolicySettings:
    planned = plan.settings
    settings = changed_policy(planned, overrides)
    refuse_a_least_size(settings)
    if settings.model_copy(update={"rule_out": planned.rule_out, "rule_in": planned.rule_in}) != planned:
        raise InputError(
            f"With a plan, {option('overrides')} can change only the targets. The plan fixed all the rest."
        )
    if not is_on_the_ladder(settings, planned):
        notices.add(
            f"The plan was drawn for other targets than those of{flags_for(settings, planned)}. A bound holds only for "
            "a target that was fixed before any label was seen, so the evidence is unverified."
        )
    return settings


def _tiers(certificate: Certificate, score: Floats, stopped: Bools | None = None) -> Words:
    """For scores from before any site map. The paper's gate on disagreement is not applied."""
    gate = np.where(False if stopped is None else stopped, "a gate", np.full(len(score), "", dtype=object))
    return assign(certificate.policy, apply_site_map(certificate.site_map, score), np.zeros(len(score)), gate).tier


@dataclass(frozen=True)
class PlannedStudy:
    plan: Plan
    answers: Answers
    settings: PolicySettings
    fit: SiteFit

    @classmethod
    def of(
        cls, plan: Plan, scored: ScoredCohort, places: Ints, settings: PolicySettings, evidence: Evidence
    ) -> "PlannedStudy":
        """`places` has each case's place in the plan. A row that is gone has no label."""
        cases, (positive, negative, nothing_found) = scored.cases, np.zeros((3, len(plan.cases)), dtype=bool)
        known = ~cases.unlabelled & ~unblinded(cases.cohort.extra)
        positive[places], negative[places] = cases.label & known, ~cases.label & known
        nothing_found[places] = [case.nothing_found for case in scored.scores]
        score = np.array([case.score for case in plan.cases])
        answers = Answers(score, positive, negative, nothing_found=nothing_found)
        if not answers.known.any():
            raise InputError("No label was given blind, so none can count toward a bound.")
        fit = fit_rounds(answers, plan.rounds, settings, plan.settings, evidence)
        policy = fit.policy.model_copy(update={"label_sources": label_sources(cases.cohort.extra[known])})
        return cls(plan, answers, settings, replace(fit, policy=policy))

    @property
    def weights(self) -> Floats:
        return self.answers.weights(self.plan.strata)

    @property
    def _pool(self) -> tuple[Floats, Bools]:
        return np.array(self.plan.pool.score), np.array(self.plan.pool.stopped)

    def certificate(self, before: Certificate, scope: Scope, parent: str, images: list[str]) -> Certificate:
        """`monitor`'s reference is the pool, as the labelled cases are not like a batch."""
        plan, patients = self.plan, int(self.answers.known.sum())
        adaptation = Adaptation(parent=parent, site=plan.source, patients=patients, plan=plan.name, images=images)
        certificate = renewed(before, scope, self.fit, self.settings, plan.gate, adaptation)
        score, stopped = self._pool
        probability, unfamiliarity = apply_site_map(certificate.site_map, score), np.array(self.plan.pool.unfamiliarity)
        batch = drift.Batch(unfamiliarity, probability, _tiers(certificate, score, stopped), stopped)
        prevalence = float(np.average(self.answers.positive, weights=self.weights))
        return certificate.model_copy(update={"reference": drift.summarise(batch, prevalence)})

    def _held_up_by_missing_labels(self) -> list[TierName]:
        """The closed tiers that the labels at hand would open, were they all that was planned."""
        known = self.answers.known
        rounds = [own.model_copy(update={"labels": int(known[: own.labels].sum())}) for own in self.plan.rounds]
        alone = fit_rounds(self.answers[known], rounds, self.settings, self.plan.settings, "unverified").policy
        return [name for name, tier in self.fit.policy.tiers.items() if alone.tiers[name].is_open and not tier.is_open]

    def _shares(self, policy: Policy) -> Floats:
        """Of the pool, in rule-out and in rule-in. The thresholds are from before any site map."""
        score, stopped = self._pool
        tier = assign(policy, score, np.zeros(len(score)), np.where(stopped, "a gate", "")).tier
        return np.array([np.mean(tier == name) for name in policy.tiers])

    def outlook(self, grown: Plan) -> dict[TierName, TierOutlook]:
        """What these labels would certify with those of any further cases of `grown`, drawn from the site's risks."""
        score = np.array([case.score for case in grown.cases])
        risk, rng, shares = apply_site_map(self.fit.site_map, score[len(self.answers) :]), np.random.default_rng(0), []
        for _ in range(_FUTURES if len(risk) else 1):
            label = rng.random(len(risk)) < risk
            answers = Answers(score, np.append(self.answers.positive, label), np.append(self.answers.negative, ~label))
            shares.append(
                self._shares(fit_rounds(answers, grown.rounds, self.settings, grown.settings, "exact").policy)
            )
        by_tier = zip(self.settings.goals, np.transpose(shares), strict=True)
        return {name: TierOutlook(opens=np.mean(own > 0), share=own.mean()) for name, own in by_tier}

    def _weaker_tier(self, name: TierName, commands: Commands) -> NextStep | None:
        """The best target on the plan's ladder that these labels certify."""
        planned = self.plan.settings
        for target in weaker_targets(planned.goals[name]) if planned.looks == "many" else ():
            goal = self.settings.goals[name].model_copy(update={"target": target})
            eased = self.settings.model_copy(update={name: goal})
            policy = fit_rounds(self.answers, self.plan.rounds, eased, planned, "exact").policy
            if policy.tiers[name].is_open:
                shares = dict(zip(policy.tiers, self._shares(policy).tolist(), strict=True))
                text = (
                    f"if {goal_in_words(goal)} will do, these labels certify it, as the plan allowed for that. "
                    f"{TIER_NAMES[name]} would take {share(shares[name], 0)} of cases."
                )
                return NextStep(
                    text=text, command=commands.adapt + flags_for(eased, planned), decided=sum(shares.values())
                )
        return None

    def _another_round(self, commands: Commands) -> NextStep | None:
        plan = self.plan
        more = min(
            plan.rounds[0].labels,
            (sum(plan.strata.pool) if plan.strata else int(0.8 * plan.patients)) - len(plan.cases),
        )
        if plan.settings.looks == "one" or len(plan.rounds) == len(ROUND_SHARES) or more < 1:
            return None
        text = "ask plan whether another round would be worth it. Every label so far would still count."
        return NextStep(text=text, command=f"{commands.further_round} {flag('labels')} {more}", decided=None)

    def _next_steps(self, closed: list[TierName], commands: Commands) -> list[NextStep]:
        if (would_open := self._held_up_by_missing_labels()) or np.mean(~self.answers.known) > _FEW_MISSING:
            hope = "If they are like the others, the tier will open" if would_open else "Each counts as an error"
            text = (
                f"get the {np.sum(~self.answers.known)} missing labels. {hope}. Running this again as they come in "
                "costs the bound nothing."
            )
            command = commands.adapt + flags_for(self.settings, self.plan.settings)
            return [NextStep(text=text, command=command, decided=None)]
        steps = [self._another_round(commands), *(self._weaker_tier(name, commands) for name in closed)]
        if not steps[0]:
            anew = partial(from_chosen_labels, *self._pool, self.fit.site_map, self.settings, closed, commands)
            steps.append(anew(self.plan.patients) or anew())
        return best_first(
            sorted((step for step in steps if step), key=lambda step: -(step.decided or 0)), closed, commands
        )

    def findings(
        self, parent: str, frozen: Certificate, certificate: Certificate, commands: Commands
    ) -> PlannedAdaptation:
        plan, answers, weights, (score, stopped) = self.plan, self.answers, self.weights, self._pool
        stopped_before = stopped | (np.array(plan.pool.unfamiliarity) > (frozen.gate.limit or np.inf))
        stratum = stratum_of(answers.score, plan.strata.cuts) if plan.strata else np.zeros(len(answers), dtype=int)
        closed, held_up = closed_tiers(certificate.policy), self._held_up_by_missing_labels()
        missing, tier = int(np.sum(~answers.known)), _tiers(certificate, answers.score)
        before = _tiers(frozen, answers.score), _tiers(frozen, score, stopped_before)
        return PlannedAdaptation(
            parent=parent,
            plan=plan.name,
            cohort=plan.source.name,
            cases=len(answers) - missing,
            missing=missing,
            effective_cases=effective_cases(weights),
            strata=plan.strata,
            counts=stratum_counts(answers, stratum, plan.strata.pool if plan.strata else [plan.patients]),
            policy=certificate.policy,
            site_map=certificate.site_map,
            gate=certificate.gate,
            estimated=estimated_rates(answers, weights, tier, _tiers(certificate, score, stopped)),
            frozen=estimated_rates(answers, weights, *before),
            thousands=planned_thousands(answers, weights, tier, certificate.policy),
            closed={name: why_closed_by_plan(name, certificate.policy, missing, name in held_up) for name in closed},
            next_steps=self._next_steps(closed, commands) if closed else [],
        )
