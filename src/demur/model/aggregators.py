"""Aggregators turn the scores of a case's instances, such as crops or tiles, into the case's own.

To add one, enter it in `AGGREGATORS`. A recipe's `aggregator` then names it, and a certificate records that name, so
what an aggregator computes must never change.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from demur.stats.arrays import Floats, Ints

Risk = Callable[[Floats], Floats]
"""From `(n, members, classes)` logits to the probability that each of the n is positive."""


class Aggregate(NamedTuple):
    logits: Floats
    """`(members, classes)`"""
    deciding: int
    """The instance that best stands for the case."""


Aggregator = Callable[[Floats, Ints, Floats, Risk], Aggregate]
"""It takes `(instances, members, classes)` logits, each instance's lesion from 0, and the belief in its box."""

FOR_EXAMS = "weighted_lesions"
_SHARPNESS = 0.25
_MOST_VIEWS = 4


def lesion_means(logits: Floats, lesion: Ints) -> Floats:
    """`(lesions, members, classes)`: the mean logits of each lesion's instances."""
    return np.stack([logits[lesion == number].mean(axis=0) for number in range(lesion.max() + 1)])


def riskiest_lesion(logits: Floats, lesion: Ints, confidence: Floats, risk: Risk) -> Aggregate:
    """The mean within each lesion, then the highest lesion. So a case is ruled out only if all its lesions are."""
    if len(logits) == 1:
        return Aggregate(logits[0], 0)
    means = lesion_means(logits, lesion)
    riskiest = int(risk(means).argmax()) if len(means) > 1 else 0
    return Aggregate(means[riskiest], int(np.argmax(lesion == riskiest)))


def weighted_lesions(logits: Floats, lesion: Ints, confidence: Floats, risk: Risk) -> Aggregate:
    """The mean within each lesion, then a mean of the lesions that leans to the riskiest.

    A lesion weighs as a power of its odds. So a stray box among alike lesions moves the score little, while a cancer
    outweighs benign lesions. More views add weight only up to a limit, so a cyst can't win by their number.
    """
    views = [lesion == number for number in range(lesion.max() + 1)]
    means = np.stack([np.average(logits[own], axis=0, weights=confidence[own]) for own in views])
    log_odds = scipy.special.logit(np.clip(risk(means), 1e-9, 1 - 1e-9))
    evidence = np.sqrt(np.minimum(np.bincount(lesion, confidence), _MOST_VIEWS))
    weights = evidence * np.exp(_SHARPNESS * log_odds)
    return Aggregate(np.average(means, axis=0, weights=weights), int(np.argmax(views[weights.argmax()])))


AGGREGATORS: dict[str, Aggregator] = {"riskiest_lesion": riskiest_lesion, FOR_EXAMS: weighted_lesions}
