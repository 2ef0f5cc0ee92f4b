"""Discrimination, calibration and paired comparisons, with intervals from a percentile bootstrap over patients.

Tied scores share one step of each curve. ECE is always the positive-class kind: predicted probability against
event rate, in ten equal-width bins that include both 0 and 1. It is not top-label ECE.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy

from demur.data.performance import Interval, Number
from demur.stats.arrays import Bools, Floats, Ints, divide
from demur.stats.calibration import fit_intercept, fit_line, refit_lines

RESAMPLES = 2000
_DRAW_BUDGET = 10**8
_MIN_RESAMPLES = 200
_MIN_PATIENTS = 10
_MIN_DEFINED = 0.9

BINS = 10
ECE_VARIANT = "positive-class probability, 10 equal-width bins"

_SCORE_GROUPS = 256
_MOST_GRADES = 10
_MOST_RESAMPLES = 500


class Estimate(NamedTuple):
    """A value with its 95% interval. NaN stands for undefined."""

    value: float
    low: float
    high: float


def resample_count(cases: int) -> int:
    """2,000 resamples up to 50,000 cases, then fewer, down to 200."""
    return int(np.clip(_DRAW_BUDGET // max(cases, 1), _MIN_RESAMPLES, RESAMPLES))


def resamples(patient: Ints, count: int, seed: int) -> Iterator[Ints]:
    """Row numbers of `count` resamples. A patient's cases are drawn together. Too few patients give none."""
    rng = np.random.default_rng(seed)
    sizes = np.unique(patient, return_counts=True)[1]
    order, starts = np.argsort(patient, kind="stable"), sizes.cumsum() - sizes
    for _ in range(count if len(sizes) >= _MIN_PATIENTS else 0):
        drawn = rng.integers(len(sizes), size=len(sizes))
        if len(sizes) == len(patient):
            yield drawn
        else:
            taken = sizes[drawn]
            yield order[np.repeat(starts[drawn] - (taken.cumsum() - taken), taken) + np.arange(taken.sum())]


def bootstrap(
    statistic: Callable[[Ints], Floats], patient: Ints, seed: int = 0, count: int | None = None
) -> list[Estimate]:
    """Intervals for each value that `statistic(rows)` returns.

    There is no interval for fewer than ten patients, nor for a value that is undefined in over a
    tenth of the resamples: those that are left would not be a fair sample. An interval
    is widened, if need be, to hold its value.
    """
    draws = [statistic(rows) for rows in resamples(patient, count or resample_count(len(patient)), seed)]
    return _percentiles(statistic(np.arange(len(patient))), np.array(draws))


def _percentiles(values: Floats, draws: Floats) -> list[Estimate]:
    """`draws` is `(resamples, values)`."""
    estimates = [Estimate(float(value), np.nan, np.nan) for value in values]
    for index, column in enumerate(draws.T if len(draws) else ()):
        defined = column[np.isfinite(column)]
        if np.isfinite(values[index]) and len(defined) >= _MIN_DEFINED * len(column):
            value, (low, high) = float(values[index]), np.quantile(defined, [0.025, 0.975]).tolist()
            estimates[index] = Estimate(value, min(low, value), max(high, value))
    return estimates


@dataclass(frozen=True)
class Ranking:
    """Cases sorted once, so that any resample's AUROC and AP need only its counts.

    Negatives between two neighbouring positive scores are interchangeable, so every case falls in
    one of three cells for each distinct positive score: negatives above it (and below the one
    before), negatives tied with it, and the positives that have it.
    """

    cell: Ints
    steps: int

    @classmethod
    def of(cls, label: Bools, score: Floats) -> "Ranking":
        levels = np.unique(-score[label])
        step = np.searchsorted(levels, -score)
        tied = np.append(levels, np.nan)[step] == -score
        steps = len(levels) + 1
        return cls(np.where(label, 2, tied.astype(int)) * steps + step, steps)

    def areas(self, rows: Ints) -> Floats:
        """AUROC and average precision of the cases `rows`, which may repeat. NaN without both classes."""
        counts = np.bincount(self.cell.take(rows), minlength=3 * self.steps).astype(float)
        above, tied, positives = counts.reshape(3, self.steps)
        false, true = (above + tied).cumsum(), positives.cumsum()
        if not false[-1] or not true[-1]:
            return np.full(2, np.nan)
        discordant = (positives * (false - tied / 2)).sum()
        precise = (positives * true / np.maximum(true + false, 1)).sum()
        return np.array([1 - discordant / (true[-1] * false[-1]), precise / true[-1]])


