"""Both policies on constructed cases. `test_guarantee.py` simulates the certified one's guarantee."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, logit

from demur.data.policy import CHOSEN_BY_SCORE, PaperRule, Policy, PolicySettings, RuleIn, RuleOut, SiteMap, Tier
from demur.stats.calibration import apply_site_map
from demur.stats.certify import choose_tier
from demur.stats.policy import (
    FORECAST_SIZES,
    Scored,
    SiteFit,
    assign,
    fit_policy,
    fit_site,
    forecast,
    paper_tiers,
    ppv_condition,
    retention_limit,
    tiers_of,
)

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
    assert choose_tier(*separated(100, 58), RuleIn(metric="ppv")).closed_because == "too_few"
    assert choose_tier(*separated(100, 59), RuleIn(metric="ppv")).threshold == 0.6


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
    assert choose_tier(*separated(2000, 2000), RuleIn(metric="ppv")).threshold >= 0.6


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
    settings = PolicySettings(
        kind=kind, rule_out=RuleOut(target=0.05, ceiling=0.4), rule_in=RuleIn(metric="ppv", target=0.9)
    )
    alone = choose_tier(label, probability, settings.rule_in, kind)
    policy = fit_policy(scored(label, probability), settings, "exact")
    assert (policy.rule_in.closed_because, policy.rule_in.in_tier) == ("errors", 0)
    assert policy.rule_out.threshold == alone.threshold


def test_a_crossed_tier_closes_if_too_few_cases_are_left_to_it():
    label, probability = separated(200, 60)
    alone = choose_tier(label, probability, RuleIn(metric="ppv"))
    policy = fit_policy(
        scored(label, probability), PolicySettings(rule_out=RuleOut(target=0.8), rule_in=RuleIn(metric="ppv")), "exact"
    )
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


def test_the_forecast_respects_the_least_count(monkeypatch):
    monkeypatch.setattr("demur.stats.policy._REPEATS", 40)
    _, opens, _ = forecast(calibrated(300, spread=6)[1], np.zeros(300, bool), PolicySettings(), 0)
    assert FORECAST_SIZES[np.argmax(opens >= 0.8)] in (750, 1000)  # 299 positives at a prevalence of one half.


def test_expected_rarely_opens_rule_out_for_a_useless_model_and_nearly_always_for_a_good_one():
    rng, goal = np.random.default_rng(0), RuleOut(target=0.95)

    def opens(separation):
        label = rng.random(126) < 0.4
        return choose_tier(label, expit(rng.normal(separation * label)), goal, "expected").is_open

    assert np.mean([opens(0) for _ in range(1000)]) <= 0.02
    assert np.mean([opens(2.5) for _ in range(300)]) >= 0.95


def missed_cancers_lack_labels(rng, cases=600):
    """Positives score N(2, 1) and negatives N(0, 1). Most positives with a low score are lost to follow-up."""
    label = rng.random(cases) < 0.4
    score = rng.normal(2 * label)
    unknown = label & (score < 1) & (rng.random(cases) < 0.7)
    return replace(Scored.of_patients(label & ~unknown, expit(score)), unknown=unknown)


def test_labels_that_are_missing_by_outcome_give_no_false_certificates():
    rng, settings = np.random.default_rng(0), PolicySettings(rule_out=RuleOut(target=0.95))
    cohorts = [missed_cancers_lack_labels(rng) for _ in range(200)]
    highest_valid = expit(2 - 1.645)

    def thresholds(cohorts):
        return np.array([fit_policy(cases, settings, "exact").rule_out.threshold or 0 for cases in cohorts])

    counted, dropped = thresholds(cohorts), thresholds(cases.labelled for cases in cohorts)
    assert np.mean(counted > highest_valid) <= 0.05 and np.mean(counted > 0) > 0.9
    assert np.mean(dropped > highest_valid) > 0.3


@pytest.mark.parametrize("kind", ["certified", "expected", "empirical", "paper"])
def test_an_unknown_label_is_an_error_in_either_tier_whatever_it_says(kind):
    label, probability = calibrated(3000, spread=3)
    unknown, settings = np.arange(3000) % 70 == 0, PolicySettings(kind=kind, rule_out=RuleOut(target=0.95))
    cases = replace(scored(label, probability), unknown=unknown)
    fit = fit_site(cases, logit(probability), settings, "exact")
    assert fit == fit_site(replace(cases, label=label ^ unknown), logit(probability), settings, "exact")
    assert fit.site_map == fit_site(cases.labelled, logit(probability[~unknown]), settings, "exact").site_map
    policy, tier = fit.policy, tiers_of(fit.policy, cases)
    assert (policy.positives, policy.negatives) == (np.sum(label & ~unknown), np.sum(~label & ~unknown))
    assert policy.rule_out.errors == np.sum((tier == "rule_out") & (label | unknown))
    assert policy.rule_in.errors == np.sum((tier == "rule_in") & (~label | unknown)) > 0
    with_all = fit_policy(scored(label, probability), settings, "exact")
    assert policy.rule_out.in_tier < with_all.rule_out.in_tier and policy.rule_in.in_tier < with_all.rule_in.in_tier


def test_a_ppv_tier_reaches_its_target_at_the_prevalence_that_it_states():
    policy = fit_policy(scored(*calibrated(20_000)), PolicySettings(rule_in=RuleIn(metric="ppv", target=0.9)), "exact")
    needs = ppv_condition(policy)
    label, probability = calibrated(400_000, seed=1)
    sensitivity, false_rate = (np.mean(probability[side] >= policy.rule_in.threshold) for side in (label, ~label))
    true, false = needs.prevalence * sensitivity, (1 - needs.prevalence) * false_rate
    assert (needs.specificity, true / (true + false)) == pytest.approx((1 - false_rate, 0.9), abs=0.01)
    assert ppv_condition(policy.model_copy(update={"unit": CHOSEN_BY_SCORE})) is None
