"""Each site's results, and what they say of sites in general."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm

from demur.data.performance import Interval, Number, Record
from demur.data.policy import Policy
from demur.report.findings.performance import FrozenTest, Triaged, policy_test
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


class Sites(Record):
    """`results` begin with the worst. `untested` says why any site has none."""

    left_out: bool
    results: list[SiteResult]
    untested: dict[str, str]
    pooled: dict[str, PooledMetric]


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
            return OnScale(estimate=value, variance=((high - low) / (2 * norm.ppf(0.975))) ** 2)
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


def across_sites(results: Sequence[SiteResult], left_out: bool, untested: Mapping[str, str]) -> Sites:
    by_name = sorted(results, key=lambda site: site.name)
    pooled = {metric: found for metric in POOLED if (found := _pooled(by_name, metric))}
    return Sites(left_out=left_out, results=sorted(by_name, key=badness), untested=dict(untested), pooled=pooled)


def one_policy_at_each(cases: Triaged, site: Words, policy: Policy, ceiling: float) -> Sites | None:
    """None for a cohort without several sites."""
    if len(names := sorted(set(site) - {""})) < 2:
        return None
    return across_sites([site_result(name, cases[site == name], policy, ceiling) for name in names], False, {})
