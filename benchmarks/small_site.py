"""A small site's ways forward: their guarantees by simulation, and what they decide on real scores.

    python benchmarks/small_site.py THYROID_RUN EGYPTIAN_MODEL [PART...]

THYROID_RUN is the folder of `demur train TN5000 --recipe thyroid`, and EGYPTIAN_MODEL the model of
`demur train egypt.csv --recipe breast`.
"""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, finish
from small_site_worlds import (
    BY_CLASS,
    BY_TIER,
    WORLDS,
    blocks_to_alarm,
    expected_sites,
    growing_sites,
    in_rounds,
    pilots,
    planned_sites,
    registry_sites,
    repeatable,
    sites_in_rounds,
)

import demur
from demur.data.policy import PolicySettings
from demur.data.settings import load_recipe
from demur.stats.chosen import Answers, fit_planned
from demur.stats.familiarity import site_cutoff
from demur.stats.known_positives import fit_known_positives
from demur.stats.label_plan import Planner
from demur.stats.rounds import fit_rounds
from demur.studies.label_plan.forecast import Forecast, other_budgets, other_targets

SITES, POOL = 2000, 3000
LEVEL = 0.05 + 2 * np.sqrt(0.05 * 0.95 / SITES)
"""With two standard errors of the simulation."""


def guarantees() -> None:
    for name, world in WORLDS.items():
        for settings in (BY_CLASS, BY_TIER):
            found = planned_sites(world, settings, SITES)
            for claim, share in found.items():
                is_claim = claim != "chosen" and not claim.endswith("opens")
                check(f"Plan, {name}: {claim}", share, at_most=LEVEL if is_claim else None)
        check(f"Sequential, {name}: worst", max(pilots(world, (0.15, 0.7), SITES).values()), at_most=LEVEL)
        found = expected_sites(world, SITES)
        for goal in BY_CLASS.goals.values():
            check(f"Expected, {name}: mean {goal.metric}", found[goal.metric], at_least=goal.target)
            check(f"Expected, {name}: false bounds", found[f"false bound on {goal.metric}"], at_most=LEVEL)


def trying_again() -> None:
    """Each site stops as soon as a tier opens. Targets of NPV and PPV are tried where they are nearly true."""
    for name, world in WORLDS.items():
        for settings in map(repeatable, (BY_CLASS, BY_TIER) if name == "a hair too risky" else (BY_CLASS,)):
            by_sensitivity = [registry_sites] * (settings.rule_out.metric == "sensitivity")
            for method in (growing_sites, sites_in_rounds, *by_sensitivity):
                found = method(world, settings, SITES)
                worst = max((share, claim) for claim, share in found.items() if not claim.endswith("opens"))
                check(f"{method.__name__}, {name}: {worst[1]}", worst[0], at_most=LEVEL)


def drift() -> None:
    """The shift takes the share ruled out from 15% to 23%."""
    for within in (5, 10):
        early, late = (np.isfinite(blocks_to_alarm(-0.6, after, within, 400)).mean() for after in (1, 50))
        check(f"A shift after 50 patients, caught within {50 * within}", early)
        check("  after 2,500, as a ratio", late / early, at_least=0.8)
    for reference in (50, 1000):
        waits = blocks_to_alarm(0, 0, 400, 200, reference)
        mean = 50 * np.minimum(waits, 400).sum() / max(np.isfinite(waits).sum(), 1)
        check(f"Patients to a false alarm, with {reference} in the reference", mean, at_least=10_000)


def _thyroid_policy(sensitivity: float) -> PolicySettings:
    return repeatable(load_recipe("thyroid", {"policy.rule_out.target": sensitivity}).policy)


def known_cancers(table: pd.DataFrame) -> None:
    """At 10% prevalence, with 15% as the site's bound on it."""
    score, label = table.probability.mask(table.reason == "unfamiliar", np.inf).to_numpy(), table.label == 1
    rng, weights, shares = np.random.default_rng(0), np.where(label, 0.1 / label.sum(), 0.9 / (~label).sum()), []
    for _ in range(SITES):
        listed, pool = rng.choice(score[label], 100), rng.choice(score, POOL, p=weights)
        tier = fit_known_positives(listed, pool, _thyroid_policy(0.95), 0.15, "exact").rule_out
        shares.append(weights[score < (tier.threshold or 0)].sum())
    check("100 known cancers open rule-out at 95%", np.mean(np.array(shares) > 0), at_least=0.9)
    check("and rule out", np.mean(shares), at_least=0.4)


