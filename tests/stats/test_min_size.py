"""A least size for rule-in: the rule, and the bound on the rule as it is deployed."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from demur.data.policy import PolicySettings, RuleIn, RuleOut
from demur.stats.policy import Scored, assign, fit_policy, fit_site, tiers_of


def lesions(count, seed=0):
    """The model is surest of small cancers, so a PPV that counted them would be too high."""
    rng = np.random.default_rng(seed)
    label = rng.random(count) < 0.5
    small = rng.random(count) < np.where(label, 0.5, 0.2)
    score = expit(rng.normal(np.where(label, 1.5 + 2 * small, -1.5), 1.3))
    size = np.where(small, 6, np.where(rng.random(count) < 0.2, np.nan, 15))
    return replace(Scored.of_patients(label, score), size_mm=size)


def settings(least=10, metric="specificity", target=0.9, kind="certified", sensitivity=0.95):
    rule_in = RuleIn(metric=metric, target=target, min_size_mm=least)
    return PolicySettings(kind=kind, rule_out=RuleOut(target=sensitivity, ceiling=0.3), rule_in=rule_in)


def test_a_small_lesion_can_be_ruled_out_but_not_in_and_an_unknown_size_is_not_small():
    policy = fit_policy(lesions(600), settings(target=0.97, sensitivity=0.98), "exact")
    between = (policy.rule_out.threshold + policy.rule_in.threshold) / 2
    probability, size = np.array([1, 1, 1, 1, 0, between, 1]), np.array([9.9, 9.99, 10, np.nan, 3, 3, 3])
    gates = np.array([""] * 6 + ["unfamiliar"], dtype=object)
    tier, reason = assign(policy, probability, np.zeros(7), gates, size)
    assert list(tier) == ["review", "rule_in", "rule_in", "rule_in", "rule_out", "review", "review"]
    assert list(reason) == ["too_small", "", "", "", "", "gray_zone", "unfamiliar"]


@pytest.mark.parametrize("kind", ["certified", "expected", "empirical", "paper"])
@pytest.mark.parametrize("target", [0.97, 0.6])
def test_the_counts_are_those_of_the_deployed_rule_and_the_tiers_never_cross(kind, target):
    cases = lesions(600)
    fit = fit_site(cases, stats.logistic.ppf(cases.probability), settings(kind=kind, target=target), "exact")
    policy, tier = fit.policy, tiers_of(fit.policy, cases)
    assert policy.rule_out.threshold <= policy.rule_in.threshold
    assert policy.rule_out.in_tier == np.sum(tier == "rule_out")
    assert policy.rule_in.in_tier == np.sum(tier == "rule_in") > 0
    assert policy.rule_in.errors == np.sum(~cases.label[tier == "rule_in"])
    assert fit.mapped_policy.min_size_mm == 10


def test_rule_in_closes_if_every_lesion_is_small_and_no_limit_changes_nothing():
    cases = lesions(600)
    unlimited = fit_policy(cases, settings(None, target=0.97, sensitivity=0.98), "exact")
    assert fit_policy(cases, settings(0, target=0.97, sensitivity=0.98), "exact") == unlimited
    for metric in ("ppv", "specificity"):
        all_small = fit_policy(replace(cases, size_mm=np.ones(600)), settings(10, metric, sensitivity=0.98), "exact")
        assert not all_small.rule_in.is_open
        assert all_small.rule_out == unlimited.rule_out


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "target"), [("ppv", 0.9), ("specificity", 0.95)])
def test_the_bound_holds_for_the_rule_as_deployed(metric, target):
    world, rng, sites = lesions(20_000), np.random.default_rng(1), 500

    def is_false(policy):
        ruled_in = tiers_of(policy, world) == "rule_in"
        if metric == "ppv":
            return ruled_in.any() and world.label[ruled_in].mean() < target
        return 1 - ruled_in[~world.label].mean() < target

    drawn = [world[rng.integers(len(world), size=600)] for _ in range(sites)]
    policies = [fit_policy(site, settings(10, metric, target, sensitivity=0.99), "exact") for site in drawn]
    assert np.mean([own.rule_in.is_open for own in policies]) > 0.7
    assert sum(map(is_false, policies)) <= stats.binom.ppf(0.999, sites, 0.05)
    if metric == "ppv":
        afterwards = [
            fit_policy(site, settings(None, metric, target, sensitivity=0.99), "exact") for site in drawn[:100]
        ]
        assert np.mean([is_false(own.model_copy(update={"min_size_mm": 10})) for own in afterwards]) > 0.3
