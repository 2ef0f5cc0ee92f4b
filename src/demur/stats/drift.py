"""Has the input moved away from the reference? Tests of one batch, and a running alarm. Neither needs labels."""

import warnings
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy
from pydantic import computed_field

from demur.data.policy import Reference
from demur.stats.arrays import Bools, Floats, Ints, PerCase, Words
from demur.stats.binomial import exact_interval

FALSE_ALARM_RATE = 0.05
MIN_DISTRIBUTION_SHIFT = 0.2
MIN_RATE_SHIFT = 0.15
MIN_STOPPED_RISE = 0.05
MIN_RULED_OUT_RATIO = 0.3
"""Where few are ruled out, a change of a few points can multiply the positives that are missed."""
BLOCKS_TO_FALSE_ALARM = 200
_ODDS_RATIOS = {
    "rule_out": (1.5, 3, 1 / 3),
    "rule_in": (3, 1 / 3),
    "stopped": (3,),
    "unfamiliarity": (3, 1 / 3),
    "probability": (3, 1 / 3),
    "images": (3, 1 / 3),
}
"""The changes that a pilot is watched for."""
_MAX_REFERENCE_VALUES = 5000


@dataclass(frozen=True)
class DriftTest:
    """One comparison. It alarms only if the change is both significant and large enough to matter."""

    name: str
    reference: float
    batch: float
    effect: float
    min_effect: float
    p_value: float
    level: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def alarm(self) -> bool:
        return self.p_value <= self.level and self.effect >= self.min_effect


@dataclass(frozen=True)
class Batch(PerCase):
    """One case for each patient, as `monitor` watches it. Cases without a score carry NaN."""

    unfamiliarity: Floats
    probability: Floats
    tier: Words
    stopped: Bools

    @property
    def counts(self) -> dict[str, int]:
        tiers = {name: int(np.sum(self.tier == name)) for name in ("rule_out", "rule_in")}
        return tiers | {"stopped": int(self.stopped.sum())}


def _rounded(values: Floats) -> list[float]:
    """The finite ones, to the digits that a reference is stored with."""
    return [float(f"{value:.7g}") for value in values[np.isfinite(values)]]


def summarise(
    batch: Batch, prevalence: float, probabilities: Floats | None = None, images: Sequence[int] = ()
) -> Reference:
    """What a model keeps: sorted values and counts, tied to no one. More `probabilities` may replace the batch's.

    `images` has the number in each patient's exam, and is 0 for a case that is no exam.
    """

    def kept(values: Floats) -> list[float]:
        values = values[np.isfinite(values)]
        ranks = np.linspace(0, len(values) - 1, min(len(values), _MAX_REFERENCE_VALUES)).round().astype(int)
        return _rounded(np.sort(values)[ranks])

    return Reference(
        unfamiliarity=kept(batch.unfamiliarity),
        probability=kept(batch.probability if probabilities is None else probabilities),
        patients=len(batch),
        counts=batch.counts,
        prevalence=prevalence,
        images=kept(np.array(images, dtype=float)) if any(images) else [],
    )


def _distributions(reference: Reference, batch: Batch, images: Sequence[int]) -> dict[str, tuple[list[float], Floats]]:
    """The reference's values and the batch's, rounded alike. Exams with no lesion all tie, and must stay tied."""
    both = {
        "unfamiliarity": (reference.unfamiliarity, batch.unfamiliarity),
        "probability": (reference.probability, batch.probability),
    }
    if reference.images and any(images):
        both["images"] = reference.images, np.array(images, dtype=float)
    return {name: (known, np.array(_rounded(values))) for name, (known, values) in both.items()}


