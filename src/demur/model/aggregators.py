"""Aggregators turn the scores of a case's instances, such as crops or tiles, into the case's own.

To add one, enter it in `AGGREGATORS`. A recipe's `aggregator` then names it, and a certificate records that name, so
what an aggregator computes must never change.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from demur.stats.arrays import Floats, Ints

Risk = Callable[[Floats], Floats]
"""From `(n, members, classes)` logits to the probability that each of the n is positive."""


class Aggregate(NamedTuple):
    logits: Floats
    """`(members, classes)`"""
    deciding: int
    """The instance that best stands for the case."""


Aggregator = Callable[[Floats, Ints, Risk], Aggregate]
"""It takes `(instances, members, classes)` logits, and the lesion that each instance shows, numbered from 0."""


def lesion_means(logits: Floats, lesion: Ints) -> Floats:
    """`(lesions, members, classes)`: the mean logits of each lesion's instances."""
    return np.stack([logits[lesion == number].mean(axis=0) for number in range(lesion.max() + 1)])


def riskiest_lesion(logits: Floats, lesion: Ints, risk: Risk) -> Aggregate:
    """The mean within each lesion, then the highest lesion. So a case is ruled out only if all its lesions are."""
    means = lesion_means(logits, lesion)
    riskiest = int(risk(means).argmax()) if len(means) > 1 else 0
    return Aggregate(means[riskiest], int(np.argmax(lesion == riskiest)))


AGGREGATORS: dict[str, Aggregator] = {"riskiest_lesion": riskiest_lesion}
