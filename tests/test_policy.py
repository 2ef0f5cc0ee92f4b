"""Both policies on constructed cases, and the certified one's guarantee by simulation."""

from functools import partial

import guarantees
import numpy as np
import pytest
from helpers import calibrated
from scipy import stats

from demur.findings.targets import Trial, capacity, closed_tiers, target_table
from demur.schema.policy import PaperRule, Policy, PolicySettings, RuleIn, RuleOut, Tier
from demur.stats.certify import choose_tier
from demur.stats.paper_rule import paper_tiers, retention_limit
from demur.stats.planning import forecast
from demur.stats.policy import Scored, assign, fit_policy, triage

COHORTS = 200
MOST_MISSES = stats.binom.ppf(0.999, COHORTS, 0.05) / COHORTS


def separated(negatives, positives):
    scores = np.append(np.linspace(0.01, 0.4, negatives), np.linspace(0.6, 0.99, positives))
    return np.repeat([False, True], [negatives, positives]), scores


def scored(label, probability, patient=None, unfamiliar=None):
    none = np.zeros(len(label), dtype=bool)
    patient = np.arange(len(label)) if patient is None else patient
    return Scored(label, probability, none * 0.0, none if unfamiliar is None else unfamiliar, patient)


def test_tiers_open_at_exactly_the_counts_that_the_bound_needs():
    assert choose_tier(*separated(100, 298), RuleOut()).closed_because == "too_few"
    assert choose_tier(*separated(100, 299), RuleOut()).threshold == 0.6
    assert choose_tier(*separated(100, 58), RuleIn()).closed_because == "too_few"
    assert choose_tier(*separated(100, 59), RuleIn()).threshold == 0.6


@pytest.mark.parametrize("prevalence", [0.01, 0.5])
@pytest.mark.parametrize(
    "goal", [RuleOut(target=0.9), RuleOut(metric="npv", target=0.98), RuleIn(metric="specificity")]
)
def test_a_useless_model_opens_nothing(goal, prevalence):
    rng = np.random.default_rng(0)
    opened = [choose_tier(rng.random(5000) < prevalence, rng.random(5000), goal).is_open for _ in range(40)]
    assert np.mean(opened) <= 0.125


def test_a_lenient_sensitivity_narrows_to_keep_under_the_ceiling():
    label, probability = calibrated(4000)
    threshold = choose_tier(label, probability, RuleOut(target=0.8)).threshold
    assert (
        label[probability < threshold].mean() < 0.1 < label[probability < np.quantile(probability[label], 0.18)].mean()
    )


def test_ppv_does_not_spend_its_errors_on_cases_that_the_model_calls_negative():
    assert choose_tier(*separated(2000, 2000), RuleIn()).threshold >= 0.6


def test_crossed_thresholds_send_the_overlap_to_review():
    cases = scored(*calibrated(3000, spread=8))
    settings = PolicySettings(rule_out=RuleOut(target=0.9), rule_in=RuleIn(metric="specificity", target=0.9))
    low, high = (
        choose_tier(cases.label, cases.probability, goal).threshold for goal in (settings.rule_out, settings.rule_in)
    )
    overlap = (cases.probability >= high) & (cases.probability < low)
    assert overlap.any()
    assert ((triage(fit_policy(cases, settings, "exact", 0), cases)[0] == "review") == overlap).all()


def test_only_one_gate_passing_case_per_patient_counts():
    label, probability = separated(300, 300)
    assert fit_policy(scored(label, probability), PolicySettings(), "exact", 0).rule_out.is_open
    for fewer in (
        scored(label, probability, np.arange(600) // 2),
        scored(label, probability, None, np.arange(600) > 597),
    ):
        assert not fit_policy(fewer, PolicySettings(), "exact", 0).rule_out.is_open


def test_comparisons_follow_table_4_of_the_paper():
    low, high = Tier(threshold=0.2, metric="npv", target=0.98), Tier(threshold=0.8, metric="ppv", target=0.95)
    policy = Policy(
        kind="paper",
        evidence="empirical",
        unit="case",
        units=0,
        positives=0,
        max_mutual_information=0.1,
        rule_out=low,
        rule_in=high,
    )
    inputs = np.array([0.19, 0.2, 0.8, 0.9, 0.9]), np.array([0.1, 0, 0, 0.11, 0.11]), np.arange(5) == 4
    tier, reason = assign(policy, *inputs)
    assert tier.tolist() == ["rule_out", "review", "rule_in", "review", "review"]
    assert reason.tolist() == ["", "gray_zone", "", "disagreement", "unfamiliar"]
    closed = policy.model_copy(update={"rule_out": low.model_copy(update={"threshold": None})})
    assert assign(closed, *inputs)[1][0] == "tier_closed"


@pytest.mark.parametrize("seed", range(5))
def test_the_papers_rule_matches_a_search_by_hand(seed):
    label, p = calibrated(300, seed, spread=3)
    lows = [t for t in [*p[p <= 0.5], 0.5] if (p < t).any() and np.mean(~label[p < t]) >= 0.98]
    highs = [t for t in p[p >= 0.5] if label[p >= t].mean() >= 0.95]
    out, into = paper_tiers(label, p, PaperRule())
    assert (out.threshold, into.threshold) == (max(lows, default=None), min(highs, default=None))
    assert np.mean(p <= retention_limit(p, 0.7)) == 0.7


def test_a_refusal_says_how_many_are_needed_and_what_to_try():
    cases, settings = scored(*separated(280, 120)), PolicySettings()
    table = target_table(Trial(cases, cases), [], settings, 0)
    why, advice = closed_tiers(fit_policy(cases, settings, "exact", 0), settings, table)["rule_out"]
    assert "299" in why and "120" in why and advice.endswith("--set policy.rule_out.target=0.95")
    assert capacity(120, 400, settings)[1].endswith("--set policy.rule_out.target=0.95")


def test_the_forecast_respects_the_least_count():
    outlook = forecast(calibrated(300, spread=6)[1], np.zeros(300, bool), PolicySettings(), 0)
    assert outlook.needed("rule_out", 300) in (750, 1000)  # 299 positives at a prevalence of one half.


@pytest.mark.parametrize("targets", ["sensitivity and PPV", "NPV and specificity"])
@pytest.mark.parametrize("world", guarantees.WORLDS)
def test_certified_targets_are_missed_in_at_most_5_percent_of_cohorts(world, targets):
    simulate = partial(guarantees.simulate, guarantees.WORLDS[world], guarantees.SETTINGS[targets])
    for patients in (1500, 6000):
        found = simulate(patients, COHORTS)
        assert all(tier["missed"] <= MOST_MISSES for tier in found.values()), found
    found = simulate(50_000, 15)
    assert all(tier["size"] >= 0.8 for tier in found.values()), found


def test_the_papers_rule_misses_far_more_often():
    found = guarantees.simulate(guarantees.WORLDS["plain"], guarantees.SETTINGS["the paper's rule"], 400, COHORTS)
    assert found["rule_out"]["missed"] > 0.3


def test_adapted_policies_hold_and_open_at_a_shifted_site():
    found = guarantees.simulate(guarantees.SHIFTED_SITE, PolicySettings(), 8000, 100, adapt=True)
    assert all(
        tier["missed"] <= stats.binom.ppf(0.999, 100, 0.05) / 100 and tier["opened"] >= 0.95 for tier in found.values()
    ), found