def drift_tests(reference: Reference, batch: Batch, images: Sequence[int] = ()) -> list[DriftTest]:
    """Compare a batch with the reference. An exam's score grows with its number of `images`, so that is tested too.

    The tests share the false-alarm rate equally (Bonferroni), so it covers all of them together.
    """
    distributions, counts = _distributions(reference, batch, images), batch.counts
    level = FALSE_ALARM_RATE / (len(distributions) + len(counts))
    tests = []
    for name, (known, scored) in distributions.items():
        if len(scored):
            # SciPy warns when it moves from the exact p-value to the asymptotic one.
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                result = scipy.stats.ks_2samp(known, scored)
            medians = float(np.median(known)), float(np.median(scored))
            tests.append(
                DriftTest(name, *medians, float(result.statistic), MIN_DISTRIBUTION_SHIFT, float(result.pvalue), level)
            )
    for name, count in counts.items():
        known_count, one_sided = reference.counts[name], name == "stopped"
        table = [[count, len(batch) - count], [known_count, reference.patients - known_count]]
        p_value = float(scipy.stats.fisher_exact(table, alternative="greater" if one_sided else "two-sided").pvalue)
        before, now = known_count / reference.patients, count / len(batch)
        least = MIN_STOPPED_RISE if one_sided else MIN_RATE_SHIFT
        least = min(least, MIN_RULED_OUT_RATIO * before) if name == "rule_out" and before else least
        tests.append(DriftTest(name, before, now, abs(now - before), least, p_value, level))
    return tests


class Shift(NamedTuple):
    """A share that has moved. For a distribution, it is the share above the reference's median."""

    name: str
    reference: float
    now: float


def _shares(reference: Reference, batch: Batch, images: Sequence[int]) -> Iterator[tuple[str, Ints]]:
    """For each watched share: its count and its total in the reference, and then in the batch."""
    for name, count in batch.counts.items():
        yield name, np.array([reference.counts[name], reference.patients, count, len(batch)])
    for name, (known, values) in _distributions(reference, batch, images).items():
        if len(known):
            median = known[(len(known) - 1) // 2]
            above = len(known) - bisect_right(known, median)
            yield name, np.array([above, len(known), np.sum(values > median), len(values)])


class DriftDetector:
    """Adds up the evidence of change over blocks of patients, so a late change is seen as soon as an early one.

    Each alternative has a CUSUM of its likelihood ratio, which is an e-detector. It is taken against the nearer end of
    the reference share's 95% interval. While every share stays within its own, the mean number of blocks to an alarm
    is at least `BLOCKS_TO_FALSE_ALARM`. An alarm starts all the sums again.
    """

    def __init__(self, reference: Reference) -> None:
        self._reference, self._sums = reference, dict[tuple[str, float], Floats]()

    def add(self, batch: Batch, images: Sequence[int] = ()) -> list[Shift]:
        """The shares that raise the alarm with this block."""
        limit, moved = np.log(BLOCKS_TO_FALSE_ALARM * sum(map(len, _ODDS_RATIOS.values()))), {}
        for name, (known, of_known, count, total) in _shares(self._reference, batch, images):
            for ratio in _ODDS_RATIOS[name]:
                usual = exact_interval(known, of_known)[ratio > 1]
                evidence = count * np.log(ratio) - total * np.log1p((ratio - 1) * usual)
                sums = self._sums.get((name, ratio), np.zeros(3)) + np.array([evidence, count, total])
                self._sums[name, ratio] = sums if sums[0] > 0 else np.zeros(3)
                if sums[0] >= limit:
                    moved[name] = Shift(name, known / of_known, sums[1] / sums[2])
        if moved:
            self._sums.clear()
        return list(moved.values())


def em_prevalence(probability: Floats, reference_prevalence: float) -> float:
    """The batch's prevalence by expectation-maximisation (Saerens et al., 2002).

    It is valid only if the prevalence is all that changed: each class must look as it did.
    """
    if not len(probability) or not 0 < reference_prevalence < 1:
        return float("nan")
    positive, negative = probability / reference_prevalence, (1 - probability) / (1 - reference_prevalence)
    prevalence = reference_prevalence
    for _ in range(2000):
        weighted = prevalence * positive
        updated = float(np.mean(weighted / np.maximum(weighted + (1 - prevalence) * negative, 1e-300)))
        if abs(updated - prevalence) < 1e-8:
            break
        prevalence = updated
    return prevalence
