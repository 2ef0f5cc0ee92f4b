"""Names for the arrays that the statistics pass around, and the logit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Words = NDArray[np.object_]

_EPSILON = 1e-15


@dataclass(frozen=True)
class PerCase:
    """A record of arrays that each have one entry for each case."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{own.name: getattr(self, own.name)[rows] for own in fields(self)})

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(**{own.name: np.concatenate([getattr(part, own.name) for part in parts]) for own in fields(cls)})


@dataclass(frozen=True)
class WithLabels(PerCase):
    """Cases with a binary label, which means nothing where it is `unknown`. By default every label is known."""

    label: Bools
    unknown: Bools = field(default_factory=lambda: np.zeros(0, dtype=bool), kw_only=True)
    """The label is missing, or was given by someone who had seen the model's answer."""

    def __post_init__(self) -> None:
        if not len(self.unknown):
            object.__setattr__(self, "unknown", np.zeros(len(self.label), dtype=bool))

    @property
    def labelled(self) -> Self:
        """The cases whose label is known."""
        return self[~self.unknown] if self.unknown.any() else self


def logit(probability: Floats) -> Floats:
    """Log odds. Probabilities of exactly 0 and 1 give about -34.5 and 34.5, not infinity."""
    clipped = np.clip(np.asarray(probability, dtype=float), _EPSILON, 1 - _EPSILON)
    odds: Floats = np.log(clipped) - np.log1p(-clipped)
    return odds


def divide(top: Any, bottom: Any) -> Floats:
    """`top / bottom`, and NaN where `bottom` is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.asarray(bottom) != 0, np.divide(top, bottom), np.nan)
