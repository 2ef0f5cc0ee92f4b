"""An ensemble's mean and its uncertainty scores. Entropies are in nats."""

from dataclasses import dataclass

import numpy as np
from scipy.special import entr, logsumexp

from demur.stats.arrays import Floats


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
