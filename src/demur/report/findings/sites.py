"""Each site's results, and what they say of sites in general."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from demur.data.performance import Interval, Number, Record
from demur.data.policy import Policy, TierName
from demur.report.findings.performance import FrozenTest, TargetCheck, Triaged, policy_test
from demur.stats.arrays import Words
from demur.stats.random_effects import logit_auroc_by_counts, pool


class SiteResult(FrozenTest):
    """`policy` is the one that this site was triaged by."""

    name: str
    policy: Policy


class OnScale(Record):
    """A site's figure on the scale where it is pooled."""

    estimate: float
    variance: float


class PooledMetric(Record):
    """`mean` and `new_site` are on the metric's own scale, and `tau` on that of `inputs`."""

    mean: Interval
    new_site: Interval | None
    tau: Number
    inputs: dict[str, OnScale]


class TargetAtSites(Record):
    """Of the sites where a tier was open and there were patients to judge it by."""

    judged: int
    met: int
    """The observed rate reached the target."""
    fails: int
    """Chance does not explain the shortfall."""

    @classmethod
    def of(cls, checks: Iterable[TargetCheck]) -> "TargetAtSites":
        judged = [own for own in checks if own.verdict != "closed" and own.observed.of]
        met = sum(own.observed.count / own.observed.of >= own.target for own in judged)
        return cls(judged=len(judged), met=met, fails=sum(own.verdict == "fails" for own in judged))


class Sites(Record):
    """`results` begin with the worst. `untested` says why any site has none."""

    left_out: bool
    results: list[SiteResult]
    untested: dict[str, str]
    pooled: dict[str, PooledMetric]
    targets: dict[TierName, TargetAtSites]
    auroc: Interval | None
    """Over all the cases together, each scored with its site left out."""


class PoolingScale(NamedTuple):
    title: str
    there: Callable[[float], float]
    back: Callable[[float], float]
    perfect: float


POOLED = {
    "auroc": PoolingScale("AUROC", logit, expit, 1),
    "calibration_slope": PoolingScale("Calibration slope", float, float, 1),
    "observed_expected": PoolingScale("Observed : expected", np.log, np.exp, 1),
}


def _on_scale(site: SiteResult, metric: str) -> OnScale | None:
    """The variance is the one that the width of the site's bootstrap interval implies."""
    scale = POOLED[metric]
    found = getattr(site.metrics, metric)
    if found.value is None or site.positives in (0, site.cases):
        return None
    if found.low is not None and found.high is not None:
        with np.errstate(divide="ignore"):
            value, low, high = (float(scale.there(own)) for own in (found.value, found.low, found.high))
        if np.isfinite([value, low, high]).all() and low < high:
            return OnScale(estimate=value, variance=((high - low) / (2 * ndtri(0.975))) ** 2)
    patients = site.triage.by_patient.prevalence
    if metric != "auroc" or patients.count in (0, patients.of):
        return None
    value, variance = logit_auroc_by_counts(found.value, patients.count, patients.of - patients.count)
    return OnScale(estimate=value, variance=variance)


def _pooled(results: Sequence[SiteResult], metric: str) -> PooledMetric | None:
    inputs = {site.name: own for site in results if (own := _on_scale(site, metric))}
    if len(inputs) < 2:
        return None
    found = pool(*np.array([(own.estimate, own.variance) for own in inputs.values()]).T)
    with np.errstate(over="ignore"):
        mean, low, high, new_low, new_high = (
            float(POOLED[metric].back(own))
            for own in (found.mean, found.low, found.high, found.new_low, found.new_high)
        )
    return PooledMetric(
        mean=Interval(value=mean, low=low, high=high),
        new_site=None if np.isnan(new_low) else Interval(value=mean, low=new_low, high=new_high),
        tau=float(np.sqrt(found.between_variance)),
        inputs=inputs,
    )


def badness(found: FrozenTest) -> tuple[bool, bool, float]:
    """Sorts the worst first: a failed rule-out, then any failed target, then the lowest AUROC."""
    auroc = found.metrics.auroc.value
    return "rule_out" not in found.failed_tiers, not found.failed_tiers, np.inf if auroc is None else auroc


def site_result(name: str, cases: Triaged, policy: Policy, ceiling: float) -> SiteResult:
    return SiteResult(**policy_test(cases, policy, ceiling).fields(), name=name, policy=policy)


def across_sites(
    results: Sequence[SiteResult], left_out: bool, untested: Mapping[str, str], auroc: Interval | None = None
) -> Sites:
    by_name = sorted(results, key=lambda site: site.name)
    pooled = {metric: found for metric in POOLED if (found := _pooled(by_name, metric))}
    tiers = results[0].verdicts if results else {}
    targets = {name: TargetAtSites.of(site.verdicts[name] for site in results) for name in tiers}
    return Sites(
        left_out=left_out,
        results=sorted(by_name, key=badness),
        untested=dict(untested),
        pooled=pooled,
        targets=targets,
        auroc=auroc,
    )


def one_policy_at_each(cases: Triaged, site: Words, policy: Policy, ceiling: float) -> Sites | None:
    """None for a cohort without several sites."""
    if len(names := sorted(set(site) - {""})) < 2:
        return None
    return across_sites([site_result(name, cases[site == name], policy, ceiling) for name in names], False, {})
