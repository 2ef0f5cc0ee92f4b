"""Metrics against independent oracles and the papers' own numbers."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from helpers import calibrated
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as oracle
from statsmodels.stats.proportion import proportion_confint

from demur.io.rows import ReadOptions
from demur.io.tables.scores import read_scores
from demur.report.findings.performance import headline, rates
from demur.stats import metrics
from demur.stats.binomial import errors_allowed, exact_interval, trials_needed
from demur.stats.calibration import fit_intercept, fit_line
from demur.stats.metrics import (
    Ranking,
    bin_of,
    confusion,
    ece,
    ece_floor,
    fpr_at_tpr,
    net_benefit,
    resamples,
    youden_threshold,
)
from demur.stats.uncertainty import Ensemble, RiskCoverage
from demur.studies.assess.assess import as_given
from demur.studies.develop.report import OverFolds

seeds = st.integers(0, 10**6)


@given(seeds, st.integers(0, 3))
def test_auroc_and_ap_of_any_resample_match_scikit_learn(seed, digits):
    label, score = calibrated(80, seed)
    score, rows = score.round(digits), np.random.default_rng(seed).integers(80, size=80)
    expected = [area(label[rows], score[rows]) for area in (oracle.roc_auc_score, oracle.average_precision_score)]
    assert Ranking.of(label, score).areas(rows) == pytest.approx(expected, abs=1e-12)


@given(seeds)
def test_youden_and_fpr_at_95_match_scikit_learns_curve(seed):
    label, score = calibrated(120, seed)
    fpr, tpr, thresholds = oracle.roc_curve(label, score.round(2), drop_intermediate=False)
    assert youden_threshold(label, score.round(2)) == thresholds[np.argmax(tpr - fpr)]
    assert fpr_at_tpr(label, score.round(2)) == fpr[np.argmax(tpr >= 0.95)]


@given(seeds, st.floats(0.2, 8), st.floats(-6, 6))
def test_slope_and_intercept_match_statsmodels(seed, stretch, shift):
    label, probability = calibrated(300, seed)
    score, y = special.logit(probability) * stretch + shift, label.astype(float)
    line = sm.Logit(y, sm.add_constant(score)).fit(disp=0, tol=1e-12).params
    offset = fit_intercept(label, score)
    assert fit_line(label, score) == pytest.approx(tuple(line[::-1]), abs=1e-6)
    assert special.expit(score + offset).sum() == pytest.approx(label.sum(), abs=1e-6)


def test_a_slope_is_found_though_a_wrong_case_saturates():
    label, probability = calibrated(20000)
    score = special.logit(probability) / 8
    label[0], score[0] = False, 6.0
    line = sm.Logit(label.astype(float), sm.add_constant(score)).fit(disp=0, tol=1e-12).params
    assert fit_line(label, score) == pytest.approx(tuple(line[::-1]), abs=1e-5)


def test_separable_scores_have_no_slope():
    assert np.isnan(fit_line(np.array([False, False, True, True]), np.arange(4.0))).all()


def test_table_6_mean_uses_the_population_sd():
    spread = OverFolds.of([0.9276, 0.9498, 0.9433, 0.9270, 0.9499])
    assert (spread.mean, spread.sd) == pytest.approx((0.9395, 0.0103), abs=5e-5)


def test_random_order_areas_of_the_paper():
    curve = RiskCoverage.of(np.arange(5000) < 549, np.zeros(5000))
    assert (curve.aurc, curve.augrc) == pytest.approx((0.10980, 0.05491), abs=5e-6)


def test_external_confusion_matrix_of_the_paper():
    cells = [194, 42, 216, 162]
    found = confusion(np.repeat([True, True, False, False], cells), np.repeat([True, False, False, True], cells))
    names = ("accuracy", "sensitivity", "specificity", "ppv", "npv")
    assert [round(100 * found[name], 1) for name in names] == [66.8, 82.2, 57.1, 54.5, 83.7]
    assert round(found["mcc"], 4) == 0.3878


def test_external_triage_of_the_paper():
    cells = [6, 72, 22, 164, 350]
    tier = np.repeat(["rule_out", "rule_in", "rule_in", "review", "review"], cells)
    found = rates(np.repeat([False, True, False, True, False], cells), tier, interval=True)
    shown = found.review.value, found.ppv.value, found.npv.value, found.npv.low
    assert [round(100 * value, 1) for value in shown] == [83.7, 76.6, 100, 54.1]


@given(seeds)
def test_aurc_ignores_row_order_and_matches_its_definition(seed):
    rng = np.random.default_rng(seed)
    wrong, score, order = rng.random(50) < 0.3, rng.random(50), rng.permutation(50)
    tied = score.round(1)
    assert RiskCoverage.of(wrong, tied).aurc == RiskCoverage.of(wrong[order], tied[order]).aurc
    by_hand = np.mean([wrong[np.argsort(score)][:kept].mean() for kept in range(1, 51)])
    assert RiskCoverage.of(wrong, score).aurc == pytest.approx(by_hand)


def test_ece_bins_are_closed_at_both_ends():
    assert bin_of(np.array([0, 0.1, 0.3, 0.7, 0.95, 1])).tolist() == [0, 1, 3, 7, 9, 9]
    assert ece(np.array([False, True, False]), np.array([1.0, 0.9, 0.0])) == pytest.approx(0.9 / 3)


def test_ece_is_of_the_positive_class_and_says_so():
    # Top-label ECE would be 0 here: confidence 0.75, and three answers of four right.
    label, probability = np.array([True, True, True, False]), np.array([0.75, 0.75, 0.25, 0.25])
    table = pd.DataFrame({"label": label, "probability": probability})
    found = headline(as_given(read_scores(table, ReadOptions(), False, [], 0), ["1"]))
    assert found.metrics.ece.value == pytest.approx(0.25)
    assert "positive-class" in found.calibration.ece_variant


def test_ece_floor_is_what_a_perfect_model_shows():
    perfect = np.mean([ece(*calibrated(150, seed)) for seed in range(300)])
    assert ece_floor(calibrated(150)[1]) == pytest.approx(perfect, rel=0.1)


@given(st.integers(1, 400), st.floats(0, 1))
def test_exact_interval_matches_statsmodels(trials, share):
    count = round(share * trials)
    assert exact_interval(count, trials) == pytest.approx(proportion_confint(count, trials, method="beta"), abs=1e-9)


def test_patients_needed_without_errors():
    assert [trials_needed(target, 0.95) for target in (0.95, 0.98, 0.99)] == [59, 149, 299]


@given(st.integers(0, 30), st.sampled_from([0.8, 0.95, 0.99]))
def test_error_allowances_are_exact_on_integer_counts(errors, target):
    trials = trials_needed(target, 0.95, errors)
    assert (errors_allowed(trials - 1, target, 0.95), errors_allowed(trials, target, 0.95)) == (errors - 1, errors)
    assert stats.binomtest(errors, trials, 1 - target, alternative="less").pvalue <= 0.05


@pytest.mark.usefixtures("all_resamples")
def test_bootstrap_intervals_cover_the_truth_when_patients_repeat():
    truth, covered = stats.norm.cdf(1 / np.sqrt(2)), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        label, patient = rng.random(80) < 0.5, np.arange(80).repeat(5)
        found = metrics.discrimination(label[patient], rng.normal(label)[patient], patient)["auroc"]
        covered.append(found.low <= truth <= found.high)
    assert np.mean(covered) >= 0.85  # Resampling cases would cover about 0.6.


def test_a_patients_cases_are_resampled_together():
    patient = np.array([7, 3, 7, 9, 3, 7])
    for rows in resamples(patient, 20, 0):
        counts = np.bincount(rows, minlength=6)
        assert counts[0] == counts[2] == counts[5] and counts[1] == counts[4]
        assert counts[0] + counts[1] + counts[3] == 3


def test_uncertainty_scores():
    found = Ensemble.of(np.array([[0.0, 1.0], [0.5, 0.5], [0.2, 0.6]]))
    by_hand = stats.entropy([0.4, 0.6]) - (stats.entropy([0.2, 0.8]) + stats.entropy([0.6, 0.4])) / 2
    assert found.mutual_information == pytest.approx([np.log(2), 0, by_hand])
    assert found.variance == pytest.approx([0.25, 0, 0.04])


def test_net_benefit():
    model, everyone = net_benefit(np.array([True, True, False, False]), np.array([0.9, 0.1, 0.2, 0.1]), np.array([0.2]))
    assert (model[0], everyone[0]) == pytest.approx((1 / 4 - 1 / 4 * 0.25, 0.5 - 0.5 * 0.25))
