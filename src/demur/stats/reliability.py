"""Do the probabilities mean what they say?

ECE here is always the positive-class kind: predicted probability against event rate, in ten
equal-width bins that include both 0 and 1. It is not top-label ECE.
"""

from dataclasses import dataclass

import numpy as np

from demur.stats.arrays import Bools, Floats, Ints, divide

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


@dataclass(frozen=True)
class Reliability:
    """Per bin: cases, positives and mean probability."""

    cases: Ints
    positives: Ints
    predicted: Floats

    @classmethod
    def of(cls, label: Bools, probability: Floats) -> "Reliability":
        bins = bin_of(probability)
        cases = np.bincount(bins, minlength=BINS)
        predicted = divide(np.bincount(bins, probability, BINS), cases)
        return cls(cases, np.bincount(bins[label], minlength=BINS), predicted)
