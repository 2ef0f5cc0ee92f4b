"""Join a cohort's image cases into one case for each exam or patient."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from demur.data.case import Part, View
from demur.data.checked import plan_of
from demur.data.cohort import Cohort
from demur.data.labels import class_key
from demur.errors import InputError

Per = Literal["image", "exam", "patient"]

_BLIND_COLUMN = re.compile(r"labelled[ _-]*blind", re.IGNORECASE)
_NO = ("no", "n", "false", "0")


def exam_rows(cohort: Cohort, per: Per) -> list[list[int]]:
    """The rows of each exam or patient, in order of first appearance. The cohort must have been read with `per`."""
    if per == "image":
        return [[row] for row in range(len(cohort))]
    rows = defaultdict(list)
    for row, key in enumerate(cohort.keys):
        rows[key.exam].append(row)
    if "" in rows:
        raise AssertionError(f"{cohort.name} was not read for each {per}.")
    return list(rows.values())


def agreed(values: Iterable[str], column: str, whose: str) -> str:
    """The one value that an exam's filled cells hold, or empty text. Two are an error."""
    found = sorted(set(values) - {""})
    if len({value.casefold() for value in found}) > 1:
        raise InputError(f"The images of {whose} disagree on the {column}: {' and '.join(found)}. Give them one.")
    return found[0] if found else ""


def _worst_label(labels: Iterable[str], positive: Collection[str], known: Collection[str]) -> str:
    """A positive class, else one that is not `known`, so that a misspelt cancer is not hidden, else a negative one."""
    named = set(labels) - {""}
    return min(named, key=lambda own: (class_key(own) not in positive, class_key(own) in known, own), default="")


def lacks_a_lesions_label(labels: Sequence[str], boxed: Sequence[bool]) -> bool:
    """Whether labels are given image by image, and a box has none. One label on an unboxed row is the exam's."""
    of_boxes = [label for label, has_box in zip(labels, boxed, strict=True) if has_box]
    return not all(of_boxes) and (any(of_boxes) or sum(map(bool, labels)) > 1)


def _other_columns(rows: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The first filled cell of each column. An exam is unblinded if any of its rows is."""
    cells: dict[str, str] = {}
    for row in rows:
        for name, cell in row.items():
            if not cells.get(name) or (_BLIND_COLUMN.fullmatch(name) and cell.strip().casefold() in _NO):
                cells[name] = cell
    return cells


def _place(views: Sequence[View]) -> tuple[str, str, str]:
    return min((view.path.as_posix(), str(view.frame), str(view.box)) for view in views)


def joined(cohort: Cohort, per: Per, positive: Collection[str] = (), known: Collection[str] = ()) -> Cohort:
    """One case for each of `exam_rows`. Its views are those of its image cases, in the order of their files.

    It is positive if any image's class is among `positive`, which by default is 1 or malignant. `known` are a
    model's classes.
    """
    if per == "image" or any(views[0].part for views in cohort.views):
        return cohort
    positive_keys, known_keys = set(map(class_key, positive)) or {"1"}, set(map(class_key, known))
    images, has_box = cohort.cases.to_dict("records"), cohort.has_box
    others = [dict(zip(cohort.extra, cells, strict=True)) for cells in cohort.extra.to_numpy()]
    if any(plans := [plan_of(image["id"], cells) for image, cells in zip(images, others, strict=True)]):
        # The images' ids are about to be hidden, and they may be all that shows that a plan chose them.
        others = [cells | {"plan": plan} for cells, plan in zip(others, plans, strict=True)]
    exams = [sorted(rows, key=lambda row: _place(cohort.views[row])) for rows in exam_rows(cohort, per)]
    cases, extra, views, keys = [], [], [], []
    for rows in exams:
        key, own, cells = cohort.keys[rows[0]], [images[row] for row in rows], _other_columns([others[n] for n in rows])
        labels = [image["label"] for image in own]
        label = _worst_label(labels, positive_keys, known_keys)
        # A plan's list asks for one label for the whole exam.
        may_be_partial = class_key(label) not in positive_keys and not plan_of(key.exam, cells)
        if may_be_partial and lacks_a_lesions_label(labels, has_box[rows].tolist()):
            label = ""
        place = {name: agreed((image[name] for image in own), name, f"{per} {key.exam}") for name in ("split", "site")}
        cases.append(own[0] | {"id": key.exam, "label": label} | place)
        extra.append(cells)
        parts = {row: Part(per, images[row]["id"], images[row]["image"], images[row]["label"]) for row in rows}
        views.append(tuple(replace(view, part=parts[row]) for row in rows for view in cohort.views[row]))
        origins = {origin for row in rows for origin in cohort.keys[row].origins}
        keys.append(key._replace(lesion="", origins=tuple(sorted(origins))))
    return replace(
        cohort.take(np.array([rows[0] for rows in exams], dtype=int)),
        cases=pd.DataFrame(cases, columns=cohort.cases.columns, dtype=object),
        extra=pd.DataFrame(
            extra, index=range(len(exams)), columns=list(others[0] if others else cohort.extra), dtype=object
        ),
        views=views,
        keys=keys,
    )
