"""A model's answers, as arrays. They become columns of text only when they are written."""

from dataclasses import dataclass

import numpy as np

from demur.stats.arrays import Bools, Floats, PerCase, Words


@dataclass(frozen=True)
class Measured(PerCase):
    """What is known of each case before any calibration or threshold."""

    logits: Floats
    """`(cases, members, classes)`"""
    unfamiliarity: Floats
    status: Words
    """`blank` or `unreadable` where the logits are NaN, and empty elsewhere."""
    no_box: Bools
    """A whole frame, given to a model whose evidence covers only lesions."""

    def stopped_by(self, cutoff: float | None) -> Words:
        """The first gate that stops each case, or an empty string. `cutoff` is None if that gate is off."""
        gate = np.full(len(self), "", dtype=object)
        gate[self.no_box] = "no_box"
        if cutoff is not None:
            gate[self.unfamiliarity > cutoff] = "unfamiliar"
        gate[~np.isfinite(self.logits.sum(axis=(1, 2)) + self.unfamiliarity)] = "unreadable"
        return np.where(self.status == "", gate, self.status)


@dataclass(frozen=True)
class Decisions(PerCase):
    """The members' figures are from before any site map. Unscored cases carry NaN."""

    probability: Floats
    by_class: Floats
    predicted_class: Words
    members: Floats
    mutual_information: Floats
    variance: Floats
    entropy: Floats
    unfamiliarity: Floats
    stopped_by: Words
    tier: Words
    reason: Words
