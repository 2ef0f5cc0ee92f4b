"""The workspace as a manifest, which `evaluate`, `adapt` and `adapt --plan` read as it is."""

import io
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from demur.apps.workbench.cases import Picture, State
from demur.apps.workbench.images import Images
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.errors import InputError
from demur.io.layouts.manifest import BLIND, CHECKSUM, READER, TIME
from demur.io.tables.cells import number_text, write_csv

_ALWAYS = ["image", "id", "label"]


def _who_labelled(state: State) -> dict[str, str]:
    opinions = state.opinions if state.label else ()
    known = [own.blind for own in state.deciding if opinions and own.blind is not None]
    blind = "yes" if any(known) else "no" if known and not state.blind else ""
    return {
        READER: " and ".join(own.author for own in opinions),
        TIME: max((own.at for own in opinions), default=""),
        BLIND: blind,
    }


def _view_cells(picture: Picture, images: Images) -> dict[str, str]:
    numbers = dict(
        zip(("frame", *Box._fields, "mpp"), (picture.frame, *(picture.box or [None] * 4), picture.mpp), strict=True)
    )
    cells = {name: "" if value is None else number_text(value) for name, value in numbers.items()}
    own = images.last_place(picture.digest) or picture.name
    return {"image": str(own), **cells, CHECKSUM: "" if picture.awaited else picture.digest}


def _rows(states: list[State], images: Images) -> Iterator[dict[str, str]]:
    """Names are made to differ, as rows that share one would be read as one case or one patient."""
    ids, lesions = Counter[str](), Counter[tuple[str, str]]()
    for state in states:
        details = state.details
        ids[details.id] += 1
        name = details.id if ids[details.id] == 1 else f"{details.id} ({ids[details.id]})"
        lesion = details.lesion or (name if len(state.pictures) > 1 else "")
        lesions[details.patient.casefold(), lesion] += 1
        if lesion and (count := lesions[details.patient.casefold(), lesion]) > 1:
            lesion = f"{lesion} ({count})"
        front = {"id": name, "label": state.label, "patient": details.patient, "lesion": lesion, "split": details.split}
        for picture in state.pictures:
            cells = _view_cells(picture, images)
            study = {"study": details.study} if details.study else {}
            yield {"image": cells["image"]} | front | cells | study | details.extra | _who_labelled(state)


class Export(NamedTuple):
    content: bytes
    left_out: list[str]
    """The ids of cases whose annotation is at fault: without its box, such a case would pass for a whole frame."""


def manifest(workspace: Workspace, labelled_only: bool, plan: str) -> Export:
    """In order of arrival. A plan's cases are no fair sample, so they come only by themselves."""
    cases = workspace.cases.where("NOT removed AND plan = ? AND (label != '' OR NOT ?)", plan, labelled_only)
    faulty = {case.number: case.state.details.id for case in cases if any(own.fault for own in case.state.pictures)}
    states = [case.state for case in cases if case.number not in faulty]
    if not states:
        raise InputError("There is no such case to export.")
    table = pd.DataFrame(list(_rows(states, workspace.images)), dtype=object).fillna("")
    own = {name for state in states for name in state.details.extra}
    text = io.StringIO()
    write_csv(table.loc[:, (table != "").any() | table.columns.isin([*_ALWAYS, *own])], text)
    return Export(text.getvalue().encode("utf-8-sig", "backslashreplace"), list(faulty.values()))
