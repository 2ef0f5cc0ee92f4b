"""Chosen labels, targets on average and repeated looks: against oracles, and by simulation."""

from itertools import product

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import calibrated
from scipy import integrate, stats
from small_site_worlds import BY_CLASS, BY_TIER, PLACES, WORLDS, expected_sites, pilots, planned_sites

import demur
from demur.data.policy import Strata
from demur.stats.arrays import logit
from demur.stats.binomial import log_evidence, wait_for_verdict
from demur.stats.calibration import fit_site_map
from demur.stats.chosen import Answers, Staircase, chance_of_passing, draw, errors_allowed, fit_planned, staircase
from demur.stats.label_plan import Planner

SITES = 500
LEVEL = 0.05 + 2.5 * np.sqrt(0.05 * 0.95 / SITES)


def at_confidence(settings, confidence):
    goals = {name: goal.model_copy(update={"confidence": confidence}) for name, goal in settings.goals.items()}
    return settings.model_copy(update=goals)


def false_claims(found):
    return {name: share for name, share in found.items() if name != "chosen" and not name.endswith("opens")}


def test_the_chance_of_passing_a_staircase_is_that_of_every_sequence_counted():
    steps, total = Staircase(np.array([0, 1, 3]), np.array([4, 7, 11])), 0
    for errors in product((0, 1), repeat=11):
        if np.any(np.arange(1, 12) >= steps.size_needed(np.cumsum(errors))):
            total += 0.3 ** sum(errors) * 0.7 ** (11 - sum(errors))
    assert chance_of_passing(steps, 0.3) == pytest.approx(total)
    assert staircase(1, 0.05, 0.05).sizes.tolist() == [59]
    assert 0.04 < chance_of_passing(staircase(8, 0.1, 0.05), 0.1) <= 0.05


def test_at_equal_rates_the_errors_allowed_are_those_of_the_exact_binomial_test():
    for caught, allowed in enumerate(errors_allowed(np.arange(200), 1, 1, 0.95, 0.05)):
        passes = [
            stats.binomtest(k, max(caught + k, 1), 0.05, "less").pvalue <= 0.05 for k in (max(allowed, 0), allowed + 1)
        ]
        assert passes == [allowed >= 0, False]


def test_each_stratum_is_drawn_at_its_stated_chance():
    stratum, rng = np.repeat([0, 1, 2], [100, 1500, 400]), np.random.default_rng(0)
    draws = [draw(stratum, np.array([8.0, 0.2, 1.0]), 150, rng) for _ in range(300)]
    assert {len(set(cases)) for cases, _ in draws} == {150}
    seen = np.mean([np.bincount(stratum[cases]) / np.bincount(stratum) for cases, _ in draws], axis=0)
    assert seen == pytest.approx(np.mean([chances for _, chances in draws], axis=0), rel=0.04)


@pytest.mark.parametrize("settings", [BY_CLASS, BY_TIER], ids=["by class", "by tier"])
@pytest.mark.parametrize("world", WORLDS)
def test_a_plan_keeps_its_guarantee(world, settings):
    found = planned_sites(WORLDS[world], settings, SITES, per_design=SITES)
    assert max(false_claims(found).values()) <= LEVEL, found
    if world == "good":
        assert found["chosen"] == 1 and min(found["rule_out opens"], found["rule_in opens"]) > 0.6


def test_that_simulation_fails_at_a_lower_confidence():
    for world, settings, claim in (("a hair too risky", BY_TIER, "npv"), ("good", BY_CLASS, "specificity")):
        assert planned_sites(WORLDS[world], at_confidence(settings, 0.6), 300, per_design=300)[claim] > LEVEL


@pytest.mark.parametrize("strata", [None, Strata(cuts=(0.1, 0.8), chances=(1, 1, 1), pool=(600, 600, 600))])
def test_a_missing_label_never_widens_a_tier_and_dropping_it_would(strata):
    world, rng, wider_if_dropped = WORLDS["missing by outcome"], np.random.default_rng(1), 0
    for _ in range(30):
        cases = rng.integers(len(PLACES), size=400)
        label = rng.random(400) < world.risk[cases]
        known = rng.random(400) >= world.lost(PLACES[cases], label)
        whole, partial = (
            Answers(world.score[cases], label, ~label),
            Answers(world.score[cases], label & known, ~label & known),
        )
        all_labels, some, dropped = (
            fit_planned(own, strata, BY_TIER, "exact").policy.rule_out.threshold or 0
            for own in (whole, partial, partial[known])
        )
        assert some <= all_labels
        wider_if_dropped += dropped > all_labels
    assert wider_if_dropped > 20


