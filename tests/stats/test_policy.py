"""Both policies on constructed cases. `test_guarantee.py` simulates the certified one's guarantee."""

import numpy as np
import pytest
from scipy.special import expit

from demur.data.policy import PaperRule, Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Tier
from demur.stats.certify import choose_tier
from demur.stats.policy import Scored, SiteFit, assign, fit_policy, forecast, paper_tiers, retention_limit, tiers_of
from demur.stats.site import apply_site_map

LENIENT = PolicySettings(rule_out=RuleOut(target=0.9), rule_in=RuleIn(metric="specificity", target=0.9))


def calibrated(cases, seed=0, spread=2.0):
    """Labels, and the probabilities that they were drawn from."""
    rng = np.random.default_rng(seed)
    probability = expit(rng.normal(0, spread, cases))
    return rng.random(cases) < probability, probability


def separated(negatives, positives):
    scores = np.append(np.linspace(0.01, 0.4, negatives), np.linspace(0.6, 0.99, positives))
    return np.repeat([False, True], [negatives, positives]), scores


def scored(label, probability, independent=None, stopped=None):
    none = np.zeros(len(label), dtype=bool)
    return Scored(
        label=label,
        probability=probability,
        mutual_information=np.zeros(len(label)),
        stopped=none if stopped is None else stopped,
        independent=~none if independent is None else independent,
    )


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


@pytest.mark.parametrize("kind", ["certified", "empirical"])
def test_crossed_thresholds_send_the_overlap_to_review(kind):
    cases, settings = scored(*calibrated(3000, spread=8)), LENIENT.model_copy(update={"kind": kind})
    low, high = (choose_tier(cases.label, cases.probability, goal, kind).threshold for goal in settings.goals.values())
    overlap = (cases.probability >= high) & (cases.probability < low)
    assert overlap.any()
    assert ((tiers_of(fit_policy(cases, settings, "exact"), cases) == "review") == overlap).all()


@pytest.mark.parametrize("kind", ["certified", "empirical"])
def test_a_crossed_tier_closes_if_the_cases_left_to_it_miss_its_target(kind):
    label, probability = separated(1200, 800)
    label[-1:-200:-7] = False
    settings = PolicySettings(kind=kind, rule_out=RuleOut(target=0.05, ceiling=0.4), rule_in=RuleIn(target=0.9))
    alone = choose_tier(label, probability, settings.rule_in, kind)
    policy = fit_policy(scored(label, probability), settings, "exact")
    assert (policy.rule_in.closed_because, policy.rule_in.in_tier) == ("errors", 0)
    assert policy.rule_out.threshold == alone.threshold


def test_a_crossed_tier_closes_if_too_few_cases_are_left_to_it():
    label, probability = separated(200, 60)
    alone = choose_tier(label, probability, RuleIn())
    policy = fit_policy(scored(label, probability), PolicySettings(rule_out=RuleOut(target=0.8)), "exact")
    assert policy.rule_in.closed_because == "too_few"
    assert policy.rule_out.threshold == alone.threshold


@pytest.mark.parametrize("decimals", [1, 3, 15])
def test_row_order_changes_no_threshold(decimals):
    label, probability = calibrated(1500, spread=8)
    cases = scored(label, probability.round(decimals))
    policy = fit_policy(cases, LENIENT, "exact")
    assert policy.rule_out.is_open and policy.rule_in.is_open
    assert fit_policy(cases[np.random.default_rng(1).permutation(1500)], LENIENT, "exact") == policy


def test_an_empirical_npv_is_met_by_the_cases_below_the_threshold():
    # All 100 cases show 98% together, but the 50 that share the highest score cannot be ruled out.
    label = np.isin(np.arange(100), [20, 30])
    probability = np.append(np.linspace(0.01, 0.2, 50), np.full(50, 0.3))
    tier = choose_tier(label, probability, RuleOut(metric="npv", target=0.98), "empirical")
    assert tier.threshold == probability[20]
    assert not choose_tier(label, np.full(100, 0.3), RuleOut(metric="npv", target=0.98), "empirical").is_open


@pytest.mark.parametrize("intercept", [-900, -30, 0, 30, 60])
def test_a_site_map_moves_no_case_to_another_tier(intercept):
    cases, site_map = scored(*calibrated(3000, spread=8)), SiteMap(slope=10, intercept=intercept)
    fit = SiteFit(site_map, fit_policy(cases, LENIENT, "exact", site_map=site_map))
    mapped = scored(cases.label, apply_site_map(site_map, cases.probability))
    assert fit.policy.rule_out.is_open or fit.policy.rule_in.is_open
    assert (tiers_of(fit.mapped_policy, mapped) == tiers_of(fit.policy, cases)).all()


def test_only_one_gate_passing_case_per_patient_counts():
    label, probability = separated(300, 300)
    assert fit_policy(scored(label, probability), PolicySettings(), "exact").rule_out.is_open
    for fewer in (
        scored(label, probability, independent=np.arange(600) % 2 == 0),
        scored(label, probability, stopped=np.arange(600) > 597),
    ):
        assert fit_policy(fewer, PolicySettings(), "exact").rule_out.closed_because == "too_few"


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
    stopped_by = np.array(["", "", "", "", "unfamiliar"], dtype=object)
    inputs = np.array([0.19, 0.2, 0.8, 0.9, 0.9]), np.array([0.1, 0, 0, 0.11, 0.11]), stopped_by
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


def test_the_forecast_respects_the_least_count():
    outlook = forecast(calibrated(300, spread=6)[1], np.zeros(300, bool), PolicySettings(), 0)
    assert outlook.needed("rule_out", 300) in (750, 1000)  # 299 positives at a prevalence of one half.
