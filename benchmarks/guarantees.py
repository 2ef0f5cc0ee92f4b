"""Do certified targets hold? Synthetic cohorts whose true risks are known.

    python benchmarks/guarantees.py

The tests run the same simulations with fewer cohorts.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats
from scipy.special import expit

from demur.findings.cases import Triaged
from demur.findings.local import localise, on_mapped_scale
from demur.schema.policy import Policy, PolicySettings, RuleIn, RuleOut
from demur.stats.policy import Scored, fit_policy
from demur.stats.site import apply_site_map

SETTINGS = {
    "sensitivity and PPV": PolicySettings(),
    "NPV and specificity": PolicySettings(
        rule_out=RuleOut(metric="npv", target=0.98), rule_in=RuleIn(metric="specificity")
    ),
    "the paper's rule": PolicySettings(kind="paper"),
}


@dataclass(frozen=True)
class World:
    """Lesions on a fine grid of log odds, so that every true rate is a sum."""

    ties: bool = False
    bump: bool = False
    """Some of the most confident scores at each end are wrong far more often than their neighbours."""
    clustered: bool = False
    """A patient has several like lesions, and more of them where the model is wrong."""
    slope: float = 1.0
    intercept: float = 0.0

    @cached_property
    def grid(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each point's weight, score and true risk."""
        odds = np.linspace(-14, 14, 5601)
        weight, risk = stats.norm.pdf(odds, 0, 4), expit(self.slope * odds + self.intercept)
        if self.bump:
            risk = np.where(np.abs(odds + 6) < 0.1, 0.15, np.where(np.abs(odds - 6) < 0.1, 0.6, risk))
        return weight / weight.sum(), expit(np.round(odds * 2) / 2 if self.ties else odds), risk

    def cohort(self, patients: int, rng: np.random.Generator) -> Scored:
        weight, score, risk = self.grid
        point = rng.choice(len(weight), patients, p=weight)
        label = rng.random(patients) < risk[point]
        patient = np.arange(patients).repeat(np.where((score[point] >= 0.5) != label, 5, 2) if self.clustered else 1)
        information = rng.random(patients)[patient]
        return Scored(label[patient], score[point][patient], information, np.zeros(len(patient), bool), patient)

    def truth(self, metric: str, inside: np.ndarray) -> float:
        weight, _, risk = self.grid
        wrong = weight * (risk if metric in ("sensitivity", "npv") else 1 - risk)
        return 1 - wrong[inside].sum() / (
            wrong.sum() if metric in ("sensitivity", "specificity") else weight[inside].sum()
        )

    def largest_share(self, name: str, metric: str, target: float) -> float:
        """The size of the largest tier that truly meets the target."""
        weight, score, _ = self.grid
        tiers = (
            score < cut if name == "rule_out" else score >= cut
            for cut in np.unique(score)[1:][:: 1 if self.ties else 10]
        )
        return max(weight[inside].sum() for inside in tiers if self.truth(metric, inside) >= target)


WORLDS = {
    "plain": World(),
    "tied scores": World(ties=True),
    "risk not monotone": World(bump=True),
    "clustered": World(clustered=True),
}
SHIFTED_SITE = World(slope=0.8, intercept=-1.2)


def _judge(world: World, policy: Policy, score: np.ndarray) -> list[tuple[bool, float]]:
    """For each tier: whether it truly misses its target, and its true size."""
    outcomes = []
    for name, tier in policy.tiers.items():
        inside = (
            np.zeros(len(score), bool) if tier.threshold is None else (score < tier.threshold) == (name == "rule_out")
        )
        outcomes.append(
            (bool(inside.any() and world.truth(tier.metric, inside) < tier.target), world.grid[0][inside].sum())
        )
    return outcomes


def simulate(
    world: World, settings: PolicySettings, patients: int, cohorts: int, adapt: bool = False
) -> dict[str, dict[str, float]]:
    """For each tier: how often it misses, how often it opens, and its mean size over the largest possible."""
    rng, outcomes = np.random.default_rng(patients), []
    for seed in range(cohorts):
        cases, score = world.cohort(patients, rng), world.grid[1]
        if adapt:
            blank = np.full(len(cases), "", dtype=object)
            local = localise(
                Triaged(cases.label, cases.patient, cases.probability, *[cases.mutual_information] * 2, blank, blank),
                settings,
                "exact",
                seed,
            )
            policy, score = on_mapped_scale(local.policy, local.site_map), apply_site_map(local.site_map, score)
        else:
            policy = fit_policy(cases, settings, "exact", seed)
        outcomes.append(_judge(world, policy, score))
    return {
        name: {
            "missed": missed.mean(),
            "opened": np.mean(share > 0),
            "size": share.mean() / world.largest_share(name, tier.metric, tier.target),
        }
        for (name, tier), (missed, share) in zip(
            policy.tiers.items(), np.array(outcomes).transpose(1, 2, 0), strict=True
        )
    }


def _show(title: str, found: dict[str, dict[str, float]]) -> None:
    tiers = (
        f"{name} missed {own['missed']:5.1%} opened {own['opened']:4.0%} size {own['size']:4.0%}"
        for name, own in found.items()
    )
    print(f"{title:48}", " | ".join(tiers), flush=True)


if __name__ == "__main__":
    for policy_name, policy_settings in SETTINGS.items():
        for world_name, some_world in WORLDS.items():
            for size in (400, 2000, 50_000):
                _show(
                    f"{policy_name}, {world_name}, {size}",
                    simulate(some_world, policy_settings, size, 1000 if size < 10_000 else 200),
                )
    for size in (1000, 8000):
        _show(f"adapted to a shifted site, {size}", simulate(SHIFTED_SITE, PolicySettings(), size, 200, adapt=True))