def test_a_weighted_site_map_is_statsmodels_and_undoes_the_choice():
    label, probability = calibrated(400)
    weights = np.random.default_rng(0).integers(1, 9, 400).astype(float)
    found = fit_site_map(label, logit(probability), weights)
    oracle = sm.GLM(label, sm.add_constant(logit(probability)), sm.families.Binomial(), freq_weights=weights).fit()
    assert (found.intercept, found.slope) == pytest.approx(oracle.params, abs=1e-5)
    answers = Answers(
        np.array([0.01, 0.02, 0.5, 0.9, 0.95]), np.array([0, 0, 1, 1, 0], bool), np.array([1, 1, 0, 0, 0], bool)
    )
    assert answers.weights(Strata(cuts=(0.1, 0.8), chances=(1, 1, 1), pool=(10, 70, 20))).tolist() == [5, 5, 70, 20, 0]


def test_a_large_budget_or_a_small_pool_gets_a_random_sample():
    scores = WORLDS["good"].score[np.random.default_rng(0).integers(len(PLACES), size=20_000)]
    assert Planner.of(scores, 0).choose(150, BY_CLASS, 50).design is not None
    assert Planner.of(scores, 0).choose(3000, BY_CLASS, 50).design is None
    assert Planner.of(scores[:150], 0).choose(100, BY_CLASS, 50).design is None


@pytest.mark.parametrize("world", ["good", "miscalibrated", "ties"])
def test_expected_meets_its_targets_on_average_and_its_bounds_hold(world):
    found = expected_sites(WORLDS[world], SITES)
    assert found["sensitivity"] >= 0.95 and found["specificity"] >= 0.9
    assert max(found["false bound on sensitivity"], found["false bound on specificity"]) <= LEVEL
    if world == "good":
        assert found["sensitivity"] < 0.97 and found["specificity"] < 0.93


def test_expected_takes_19_positives_and_is_never_called_certified():
    def fitted(positives):
        scores = np.append(np.linspace(0.01, 0.4, 100), np.linspace(0.6, 0.99, positives))
        return demur.TriagePolicy(kind="expected", rule_out_target=0.95, rule_in_metric="ppv").fit(scores, scores > 0.5)

    policy = fitted(19)
    assert fitted(18).rule_out_threshold_ is None and "at least 19 positive" in fitted(18).summary_[0]
    assert (policy.rule_out_threshold_, policy.evidence_, policy.policy_.rule_out.confidence) == (0.6, "expected", None)
    assert policy.policy_.rule_out.lower_bound.value == pytest.approx(0.05 ** (1 / 19))
    assert "certified" not in policy.summary_[0] and "at least 85.4% with 95% confidence" in policy.summary_[0]


@pytest.mark.parametrize(("right", "wrong"), [(0, 0), (88, 0), (200, 3), (40, 9)])
def test_the_e_value_is_the_mean_likelihood_ratio(right, wrong):
    ratio = integrate.quad(lambda rate: (rate / 0.95) ** right * ((1 - rate) / 0.05) ** wrong, 0.95, 1)[0] / 0.05
    assert np.exp(log_evidence(right, wrong, 0.95)) == pytest.approx(ratio, rel=1e-6)


@pytest.mark.parametrize("world", ["good", "missing by outcome"])
def test_a_look_after_every_case_keeps_its_level(world):
    found = pilots(WORLDS[world], (0.15, 0.7), 300)
    assert max(found.values()) <= LEVEL and (world != "good" or max(found.values()) > 0)


def test_the_wait_is_shorter_the_further_the_rate_is_from_its_target():
    near, far = wait_for_verdict(57, 3, 0.95, 0.05), wait_for_verdict(60, 0, 0.95, 0.05)
    assert far.trials < 60 < near.trials and far.chance_to_hold > 0.9 > near.chance_to_hold
