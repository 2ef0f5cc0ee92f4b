"""The headline metrics of a set of probabilities, with intervals.

ECE here is always the positive-class kind: predicted probability against event rate, in ten
equal-width bins that include both 0 and 1. It is not top-label ECE.
"""

import numpy as np

from demur.stats.arrays import Bools, Floats, Ints, divide
from demur.stats.bootstrap import Estimate, bootstrap, resample_count, resamples
from demur.stats.discrimination import Ranking
from demur.stats.site import fit_intercept, fit_line

BINS = 10
ECE_VARIANT = "positive-class probability, 10 equal-width bins"


def bin_of(probability: Floats) -> Ints:
    """Bin k holds `k/10 <= p < (k+1)/10`; the last one holds 1 too."""
    return np.searchsorted(np.arange(1, BINS) / BINS, probability, side="right")


def binned_gap(bins: Ints, residual: Floats) -> float:
    """ECE from each case's bin and its `label - probability`."""
    return float(np.abs(np.bincount(bins, residual)).sum() / len(bins))


def ece(label: Bools, probability: Floats) -> float:
    return binned_gap(bin_of(probability), label - probability)


def brier(label: Bools, probability: Floats) -> float:
    return float(np.mean((label - probability) ** 2))


def ece_floor(probability: Floats, seed: int = 0) -> float:
    """The ECE that a perfectly calibrated model with these probabilities would show on average."""
    rng, bins = np.random.default_rng(seed), bin_of(probability)
    repeats = int(np.clip(2_000_000 // len(probability), 10, 400))
    draws = (binned_gap(bins, (rng.random(len(bins)) < probability) - probability) for _ in range(repeats))
    return float(np.mean(list(draws)))


def discrimination(label: Bools, score: Floats, patient: Ints, seed: int = 0) -> dict[str, Estimate]:
    """AUROC and average precision."""
    estimates = bootstrap(Ranking.of(label, score).areas, patient, seed)
    return dict(zip(("auroc", "average_precision"), estimates, strict=True))


def calibration_error(label: Bools, probability: Floats, patient: Ints, seed: int = 0) -> Estimate:
    """ECE, give or take how far all of its bins' gaps together move in 95% of resamples.

    That bounds its error by the triangle inequality. Resampled ECEs are all biased upward, so their
    percentiles would miss both the estimate and a true value near 0.
    """
    bins, residual = bin_of(probability), label - probability

    def gaps(rows: Ints) -> Floats:
        return np.bincount(bins[rows], residual[rows], BINS) / len(rows)

    seen, value = gaps(np.arange(len(label))), binned_gap(bins, residual)
    moves = [np.abs(gaps(rows) - seen).sum() for rows in resamples(patient, resample_count(len(label)), seed)]
    reach = float(np.quantile(moves, 0.95))
    return Estimate(value, max(value - reach, 0), min(value + reach, 1))


def calibration(label: Bools, probability: Floats, score: Floats, patient: Ints, seed: int = 0) -> dict[str, Estimate]:
    """ECE, Brier score, calibration slope and intercept, and observed over expected. `score` is the log odds."""
    line, offset = fit_line(label, score), fit_intercept(label, score)

    def statistic(rows: Ints) -> Floats:
        y, p, z = label[rows], probability[rows], score[rows]
        residual = y - p
        slope = np.nan if np.isnan(line[0]) else fit_line(y, z, line)[0]
        intercept = np.nan if np.isnan(offset) else fit_intercept(y, z, offset)
        return np.array([np.mean(residual**2), slope, intercept, divide(y.sum(), p.sum())])

    names = ("brier", "calibration_slope", "calibration_intercept", "observed_expected")
    found = dict(zip(names, bootstrap(statistic, patient, seed), strict=True))
    if not label.any():
        found["observed_expected"] = Estimate(found["observed_expected"].value, np.nan, np.nan)
    error = calibration_error(label, probability, patient, seed)
    return found | {"ece": error if np.isfinite(found["brier"].low) else Estimate(error.value, np.nan, np.nan)}


def auroc_difference(label: Bools, first: Floats, second: Floats, patient: Ints) -> dict[str, Estimate]:
    """Two scores' AUROCs and their difference, on the same resamples."""
    rankings = Ranking.of(label, first), Ranking.of(label, second)

    def statistic(rows: Ints) -> Floats:
        one, other = (ranking.areas(rows)[0] for ranking in rankings)
        return np.array([one, other, one - other])

    return dict(zip(("model", "other", "difference"), bootstrap(statistic, patient), strict=True))


def mean_and_sd(values: list[float]) -> tuple[float, float]:
    """Mean and population SD over the folds in which a value is defined."""
    defined = [value for value in values if np.isfinite(value)]
    return (float(np.mean(defined)), float(np.std(defined))) if defined else (np.nan, np.nan)
