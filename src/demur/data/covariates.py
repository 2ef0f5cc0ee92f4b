"""Clinical variables, such as age and sex, that a model takes beside the image."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from demur.data.base import Strict

Values = tuple[str, ...]
"""A case's variables, in the model's order and in small letters. Empty text is missing."""

_NUMBER = re.compile(r"(?![1-9]\d{0,2},\d{3}$)[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?")
_CLIPPED = 0.01


def number_in(cell: str) -> float | None:
    """None for anything else, and for 1,250, which may mean 1.25 or 1250."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


class Variable(Strict):
    """A number, or one of some `levels`. A missing value counts as the average."""

    name: str
    levels: dict[str, float]
    """Each one's share. Empty for a number."""
    limits: tuple[float, float] = (0, 0)
    """A number is clipped to these."""
    plausible: tuple[float, float] = (0, 0)
    mean: float = 0
    spread: float = 1
    has_gaps: bool
    """Whether some of the cases that it was fitted on lacked it."""

    @classmethod
    def of(cls, name: str, cells: Sequence[str]) -> Self:
        filled, has_gaps = list(filter(None, cells)), not all(cells)
        numbers = np.array(list(map(number_in, filled)), dtype=float)
        if not filled or np.isnan(numbers).any():
            shares = {level: count / len(filled) for level, count in sorted(Counter(filled).items())}
            return cls(name=name, levels=shares, has_gaps=has_gaps)
        (low, high), reach = np.quantile(numbers, [_CLIPPED, 1 - _CLIPPED]), np.ptp(numbers) / 2
        clipped, plausible = numbers.clip(low, high), (numbers.min() - reach, numbers.max() + reach)
        scale = {"mean": clipped.mean(), "spread": clipped.std() or 1}
        return cls(name=name, levels={}, limits=(low, high), plausible=plausible, has_gaps=has_gaps, **scale)

    def understands(self, cell: str) -> bool:
        return cell in self.levels if self.levels else number_in(cell) is not None

    def design(self, cell: str) -> list[float]:
        if not self.understands(cell):
            return [0.0] * max(len(self.levels), 1)
        if self.levels:
            return [(cell == level) - share for level, share in self.levels.items()]
        return [float(np.clip(number_in(cell) or 0, *self.limits) - self.mean) / self.spread]

    def objection(self, cell: str) -> str:
        """Why a case with this value gets no tier, if it gets none."""
        if not cell:
            return "" if self.has_gaps else "no_certificate"
        if not self.understands(cell):
            return "unfamiliar"
        return "" if self.levels or self.plausible[0] <= (number_in(cell) or 0) <= self.plausible[1] else "unfamiliar"


class Covariates(Strict):
    """What the variables add to each class's logit."""

    variables: list[Variable]
    weights: list[list[float]]
    """`(columns of the design, classes)`"""

    def design(self, values: Values | None) -> NDArray[np.float64]:
        cells = zip(self.variables, values or [""] * len(self.variables), strict=True)
        return np.concatenate([variable.design(cell) for variable, cell in cells])

    def offset(self, values: Values | None) -> NDArray[np.float64]:
        return np.asarray(self.design(values) @ np.array(self.weights))

    def objection(self, values: Values | None) -> str:
        """`values` is None for a case that came by a route which carries none."""
        return "no_certificate" if values is None else max(map(Variable.objection, self.variables, values))
