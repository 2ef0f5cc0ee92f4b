"""The headline metrics of a set of probabilities, with intervals."""

import numpy as np

from demur.stats.arrays import Bools, Floats, Ints, divide
from demur.stats.bootstrap import Estimate, bootstrap
from demur.stats.discrimination import Ranking
from demur.stats.logistic import fit_intercept, fit_line
from demur.stats.reliability import bin_of, binned_gap


def discrimination(label: Bools, score: Floats, patient: Ints, seed: int = 0) -> dict[str, Estimate]:
    """AUROC and average precision."""
    estimates = bootstrap(Ranking.of(label, score).areas, patient, seed)
    return dict(zip(("auroc", "average_precision"), estimates, strict=True))


def calibration(label: Bools, probability: Floats, score: Floats, patient: Ints, seed: int = 0) -> dict[str, Estimate]:
    """ECE, Brier score, calibration slope and intercept, and observed over expected. `score` is the log odds."""
    bins = bin_of(probability)
    line, offset = fit_line(label, score), fit_intercept(label, score)

    def statistic(rows: Ints) -> Floats:
        y, p, z = label[rows], probability[rows], score[rows]
        residual = y - p
        slope = np.nan if np.isnan(line[0]) else fit_line(y, z, line)[0]
        intercept = np.nan if np.isnan(offset) else fit_intercept(y, z, offset)
        gap = binned_gap(bins[rows], residual)
        return np.array([gap, np.mean(residual**2), slope, intercept, divide(y.sum(), p.sum())])

    names = ("ece", "brier", "calibration_slope", "calibration_intercept", "observed_expected")
    return dict(zip(names, bootstrap(statistic, patient, seed), strict=True))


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
