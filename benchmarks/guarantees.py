"""Do certified tiers keep their claims? Synthetic cohorts whose true risks are known.

    python benchmarks/guarantees.py

The tests run the same worlds with fewer cohorts.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import expit

from demur.data.policy import Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Tier, TierName
from demur.stats.arrays import Bools, Floats, logit
from demur.stats.calibration import apply_site_map, even_odds, fit_site_map
from demur.stats.certify import choose_tier
from demur.stats.policy import Scored, SiteFit, fit_policy, fit_site

_POINTS = 5600
_ROUNDING = 1e-9


@dataclass(frozen=True)
class World:
    """Lesions on a fine grid of ascending scores, so that every true rate is a sum."""

    weight: Floats
    score: Floats
    risk: Floats
    clustered: bool = False
    """A patient has several like lesions, and more of them where the model is wrong."""

    @cached_property
    def prevalence(self) -> float:
        return float(self.weight @ self.risk)

    def cohort(self, patients: int, rng: np.random.Generator) -> Scored:
        point = rng.choice(len(self.weight), patients, p=self.weight)
        label, score = rng.random(patients) < self.risk[point], self.score[point]
        lesions = np.where((score >= 0.5) != label, 5, 2) if self.clustered else 1
        patient = np.arange(patients).repeat(lesions)
        return Scored(
            label=label[patient],
            probability=score[patient],
            mutual_information=rng.random(patients)[patient],
            stopped=np.zeros(len(patient), dtype=bool),
            independent=np.diff(patient, prepend=-1) > 0,
        )

    def truth(self, metric: str, inside: Bools) -> float:
        """The true value of a metric for the tier that holds these points."""
        weight = self.weight[inside]
        positive = float(weight @ self.risk[inside])
        negative = float(weight.sum()) - positive
        if metric == "sensitivity":
            return 1 - positive / self.prevalence
        if metric == "specificity":
            return 1 - negative / (1 - self.prevalence)
        return (positive if metric == "ppv" else negative) / (positive + negative)

    def largest_share(self, name: TierName, tier: Tier) -> float:
        """The share of cases in the largest tier that truly meets the target."""
        tiers = (_inside(name, self.score, cut) for cut in np.unique(self.score)[1:])
        sound = (inside for inside in tiers if self.truth(tier.metric, inside) >= tier.target)
        return max((float(self.weight[inside].sum()) for inside in sound), default=0.0)


def _inside(name: TierName, score: Floats, threshold: float) -> Bools:
    return score < threshold if name == "rule_out" else score >= threshold


def smooth(slope: float = 1.0, intercept: float = 0.0, ties: bool = False, bump: bool = False) -> World:
    """Normal log odds. With `bump`, a few confident scores at each end are wrong far more often than the rest."""
    odds = np.linspace(-14, 14, _POINTS + 1)
    weight, risk = stats.norm.pdf(odds, 0, 4), expit(slope * odds + intercept)
    if bump:
        risk = np.where(np.abs(odds + 6) < 0.1, 0.15, np.where(np.abs(odds - 6) < 0.1, 0.6, risk))
    return World(weight / weight.sum(), expit(np.round(odds * 2) / 2 if ties else odds), risk)


def stepped(*stretches: tuple[float, float], scores: tuple[float, float] = (0, 1), levels: int = _POINTS) -> World:
    """Stretches of constant risk, as (share of cases, risk), from the lowest score to the highest.

    Scores take `levels` evenly spaced values within the range `scores`.
    """
    shares, risks = np.array(stretches).T
    rank = (np.arange(_POINTS) + 0.5) / _POINTS
    score = scores[0] + (scores[1] - scores[0]) * (np.floor(rank * levels) + 0.5) / levels
    return World(np.full(_POINTS, 1 / _POINTS), score, risks[np.searchsorted(np.cumsum(shares), rank)])


class Deployed(NamedTuple):
    """A policy, and the map that scores go through before they meet its thresholds."""

    policy: Policy
    site_map: SiteMap | None = None


Fit = Callable[[Scored, PolicySettings], Deployed]


def fitted(cases: Scored, settings: PolicySettings) -> Deployed:
    return Deployed(fit_policy(cases, settings, "exact"))


def adapted(cases: Scored, settings: PolicySettings) -> Deployed:
    site = fit_site(cases, logit(cases.probability), settings, "exact")
    return Deployed(site.mapped_policy, site.site_map)


def swapped(cases: Scored, settings: PolicySettings) -> Deployed:
    """An unsound control: crossed thresholds change places, so neither tier is one that was tested."""
    basis, policy = cases[cases.independent], fit_policy(cases, settings, "exact")
    out, into = (choose_tier(basis.label, basis.probability, goal) for goal in settings.goals.values())
    if out.threshold is None or into.threshold is None or out.threshold <= into.threshold:
        return Deployed(policy)
    tiers = {
        "rule_out": out.model_copy(update={"threshold": into.threshold}),
        "rule_in": into.model_copy(update={"threshold": out.threshold}),
    }
    return Deployed(policy.model_copy(update=tiers))


def mapped_blindly(cases: Scored, settings: PolicySettings) -> Deployed:
    """An unsound control: thresholds go through the site map, whatever it rounds together."""
    site_map = fit_site_map(cases.label, logit(cases.probability))
    policy = fit_policy(cases, settings, "exact", even_odds(site_map))
    return Deployed(SiteFit(site_map, policy).mapped_policy, site_map)


@dataclass(frozen=True)
class Study:
    world: World
    settings: PolicySettings
    patients: int
    fit: Fit = fitted

    def at(self, confidence: float) -> "Study":
        goals = {
            str(name): goal.model_copy(update={"confidence": confidence}) for name, goal in self.settings.goals.items()
        }
        return replace(self, settings=self.settings.model_copy(update=goals))


class Outcome(NamedTuple):
    """The truth about one deployed tier."""

    share: float = 0.0
    missed_target: bool = False
    missed_risk: bool = False
    """Its risk is not on the right side of the prevalence or the ceiling, where that is claimed."""


class Rates(NamedTuple):
    """One tier over many cohorts. `size` is its mean share over the largest that truly meets the target."""

    opened: float
    size: float
    missed_target: float
    missed_risk: float
    missed_either: float


def _judge(study: Study, deployed: Deployed, name: TierName) -> Outcome:
    world, tier = study.world, deployed.policy.tiers[name]
    if tier.threshold is None:
        return Outcome()
    inside = _inside(name, apply_site_map(deployed.site_map, world.score), tier.threshold)
    if not inside.any():
        return Outcome()
    risk = world.truth("ppv", inside)
    risk_holds = {
        "sensitivity": risk < world.prevalence - _ROUNDING and risk <= study.settings.rule_out.ceiling,
        "npv": risk < world.prevalence - _ROUNDING,
        "specificity": risk > world.prevalence + _ROUNDING,
        "ppv": True,
    }
    missed_target = world.truth(tier.metric, inside) < tier.target
    return Outcome(float(world.weight[inside].sum()), missed_target, not risk_holds[tier.metric])


def simulate(study: Study, cohorts: int) -> dict[TierName, Rates]:
    rng = np.random.default_rng(study.patients)
    policies = [study.fit(study.world.cohort(study.patients, rng), study.settings) for _ in range(cohorts)]
    found = {}
    for name, tier in policies[0].policy.tiers.items():
        share, target, risk = np.array([_judge(study, deployed, name) for deployed in policies]).T
        largest = study.world.largest_share(name, tier)
        found[name] = Rates(
            opened=float(np.mean(share > 0)),
            size=float(share.mean() / largest) if largest else np.nan,
            missed_target=float(target.mean()),
            missed_risk=float(risk.mean()),
            missed_either=float(np.maximum(target, risk).mean()),
        )
    return found


def _goals(rule_out: RuleOut, rule_in: RuleIn) -> PolicySettings:
    return PolicySettings(rule_out=rule_out, rule_in=rule_in)


SETTINGS = {
    "sensitivity and PPV": PolicySettings(rule_in=RuleIn(metric="ppv")),
    "NPV and specificity": _goals(RuleOut(metric="npv", target=0.98), RuleIn(metric="specificity")),
    "the paper's rule": PolicySettings(kind="paper"),
}
WORLDS = {
    "plain": smooth(),
    "tied scores": smooth(ties=True),
    "risk not monotone": smooth(bump=True),
    "clustered": replace(smooth(), clustered=True),
}
SHIFTED_SITE = smooth(slope=0.8, intercept=-1.2)

_PREDICTIVE_VALUES = _goals(RuleOut(metric="npv", target=0.95), RuleIn(metric="ppv", target=0.95))
_JUST_SHORT = ((0.5, 0.0501), (0.5, 0.9499))
_JUST_OVER_CEILING = ((0.85, 0.1001), (0.15, 1))
_CEILING_BINDS = _goals(RuleOut(target=0.7), RuleIn(metric="ppv"))

AT_THE_BOUNDARY = {
    "sensitivity and specificity": Study(
        stepped((0.3, 0.005), (0.4, 0.5), (0.3, 0.995)),
        _goals(RuleOut(target=0.9, ceiling=0.3), RuleIn(metric="specificity", target=0.9)),
        1000,
    ),
    "NPV and PPV": Study(stepped(*_JUST_SHORT), _PREDICTIVE_VALUES, 300),
    "the ceiling": Study(stepped(*_JUST_OVER_CEILING), _CEILING_BINDS, 160),
}
"""A claim is false by a hair, or becomes so one case further on, so nearly all of the error level is spent."""

AWKWARD = {
    "the ceiling, tied scores": Study(stepped(*_JUST_OVER_CEILING, levels=20), _CEILING_BINDS, 160),
    "NPV and PPV, tied scores": Study(stepped(*_JUST_SHORT, levels=10), _PREDICTIVE_VALUES, 300),
    "no score reaches even odds": Study(stepped(*_JUST_SHORT, scores=(0, 0.4)), _PREDICTIVE_VALUES, 2000),
    "a cliff behind the last case": Study(stepped((0.2, 0.035), (0.6, 1), (0.2, 0.965)), _PREDICTIVE_VALUES, 300),
    "crossed, and just over the ceiling": Study(
        stepped((0.3, 0.1001), (0.3, 0), (0.4, 1)),
        _goals(RuleOut(target=0.85), RuleIn(metric="specificity", target=0.35)),
        500,
    ),
    "a useless model": Study(
        stepped((1, 0.08)), _goals(RuleOut(target=0.8), RuleIn(metric="specificity", target=0.8)), 1000
    ),
}
"""Each aims at a step of the procedure that depends on the data."""

CROSSED = {
    "the highest scores miss the PPV": Study(
        stepped((0.6, 0.001), (0.3, 1), (0.1, 0.85), scores=(0, 0.83)),
        _goals(RuleOut(target=0.15, ceiling=0.4), RuleIn(metric="ppv", target=0.9)),
        2000,
    ),
    "the lowest scores break the ceiling": Study(
        stepped((0.1, 0.13), (0.4, 0), (0.5, 1)),
        _goals(RuleOut(target=0.9), RuleIn(metric="specificity", target=0.15)),
        2000,
    ),
}
"""Each tier is sound at its own threshold, and one of them is not at the other's."""