def auroc(label: Bools, score: Floats) -> float:
    return float(Ranking.of(label, score).areas(np.arange(len(label)))[0])


@dataclass(frozen=True)
class Curve:
    """Counts of cases at or above each distinct score, from the highest score down."""

    threshold: Floats
    true: Ints
    false: Ints

    @classmethod
    def of(cls, label: Bools, score: Floats) -> "Curve":
        negated, step = np.unique(-score, return_inverse=True)
        true, false = (np.bincount(step[side], minlength=len(negated)).cumsum() for side in (label, ~label))
        return cls(-negated, true, false)

    @property
    def sensitivity(self) -> Floats:
        return divide(self.true, self.true[-1])

    @property
    def false_positive_rate(self) -> Floats:
        return divide(self.false, self.false[-1])

    @property
    def precision(self) -> Floats:
        return divide(self.true, self.true + self.false)


def youden_threshold(label: Bools, score: Floats) -> float:
    """The `score >= t` rule with the largest sensitivity + specificity."""
    curve = Curve.of(label, score)
    return float(curve.threshold[np.argmax(curve.sensitivity - curve.false_positive_rate)])


def fpr_at_tpr(label: Bools, score: Floats, tpr: float = 0.95) -> float:
    """The false-positive rate at the first threshold that finds at least `tpr` of the positives."""
    if label.all() or not label.any():
        return float("nan")
    positives = np.sort(score[label])[::-1]
    threshold = positives[int(np.ceil(tpr * len(positives) - 1e-9)) - 1]
    return float(np.mean(score[~label] >= threshold))


def confusion(label: Bools, called: Bools) -> dict[str, float]:
    """The two-by-two table and its rates. A rate with nothing in its denominator is NaN."""
    tp, fn = int(np.sum(label & called)), int(np.sum(label & ~called))
    fp, tn = int(np.sum(~label & called)), int(np.sum(~label & ~called))
    spread = (float(tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)) ** 0.5
    rates = {
        "accuracy": (tp + tn, len(label)),
        "sensitivity": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "ppv": (tp, tp + fp),
        "npv": (tn, tn + fn),
        "mcc": (tp * tn - fp * fn, spread),
    }
    return {"tp": tp, "fn": fn, "tn": tn, "fp": fp} | {name: float(divide(*r)) for name, r in rates.items()}


def net_benefit(label: Bools, probability: Floats, thresholds: Floats) -> tuple[Floats, Floats]:
    """The decision curve: net benefit of acting on `probability >= t`, and of acting on every case."""
    true, false = (side.sum() - np.searchsorted(np.sort(probability[side]), thresholds) for side in (label, ~label))
    odds = thresholds / (1 - thresholds)
    return (true - false * odds) / len(label), label.mean() - (1 - label.mean()) * odds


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


