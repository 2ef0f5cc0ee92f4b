"""What a policy did with labelled cases, and whether its targets held."""

from collections import Counter

import numpy as np

from demur.findings.cases import Finding, Triaged, proportion
from demur.findings.performance import performance
from demur.schema.policy import Policy, Tier
from demur.stats.arrays import Bools
from demur.stats.binomial import lower_bound
from demur.stats.policy import TIERS, Words

_USUAL_CONFIDENCE = 0.95


def rates(label: Bools, tier: Words, interval: bool = False) -> dict[str, Finding]:
    """Cases sent to review count as caught, so sensitivity is the paper's malignancy capture."""
    out, into = tier == "rule_out", tier == "rule_in"
    shares = {
        "decided": (out | into, None),
        **{name: (tier == name, None) for name in TIERS},
        "sensitivity": (~out, label),
        "npv": (~label, out),
        "ppv": (label, into),
        "specificity": (~into, ~label),
        "prevalence": (label, None),
    }
    chosen = {name: hit if among is None else hit[among] for name, (hit, among) in shares.items()}
    return {name: proportion(hits.sum(), len(hits), interval) for name, hits in chosen.items()}


def triage_outcomes(cases: Triaged, seed: int) -> Finding:
    units = cases.units(seed)
    table = {}
    for name in TIERS:
        inside, units_inside = cases.label[cases.tier == name], units.label[units.tier == name]
        table[name] = {
            "cases": len(inside),
            "positives": int(inside.sum()),
            "negatives": int(np.sum(~inside)),
            "risk": proportion(units_inside.sum(), len(units_inside)),
        }
    return {
        "tiers": table,
        "reasons": dict(Counter(cases.reason[cases.tier == "review"])),
        "by_case": rates(cases.label, cases.tier),
        "by_patient": rates(units.label, units.tier, interval=True),
    }


def _verdict(tier: Tier, observed: Finding) -> Finding:
    """One-sided exact bounds, at the tier's own confidence."""
    confidence, right, total = tier.confidence or _USUAL_CONFIDENCE, observed["count"], observed["of"]
    low, high = lower_bound(right, total, confidence), 1 - lower_bound(total - right, total, confidence)
    verdict = "holds" if low >= tier.target else "fails" if high < tier.target else "too_few"
    return {
        "verdict": verdict if tier.is_open else "closed",
        "metric": tier.metric,
        "target": tier.target,
        "confidence": confidence,
        "observed": observed,
    }


def verdicts(policy: Policy, outcomes: Finding) -> Finding:
    return {name: _verdict(tier, outcomes["by_patient"][tier.metric]) for name, tier in policy.tiers.items()}


def frozen_findings(cases: Triaged, policy: Policy, seed: int) -> Finding:
    """Everything about a frozen model on labelled cases that played no part in it."""
    outcomes = triage_outcomes(cases, seed)
    return performance(cases, seed) | {"triage": outcomes, "verdicts": verdicts(policy, outcomes)}