GOOD_MODEL = Study(smooth(slope=3), _goals(RuleOut(target=0.8), RuleIn(metric="specificity", target=0.8)), 500)
"""Lenient targets, so the thresholds cross."""


def _with_log_odds(world: World, ranks: list[float], log_odds: list[float]) -> World:
    """A stepped world whose scores have these log odds at these ranks."""
    return replace(world, score=expit(np.interp(world.score, ranks, log_odds)))


SATURATED = {
    "the map rounds to 1": Study(
        _with_log_odds(stepped((0.45, 0), (0.45, 1), (0.02, 0.9), (0.08, 1)), [0, 0.899, 0.9, 1], [-11, -9, 28, 33]),
        _goals(RuleOut(), RuleIn(metric="specificity", target=0.998)),
        4000,
        adapted,
    ),
    "log odds below the clip": Study(
        _with_log_odds(stepped((0.5, 0.005), (0.5, 0.995)), [0, 1], [-140, 0]),
        _goals(RuleOut(), RuleIn(metric="specificity")),
        1000,
        adapted,
    ),
}
"""The site map gives one value to scores on both sides of the threshold that the cases would allow."""

TWO_BOUNDS = {
    "sensitivity and the ceiling": Study(
        stepped((0.6, 0.1001), (0.2, 0), (0.2, 1)), _goals(RuleOut(target=0.769), RuleIn(metric="ppv")), 160
    ),
    "specificity and the prevalence": Study(
        stepped((0.8, 0.1), (0.1, 1), (0.1, 0.1999)), _goals(RuleOut(), RuleIn(metric="specificity", target=0.9)), 1000
    ),
}
"""The risk is just out of bounds up to the very score at which the target is lost, so either bound may fail."""


