"""A cohort: cases, the views of each, and what is wrong with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from demur.data.case import View
from demur.data.patients import CaseKey, Marks


@dataclass(frozen=True, order=True)
class Problem:
    """Something wrong with one case. `docs/audit.md` lists the kinds."""

    id: str
    problem: str
    detail: str


class SetAside(NamedTuple):
    """A file, or a row or object within one, that is no case. Those with one `reason` are counted together."""

    what: Path | str
    reason: str
    """A short noun phrase that names no file, such as "a row of totals"."""


@dataclass(frozen=True)
class Account:
    layout: str = ""
    masks: frozenset[Path] = frozenset()
    annotations: frozenset[Path] = frozenset()
    set_aside: Sequence[SetAside] = ()


@dataclass(frozen=True)
class Cohort:
    """`cases` has the text columns id, image, label, patient, split and site; empty text is unknown."""

    name: str
    cases: pd.DataFrame
    extra: pd.DataFrame
    views: list[tuple[View, ...]]
    keys: list[CaseKey]
    unnamed: Marks
    """Cases with no patient, from a table that names other cases' patients."""
    identified: Marks
    """Cases with a patient id. A group of look-alikes is none."""
    in_another_split: Marks
    """Cases whose patient is also in a split that was not kept."""
    files: frozenset[Path]
    """Every file and folder that was read, which no output may replace."""
    account: Account
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """What the user said of the cohort or of its sites, by name."""

    def __len__(self) -> int:
        return len(self.views)

    def take(self, rows: Any) -> "Cohort":
        kept = np.arange(len(self))[rows]
        cases, extra = (table.iloc[kept].reset_index(drop=True) for table in (self.cases, self.extra))
        views, keys = [self.views[row] for row in kept], [self.keys[row] for row in kept]
        return replace(
            self,
            cases=cases,
            extra=extra,
            views=views,
            keys=keys,
            unnamed=self.unnamed[kept],
            identified=self.identified[kept],
            in_another_split=self.in_another_split[kept],
        )

    def without_boxes(self) -> "Cohort":
        return replace(
            self, views=[tuple(replace(view, box=None, stated_size=None) for view in own) for own in self.views]
        )

    @property
    def has_box(self) -> Marks:
        """Which cases have a box for each of their views."""
        return np.array([all(view.box for view in views) for views in self.views], dtype=bool)

    @property
    def sites(self) -> list[str]:
        """Empty unless the cohort was read with its sites."""
        return sorted(set(self.cases.site) - {""})

    @property
    def boxed(self) -> int:
        return int(self.has_box.sum())
