"""An ensemble's uncertainty scores, and how well a score ranks the mistakes. Entropies are in nats."""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr, logsumexp

from demur.stats.arrays import Bools, Floats, Ints


def binary_entropy(probability: Floats) -> Floats:
    entropy: Floats = entr(probability) + entr(1 - probability)
    return entropy


def msp_uncertainty(probability: Floats) -> Floats:
    """One minus the larger of the two class probabilities."""
    return np.minimum(probability, 1 - probability)


def energy(logits: Floats) -> Floats:
    """The members' mean of `-logsumexp`, from uncalibrated `(cases, members, classes)` logits."""
    return np.asarray(-logsumexp(logits, axis=2).mean(axis=1))


@dataclass(frozen=True)
class Ensemble:
    """Scores of the triage question, positive against the rest. Each has one value per case."""

    probability: Floats
    mutual_information: Floats
    variance: Floats
    entropy: Floats

    @classmethod
    def of(cls, members: Floats) -> "Ensemble":
        """From `(cases, members)` probabilities of the positive class."""
        mean = members.mean(axis=1)
        entropy = binary_entropy(mean)
        information = np.maximum(entropy - binary_entropy(members).mean(axis=1), 0)
        return cls(mean, information, members.var(axis=1), entropy)


@dataclass(frozen=True)
class RiskCoverage:
    """Expected mistakes among the k least uncertain cases, for k = 1..N.

    Tied cases count at their mean error, so row order never matters, and a constant score gives
    the curve of random order.
    """

    mistakes: Floats

    @classmethod
    def of(cls, wrong: Bools, uncertainty: Floats) -> "RiskCoverage":
        return cls.of_levels(wrong, np.unique(uncertainty, return_inverse=True)[1])

    @classmethod
    def of_levels(cls, wrong: Bools, level: Ints) -> "RiskCoverage":
        """From each case's rank among the distinct scores, so that a resample needs no sorting."""
        sizes = np.bincount(level)
        return cls(np.repeat(np.bincount(level, wrong) / np.maximum(sizes, 1), sizes).cumsum())

    @property
    def coverage(self) -> Floats:
        return np.arange(1, len(self.mistakes) + 1) / len(self.mistakes)

    @property
    def risk(self) -> Floats:
        return self.mistakes / np.arange(1, len(self.mistakes) + 1)

    @property
    def aurc(self) -> float:
        return float(self.risk.mean())

    @property
    def augrc(self) -> float:
        return float(self.mistakes.mean() / len(self.mistakes))
