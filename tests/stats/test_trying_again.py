"""Bounds that hold for a site that tries again, who counts toward a sensitivity, and the running drift alarm."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from small_site_worlds import (
    BY_CLASS,
    BY_TIER,
    WORLDS,
    blocks_to_alarm,
    growing_sites,
    registry_sites,
    repeatable,
    sites_in_rounds,
)

from demur.data.policy import PolicySettings, RuleOut
from demur.stats.binomial import errors_allowed, trials_needed
from demur.stats.chosen import draw, draw_more
from demur.stats.known_positives import fit_known_positives
from demur.stats.policy import Scored, counted_patients, fit_policy
from demur.stats.rounds import ROUND_SHARES, at_look, weaker_targets

SITES = 200
LEVEL = 0.05 + 2.5 * np.sqrt(0.05 * 0.95 / SITES)


def worst(found):
    return max(share for claim, share in found.items() if not claim.endswith("opens"))


@pytest.mark.parametrize("target", [0.8, 0.95, 0.99])
def test_the_order_statistic_keeps_its_level_over_every_cohort_size(target):
    """The exact chance that a threshold which just misses the target ever passes."""
    not_yet, passed = np.array([1.0]), 0.0
    for trials in range(1, 3000):
        not_yet = np.convolve(not_yet, [target, 1 - target])
        allowed = errors_allowed(trials, target, 0.95, repeated=True)
        passed, not_yet[: allowed + 1] = passed + not_yet[: allowed + 1].sum(), 0
    assert 0.01 < passed <= 0.05
    assert trials_needed(target, 0.95, 3) == stats.nbinom.ppf(0.95, 4, 1 - target) + 4


@pytest.mark.slow
@pytest.mark.parametrize("method", [growing_sites, sites_in_rounds, registry_sites])
def test_a_site_that_stops_when_a_tier_opens_is_not_misled(method):
    found = method(WORLDS["good"], repeatable(BY_CLASS), SITES)
    assert worst(found) <= LEVEL and found["rule_out opens"] > 0.5


@pytest.mark.slow
def test_bounds_for_one_look_do_mislead_such_a_site():
    world = WORLDS["a hair too risky"]
    assert (
        worst(growing_sites(world, repeatable(BY_TIER), SITES)) <= LEVEL < worst(growing_sites(world, BY_TIER, SITES))
    )


def test_the_rounds_and_rungs_share_one_level():
    planned = repeatable(PolicySettings())
    rungs = [planned.model_copy(update={"rule_out": RuleOut(target=own)}) for own in (0.99, *weaker_targets(RuleOut()))]
    levels = [
        1 - at_look(rung, look, planned).rule_out.confidence for rung in rungs for look in range(len(ROUND_SHARES))
    ]
    assert sum(levels) == pytest.approx(0.05) and at_look(PolicySettings(), 0) == PolicySettings()


def test_after_a_further_round_each_stratum_has_the_chance_that_is_stated():
    place, drawn = np.arange(60_000), np.zeros(60_000, bool)
    first, chances = draw(np.digitize(place, [6000, 30_000]), np.array([5, 1, 2]), 9000, np.random.default_rng(0))
    drawn[first], wider = True, np.digitize(place, [9000, 30_000])
    assert draw_more(wider, drawn, chances, np.array([3, 1, 1]), 100, np.random.default_rng(0)) is None
    new, chances = draw_more(wider, drawn, chances, np.array([3, 1, 1]), 9000, np.random.default_rng(0))
    assert not drawn[new].any()
    drawn[new] = True
    seen = [own.mean() for own in np.split(drawn, [6000, 9000, 30_000])]
    assert seen == pytest.approx(chances[[0, 0, 1, 2]], abs=0.025)


def positives_counted(label, patient, stopped_by):
    first = np.isin(np.arange(len(label)), np.unique(patient, return_index=True)[1])
    counted = counted_patients(patient, np.full(len(label), True), stopped_by)
    cases = Scored(label, 0.1 + 0.8 * label, np.zeros(len(label)), stopped_by != "", first, patient=counted)
    return fit_policy(cases, PolicySettings(), "exact").rule_out


def test_every_patient_with_a_cancer_gives_one_and_a_gate_catches_it():
    label, patient = np.arange(598) % 2 == 1, np.arange(598) // 2  # Each patient's benign lesion is drawn.
    label, patient = np.append(label, np.arange(100) < 50), np.append(patient, np.arange(300, 400))
    stopped_by = np.full(698, "", dtype=object)
    assert positives_counted(label, patient, stopped_by).counted == 349
    for reason, counted in (("unfamiliar", 349), ("no_box", 249), ("no_certificate", 249)):
        stopped_by[:200] = reason
        tier = positives_counted(label, patient, stopped_by)
        assert (tier.counted, tier.is_open) == (counted, counted >= 299)


def test_an_unlabelled_case_that_may_be_a_patients_cancer_counts_as_missed():
    cases = Scored.of_patients(np.array([False, True, True, False]), np.array([0.1, 0.9, 0.8, 0.2]))
    cases = replace(cases, patient=np.array([0, 0, 1, 1]), unknown=np.array([True, False, False, True]))
    patients, score = cases.wrong_class(rule_out=True)
    assert (patients, score.tolist()) == (2, [0.1, 0.8])


def test_known_positives_open_nothing_for_a_useless_model_or_too_high_a_prevalence():
    rng, settings = np.random.default_rng(0), repeatable(PolicySettings(rule_out=RuleOut(target=0.95)))
    useless = (fit_known_positives(rng.random(100), rng.random(3000), settings, 0.05, "exact") for _ in range(400))
    assert np.mean([own.rule_out.is_open for own in useless]) <= 0.05
    good = [fit_known_positives(np.full(88, 0.3), rng.random(3000), settings, most, "exact") for most in (0.4, 0.7)]
    assert [own.rule_out.threshold for own in good] == [0.3, None]


def test_a_late_shift_is_caught_as_often_as_an_early_one_and_false_alarms_are_rare():
    early, late = (np.isfinite(blocks_to_alarm(-0.6, after, 10, 100)).mean() for after in (1, 50))
    assert early > 0.4 and late >= 0.8 * early
    assert np.isfinite(blocks_to_alarm(0, 0, 200, 30)).sum() <= 3