def rounds(table: pd.DataFrame, sites: int = 400) -> None:
    passing, settings = table[table.reason != "unfamiliar"], _thyroid_policy(0.98)
    score, label, rng = passing.probability.to_numpy(), passing.label.to_numpy() == 1, np.random.default_rng(0)
    opens, design = [], None
    for site in range(sites):
        pool = rng.integers(len(score), size=round(1000 * len(passing) / len(table)))
        planner, answers = Planner.of(score[pool], site), Answers(score[pool], label[pool], ~label[pool])
        design = design if site % 10 else planner.choose(150, settings).design
        looks = in_rounds(planner, design, answers, settings, lambda so_far: 150 * (len(so_far) < 300))
        opens.append([fit_rounds(*own, settings, settings, "exact").policy.rule_out.is_open for own in looks])
    check("From a pool of 1,000, 150 labels open rule-out at 98%", np.mean(opens, axis=0)[0])
    check("and 150 more", np.mean(opens, axis=0)[1], at_least=0.95)


def resampled_sites(table: pd.DataFrame, labels: int, designs: int = 20, each: int = 20) -> np.ndarray:
    """`(sites, planned or random, tier)`: the share of all cases in each tier."""
    passing = table[table.reason != "unfamiliar"]
    score, label, rng = passing.probability.to_numpy(), passing.label.to_numpy() == 1, np.random.default_rng(labels)
    shares, settings, design = np.zeros((designs * each, 2, 2)), load_recipe("thyroid").policy, None
    for site in range(designs * each):
        pool = rng.integers(len(score), size=POOL)
        planner = Planner.of(score[pool], site)
        if site % each == 0:
            design = planner.choose(labels, settings).design
        for way, own in enumerate((design, None)):
            drawn, strata = planner.draw(own, labels)
            cases = pool[drawn]
            policy = fit_planned(Answers(score[cases], label[cases], ~label[cases]), strata, settings, "exact").policy
            tiers = score < (policy.rule_out.threshold or 0), score >= (policy.rule_in.threshold or 2)
            shares[site, way] = np.sum(tiers, axis=1) / len(table)
    return shares


def budget_curve(table: pd.DataFrame) -> None:
    print("Labels, then opens and mean share for: planned rule-out, planned rule-in, random rule-out, random rule-in")
    for labels in (100, 150, 200, 300, 500, 700, 1000):
        shares = resampled_sites(table, labels)
        opens, mean = (shares > 0).mean(axis=0), shares.mean(axis=0)
        print(labels, *(f"{a:.0%}, {b:.1%}" for a, b in zip(opens.ravel(), mean.ravel(), strict=True)), sep=" | ")
        check(f"Decided by the plan, less at random, with {labels}", mean[0].sum() - mean[1].sum(), at_least=-0.03)
        if labels == 150:
            check("150 chosen labels open rule-out", opens[0, 0], at_least=0.75)
            check("and rule out", mean[0, 0], at_least=0.06)


def half_of_poland(folder: Path) -> None:
    model = demur.load(folder)
    table, rng, results = model.predict(DATA / "breast" / "poland.csv"), np.random.default_rng(0), []
    goals = {"rule_out_target": 0.95, "rule_in_metric": "specificity", "rule_in_target": 0.9}
    for _ in range(50):
        half = rng.permutation(len(table)) < len(table) / 2
        passes = table.unfamiliarity <= site_cutoff(
            table.unfamiliarity[half].to_numpy(), 0.99, model.card.certificate.gate.cutoff
        )
        local, other = table[half & passes], table[~half]
        policy = demur.TriagePolicy(kind="expected", **goals).fit(local.probability, local.label)
        tier, ill = policy.predict(other.probability.where(passes[~half])), other.label.to_numpy() == 1
        results.append([np.mean(tier != "review"), np.mean(tier[ill] != "rule_out"), np.mean(tier[~ill] != "rule_in")])
    decided, sensitivity, specificity = np.mean(results, axis=0)
    check("Half of Poland, expected: decided", decided, at_least=0.45)
    check("Mean sensitivity", sensitivity, at_least=0.95)
    check("Mean specificity", specificity)
    check("Lowest sensitivity", np.min(results, axis=0)[1])


def planning_time(table: pd.DataFrame) -> None:
    scores, settings = np.random.default_rng(0).choice(table.probability, 100_000), load_recipe("thyroid").policy
    start, planner = time.perf_counter(), Planner.of(scores, 0)
    design = planner.choose(300, settings).design
    planner.draw(design, 300)
    other_budgets(planner, Forecast.of(planner.forecast(design, 300, settings), 300, settings, 1), settings, 1)
    other_targets(planner, 300, settings, 1)
    check("Planning for a pool of 100,000, s", time.perf_counter() - start, at_most=10)


if __name__ == "__main__":
    out_of_fold = pd.read_csv(Path(sys.argv[1]) / "predictions.csv")
    parts = {own.__name__: partial(own, out_of_fold) for own in (planning_time, budget_curve, known_cancers, rounds)}
    parts |= {"half_of_poland": partial(half_of_poland, Path(sys.argv[2]))}
    parts |= {own.__name__: partial(own) for own in (guarantees, trying_again, drift)}
    for part in sys.argv[3:] or parts:
        parts[part]()
    finish()
