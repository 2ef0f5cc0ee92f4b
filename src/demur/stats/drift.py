"""Has the input moved away from the reference? Two-sample tests that need no labels."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from demur.schema.model import Reference
from demur.stats.arrays import Floats
from demur.stats.policy import Words

FALSE_ALARM_RATE = 0.05
MIN_DISTRIBUTION_SHIFT = 0.2
MIN_RATE_SHIFT = 0.15
MIN_STOPPED_RISE = 0.05
_MAX_REFERENCE_VALUES = 5000
_GATES = ("unfamiliar", "blank", "unreadable")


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

    @property
    def alarm(self) -> bool:
        return self.p_value <= self.level and self.effect >= self.min_effect


def _counts(tier: Words, reason: Words) -> dict[str, int]:
    stopped = int(np.isin(reason, _GATES).sum())
    return {"rule_out": int(np.sum(tier == "rule_out")), "rule_in": int(np.sum(tier == "rule_in")), "stopped": stopped}


def summarise(unfamiliarity: Floats, probability: Floats, tier: Words, reason: Words, prevalence: float) -> Reference:
    """What a model keeps of one case per patient: sorted values and counts, tied to no one."""

    def kept(values: Floats) -> list[float]:
        ranks = np.linspace(0, len(values) - 1, min(len(values), _MAX_REFERENCE_VALUES)).round().astype(int)
        return [float(f"{value:.7g}") for value in np.sort(values)[ranks]]

    return Reference(
        unfamiliarity=kept(unfamiliarity),
        probability=kept(probability),
        patients=len(tier),
        counts=_counts(tier, reason),
        prevalence=prevalence,
    )


def drift_tests(
    reference: Reference, unfamiliarity: Floats, probability: Floats, tier: Words, reason: Words
) -> list[DriftTest]:
    """Compare one case per patient with the reference. Cases without a score carry NaN.

    The tests share `FALSE_ALARM_RATE` equally (Bonferroni), so it covers all of them together.
    """
    distributions = {
        "unfamiliarity": (reference.unfamiliarity, unfamiliarity),
        "probability": (reference.probability, probability),
    }
    counts = _counts(tier, reason)
    level = FALSE_ALARM_RATE / (len(distributions) + len(counts))
    tests = []
    for name, (known, values) in distributions.items():
        if len(scored := values[np.isfinite(values)]):
            result = stats.ks_2samp(known, scored)
            medians = float(np.median(known)), float(np.median(scored))
            tests.append(
                DriftTest(name, *medians, float(result.statistic), MIN_DISTRIBUTION_SHIFT, float(result.pvalue), level)
            )
    for name, count in counts.items():
        known_count, one_sided = reference.counts[name], name == "stopped"
        table = [[count, len(tier) - count], [known_count, reference.patients - known_count]]
        p_value = float(stats.fisher_exact(table, alternative="greater" if one_sided else "two-sided").pvalue)
        before, now = known_count / reference.patients, count / len(tier)
        least = MIN_STOPPED_RISE if one_sided else MIN_RATE_SHIFT
        tests.append(DriftTest(name, before, now, abs(now - before), least, p_value, level))
    return tests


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
