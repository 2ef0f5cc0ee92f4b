"""Member-wise scaling, the site map, the familiarity gate and the drift tests."""

from types import SimpleNamespace

import numpy as np
import pytest
import statsmodels.api as sm
from helpers import calibrated
from scipy import optimize, special
from scipy.spatial.distance import mahalanobis
from sklearn.covariance import OAS

from demur.errors import FitError
from demur.stats import drift
from demur.stats.calibration import apply_site_map, calibrate, fit_members, fit_scaling, fit_site_map, refit_lines
from demur.stats.familiarity import SITE_CAP, Familiarity, cutoff, site_cutoff


def three_classes(cases=6000):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (cases, 3))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def test_each_member_recovers_the_true_probabilities():
    logits, classes = three_classes()
    members = np.stack([logits * [3, 2, 0.5] + [1, 0, -2], logits / 4], axis=1)
    found = calibrate(members, fit_members(members, classes, "vector"))
    assert np.abs(found - special.softmax(logits, axis=1)[:, None]).mean() < 0.01


def test_temperature_scaling_finds_the_temperature():
    logits, classes = three_classes()
    found = fit_scaling(4 * logits[:, None], classes, "temperature")
    assert found.scale == pytest.approx([0.25] * 3, rel=0.05) and found.bias == [0, 0, 0]


@pytest.mark.parametrize("method", ["vector", "temperature"])
@pytest.mark.parametrize("direction", [1, -1])
def test_scales_stay_positive_and_bounded_on_separable_or_backwards_cases(method, direction):
    classes = np.arange(200) % 2
    found = fit_scaling(direction * np.eye(2)[classes][:, None], classes, method)
    assert all(0.0099 < scale < 20 for scale in found.scale)


def test_a_failed_fit_is_an_error(monkeypatch):
    logits, classes = three_classes(50)
    with pytest.raises(FitError, match="not finite"):
        fit_scaling(logits[:, None] * np.nan, classes, "vector")
    failure = SimpleNamespace(success=False, jac=np.ones(6), message="stalled")
    monkeypatch.setattr(optimize, "minimize", lambda *_, **__: failure)
    with pytest.raises(FitError, match="did not converge"):
        fit_scaling(logits[:, None], classes, "vector")


def test_site_map_undoes_a_known_shift():
    label, truth = calibrated(8000)
    found = fit_site_map(label, 2 * special.logit(truth) + 3)
    assert (found.slope, found.intercept) == pytest.approx((0.5, -1.5), abs=0.08)


def test_site_map_never_reverses_ranks_and_fits_only_what_the_cases_support():
    label, probability = calibrated(500)
    backwards = apply_site_map(fit_site_map(~label, special.logit(probability)), probability)
    assert (np.argsort(backwards) == np.argsort(probability)).all()
    assert fit_site_map(label[:20], special.logit(probability[:20])).slope == 1
    assert fit_site_map(label[label], special.logit(probability[label])) is None


def test_distance_matches_scikit_learns_shrunk_covariance():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(60, 20)) @ rng.normal(size=(20, 20))
    reference = OAS().fit(points[:50])
    expected = [mahalanobis(point, reference.location_, reference.precision_) / np.sqrt(20) for point in points[50:]]
    assert Familiarity.fit(points[:50]).distance(points[50:]) == pytest.approx(expected, rel=1e-4)


def test_the_case_that_sets_a_cutoff_is_within_it_when_measured_alone():
    embeddings = np.random.default_rng(0).normal(size=(600, 384))
    familiarity, held_out = Familiarity.fit(embeddings[:300]), embeddings[300:]
    for in_a_batch, embedding in zip(familiarity.distance(held_out), held_out, strict=True):
        assert familiarity.distance(embedding[None])[0] <= cutoff(np.array([in_a_batch]), 0.99)


def test_cutoff_keeps_its_share_of_new_cases():
    rng = np.random.default_rng(0)
    assert np.mean([cutoff(rng.random(300), 0.99) for _ in range(500)]) == pytest.approx(0.99, abs=0.001)


def test_junk_cannot_disable_a_sites_gate():
    usual = np.linspace(1, 2.4, 200)
    assert site_cutoff(np.append(usual, [50] * 20), 0.99, 2.0) == site_cutoff(usual, 0.99, 2.0) > 2.0
    assert site_cutoff(np.linspace(1, 99, 500), 0.99, 2.0) <= SITE_CAP * 2.0


def batch(rng, size, shift=0.0):
    distance, probability = rng.normal(shift, 1, size), rng.random(size)
    tier = np.select([probability < 0.2, probability > 0.5], ["rule_out", "rule_in"], "review")
    return drift.Batch(distance, probability, tier, distance > 2.33)


@pytest.mark.parametrize(
    ("size", "shift", "lowest", "highest"),
    [(50, 0, 0, 0.05), (200, 0, 0, 0.05), (50, 1, 0.95, 1), (3000, 0.15, 0, 0.05)],
)
def test_alarm_rate(size, shift, lowest, highest):
    """A shift that is real but trivial, the last case, raises no alarm however significant it is."""
    rng = np.random.default_rng(0)
    trials = (drift.drift_tests(drift.summarise(batch(rng, 600), 0.5), batch(rng, size, shift)) for _ in range(150))
    assert lowest <= np.mean([any(test.alarm for test in tests) for tests in trials]) <= highest


@pytest.mark.parametrize("tie", [0.12345674, 0.123456749, 0.123456751])
def test_tied_probabilities_raise_no_alarm_against_their_stored_selves(tie):
    same = batch(np.random.default_rng(0), 500)
    same.probability[:] = np.maximum(same.probability - 0.5, tie)
    reference = drift.summarise(same, 0.5)
    assert [test.effect for test in drift.drift_tests(reference, same)] == [0] * 5
    assert drift.DriftDetector(reference).add(same) == []


def test_em_recovers_a_changed_prevalence():
    rng = np.random.default_rng(0)
    feature = rng.normal(np.where(rng.random(20000) < 0.2, 1, -1))
    assert drift.em_prevalence(special.expit(2 * feature), 0.5) == pytest.approx(0.2, abs=0.015)


@pytest.mark.parametrize("free_slope", [True, False])
def test_lines_refitted_together_are_those_of_statsmodels(free_slope):
    (label, probability), rng = calibrated(120), np.random.default_rng(1)
    score, counts = 1.5 * special.logit(probability) + 0.4, rng.multinomial(120, np.full(120, 1 / 120), 6).astype(float)
    counts[-1] *= label
    *lines, of_one_class = refit_lines(label, score, counts, (1.0, 0.0), free_slope)
    design = np.column_stack([score, np.ones(120)])[:, 0 if free_slope else 1 :]
    for line, weights in zip(lines, counts, strict=False):
        offset = None if free_slope else score
        fit = sm.GLM(label, design, sm.families.Binomial(), offset=offset, freq_weights=weights).fit()
        assert line[-design.shape[1] :] == pytest.approx(fit.params, abs=1e-3)
    assert np.isnan(of_one_class).all()
