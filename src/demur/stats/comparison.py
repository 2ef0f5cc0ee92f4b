"""A model against another score or a reader, on the same patients, and what it adds to them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from scipy.stats import norm, rankdata

from demur.stats.arrays import Bools, Floats, Ints
from demur.stats.bootstrap import Estimate, bootstrap, resample_count
from demur.stats.discrimination import Ranking

_MOST_GRADES = 10
_MOST_RESAMPLES = 500


class PairedDifference(NamedTuple):
    """The first's rate less the second's, with a 95% interval. NaN if there are no patients."""

    value: float
    low: float
    high: float
    p_value: float


def paired_difference(first: Bools, second: Bools) -> PairedDifference:
    """Bonett and Price's (2012) interval, which stays sound with few disagreements, and McNemar's exact test."""
    patients, only_first, only_second = len(first), int(np.sum(first & ~second)), int(np.sum(second & ~first))
    if not patients:
        return PairedDifference(np.nan, np.nan, np.nan, np.nan)
    ahead, behind = (only_first + 1) / (patients + 2), (only_second + 1) / (patients + 2)
    reach = scipy.stats.norm.ppf(0.975) * np.sqrt((ahead + behind - (ahead - behind) ** 2) / (patients + 2))
    p_value = min(2 * scipy.stats.binom.cdf(min(only_first, only_second), only_first + only_second, 0.5), 1)
    low, high = np.clip([ahead - behind - reach, ahead - behind + reach], -1, 1).tolist()
    return PairedDifference((only_first - only_second) / patients, low, high, float(p_value))


def _normal_scores(values: Floats) -> Floats:
    """By rank, so that neither a column's units nor its outliers matter."""
    return np.asarray(norm.ppf(rankdata(values) / (len(values) + 1)))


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
        held_out = [rows[test[rows]] for test in tests]
        areas = np.array(
            [
                [one.areas(own)[0], other.areas(own)[0]]
                for one, other, own in zip(without, with_score, held_out, strict=True)
            ]
        )
        defined = areas[np.isfinite(areas[:, 0])]
        before, after = defined.mean(axis=0) if len(defined) else (np.nan, np.nan)
        return np.array([before, after, after - before])

    return bootstrap(statistic, patient, count=min(resample_count(len(label)), _MOST_RESAMPLES))
