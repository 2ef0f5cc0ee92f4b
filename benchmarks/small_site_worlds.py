"""Synthetic sites whose true risks are known, for the benchmark and the tests of a small site's methods.

A case has a place from 0 to 1. Its score and its true risk are both functions of that place.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, ndtri

from demur.data.policy import Policy, PolicySettings, RuleIn, RuleOut, Tier
from demur.report.findings.sequential import Arrivals, Trials
from demur.stats.certify import choose_tiers
from demur.stats.chosen import Answers, fit_planned
from demur.stats.label_plan import Design, Planner

PLACES = (np.arange(20_000) + 0.5) / 20_000
BY_CLASS = PolicySettings(rule_out=RuleOut(target=0.95), rule_in=RuleIn(metric="specificity", target=0.9))
BY_TIER = PolicySettings(rule_out=RuleOut(metric="npv", target=0.93), rule_in=RuleIn(metric="ppv", target=0.9))


def _good(place: np.ndarray) -> np.ndarray:
    return expit(3 * ndtri(place) - 0.5)


@dataclass(frozen=True)
class World:
    """`lost` is the chance that a label can't be had, given the place and the outcome."""

    score_at: Callable[[np.ndarray], np.ndarray] = _good
    risk_at: Callable[[np.ndarray], np.ndarray] = _good
    lost: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda place, label: np.zeros(len(place))

    @cached_property
    def score(self) -> np.ndarray:
        return self.score_at(PLACES)

    @cached_property
    def risk(self) -> np.ndarray:
        return self.risk_at(PLACES)

    def answers(self, cases: np.ndarray, rng: np.random.Generator) -> Answers:
        label = rng.random(len(cases)) < self.risk[cases]
        known = rng.random(len(cases)) >= self.lost(PLACES[cases], label)
        return Answers(self.score[cases], label & known, ~label & known)

    def truth(self, policy: Policy) -> dict[str, float]:
        """What the policy really achieves. A closed tier meets any target."""
        out, into = self.score < (policy.rule_out.threshold or 0), self.score >= (policy.rule_in.threshold or 2)
        return {
            "sensitivity": 1 - self.risk[out].sum() / self.risk.sum(),
            "specificity": 1 - (1 - self.risk[into]).sum() / (1 - self.risk).sum(),
            "npv": 1 - self.risk[out].mean() if out.any() else 1,
            "ppv": self.risk[into].mean() if into.any() else 1,
        }

    def false_claims(self, policy: Policy, settings: PolicySettings) -> dict[str, bool]:
        truth, prevalence = self.truth(policy), self.risk.mean()
        claims = {goal.metric: truth[goal.metric] < goal.target for goal in settings.goals.values()}
        ceiling = settings.rule_out.ceiling if settings.rule_out.metric == "sensitivity" else 1
        claims["rule-out's risk"] = 1 - truth["npv"] >= min(ceiling, prevalence) - 1e-12
        if settings.rule_in.metric == "specificity":
            claims["rule-in's risk"] = truth["ppv"] <= prevalence + 1e-12
        return claims


def _mistakes_are_lost(place: np.ndarray, label: np.ndarray) -> np.ndarray:
    return np.where(label == (place < 0.5), 0.9, 0.01)


def _barely_too_risky(place: np.ndarray) -> np.ndarray:
    return np.clip(_good(place), 0.0705, 0.8995)


WORLDS = {
    "good": World(),
    "miscalibrated": World(risk_at=lambda place: expit(1.5 * ndtri(place) - 0.5)),
    "useless": World(risk_at=lambda place: np.full(len(place), 0.06)),
    "ties": World(score_at=lambda place: _good(np.floor(place * 12) / 12 + 1 / 24)),
    "missing by outcome": World(risk_at=_barely_too_risky, lost=_mistakes_are_lost),
    "a hair too risky": World(risk_at=_barely_too_risky),
}


def planned_sites(
    world: World, settings: PolicySettings, sites: int, labels: int = 200, pool: int = 3000, per_design: int = 100
) -> dict[str, float]:
    """How often each claim is false, and each tier open.

    A design depends only on patients who can't be drawn, so `per_design` sites may share those, and it.
    """
    rng, outcomes, design = np.random.default_rng(0), [], Design((0, 0), (1, 1, 1))
    for site in range(sites):
        cases = rng.integers(len(PLACES), size=pool)
        planner = Planner.of(world.score[cases], site)
        if site % per_design == 0:
            design = planner.choose(labels, settings, sites=50).design
        drawn, strata = planner.draw(design, labels)
        policy = fit_planned(world.answers(cases[drawn], rng), strata, settings, "exact").policy
        opens = {f"{name} opens": tier.is_open for name, tier in policy.tiers.items()}
        outcomes.append(world.false_claims(policy, settings) | opens | {"chosen": strata is not None})
    return {name: float(np.mean([own[name] for own in outcomes])) for name in outcomes[0]}


def expected_sites(world: World, sites: int, labels: int = 126) -> dict[str, float]:
    """The mean true sensitivity and specificity, and how often the printed lower bounds are false."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(sites):
        cases = rng.integers(len(PLACES), size=labels)
        label = rng.random(labels) < world.risk[cases]
        out, into = choose_tiers(label, world.score[cases], BY_CLASS.rule_out, BY_CLASS.rule_in, "expected")
        truth = world.truth(Policy.model_construct(rule_out=out, rule_in=into))
        means = [truth[tier.metric] for tier in (out, into)]
        false = [bool(tier.lower_bound) and truth[tier.metric] < tier.lower_bound.value for tier in (out, into)]
        outcomes.append([*means, *false])
    names = "sensitivity", "specificity", "false bound on sensitivity", "false bound on specificity"
    return dict(zip(names, np.mean(outcomes, axis=0).tolist(), strict=True))


def pilots(world: World, thresholds: tuple[float, float], sites: int, cases: int = 600) -> dict[str, float]:
    """How often a look after every case ever gives each verdict, when the target is the true rate itself."""
    rng, false = np.random.default_rng(0), Counter[str]()
    tiers = np.select([world.score < thresholds[0], world.score >= thresholds[1]], ["rule_out", "rule_in"], "review")
    out, into = (Tier.model_construct(threshold=own) for own in thresholds)
    truth = world.truth(Policy.model_construct(rule_out=out, rule_in=into))
    for _ in range(sites):
        drawn = rng.integers(len(PLACES), size=cases)
        answers = world.answers(drawn, rng)
        for metric, rate in truth.items():
            trials = Trials.of(Arrivals(answers.positive, answers.negative, tiers[drawn]), metric)
            evidence = trials.evidence(rate, np.arange(cases))
            for verdict, own in zip(("holds", "fails"), evidence, strict=True):
                false[f"{metric} {verdict}"] += bool(own.max() >= np.log(20))
    return {name: count / sites for name, count in false.items()}
