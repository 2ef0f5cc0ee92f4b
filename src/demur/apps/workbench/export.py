"""The list as a manifest for `evaluate` and `adapt`: its exams with their labels, or its images with theirs.

Every case gets its rows, as those commands can allow for missing labels only if they see the cases that lack one.
"""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import pandas as pd

from demur.apps.workbench.cases import IS_ENTRY, Case, Picture, State
from demur.apps.workbench.desk import Desk
from demur.apps.workbench.merging import IMAGE_LABEL, OF_EXAM, WITHHELD, source_in
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.data.labels import amount, spelt_as
from demur.data.labels import listed as in_quotes
from demur.errors import InputError, flag
from demur.io.layouts.manifest import BLIND, CHECKSUM, READER, SOURCE, TIME
from demur.io.tables.cells import number_text, write_csv
from demur.io.tables.table import key

Unit = Literal["exams", "images"]

_ALWAYS = ["image", "id", "label"]
_WRITTEN_ANEW = {key(name) for name in (SOURCE, "exam", "exam_id")}
_FROM_THE_NODE = {"accession", "sop_instance_uid", "plan"}


class _Entry(NamedTuple):
    number: int
    state: State
    images: Sequence[State]
    is_exam: bool


class Export(NamedTuple):
    content: bytes
    notes: list[str]


class Choice(NamedTuple):
    title: str
    unit: Unit
    plan: str


def choices(workspace: Workspace) -> list[Choice]:
    """Only those that would hold something. The images of exams are offered if any has a label of its own."""
    query = f"SELECT plan, images NOTNULL, image_labels, number FROM cases WHERE {IS_ENTRY}"
    found: set[tuple[str, Unit]] = set()
    for plan, is_exam, image_labels, number in workspace.database.rows(query):
        units: list[Unit] = ["exams", "images"] if image_labels else ["exams"] if is_exam else ["images"]
        was_in_the_pool = plan and _outside_a_plan(workspace, workspace.cases[number])
        found.update((own, unit) for unit in units for own in (plan, *[""] * bool(was_in_the_pool)))
    nouns = {"exams": "exams", "images": "images" if any(unit == "exams" for _, unit in found) else "cases"}
    return [
        Choice(f"{nouns[unit].capitalize()} of plan {plan}" if plan else f"All {nouns[unit]}", unit, plan)
        for plan, unit in sorted(found)
    ]


def _outside_a_plan(workspace: Workspace, case: Case) -> State | None:
    """With the details that it had before a plan drew it. None if it came with one."""
    if not case.state.details.plan:
        return case.state
    before = [own.state for own in workspace.cases.history(case.number) if not own.state.details.plan]
    return case.state.replace(details=before[-1].details) if before else None


def _entries(workspace: Workspace, plan: str, unit: Unit) -> list[_Entry]:
    """A plan's, or all that arrived outside a plan, in order of arrival. One that a plan drew later is among both."""

    def state_of(case: Case) -> State | None:
        return case.state if plan else _outside_a_plan(workspace, case)

    found = []
    for entry in workspace.cases.where(f"{IS_ENTRY} AND (plan = ?1 OR ?1 = '')", plan):
        images = [state_of(image) or image.state for image in workspace.cases.images_of(entry)]
        never_came = entry.state.removed and all(own.awaited for image in images for own in image.pictures)
        if (state := state_of(entry)) and (entry.is_exam or unit == "images") and not never_came:
            found.append(_Entry(entry.number, state, images, entry.is_exam))
    return found


def _why_withheld(labelled: State, entry: _Entry, images: Sequence[State]) -> str:
    """Why a label can't be used, or nothing. Without its box, a faulty case would pass for a whole frame."""
    pictures = [picture for image in images for picture in image.pictures]
    reasons = {
        "removed": labelled.removed or entry.state.removed,
        "faulty annotation": any(picture.fault for picture in pictures),
        "no image": any(picture.awaited for picture in pictures),
        "conflict": labelled.conflict,
    }
    return next(filter(reasons.get, reasons), "")


def _label_cells(state: State, withheld: str, classes: Sequence[str]) -> dict[str, str]:
    if withheld or not state.label:
        return {"label": "", WITHHELD: withheld}
    known = [own.blind for own in state.deciding if own.blind is not None]
    sources = (own.source or (source_in(state.details.extra) if own.by_file else "") for own in state.deciding[::-1])
    return {
        "label": spelt_as(classes, state.label),
        SOURCE: next(filter(None, sources), ""),
        READER: " and ".join(own.author + " (revised)" * (own.revised and not own.settles) for own in state.counting),
        TIME: max(own.at for own in state.counting),
        BLIND: "yes" if any(known) else "no" if known and not state.blind else "",
    }


