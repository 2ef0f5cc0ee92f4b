"""Risk-coverage analysis: does an uncertainty score put the mistakes last?"""

from dataclasses import dataclass

import numpy as np

from demur.stats.arrays import Bools, Floats


@dataclass(frozen=True)
class RiskCoverage:
    """Expected mistakes among the k least uncertain cases, for k = 1..N.

    Tied cases count at their mean error, so row order never matters, and a constant score gives
    the curve of random order.
    """

    mistakes: Floats

    @classmethod
    def of(cls, wrong: Bools, uncertainty: Floats) -> "RiskCoverage":
        _, level, sizes = np.unique(uncertainty, return_inverse=True, return_counts=True)
        return cls(np.repeat(np.bincount(level, wrong) / sizes, sizes).cumsum())

    @property
    def coverage(self) -> Floats:
        return np.arange(1, len(self.mistakes) + 1) / len(self.mistakes)

    @property
    def risk(self) -> Floats:
        return self.mistakes / np.arange(1, len(self.mistakes) + 1)

    @property
    def aurc(self) -> float:
        return float(self.risk.mean())

    @property
    def augrc(self) -> float:
        return float(self.mistakes.mean() / len(self.mistakes))
