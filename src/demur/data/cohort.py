"""A cohort: cases, the views of each, and what is wrong with them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from demur.data.case import View
from demur.data.patients import CaseKey, Marks
from demur.io.account import Account
from demur.io.formats import known_suffix
from demur.io.rows import Row
from demur.progress import Notices


@dataclass(frozen=True, order=True)
class Problem:
    """Something wrong with one case. `docs/audit.md` lists the kinds."""

    id: str
    problem: str
    detail: str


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


def _join_views(rows: Sequence[Row]) -> list[list[Row]]:
    """Rows that share a lesion, within a patient of one source, are one case.

    Rows without a patient join only if no patient has a lesion of that name, which could be theirs.
    """
    owned = {(row.source, row.lesion) for row in rows if row.patient_key}
    cases: dict[object, list[Row]] = defaultdict(list)
    for number, row in enumerate(rows):
        joins = row.lesion and (row.patient_key or (row.source, row.lesion) not in owned)
        cases[CaseKey(row.source, row.patient_key, row.lesion) if joins else number].append(row)
    return list(cases.values())


def _keys(groups: Sequence[Sequence[Row]]) -> list[CaseKey]:
    """Cases that repeat an id, and name no patient, are taken for one patient's."""
    ids = [min((row.id for row in group if row.id), default="") for group in groups]
    uses = Counter((group[0].source, name) for group, name in zip(groups, ids, strict=True))
    keys = []
    for (row, *_), name in zip(groups, ids, strict=True):
        stand_in = f"id {name}" if name and uses[row.source, name] > 1 else ""
        keys.append(CaseKey(row.source, row.patient_key or stand_in, row.lesion))
    return keys


def _without_suffix(image: str) -> str:
    """The last part of a DICOM UID is no suffix."""
    suffix = PurePosixPath(image).suffix
    return image if suffix[1:].isdigit() else image.removesuffix(suffix)


def _unique_ids(firsts: Sequence[Row], notices: Notices) -> list[str]:
    """The id, else the lesion, else the image's stem. Shared names grow a patient or a path, then `#2`."""
    short = [row.id or row.lesion or PurePosixPath(_without_suffix(row.image)).name or "unnamed" for row in firsts]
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
        return _without_suffix(row.image) if len(pictures[name]) > 1 else name

    names = [longer(name, row) for name, row in zip(short, firsts, strict=True)]
    reserved, uses, ids = set(names), Counter[str](), []
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}#{uses[name]}" in reserved:
            uses[name] += 1
        ids.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return ids


def _unnamed(groups: Sequence[Sequence[Row]]) -> Marks:
    """Merged cells leave gaps in the patient column, or in the id column where that is all there is."""
    rows = [row for group in groups for row in group]
    with_patients = {(row.source, row.site) for row in rows if row.patient and not row.hidden_patient}
    with_ids = {(row.source, row.site) for row in rows if row.id}

    def is_gap(group: Sequence[Row]) -> bool:
        source, has_id = (group[0].source, group[0].site), any(row.id for row in group)
        return not group[0].patient_key and (source in with_patients or (source in with_ids and not has_id))

    return np.array(list(map(is_gap, groups)), dtype=bool)


def _view(row: Row) -> View:
    return View(row.path, row.frame, row.box, row.stated_size, row.mpp, fault=row.fault, picture=row.picture)


def _other_columns(group: Sequence[Row]) -> dict[str, str]:
    """Where views differ, the first filled cell in the order of their images, not of their rows."""
    cells: dict[str, str] = {}
    for row in sorted(group, key=lambda row: (row.image, str(row.frame), str(row.box))):
        cells |= {name: cell for name, cell in row.extra.items() if not cells.get(name)}
    return cells


def assemble(
    name: str, rows: Sequence[Row], notices: Notices, account: Account, sources: Iterable[Path] = ()
) -> Cohort:
    """Join rows into cases. A case's image is that of its first row."""
    groups = _join_views(rows)
    firsts = [group[0] for group in groups]
    records, all_views = [], []
    for case, group in zip(_unique_ids(firsts, notices), groups, strict=True):
        views, agreed = [_view(row) for row in group], []
        for column in ("label", "split", "site"):
            values = sorted({getattr(row, column) for row in group} - {""})
            if len(values) > 1:
                fault = f"The views of lesion {case} disagree on the {column}: {' and '.join(values)}."
                views[0] = replace(views[0], fault=fault)
            agreed.append(values[0] if len(values) == 1 else "")
        records.append((case, group[0].image, group[0].patient, *agreed))
        all_views.append(tuple(views))
    cases = pd.DataFrame(records, columns=["id", "image", "patient", "label", "split", "site"], dtype=object)
    extra = pd.DataFrame(list(map(_other_columns, groups)), index=cases.index, dtype=object).fillna("")
    unnamed, elsewhere = _unnamed(groups), np.array([row.in_another_split for row in firsts], dtype=bool)
    identified = np.array([bool(row.hidden_patient or (row.patient and not row.only_grouped)) for row in firsts], bool)
    unused_images = (what for what, _ in account.set_aside if isinstance(what, Path) and known_suffix(what))
    files = {row.path for row in rows} | account.masks | account.annotations | {*unused_images, *sources}
    return Cohort(
        name, cases, extra, all_views, _keys(groups), unnamed, identified, elsewhere, frozenset(files), account
    )
