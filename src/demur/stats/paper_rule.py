"""The thyroid paper's thresholds (section 3.9): the widest that look good, with no bound."""

import math

import numpy as np

from demur.data.policy import PaperRule, Tier
from demur.stats.arrays import Bools, Floats
from demur.stats.discrimination import Curve

_ROUNDING = 1e-9


def retention_limit(mutual_information: Floats, retention: float) -> float:
    """The limit under which, with `<=`, the share `retention` of these cases passes."""
    if not len(mutual_information):
        return 0.0
    return float(np.sort(mutual_information)[math.ceil(retention * len(mutual_information) - _ROUNDING) - 1])


def paper_tiers(label: Bools, probability: Floats, rule: PaperRule) -> tuple[Tier, Tier]:
    """Rule-out and rule-in, from the cases that passed the MI gate. Candidates are the observed scores."""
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
