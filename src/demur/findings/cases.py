"""Labelled predictions as the analyses read them, and findings as plain data."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel

from demur.stats.arrays import Bools, Floats, Ints, divide, one_per_patient
from demur.stats.binomial import exact_interval
from demur.stats.policy import Scored, Words

Finding = dict[str, Any]


@dataclass(frozen=True)
class Triaged:
    """One value per case in each array. Blank and unreadable cases have a tier, and NaN for their scores."""

    label: Bools
    patient: Ints
    probability: Floats
    mutual_information: Floats
    variance: Floats
    tier: Words
    reason: Words

    @classmethod
    def of(cls, table: pd.DataFrame, patient: Ints) -> "Triaged":
        scores = (table[name].to_numpy(dtype=float) for name in ("probability", "mutual_information", "variance"))
        words = (table[name].to_numpy(dtype=object) for name in ("tier", "reason"))
        columns: list[Any] = [table.label.to_numpy(dtype=bool), patient, *scores, *words]
        return cls(*columns)

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, rows: Any) -> "Triaged":
        return Triaged(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def scored(self) -> "Triaged":
        has_score = np.isfinite(self.probability)
        return self if has_score.all() else self[has_score]

    @property
    def wrong(self) -> Bools:
        """At a threshold of one half."""
        return np.asarray((self.probability >= 0.5) != self.label)

    def units(self, seed: int) -> "Triaged":
        return self[one_per_patient(self.patient, seed)]

    def for_policy(self) -> Scored:
        stopped = (self.reason == "unfamiliar") | ~np.isfinite(self.probability)
        return Scored(self.label, self.probability, self.mutual_information, stopped, self.patient)


def proportion(count: Any, total: Any, interval: bool = True) -> Finding:
    """`count` of `total`. The exact interval is only for counts of independent patients."""
    count, total = int(count), int(total)
    low, high = exact_interval(count, total) if interval and total else (np.nan, np.nan)
    return {"value": float(divide(count, total)), "low": low, "high": high, "count": count, "of": total}


def plain(value: Any) -> Any:
    """Only what JSON can hold, with null for every undefined number."""
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, dict):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value
