"""Set a three-tier policy from scored cases, apply it, and forecast what more labels would open."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import scipy

from demur.data.policy import CHOSEN_BY_SCORE, Evidence, PaperRule, Policy, PolicyKind, PolicySettings, SiteMap, Tier
from demur.stats.arrays import Bools, Floats, Ints, WithLabels, Words
from demur.stats.calibration import apply_site_map, even_odds, fit_site_map
from demur.stats.certify import WrongClass, choose_tiers
from demur.stats.metrics import Curve

_ROUNDING = 1e-9

CAUGHT_BY = ("unfamiliar", "no_lesion_found")
"""The model's own gates, which stop as many cases in use. A missing box or a bad file may be mended by then."""
FORECAST_SIZES = (50, 75, 100, 150, 200, 300, 400, 500, 750, 1000, 1500, 2000, 3000, 5000, 10000)
_REPEATS = 40


def too_small(size_mm: Floats, limit: float | None) -> Bools:
    """Which sizes are under the limit, to the tenth of a millimetre that tables show. An unknown size is not."""
    return np.asarray(size_mm.round(1) < (limit or 0))


def size_notice(size_mm: Floats, limit: float | None) -> Iterator[str]:
    """A sentence on the cases that the limit can't be applied to, if there are any."""
    if limit and (unknown := np.isnan(size_mm).sum()):
        yield (
            f"{unknown} of {len(size_mm)} cases have no lesion of known size, so the limit of {limit:g} mm does not "
            "keep them from being ruled in."
        )


@dataclass(frozen=True)
class WithSizes(WithLabels):
    """Cases with the size of the lesion that decides each. It is NaN where unknown, as it is by default."""

    size_mm: Floats = field(default_factory=lambda: np.zeros(0), kw_only=True)
    nothing_found: Bools = field(default_factory=lambda: np.zeros(0, dtype=bool), kw_only=True)
    """An exam with no lesion. Its probability is only the lowest rank, so it says nothing of the calibration."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.size_mm):
            object.__setattr__(self, "size_mm", np.full(len(self.label), np.nan))
        if not len(self.nothing_found):
            object.__setattr__(self, "nothing_found", np.zeros(len(self.label), dtype=bool))


@dataclass(frozen=True)
class Scored(WithSizes):
    """Cases as a policy sees them. An unknown label counts as the worst outcome for each tier."""

    probability: Floats
    mutual_information: Floats
    stopped: Bools
    """Sent to review by a gate, whatever the thresholds."""
    independent: Bools
    """The one case of each patient that counts toward a bound."""
    patient: Ints = field(default_factory=lambda: np.zeros(0, dtype=int), kw_only=True)
    """-1 for a case that counts toward no sensitivity or specificity. By default only `units` do."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not len(self.patient):
            own = np.where(self.independent & ~self.stopped, np.arange(len(self.label)), -1)
            object.__setattr__(self, "patient", own)

    def wrong_class(self, rule_out: bool, min_size_mm: float | None = None) -> WrongClass:
        """Each patient's first case of that class, which is a random one. An unlabelled one before it may be that."""
        is_wrong = (self.label == rule_out) & ~self.unknown
        rows = np.flatnonzero((is_wrong | self.unknown) & (self.patient >= 0))
        patient = np.unique(self.patient[rows], return_inverse=True)[1]
        first, nearest = np.full(len(rows), len(self)), np.full(len(rows), np.inf)
        np.minimum.at(first, patient[is_wrong[rows]], rows[is_wrong[rows]])
        may_be_taken = (rows <= first[patient]) & ~(self.stopped | too_small(self.size_mm, min_size_mm))[rows]
        side = 1 if rule_out else -1
        np.minimum.at(nearest, patient[may_be_taken], side * self.probability[rows[may_be_taken]])
        return WrongClass(int(np.sum(first < len(self))), side * nearest[np.isfinite(nearest)])

    @classmethod
    def of_patients(cls, label: Bools, probability: Floats) -> "Scored":
        """One case for each patient, with none stopped by a gate."""
        every = np.full(len(label), True)
        return cls(label, probability, np.zeros(len(label)), ~every, every)

    @property
    def units(self) -> "Scored":
        """The cases that a bound counts."""
        return self[self.independent & ~self.stopped]


def counted_patients(patient: Ints, attributed: Bools, stopped_by: Words) -> Ints:
    """For `Scored.patient`."""
    return np.where(attributed & np.isin(stopped_by, ("", *CAUGHT_BY)), patient, -1)


def retention_limit(mutual_information: Floats, retention: float) -> float:
    """The limit under which, with `<=`, the share `retention` of these cases passes."""
    if not len(mutual_information):
        return 0.0
    return float(np.sort(mutual_information)[math.ceil(retention * len(mutual_information) - _ROUNDING) - 1])


