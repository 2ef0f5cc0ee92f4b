"""Random effects, paired calls, added value and the ECE's interval, against other libraries and by simulation."""

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import calibrated
from pymare.estimators import VarianceBasedLikelihoodEstimator
from scipy import stats
from scipy.special import expit, logit
from statsmodels.stats.contingency_tables import mcnemar

from demur.stats.metrics import added_value, calibration, paired_difference
from demur.stats.random_effects import pool


def sites(rng, count, between):
    variances = rng.uniform(0.02, 0.1, count)
    return rng.normal(2, np.sqrt(between + variances)), variances


@pytest.mark.parametrize("seed", range(8))
def test_the_pooled_figures_are_pymares_and_the_interval_is_statsmodels(seed):
    estimates, variances = sites(np.random.default_rng(seed), 3 + seed, 0.3)
    found = pool(estimates, variances)
    oracle = VarianceBasedLikelihoodEstimator(method="reml").fit(
        estimates[:, None], variances[:, None], np.ones((len(estimates), 1))
    )
    assert found.between_variance == pytest.approx(oracle.params_["tau2"].item(), abs=2e-3)
    assert found.mean == pytest.approx(oracle.params_["fe_params"].item(), abs=1e-3)
    # Hartung and Knapp's interval is that of weighted least squares, which ours never falls below.
    fit = sm.WLS(estimates, np.ones(len(estimates)), weights=1 / (variances + found.between_variance)).fit()
    reach = (fit.conf_int()[0, 1] - fit.params[0]) / np.sqrt(min(fit.scale, 1))
    assert (found.low, found.high) == pytest.approx((found.mean - reach, found.mean + reach))


@pytest.mark.parametrize(("count", "least", "most"), [(3, 0.95, 1.0), (6, 0.91, 0.98), (15, 0.92, 0.975)])
def test_the_prediction_interval_covers_a_new_site_about_95_times_in_100(count, least, most):
    rng, covered, holds_the_mean = np.random.default_rng(count), [], []
    for _ in range(400):
        found = pool(*sites(rng, count, 0.25))
        covered.append(np.diff(stats.norm.cdf([found.new_low, found.new_high], 2, 0.5))[0])
        holds_the_mean.append(found.low <= 2 <= found.high)
    assert least <= np.mean(covered) <= most and np.mean(holds_the_mean) >= 0.92


def test_two_sites_predict_nothing():
    found = pool(np.array([1.0, 2.0]), np.array([0.1, 0.1]))
    assert found.mean == pytest.approx(1.5) and np.isnan(found.new_low)


def test_the_paired_test_is_mcnemars_and_its_interval_covers():
    rng, covered = np.random.default_rng(0), []
    for trial in range(1000):
        cell = rng.choice(4, 80, p=[0.8, 0.1, 0.03, 0.07])
        first, second = np.isin(cell, (0, 1)), np.isin(cell, (0, 2))
        found = paired_difference(first, second)
        covered.append(found.low <= 0.07 <= found.high)
        if trial < 20:
            assert found.p_value == pytest.approx(mcnemar(np.bincount(cell, minlength=4).reshape(2, 2)).pvalue)
    assert 0.93 <= np.mean(covered) <= 0.985


def gain(seed, own_signal):
    rng = np.random.default_rng(seed)
    grade, hidden = rng.integers(5, size=400).astype(float), rng.normal(size=400)
    label = rng.random(400) < expit(grade - 2 + own_signal * hidden)
    folds = [np.arange(400) % 5 == number for number in range(5)]
    return added_value(label, [grade], grade / 2 + hidden, np.arange(400), folds)[2]


def test_a_noisy_copy_of_the_grade_adds_nothing_and_a_new_signal_does():
    copies = [gain(seed, 0) for seed in range(12)]
    assert sum(found.low > 0 for found in copies) <= 1 and abs(np.mean([found.value for found in copies])) < 0.005
    assert gain(0, 1.5).low > 0.03


@pytest.mark.parametrize("shift", [0, 1])
def test_the_eces_interval_holds_its_estimate_and_the_truth(shift):
    def stated(true):
        return expit(np.log(true / (1 - true)) + shift)

    many = calibrated(400_000)[1]
    truth, covered = np.mean(stated(many) - many), []
    for seed in range(20):
        label, true = calibrated(300, seed)
        found = calibration(label, stated(true), logit(stated(true)), np.arange(300))["ece"]
        assert found.low <= found.value <= found.high
        covered.append(found.low <= truth + 1e-9 and truth <= found.high)
    assert sum(covered) >= 18
