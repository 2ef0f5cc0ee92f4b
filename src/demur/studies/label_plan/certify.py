"""`demur adapt --plan`: certify from the labels that a plan asked for."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from demur.data.checked import CheckedCohort
from demur.data.policy import Evidence, PolicySettings, TierName
from demur.data.settings import Overrides
from demur.errors import InputError, option
from demur.model.card import Adaptation, Certificate, Scope
from demur.progress import Notices
from demur.report.findings.study import label_sources
from demur.stats import drift
from demur.stats.arrays import Bools, Floats, Ints, Words
from demur.stats.calibration import apply_site_map, effective_cases
from demur.stats.chosen import Answers, fit_planned, stratum_of
from demur.stats.policy import SiteFit, assign
from demur.studies.label_plan.files import Plan
from demur.studies.label_plan.findings import (
    PlannedAdaptation,
    estimated_rates,
    planned_thousands,
    stratum_counts,
    why_closed_by_plan,
)
from demur.studies.label_plan.next_step import Commands, NextStep, best_first, flags_for, from_chosen_labels
from demur.studies.scored import unblinded
from demur.studies.site_model import renewed
from demur.studies.study import changed_policy


def planned_settings(plan: Plan, overrides: Overrides, notices: Notices) -> PolicySettings:
    planned = plan.settings
    settings = changed_policy(planned, overrides)
    if settings.model_copy(update={"rule_out": planned.rule_out, "rule_in": planned.rule_in}) != planned:
        raise InputError(
            f"With a plan, {option('overrides')} can change only the targets. The plan fixed all the rest."
        )
    if settings != planned:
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
        cls, plan: Plan, cases: CheckedCohort, places: Ints, settings: PolicySettings, evidence: Evidence
    ) -> "PlannedStudy":
        """`places` has each case's place in the plan. A row that is gone has no label."""
        positive, negative = np.zeros((2, len(plan.cases)), dtype=bool)
        known = ~cases.unlabelled & ~unblinded(cases.cohort)
        positive[places], negative[places] = cases.label & known, ~cases.label & known
        answers = Answers(np.array([case.score for case in plan.cases]), positive, negative)
        if not answers.known.any():
            raise InputError("No label was given blind, so none can count toward a bound.")
        fit = fit_planned(answers, plan.strata, settings, evidence)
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
        alone = fit_planned(self.answers[self.answers.known], self.plan.strata, self.settings, "unverified").policy
        return [name for name, tier in self.fit.policy.tiers.items() if alone.tiers[name].is_open and not tier.is_open]

    def _next_steps(self, closed: list[TierName], commands: Commands) -> list[NextStep]:
        if self._held_up_by_missing_labels():
            text = (
                f"get the {np.sum(~self.answers.known)} missing labels. If they are like the others, the tier will "
                "open. Running this again as they come in costs the bound nothing."
            )
            command = commands.adapt + flags_for(self.settings, self.plan.settings)
            return [NextStep(text=text, command=command, decided=None)]
        from_a_pool = partial(from_chosen_labels, *self._pool, self.fit.site_map, self.settings, closed, commands)
        return best_first([from_a_pool(self.plan.patients) or from_a_pool()], closed, commands)

    def findings(
        self, parent: str, frozen: Certificate, certificate: Certificate, commands: Commands
    ) -> PlannedAdaptation:
        plan, answers, weights, (score, stopped) = self.plan, self.answers, self.weights, self._pool
        stopped_before = stopped | (np.array(plan.pool.unfamiliarity) > (frozen.gate.limit or np.inf))
        stratum = stratum_of(answers.score, plan.strata.cuts) if plan.strata else np.zeros(len(answers), dtype=int)
        closed = [name for name, tier in certificate.policy.tiers.items() if not tier.is_open]
        missing, held_up, tier = (
            int(np.sum(~answers.known)),
            self._held_up_by_missing_labels(),
            _tiers(certificate, answers.score),
        )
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
