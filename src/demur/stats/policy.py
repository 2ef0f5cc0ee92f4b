"""Set a three-tier policy from scored cases, and apply one."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from demur.data.policy import Evidence, Policy, PolicyKind, PolicySettings, SiteMap, Tier
from demur.stats.arrays import Bools, Floats, Words
from demur.stats.certify import choose_tiers
from demur.stats.paper_rule import paper_tiers, retention_limit


@dataclass(frozen=True)
class Scored:
    """Labelled cases as a policy sees them, one value per case in each array."""

    label: Bools
    probability: Floats
    mutual_information: Floats
    stopped: Bools
    """Sent to review by a gate, whatever the thresholds."""
    independent: Bools
    """The one case of each patient that counts toward a bound."""

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Any) -> "Scored":
        return Scored(*(getattr(self, field.name)[rows] for field in fields(self)))


class Assignment(NamedTuple):
    """Each case's tier, and the reason for each `review` (empty otherwise)."""

    tier: Words
    reason: Words


def _counted(tier: Tier, cases: Scored, rule_out: bool) -> Tier:
    if tier.threshold is None:
        return tier
    inside = (cases.probability < tier.threshold) == rule_out
    errors = int(np.sum(cases.label[inside] == rule_out))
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
    limit = None
    if settings.kind == "paper":
        limit = retention_limit(cases.mutual_information[~cases.stopped], settings.paper.retention)
        basis = cases[~cases.stopped & (cases.mutual_information <= limit)]
        out, into = paper_tiers(basis.label, basis.probability, settings.paper)
    else:
        basis = cases[cases.independent & ~cases.stopped]
        out, into = choose_tiers(
            basis.label, basis.probability, settings.rule_out, settings.rule_in, settings.kind, even_odds, site_map
        )
    named: dict[PolicyKind, Evidence] = {"certified": evidence, "expected": "expected"}
    return Policy(
        kind=settings.kind,
        evidence=named.get(settings.kind, "empirical"),
        bound_evidence=evidence if settings.kind == "expected" else None,
        unit="case" if settings.kind == "paper" else "one seeded case per patient",
        units=len(basis),
        positives=int(basis.label.sum()),
        max_mutual_information=limit,
        rule_out=_counted(out, basis, rule_out=True),
        rule_in=_counted(into, basis, rule_out=False),
    )


def assign(policy: Policy, probability: Floats, mutual_information: Floats, stopped_by: Words) -> Assignment:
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
    if limit is not None:
        disputed = mutual_information > limit
        tier[disputed], reason[disputed] = "review", "disagreement"
    stopped = stopped_by != ""
    tier[stopped], reason[stopped] = "review", stopped_by[stopped]
    return Assignment(tier, reason)


def tiers_of(policy: Policy, cases: Scored) -> Words:
    stopped_by = np.where(cases.stopped, "a gate", "")
    return assign(policy, cases.probability, cases.mutual_information, stopped_by).tier