def _show(title: str, study: Study, cohorts: int) -> None:
    tiers = (
        f"{name} missed target {own.missed_target:5.1%} risk {own.missed_risk:5.1%} either {own.missed_either:5.1%}"
        f" opened {own.opened:4.0%} size {own.size:4.0%}"
        for name, own in simulate(study, cohorts).items()
    )
    print(f"{title:50}", " | ".join(tiers), flush=True)


def main() -> None:
    for targets, settings in SETTINGS.items():
        for name, world in WORLDS.items():
            for patients, cohorts in ((400, 1000), (2000, 1000), (50_000, 200)):
                _show(f"{targets}, {name}, {patients}", Study(world, settings, patients), cohorts)
    for patients in (1000, 8000):
        _show(
            f"adapted to a shifted site, {patients}",
            Study(SHIFTED_SITE, SETTINGS["sensitivity and PPV"], patients, adapted),
            200,
        )
    for name, study in AT_THE_BOUNDARY.items():
        for confidence in (0.95, 0.9):
            _show(f"{name}, at {confidence:.0%}", study.at(confidence), 4000)
    for name, study in AWKWARD.items():
        _show(name, study, 2000)
    for name, study in CROSSED.items():
        _show(name, study, 500)
        _show(f"{name}, swapped", replace(study, fit=swapped), 500)
    _show("a good model, lenient targets", GOOD_MODEL, 500)
    for name, study in SATURATED.items():
        _show(name, study, 500)
        _show(f"{name}, mapped blindly", replace(study, fit=mapped_blindly), 500)
    for name, study in TWO_BOUNDS.items():
        _show(name, study, 4000)


if __name__ == "__main__":
    main()
