"""Synthetic sites whose true risks are known, for the benchmark and the tests of a small site's methods.

A case has a place from 0 to 1. Its score and its true risk are both functions of that place.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, ndtri

from demur.data.policy import Policy, PolicySettings, Round, RuleIn, RuleOut, Tier
from demur.report.findings.sequential import Arrivals, Trials
from demur.stats.certify import choose_tiers
from demur.stats.chosen import Answers, fit_planned
from demur.stats.drift import Batch, DriftDetector, summarise
from demur.stats.known_positives import fit_known_positives
from demur.stats.label_plan import Design, Planner
from demur.stats.policy import Scored, fit_policy
from demur.stats.rounds import fit_rounds, weaker_targets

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
    return _shares(outcomes)


def _shares(outcomes: Sequence[dict[str, bool]]) -> dict[str, float]:
    return {name: float(np.mean([own[name] for own in outcomes])) for name in outcomes[0]}


def repeatable(settings: PolicySettings) -> PolicySettings:
    return settings.model_copy(update={"looks": "many"})


def _first_to_open(world: World, looks: Iterator[tuple[Policy, PolicySettings]]) -> dict[str, bool]:
    """The claims of a site that keeps each tier as it is when it first opens."""
    kept: dict[str, tuple[Tier, RuleOut | RuleIn]] = {}
    for policy, settings in looks:
        kept = {name: (tier, settings.goals[name]) for name, tier in policy.tiers.items() if tier.is_open} | kept
        if len(kept) == 2:
            break
    policy = policy.model_copy(update={name: tier for name, (tier, _) in kept.items()})
    settings = settings.model_copy(update={name: goal for name, (_, goal) in kept.items()})
    return world.false_claims(policy, settings) | {f"{name} opens": name in kept for name in policy.tiers}


def growing_sites(world: World, settings: PolicySettings, sites: int) -> dict[str, float]:
    """Sites that run `adapt` after every tenth more labels, from 100 to 1,500."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(sites):
        answers = world.answers(rng.integers(len(PLACES), size=1500), rng)
        cases = replace(Scored.of_patients(answers.positive, answers.score), unknown=~answers.known)
        sizes = np.geomspace(100, 1500, 29).astype(int)
        outcomes.append(_first_to_open(world, ((fit_policy(cases[:n], settings, "exact"), settings) for n in sizes)))
    return _shares(outcomes)


def _ladder(settings: PolicySettings) -> Iterator[PolicySettings]:
    yield settings
    for targets in zip(*map(weaker_targets, settings.goals.values()), strict=False):
        goals = zip(settings.goals.items(), targets, strict=True)
        yield settings.model_copy(update={name: goal.model_copy(update={"target": own}) for (name, goal), own in goals})


def in_rounds(
    planner: Planner,
    design: Design | None,
    answers: Answers,
    settings: PolicySettings,
    budgets: Callable[[Answers], int],
) -> Iterator[tuple[Answers, list[Round]]]:
    """The labels after each round. `budgets` gives the next round's size from those so far, and 0 to stop."""
    drawn, strata = planner.draw(design, budgets(answers[:0]))
    rounds = [Round(labels=len(drawn), strata=strata)]
    yield answers[drawn], rounds
    while more := budgets(answers[drawn]):
        new, last = planner.draw_more(rounds, drawn, more, settings, sites=25)
        drawn, rounds = np.append(drawn, new), [*rounds, last]
        yield answers[drawn], rounds


def _by_luck(so_far: Answers) -> int:
    """A site that buys few labels if it has been lucky, and many if not."""
    if len(so_far) >= 300 or not len(so_far):
        return 0 if len(so_far) else 120
    return 200 if so_far.positive[np.argsort(so_far.score)[:50]].sum() > 1 else 100


def sites_in_rounds(world: World, settings: PolicySettings, sites: int, per_design: int = 250) -> dict[str, float]:
    """Sites with a pool of 1,500 that go on until a tier opens, and take any rung of the ladder that does."""
    rng, outcomes, design = np.random.default_rng(0), [], None
    for site in range(sites):
        cases = rng.integers(len(PLACES), size=1500)
        planner = Planner.of(world.score[cases], site)
        design = design if site % per_design else planner.choose(120, settings, sites=50).design
        looks = (
            (fit_rounds(answers, rounds, rung, settings, "exact").policy, rung)
            for answers, rounds in in_rounds(planner, design, world.answers(cases, rng), settings, _by_luck)
            for rung in _ladder(settings)
        )
        outcomes.append(_first_to_open(world, looks))
    return _shares(outcomes)


def registry_sites(world: World, settings: PolicySettings, sites: int) -> dict[str, float]:
    """Sites with a pool of 1,000 that try again as their list grows to 400. They know their prevalence exactly."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(sites):
        listed, pool = rng.choice(world.score, 400, p=world.risk / world.risk.sum()), rng.choice(world.score, 1000)
        tries = (
            fit_known_positives(listed[:n], pool, settings, world.risk.mean(), "exact") for n in range(60, 401, 20)
        )
        outcomes.append(_first_to_open(world, ((policy, settings) for policy in tries)))
    return _shares(outcomes)


def _patients(count: int, rng: np.random.Generator, shift: float = 0) -> Batch:
    """15% are ruled out before any `shift` of the log odds."""
    log_odds = rng.normal(shift, 2, count)
    tier = np.select([log_odds < -2.07, log_odds > 1], ["rule_out", "rule_in"], "review").astype(object)
    return Batch(rng.normal(size=count), expit(log_odds), tier, rng.random(count) < 0.02)


def blocks_to_alarm(shift: float, after: int, within: int, pilots: int, reference: int = 1000) -> np.ndarray:
    """For each pilot, in blocks of 50 from the start of the `shift`. It is infinite if none comes `within` so many."""
    rng, found = np.random.default_rng(after), []
    for _ in range(pilots):
        detector = DriftDetector(summarise(_patients(reference, rng), 0.5))
        for _ in range(after):
            detector.add(_patients(50, rng))
        found.append(next((at for at in range(1, within + 1) if detector.add(_patients(50, rng, shift))), np.inf))
    return np.array(found)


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