def _alike_cases(label: Bools, score: Floats) -> Ints:
    """Each case's group, from 0. A group has one label and nearly one score, so a fit can take it for one point."""
    if len(score) <= _SCORE_GROUPS:
        return np.arange(len(score))
    steps = np.linspace(0, 1, _SCORE_GROUPS // 2)
    edges = np.union1d(np.quantile(score, steps), score.min() + steps * np.ptp(score))
    return np.asarray(np.unique(2 * np.searchsorted(edges, score) + label, return_inverse=True)[1])


def calibration(label: Bools, probability: Floats, score: Floats, patient: Ints, seed: int = 0) -> dict[str, Estimate]:
    """ECE, Brier score, calibration slope and intercept, and observed over expected. `score` is the log odds.

    ECE is give or take how far all of its bins' gaps together move in 95% of resamples. That bounds its error by the
    triangle inequality. Resampled ECEs are all biased upward, so their percentiles would miss a true value near 0.
    """
    group, bins, residual = _alike_cases(label, score), bin_of(probability), label - probability

    def sums(rows: Ints) -> tuple[Floats, Ints]:
        """The Brier score and each bin's gap, and each group's number of cases."""
        own = residual[rows]
        means = np.append(own @ own, np.bincount(bins[rows], own, BINS)) / len(rows)
        return means.astype(float), np.bincount(group[rows], minlength=groups)

    groups = group.max() + 1
    every_case, drawn = np.arange(len(label)), resamples(patient, resample_count(len(label)), seed)
    means, counts = (np.array(own, dtype=float) for own in zip(*map(sums, chain([every_case], drawn)), strict=True))
    points = np.bincount(group, label) > 0, np.bincount(group, score) / counts[0]
    line, offset, observed = fit_line(label, score), fit_intercept(label, score), counts @ points[0]
    slopes, intercepts = (
        refit_lines(*points, counts, line, True)[:, 0],
        refit_lines(*points, counts, (1, offset), False)[:, 1],
    )
    ratios = divide(observed, observed - means[:, 1:].sum(axis=1) * counts.sum(axis=1))
    draws = np.column_stack([means[:, 0], slopes, intercepts, ratios if label.any() else ratios * np.nan])
    values = np.array([means[0, 0], line[0], offset, divide(label.sum(), probability.sum())])
    names = ("brier", "calibration_slope", "calibration_intercept", "observed_expected")
    error, moves = binned_gap(bins, residual), np.abs(means[1:, 1:] - means[0, 1:]).sum(axis=1)
    reach = float(np.quantile(moves, 0.95)) if len(moves) else np.nan
    found = dict(zip(names, _percentiles(values, draws[1:]), strict=True))
    return found | {"ece": Estimate(error, *np.clip([error - reach, error + reach], 0, 1).tolist())}


def auroc_difference(label: Bools, first: Floats, second: Floats, patient: Ints) -> dict[str, Estimate]:
    """Two scores' AUROCs and their difference, on the same resamples."""
    rankings = Ranking.of(label, first), Ranking.of(label, second)

    def statistic(rows: Ints) -> Floats:
        one, other = (ranking.areas(rows)[0] for ranking in rankings)
        return np.array([one, other, one - other])

    return dict(zip(("model", "other", "difference"), bootstrap(statistic, patient), strict=True))


class Difference(Interval):
    """The first's rate less the second's. It is undefined if there are no patients."""

    p_value: Number


def paired_difference(first: Bools, second: Bools) -> Difference:
    """Bonett and Price's (2012) interval, which stays sound with few disagreements, and McNemar's exact test."""
    patients, only_first, only_second = len(first), int(np.sum(first & ~second)), int(np.sum(second & ~first))
    if not patients:
        return Difference(value=None, low=None, high=None, p_value=None)
    ahead, behind = (only_first + 1) / (patients + 2), (only_second + 1) / (patients + 2)
    reach = scipy.stats.norm.ppf(0.975) * np.sqrt((ahead + behind - (ahead - behind) ** 2) / (patients + 2))
    p_value = min(2 * scipy.stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5), 1)
    low, high = np.clip([ahead - behind - reach, ahead - behind + reach], -1, 1).tolist()
    return Difference(value=(only_first - only_second) / patients, low=low, high=high, p_value=p_value)


def _normal_scores(values: Floats) -> Floats:
    """By rank, so that neither a column's units nor its outliers matter."""
    return np.asarray(scipy.stats.norm.ppf(scipy.stats.rankdata(values) / (len(values) + 1)))


def _terms(values: Floats) -> Floats:
    """A few grades also get a step each, as they need not be evenly spaced in risk."""
    grades = np.unique(values)
    steps = [values >= grade for grade in grades[1:]] if len(grades) <= _MOST_GRADES else []
    return np.column_stack([_normal_scores(values), *steps])


def _fold_rankings(design: Floats, label: Bools, tests: Sequence[Bools]) -> list[Ranking]:
    from sklearn.linear_model import LogisticRegression  # Slow to import, and few commands need it.

    fits = (LogisticRegression(max_iter=1000).fit(design[~test], label[~test]) for test in tests)
    return [Ranking.of(label, fit.decision_function(design)) for fit in fits]


def added_value(
    label: Bools, columns: Sequence[Floats], score: Floats, patient: Ints, tests: Sequence[Bools]
) -> list[Estimate]:
    """The cross-validated AUROC of logistic models of `columns` without `score` and with it, and the gain.

    Each of `tests` marks a held-out fold, with both classes in it and outside it. AUROC is taken within
    each fold and averaged: pooling the folds would break a grade's ties by fold, to its harm, and so
    flatter any score. The intervals resample patients, and do not refit.
    """
    known = np.hstack([_terms(values) for values in columns])
    without = _fold_rankings(known, label, tests)
    with_score = _fold_rankings(np.column_stack([known, _normal_scores(score)]), label, tests)

    def statistic(rows: Ints) -> Floats:
        folds = zip(without, with_score, (rows[test[rows]] for test in tests), strict=True)
        areas = np.array([[one.areas(own)[0], other.areas(own)[0]] for one, other, own in folds])
        defined = areas[np.isfinite(areas[:, 0])]
        before, after = defined.mean(axis=0) if len(defined) else (np.nan, np.nan)
        return np.array([before, after, after - before])

    return bootstrap(statistic, patient, count=min(resample_count(len(label)), _MOST_RESAMPLES))