def _view_cells(picture: Picture, workspace: Workspace) -> dict[str, str]:
    numbers = dict(
        zip(("frame", *Box._fields, "mpp"), (picture.frame, *(picture.box or [None] * 4), picture.mpp), strict=True)
    )
    cells = {name: "" if value is None else number_text(value) for name, value in numbers.items()}
    own = workspace.images.last_place(picture.digest) or picture.name
    return {"image": str(own), **cells, CHECKSUM: "" if picture.awaited else picture.digest}


def _rows(workspace: Workspace, entries: Sequence[_Entry], unit: Unit) -> Iterator[dict[str, str]]:
    """Names are made to differ, as rows that share one would be read as one case or one exam."""
    uses, classes = Counter[tuple[str, ...]](), workspace.predictor.card.classes

    def unique(name: str, *within: str) -> str:
        uses[use := (name.casefold(), *within)] += 1
        return name if uses[use] == 1 or not name else f"{name} ({uses[use]})"

    for entry in entries:
        exam = unique(entry.state.details.id, "exam") if entry.is_exam else ""
        for image in entry.images:
            details, name = image.details, unique(image.details.id, "id")
            lesion = details.lesion or (name if len(image.pictures) > 1 else "")
            names = {
                "id": name,
                "label": "",
                "patient": details.patient,
                "exam" if unit == "exams" else OF_EXAM: exam,
                "lesion": unique(lesion, "lesion", details.patient.casefold()),
                **details.model_dump(include={"split", "study", "date", "accession"}),
            }
            labels = _label_cells(image, _why_withheld(image, entry, [image]), classes)
            if unit == "exams":
                withheld = _why_withheld(entry.state, entry, entry.images)
                labels = _label_cells(entry.state, withheld, classes) | {IMAGE_LABEL: labels["label"]}
            extra = {column: cell for column, cell in details.extra.items() if key(column) not in _WRITTEN_ANEW}
            for picture in image.pictures:
                cells = _view_cells(picture, workspace)
                yield {"image": cells["image"]} | names | cells | extra | labels


def _notes(table: pd.DataFrame, entries: Sequence[_Entry], unit: Unit) -> Iterator[str]:
    names = table["exam" if unit == "exams" else "id"]
    for why, own in names.groupby(table.get(WITHHELD, pd.Series("", names.index))):
        if why:
            yield f"Exported without a label, and marked “{why}”: {in_quotes(list(own.unique()))}."
    if unit == "exams":
        unlabelled = names[table.label == ""].nunique()
        skip = f", and {flag('skip_bad')} for the {amount(unlabelled, 'exam')} with no label" if unlabelled else ""
        yield f"Give this file to demur evaluate or demur adapt with {flag('per')} exam{skip}."
        if any(picture.by_reader for entry in entries for image in entry.images for picture in image.pictures):
            yield f"Readers' boxes are in it. To test found boxes on the images as they came, add {flag('find')}."


def _last_kept_from(desk: Desk, entries: Sequence[_Entry]) -> int:
    """The last entry whose labels or further columns the reader has yet to see."""

    def hides_something(state: State) -> bool:
        return bool(state.details.extra.keys() - _FROM_THE_NODE) or any(
            own.reader != desk.key for own in state.opinions
        )

    unread = (own for own in entries if not any(opinion.reader == desk.key for opinion in own.state.opinions))
    return max((own.number for own in unread if any(map(hides_something, [own.state, *own.images]))), default=0)


def manifest(desk: Desk, unit: Unit, plan: str, agreed: bool) -> Export:
    if not (entries := _entries(desk.workspace, plan, unit)):
        raise InputError("There is no such case to export.")
    desk.disclose(
        "The file has others' labels, or the cohort's further columns.", _last_kept_from(desk, entries), agreed
    )
    table = pd.DataFrame(list(_rows(desk.workspace, entries, unit)), dtype=object).fillna("")
    own = {name for entry in entries for image in entry.images for name in image.details.extra}
    text = io.StringIO()
    write_csv(table.loc[:, (table != "").any() | table.columns.isin([*_ALWAYS, *own])], text)
    return Export(text.getvalue().encode("utf-8-sig", "backslashreplace"), list(_notes(table, entries, unit)))
