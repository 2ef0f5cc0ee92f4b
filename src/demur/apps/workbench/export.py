"""The workspace as a manifest for `evaluate` and `adapt`.

Every case gets a row. Those commands can only allow for labels that are missing if they see the cases that lack one.
"""

import io
from collections import Counter
from collections.abc import Iterator

import pandas as pd

from demur.apps.workbench.cases import Picture, State
from demur.apps.workbench.merging import WITHHELD
from demur.apps.workbench.workspace import Images, Workspace
from demur.data.boxes import Box
from demur.errors import InputError
from demur.io.layouts.manifest import BLIND, CHECKSUM, READER, TIME
from demur.io.tables.cells import number_text, write_csv

_ALWAYS = ["image", "id", "label"]


def _why_withheld(state: State) -> str:
    """Why a case's label can't be used, or nothing. Without its box, a faulty case would pass for a whole frame."""
    if state.removed:
        return "removed"
    return "faulty annotation" if any(picture.fault for picture in state.pictures) else ""


def _who_labelled(state: State) -> dict[str, str]:
    if why := _why_withheld(state):
        return {WITHHELD: why}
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
        label = "" if _why_withheld(state) else state.label
        front = {"id": name, "label": label, "patient": details.patient, "lesion": lesion, "split": details.split}
        for picture in state.pictures:
            cells = _view_cells(picture, images)
            study = {"study": details.study} if details.study else {}
            yield {"image": cells["image"]} | front | cells | study | details.extra | _who_labelled(state)


def _states(workspace: Workspace, plan: str) -> Iterator[State]:
    """A plan's cases, or all that arrived outside a plan. One that a plan drew later is among both."""
    for case in workspace.cases.where("plan = ? OR ? = ''", plan, plan):
        if case.state.details.plan == plan:
            yield case.state
        elif before := [own.state for own in workspace.cases.history(case.number) if not own.state.details.plan]:
            yield case.state.model_copy(update={"details": before[-1].details})


def manifest(workspace: Workspace, plan: str) -> tuple[bytes, list[str]]:
    """The CSV file, in order of arrival, and notes on the cases whose label is withheld."""
    if not (states := list(_states(workspace, plan))):
        raise InputError("There is no such case to export.")
    withheld = [f"{state.details.id} ({why})" for state in states if (why := _why_withheld(state))]
    notes = [f"Exported without a label, until put back or boxed again: {', '.join(withheld)}."] if withheld else []
    table = pd.DataFrame(list(_rows(states, workspace.images)), dtype=object).fillna("")
    own = {name for state in states for name in state.details.extra}
    text = io.StringIO()
    write_csv(table.loc[:, (table != "").any() | table.columns.isin([*_ALWAYS, *own])], text)
    return text.getvalue().encode("utf-8-sig", "backslashreplace"), notes
