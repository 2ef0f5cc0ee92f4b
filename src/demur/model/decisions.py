"""A model's answers, as arrays. They become columns of text only when they are written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from demur.data.boxes import Box
from demur.stats.arrays import Bools, Floats, PerCase, Words


class FoundLesion(NamedTuple):
    box: Box
    frame: int | None
    confidence: float
    logits: Floats
    unfamiliarity: float


@dataclass(frozen=True)
class Placement:
    """Where a case was looked at, by a model that can find lesions. `lesions` are there if it found several."""

    source: Literal["given", "found", "none"]
    box: Box | None = None
    frame: int | None = None
    confidence: float = np.nan
    lesions: Sequence[FoundLesion] = ()
    searched: bool = False


@dataclass(frozen=True)
class Measured(PerCase):
    """What is known of each case before any calibration or threshold."""

    logits: Floats
    """`(cases, members, classes)`"""
    unfamiliarity: Floats
    status: Words
    """`blank` or `unreadable` where the logits are NaN, and empty elsewhere."""
    no_box: Bools
    """A whole frame, given to a model whose evidence covers only lesions, with no lesion found in it."""
    placement: Words = field(default_factory=lambda: np.empty(0, dtype=object))
    """Each case's `Placement`, or None from a model that has no finder."""

    def __post_init__(self) -> None:
        if len(self.placement) != len(self):
            object.__setattr__(self, "placement", np.full(len(self), None))

    @property
    def searched(self) -> Bools:
        return np.array([bool(own and own.searched) for own in self.placement], dtype=bool)

    def stopped_by(self, cutoff: float | None) -> Words:
        """The first gate that stops each case, or an empty string. `cutoff` is None if that gate is off."""
        gate = np.full(len(self), "", dtype=object)
        gate[self.no_box] = np.where(self.searched[self.no_box], "no_lesion_found", "no_box")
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
    placement: Words
    lesions: Words
    """Where a frame has several: each one's box and own answer, as JSON."""
