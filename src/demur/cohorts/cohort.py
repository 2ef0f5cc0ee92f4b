"""A cohort: cases, the views of each, and what is wrong with them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from demur.cohorts.rows import Row
from demur.images.views import View
from demur.progress import Notices


class Problem(NamedTuple):
    """Something wrong with one case. `docs/audit.md` lists the kinds."""

    id: str
    problem: str
    detail: str


@dataclass(frozen=True)
class Cohort:
    """`cases` has the text columns id, image, label, patient and split; empty text is unknown."""

    sources: tuple[Path, ...]
    cases: pd.DataFrame
    extra: pd.DataFrame
    views: list[tuple[View, ...]]

    def __len__(self) -> int:
        return len(self.views)

    def take(self, rows: Any) -> "Cohort":
        kept = np.arange(len(self))[rows]
        cases, extra = (table.iloc[kept].reset_index(drop=True) for table in (self.cases, self.extra))
        return Cohort(self.sources, cases, extra, [self.views[row] for row in kept])

    @property
    def name(self) -> str:
        """Files get their folder too, since so many manifests are called cohort.csv."""
        names = ["/".join(source.resolve().parts[-1 - source.is_file() :]) for source in self.sources[:3]]
        return ", ".join(names) + ", ..." * (len(self.sources) > 3)

    @property
    def boxed(self) -> int:
        """How many cases have a box for each of their views."""
        return sum(all(view.box for view in views) for views in self.views)

    @property
    def files(self) -> set[Path]:
        return {view.path for views in self.views for view in views} | set(self.sources)


def _join_views(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share a lesion within a patient are one case.

    Rows without a patient join only if their lesion name is not one that several patients use.
    """
    owners = defaultdict(set)
    for row in rows:
        if row.lesion and row.patient:
            owners[row.lesion].add(row.patient)
    cases: dict[object, list[Row]] = defaultdict(list)
    for number, row in enumerate(rows):
        joins = row.lesion and (row.patient or len(owners[row.lesion]) < 2)
        cases[(row.patient, row.lesion) if joins else number].append(row)
    return list(cases.values())


def _unique_ids(firsts: Sequence[Row], notices: Notices) -> list[str]:
    """The id, else the lesion, else the image's stem. Shared names grow a patient or a path, then `#2`."""
    short = [row.id or row.lesion or PurePosixPath(row.image).stem or "unnamed" for row in firsts]
    shared = {name for name, count in Counter(short).items() if count > 1}
    if repeated := sorted(shared & {row.id for row in firsts}):
        notices.add(f"Several cases share an id, such as {repeated[0]}; later ones get #2, #3 and so on.")
    pictures = defaultdict(set)
    for name, row in zip(short, firsts, strict=True):
        if name in shared:
            pictures[name].add(row.image)

    def longer(name: str, row: Row) -> str:
        if row.id or name not in shared:
            return name
        if row.lesion:
            return f"{row.patient}/{name}" if row.patient else name
        return row.image.removesuffix(PurePosixPath(row.image).suffix) if len(pictures[name]) > 1 else name

    names = [longer(name, row) for name, row in zip(short, firsts, strict=True)]
    reserved, uses, ids = set(names), Counter[str](), []
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}#{uses[name]}" in reserved:
            uses[name] += 1
        ids.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return ids


def assemble(sources: Sequence[Path], rows: Sequence[Row], notices: Notices) -> Cohort:
    """Join rows into cases. A case's image and other columns are those of its first row."""
    groups = _join_views(rows)
    firsts = [group[0] for group in groups]
    records, all_views = [], []
    for name, group in zip(_unique_ids(firsts, notices), groups, strict=True):
        views = [View(row.path, row.frame, row.box, row.stated_size, row.mpp, fault=row.fault) for row in group]
        agreed = []
        for column in ("label", "split"):
            values = sorted({getattr(row, column) for row in group} - {""})
            if len(values) > 1:
                fault = f"The views of lesion {name} disagree on the {column}: {' and '.join(values)}."
                views[0] = replace(views[0], fault=fault)
            agreed.append(values[0] if len(values) == 1 else "")
        records.append((name, group[0].image, group[0].patient, *agreed))
        all_views.append(tuple(views))
    cases = pd.DataFrame(records, columns=["id", "image", "patient", "label", "split"], dtype=object)
    extra = pd.DataFrame([row.extra for row in firsts], index=cases.index, dtype=object).fillna("")
    return Cohort(tuple(sources), cases, extra, all_views)
