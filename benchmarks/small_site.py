"""A small site's three ways forward: their guarantees by simulation, and what they decide on real scores.

    python benchmarks/small_site.py THYROID_RUN EGYPTIAN_MODEL

THYROID_RUN is the folder of `demur train TN5000 --recipe thyroid`, and EGYPTIAN_MODEL the model of
`demur train egypt.csv --recipe breast`.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from harness import DATA, check, finish
from small_site_worlds import BY_CLASS, BY_TIER, WORLDS, expected_sites, pilots, planned_sites

import demur
from demur.data.settings import load_recipe
from demur.stats.chosen import Answers, fit_planned
from demur.stats.familiarity import site_cutoff
from demur.stats.label_plan import Planner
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
    planning_time(out_of_fold)
    half_of_poland(Path(sys.argv[2]))
    budget_curve(out_of_fold)
    guarantees()
    finish()