def paper_tiers(label: Bools, probability: Floats, rule: PaperRule) -> tuple[Tier, Tier]:
    """The thyroid paper's rule-out and rule-in (section 3.9): the widest that meet their targets, with no bound.

    Give the cases that passed the gate on mutual information. Candidates are their scores.
    """
    low = high = None
    if len(label):
        curve = Curve.of(label, probability)
        negatives_below = curve.false[-1] - curve.false
        below = negatives_below + curve.true[-1] - curve.true
        out = (curve.threshold <= 0.5) & (below > 0) & (negatives_below >= rule.npv * below - _ROUNDING)
        into = (curve.threshold >= 0.5) & (curve.true >= rule.ppv * (curve.true + curve.false) - _ROUNDING)
        low = float(curve.threshold[out].max()) if out.any() else None
        high = float(curve.threshold[into].min()) if into.any() else None
        under_half = label[probability < 0.5]
        if len(under_half) and np.sum(~under_half) >= rule.npv * len(under_half) - _ROUNDING:
            low = 0.5
    return (
        Tier(threshold=low, metric="npv", target=rule.npv, closed_because="errors" if low is None else None),
        Tier(threshold=high, metric="ppv", target=rule.ppv, closed_because="errors" if high is None else None),
    )


class Assignment(NamedTuple):
    """Each case's tier, and the reason for each `review` (empty otherwise)."""

    tier: Words
    reason: Words


def with_counts(tier: Tier, cases: Scored, rule_out: bool) -> Tier:
    """The tier, with how many of `cases` it takes and how many of those are wrong or unknown."""
    if tier.threshold is None:
        return tier
    inside = (cases.probability < tier.threshold) == rule_out
    errors = int(np.sum(inside & ((cases.label == rule_out) | cases.unknown)))
    return tier.model_copy(update={"in_tier": int(inside.sum()), "errors": errors})


def fit_policy(
    cases: Scored,
    settings: PolicySettings,
    evidence: Evidence,
    even_odds: float = 0.5,
    *,
    site_map: SiteMap | None = None,
) -> Policy:
    """Choose both thresholds. `evidence` says how independent of the model these cases are.

    `even_odds` is the score at which the calibrated probability is one half. Give `site_map` if the
    thresholds will be put through it, so that none falls between scores that it rounds together.
    """
    limit, least = None, settings.rule_in.min_size_mm or None
    if settings.kind == "paper":
        limit = retention_limit(cases.mutual_information[~cases.stopped], settings.paper.retention)
        basis = cases[~cases.stopped & (cases.mutual_information <= limit)]
        out, _ = paper_tiers(basis.label | basis.unknown, basis.probability, settings.paper)
        large = basis[~too_small(basis.size_mm, least)]
        _, into = paper_tiers(large.label & ~large.unknown, large.probability, settings.paper)
    else:
        basis, goals = cases.units, (settings.rule_out, settings.rule_in)
        small = too_small(basis.size_mm, least)
        of_classes, repeated = (cases.wrong_class(True), cases.wrong_class(False, least)), settings.looks == "many"
        out, into = choose_tiers(
            basis.label,
            basis.probability,
            *goals,
            settings.kind,
            even_odds,
            site_map,
            basis.unknown,
            small,
            of_classes,
            repeated,
        )
    named: dict[PolicyKind, Evidence] = {"certified": evidence, "expected": "expected"}
    return Policy(
        kind=settings.kind,
        looks=settings.looks,
        evidence=named.get(settings.kind, "empirical"),
        bound_evidence=evidence if settings.kind == "expected" else None,
        unit="case" if settings.kind == "paper" else "one seeded case per patient",
        units=len(basis),
        positives=int(basis.labelled.label.sum()),
        unknown=int(basis.unknown.sum()),
        max_mutual_information=limit,
        min_size_mm=least,
        rule_out=with_counts(out, basis, rule_out=True),
        rule_in=with_counts(into, basis[~too_small(basis.size_mm, least)], rule_out=False),
    )


class PpvCondition(NamedTuple):
    """A rule-in tier's observed specificity, and the lowest prevalence at which it would reach its PPV target."""

    specificity: float
    prevalence: float


def ppv_condition(policy: Policy) -> PpvCondition | None:
    """From the policy's counts. None unless rule-in is open, has a PPV target, and was set on a fair sample.

    The prevalence allows for one more false positive than was seen: a tier with no error does not suit every
    prevalence. Unknown labels count against both figures.
    """
    tier = policy.rule_in
    caught, negatives = tier.in_tier - tier.errors, max(policy.negatives, tier.errors)
    if tier.metric != "ppv" or policy.unit == CHOSEN_BY_SCORE or not (tier.is_open and caught and negatives):
        return None
    sensitivity, false_rate = caught / (policy.positives + policy.unknown), (tier.errors + 1) / (negatives + 1)
    odds = tier.target / (1 - tier.target) * false_rate / sensitivity
    return PpvCondition(1 - tier.errors / negatives, odds / (1 + odds))


