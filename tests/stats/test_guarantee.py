"""The certified policy's guarantee, by simulation in worlds whose true risks are known."""

from dataclasses import replace

import pytest
from guarantees import (
    AT_THE_BOUNDARY,
    AWKWARD,
    CROSSED,
    GOOD_MODEL,
    SATURATED,
    SETTINGS,
    SHIFTED_SITE,
    WORLDS,
    Study,
    adapted,
    mapped_blindly,
    simulate,
    swapped,
)
from scipy import stats

pytestmark = pytest.mark.slow

BOUNDARY_COHORTS = 2500
SPENT_ON = {
    "sensitivity and specificity": {("rule_out", "missed_target"), ("rule_in", "missed_target")},
    "NPV and PPV": {("rule_out", "missed_target"), ("rule_in", "missed_target")},
    "the ceiling": {("rule_out", "missed_risk")},
}


def broken_claims(found, cohorts):
    """The claims that were missed more often than 95% confidence can explain, at odds of 1,000 to 1."""
    most = stats.binom.ppf(0.999, cohorts, 0.05) / cohorts
    claims = ("missed_target", "missed_risk")
    return {(name, claim) for name, rates in found.items() for claim in claims if getattr(rates, claim) > most}


def check(study, cohorts):
    return broken_claims(simulate(study, cohorts), cohorts)


@pytest.mark.parametrize("name", AT_THE_BOUNDARY)
def test_claims_at_the_boundary_hold_at_95_percent(name):
    assert not check(AT_THE_BOUNDARY[name], BOUNDARY_COHORTS)


@pytest.mark.parametrize("name", AT_THE_BOUNDARY)
def test_the_same_check_fails_a_policy_fitted_at_90_percent(name):
    assert check(AT_THE_BOUNDARY[name].at(0.9), BOUNDARY_COHORTS) == SPENT_ON[name]


@pytest.mark.parametrize("name", AWKWARD)
def test_claims_hold_where_the_data_choose_what_is_tested(name):
    assert not check(AWKWARD[name], 600)


@pytest.mark.parametrize("name", CROSSED)
def test_crossed_thresholds_hold_where_swapping_them_nearly_always_misses(name):
    assert not check(CROSSED[name], 60)
    assert max(rates.missed_either for rates in simulate(replace(CROSSED[name], fit=swapped), 60).values()) > 0.9


def test_a_good_model_with_lenient_targets_keeps_both_tiers():
    found = simulate(GOOD_MODEL, 100)
    assert not broken_claims(found, 100)
    assert all(rates.opened == 1 and rates.size > 0.65 for rates in found.values()), found


@pytest.mark.parametrize("name", SATURATED)
def test_a_saturated_site_map_does_not_widen_a_tier(name):
    assert not check(SATURATED[name], 60)
    assert ("rule_in", "missed_target") in check(replace(SATURATED[name], fit=mapped_blindly), 60)


@pytest.mark.parametrize("targets", ["sensitivity and PPV", "NPV and specificity"])
@pytest.mark.parametrize("world", WORLDS)
def test_ordinary_cohorts_keep_their_claims_and_large_ones_lose_little(world, targets):
    assert not check(Study(WORLDS[world], SETTINGS[targets], 3000), 200)
    found = simulate(Study(WORLDS[world], SETTINGS[targets], 50_000), 10)
    assert all(rates.size >= 0.8 for rates in found.values()), found


def test_the_papers_rule_misses_far_more_often():
    assert simulate(Study(WORLDS["plain"], SETTINGS["the paper's rule"], 400), 200)["rule_out"].missed_target > 0.3


def test_adapted_policies_hold_and_open_at_a_shifted_site():
    found = simulate(Study(SHIFTED_SITE, SETTINGS["sensitivity and PPV"], 8000, adapted), 100)
    assert not broken_claims(found, 100)
    assert all(rates.opened >= 0.95 for rates in found.values()), found
