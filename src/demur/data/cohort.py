"""A cohort: cases, the views of each, and what is wrong with them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from demur.data.case import View
from demur.data.labels import amount, class_key, class_names
from demur.data.patients import CaseKey, Marks

_MOST_CLASSES_SHOWN = 12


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
    """What an input was taken for, and what became of the files that are no cases."""

    layout: str = ""
    masks: frozenset[Path] = frozenset()
    annotations: frozenset[Path] = frozenset()
    set_aside: Sequence[SetAside] = ()


def _classes_in_words(labels: Sequence[str], positive: Collection[str], known: Collection[str]) -> str:
    """Each class with its count, and whether it is positive, negative, or not among those `known` to a model."""
    counts, names, wanted = Counter(labels), class_names(labels), {class_key(name) for name in positive}
    if not names:
        return "no labels"
    keys = {class_key(name) for name in names}
    wanted = wanted or ({"1"} if keys <= {"0", "1"} else set())
    sides = {
        name: "" if not wanted else " (positive)" if class_key(name) in wanted else " (negative)" for name in names
    }
    if known:
        sides |= {name: " (unknown to the model)" for name in names if class_key(name) not in map(class_key, known)}
    parts = [f"{counts[name]:,} {name!r}{sides[name]}" for name in names[:_MOST_CLASSES_SHOWN]]
    if len(names) > _MOST_CLASSES_SHOWN:
        parts.append(f"{len(names) - _MOST_CLASSES_SHOWN} more classes")
    if counts[""]:
        parts.append(f"{counts['']:,} with no label")
    return ", ".join(parts) if wanted else f"{', '.join(parts)}; no class is named positive"


def counts_in_words(
    labels: Sequence[str],
    keys: Sequence[CaseKey],
    identified: Marks,
    boxes: int | None,
    positive: Collection[str],
    known: Collection[str] = (),
) -> str:
    """The numbers of cases, patients, boxes and classes. An exam or a group without a patient id is no patient."""
    named, unnamed = len({(key.source, key.patient) for key in compress(keys, identified)}), int((~identified).sum())
    who = amount(named, "patient") if named else "no patient ids"
    if named and unnamed:
        who += f" and {amount(unnamed, 'case')} with no patient"
    counts = [amount(len(labels), "case"), who] + ([] if boxes is None else [amount(boxes, "box")])
    return f"{', '.join(counts)}; {_classes_in_words(labels, positive, known)}"


@dataclass(frozen=True, repr=False, eq=False)
class Cohort:
    """Cases that have been read once. Every function that takes a cohort's path takes this too.

    `len(cohort)` is the number of cases. To change the cases, edit the manifest or its DataFrame and read that.

    Attributes:
        name: What reports call it.
        cases: A row for each case, with the text columns `id`, `image`, `patient`, `label`, `split` and `site`.
            Empty text is unknown.
        extra: The manifest's other columns, row for row with `cases`.
        questions: Doubts about its labels or patients. They stop any function that rests on those.
    """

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
    is_named: bool = False
    """Whether the user gave the name, which it then keeps as one of several sites."""
    questions: Sequence[str] = ()
    sources: Sequence[Path] = ()
    """The absolute paths that it was read from."""
    as_read: object = None
    """What `io.reading` needs to use it again without opening its files. A part of a cohort has none."""

    def __len__(self) -> int:
        return len(self.views)

    def __repr__(self) -> str:
        doubts = f"; {amount(len(self.questions), 'open question')}" if self.questions else ""
        return f"<Cohort {self.name}: {self.describe()}{doubts}>"

    def describe(self, positive: Collection[str] = (), known: Collection[str] = ()) -> str:
        """Its numbers of cases, patients and boxes, and of each class."""
        boxes = sum(view.box is not None for views in self.views for view in views)
        return counts_in_words(self.cases.label.tolist(), self.keys, self.identified, boxes, positive, known)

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
            as_read=None,
        )

    def without_boxes(self) -> "Cohort":
        views = [tuple(replace(view, box=None, stated_size=None) for view in own) for own in self.views]
        return replace(self, views=views, as_read=None)

    @property
    def has_box(self) -> Marks:
        """Which cases have a box for each of their views, or for any view of an exam."""
        return np.array([(any if own[0].part else all)(view.box for view in own) for own in self.views], dtype=bool)

    @property
    def sites(self) -> list[str]:
        """Empty unless the cohort was read with its sites."""
        return sorted(set(self.cases.site) - {""})

    @property
    def boxed(self) -> int:
        return int(self.has_box.sum())