def assign(
    policy: Policy, probability: Floats, mutual_information: Floats, stopped_by: Words, size_mm: Floats | None = None
) -> Assignment:
    """`stopped_by` names the gate that stops each case, and is empty for those that pass."""
    low, high, limit = policy.rule_out.threshold, policy.rule_in.threshold, policy.max_mutual_information
    tier = np.full(len(probability), "review", dtype=object)
    reason = np.full(len(probability), "gray_zone", dtype=object)
    reason[np.where(probability < 0.5, low is None, high is None)] = "tier_closed"
    if low is not None:
        tier[probability < low] = "rule_out"
    if high is not None:
        tier[probability >= high] = "rule_in"
    reason[tier != "review"] = ""
    if size_mm is not None:
        small = (tier == "rule_in") & too_small(size_mm, policy.min_size_mm)
        tier[small], reason[small] = "review", "too_small"
    if limit is not None:
        disputed = mutual_information > limit
        tier[disputed], reason[disputed] = "review", "disagreement"
    stopped = stopped_by != ""
    tier[stopped], reason[stopped] = "review", stopped_by[stopped]
    return Assignment(tier, reason)


def tiers_of(policy: Policy, cases: Scored) -> Words:
    stopped_by = np.where(cases.stopped, "a gate", "")
    return assign(policy, cases.probability, cases.mutual_information, stopped_by, cases.size_mm).tier


@dataclass(frozen=True)
class SiteFit:
    """`policy`'s thresholds are on the scale of the probability as it was given."""

    site_map: SiteMap | None
    policy: Policy

    def mapped(self, threshold: float) -> float:
        return float(apply_site_map(self.site_map, np.array([threshold]))[0])

    @property
    def mapped_policy(self) -> Policy:
        """The same tiers, for probabilities that have been through the map.

        They are the same only if the policy was fitted for this map, as `fit_site` does.
        """
        moved = {
            str(name): tier.model_copy(update={"threshold": self.mapped(tier.threshold)})
            for name, tier in self.policy.tiers.items()
            if tier.threshold is not None
        }
        return self.policy.model_copy(update=moved)


def fit_site(cases: Scored, log_odds: Floats, settings: PolicySettings, evidence: Evidence) -> SiteFit:
    """Candidates are fixed on the score as given, so the cases that fit the map can also certify them.

    The map comes from the labelled cases that the policy will act on: junk that a gate stops must not bend it.
    """
    passed = ~cases.stopped & ~cases.unknown & ~cases.nothing_found
    site_map = fit_site_map(cases.label[passed], log_odds[passed])
    return SiteFit(site_map, fit_policy(cases, settings, evidence, even_odds(site_map), site_map=site_map))


def smoothed_risk(label: Bools, probability: Floats) -> Floats:
    """Halfway between the recalibrated probability, which may be too stiff at its ends, and the isotonic
    fit, which is too sure there."""
    _, level, sizes = np.unique(probability, return_inverse=True, return_counts=True)
    steps = scipy.optimize.isotonic_regression(np.bincount(level, label) / sizes, weights=sizes).x
    return np.asarray((probability + steps[level]) / 2)


def forecast(
    probability: Floats, stopped: Bools, settings: PolicySettings, seed: int, size_mm: Floats | None = None
) -> Floats:
    """`(3, FORECAST_SIZES)`: the mean share decided, and how often rule-out and rule-in open, in simulated cohorts.

    Labels are drawn from the locally calibrated `probability`. Reusing the observed ones would be too hopeful:
    a stretch with no error in 30 cases would still have none in 3,000.
    """
    rng = np.random.default_rng(seed)
    outcomes = np.empty((len(FORECAST_SIZES), _REPEATS, 3))
    for row, size in enumerate(FORECAST_SIZES):
        for repeat in range(_REPEATS):
            drawn = rng.integers(len(probability), size=size)
            risk = probability[drawn]
            cases = replace(Scored.of_patients(rng.random(size) < risk, risk), stopped=stopped[drawn])
            if size_mm is not None:
                cases = replace(cases, size_mm=size_mm[drawn])
            policy = fit_policy(cases, settings, "exact")
            decided = np.mean(tiers_of(policy, cases) != "review")
            outcomes[row, repeat] = decided, policy.rule_out.is_open, policy.rule_in.is_open
    return np.asarray(outcomes.mean(axis=1).T)
