"""What would happen to 1,000 patients, at a cohort's prevalence and at lower ones."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from demur.data.performance import Performance, Record

PATIENTS = 1000
_LOWER_PREVALENCES = (0.3, 0.1, 0.02, 0.005, 0.001)

_COLUMNS = 50


class Outcomes(Record):
    rule_out: int
    review: int
    rule_in: int


class Thousand(Record):
    """`missed_at_most` is from the 95% interval of the sensitivity."""

    prevalence: float
    positive: Outcomes
    negative: Outcomes
    missed_at_most: int


def _shared_out(total: int, counts: Sequence[float]) -> Outcomes:
    """In proportion to `counts`, rounded by largest remainder so that they still add up."""
    exact = total * np.array(counts) / sum(counts)
    whole = np.floor(exact).astype(int)
    whole[np.argsort(whole - exact, kind="stable")[: total - whole.sum()]] += 1
    return Outcomes(rule_out=int(whole[0]), review=int(whole[1]), rule_in=int(whole[2]))


def thousands_from(positives: Sequence[float], negatives: Sequence[float], worst_miss: float) -> list[Thousand]:
    """Each class keeps its shares of the three tiers, as it does if only the prevalence changes."""

    def at(prevalence: float) -> Thousand:
        ill = round(PATIENTS * prevalence)
        positive = _shared_out(ill, positives)
        return Thousand(
            prevalence=prevalence,
            positive=positive,
            negative=_shared_out(PATIENTS - ill, negatives),
            missed_at_most=max(math.ceil(ill * worst_miss), positive.rule_out),
        )

    here = sum(positives) / (sum(positives) + sum(negatives))
    return list(map(at, [here, *[own for own in _LOWER_PREVALENCES if own <= here / 2][:2]]))


def thousands(found: Performance) -> list[Thousand]:
    """None unless both classes are there."""
    if found.positives in (0, found.cases):
        return []
    tiers = found.triage.tiers.rule_out, found.triage.tiers.review, found.triage.tiers.rule_in
    worst_miss = 1 - (found.triage.by_patient.sensitivity.low or 0) if tiers[0].cases else 0
    return thousands_from([tier.positives for tier in tiers], [tier.negatives for tier in tiers], worst_miss)


def icon_array(found: Thousand) -> dict[str, str]:
    """An SVG path for each kind of patient, on a grid of 50 by 20 units. Positives are squares, and negatives dots."""
    counts = {
        f"{side} {tier}": count
        for tier in ("rule_out", "review", "rule_in")
        for side, count in (("positive", getattr(found.positive, tier)), ("negative", getattr(found.negative, tier)))
    }
    paths = {}
    for kind, (start, end) in zip(counts, pairwise(accumulate(counts.values(), initial=0)), strict=True):
        places = (divmod(patient, _COLUMNS) for patient in range(start, end))
        paths[kind] = "".join(f"M{column}.5 {row}.5h.001" for row, column in places)
    return paths
