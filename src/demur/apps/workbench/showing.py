"""What the page gets of the list and of an open entry, as far as its reader may see them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from demur.apps.workbench.answers import StoredResult, shown_result, with_grounds_only
from demur.apps.workbench.cases import IS_ENTRY, Case, Change, State, joint_inputs
from demur.apps.workbench.desk import Desk
from demur.apps.workbench.triage import WITH_TRIAGE
from demur.data.labels import spelt_as
from demur.errors import InputError

Shown = dict[str, Any]
Show = Literal["all", "unlabelled", "labelled", "conflict", "failed", "removed", "review", "rule_in", "rule_out"]
Sort = Literal["tier", "probability", "id", "patient", "added", "newest"]

_BY_THE_MODEL = {"tier", "probability", "review", "rule_in", "rule_out"}
_OWN_LABEL = "(SELECT label FROM own_labels WHERE reader = ?2 AND own_labels.number = cases.number)"
_ORDERS = {
    "tier": "tier IS NULL, tier != 'review', tier = 'rule_out', tier = 'rule_in'",
    "probability": "probability DESC",
    "id": "length(id), id COLLATE NOCASE",
    "patient": "length(patient), patient COLLATE NOCASE, date",
    "added": "cases.number",
    "newest": "cases.number DESC",
}
_HAS_THE_WORD = """cases.number IN (
    SELECT coalesce(exam, number) FROM cases
    WHERE instr(lower(id || ' ' || patient || ' ' || study || ' ' || date), lower(?))
    OR number IN (SELECT number FROM views WHERE instr(name, ?))
)"""


def _entries(desk: Desk, columns: str, rest: str, *values: object) -> list[tuple[Any, ...]]:
    """The answer key is the parameter ?1, and the reader's name is ?2."""
    query = f"SELECT {columns} FROM {WITH_TRIAGE} WHERE {IS_ENTRY} AND ?2 NOTNULL AND {rest}"
    return desk.workspace.database.rows(query, desk.workspace.predictor.answer_key, desk.key, *values)


def _condition(desk: Desk, show: Show) -> str:
    """To a blind reader, only their own labels exist."""
    labelled = f"{_OWN_LABEL} NOTNULL" if desk.blind else "label != ''"
    return {
        "all": "1",
        "removed": "1",
        "labelled": labelled,
        "unlabelled": f"NOT ({labelled})",
        "conflict": f"conflict AND {labelled}" if desk.blind else "conflict",
        "failed": "tier IN ('failed', 'absent')",
    }.get(show, f"tier = '{show}'")


class Counts(BaseModel):
    entries: int
    exams: int
    triaged: int
    failed: int
    labelled: int
    conflicts: int
    review: int | None


def counts(desk: Desk) -> Counts:
    shows: list[Show] = ["failed", "labelled", "conflict", "review"]
    totals = ", ".join(f"total({_condition(desk, show)})" for show in shows)
    (row,) = _entries(desk, f"count(*), count(images), count(tier), {totals}", "NOT removed")
    found = Counts(**dict(zip(Counts.model_fields, map(int, row), strict=True)))
    return found.model_copy(
        update={"triaged": found.triaged - found.failed, "review": None if desk.blind else found.review}
    )


def order(desk: Desk, show: Show, sort: Sort, search: str) -> list[int]:
    """The page keeps this while the reader works, so that no label moves a row."""
    if desk.blind and _BY_THE_MODEL & {show, sort}:
        raise InputError("That would show what the model thinks. Turn blind labelling off first.")
    conditions, words = [_condition(desk, show), "removed" if show == "removed" else "NOT removed"], search.split()
    conditions += [_HAS_THE_WORD] * len(words)
    rest = f"{' AND '.join(conditions)} ORDER BY {_ORDERS[sort]}, cases.number"
    values = (own for word in words for own in (word, word.casefold()))
    return [row[0] for row in _entries(desk, "cases.number", rest, *values)]


class ListRow(BaseModel):
    number: int
    id: str
    patient: str
    date: str
    images: int | None
    """None for a lone image."""
    label: str
    conflict: bool
    removed: bool
    receiving: bool
    tier: str | None
    """Also `failed`, `absent` or `hidden`, and None while it waits."""
    reason: str | None
    probability: float | None
    provisional: bool | None


def rows(desk: Desk, numbers: Sequence[int]) -> list[ListRow]:
    columns, found = ", ".join(["cases.number", *list(ListRow.model_fields)[1:], _OWN_LABEL]), []
    for *cells, own_label in _entries(desk, columns, f"cases.number IN ({', '.join('?' * len(numbers))})", *numbers):
        row = ListRow.model_validate(dict(zip(ListRow.model_fields, cells, strict=True)))
        if desk.blind and not own_label:
            row.label, row.conflict = "", False
        if desk.blind and row.tier not in ("failed", "absent"):
            row.tier, row.reason, row.probability, row.provisional = "hidden", None, None, None
        row.label = spelt_as(desk.workspace.predictor.card.classes, row.label)
        found.append(row)
    return found


def plans(desk: Desk) -> list[str]:
    return desk.workspace.database.column("SELECT DISTINCT plan FROM cases WHERE plan != ''")


def _boxes(state: State) -> str:
    return "; ".join(", ".join(f"{edge:g}" for edge in own.box) if own.box else "none" for own in state.pictures)


def _what_changed(change: Change, before: State | None) -> str:
    state = change.state
    labels = " and ".join(own.label for own in state.opinions if not before or own not in before.opinions)
    has_new_box = any(own.box for own in state.pictures) and (not before or _boxes(before) != _boxes(state))
    from_file = [f"label {labels}"] * bool(labels) + [f"box {_boxes(state)}"] * has_new_box
    with_these = f", with {' and '.join(from_file)}" if from_file else ""
    what = {
        "added": f"Added{with_these}",
        "label": f"Label: {labels}" if labels else "Label taken back",
        "box": f"Box: {_boxes(state)}",
        "image": "Image replaced",
        "removed": "Removed" if state.removed else "Put back",
        "file": f"Updated from a file{with_these}",
        "regrouped": "Label set aside, as images moved between exams",
    }[change.kind]
    return f"Undo. {what}" if change.undoes else what


def _history(desk: Desk, entry: Case, images: Sequence[Case]) -> list[dict[str, str]]:
    """An exam's has its images' changes too."""
    events = {}
    for case in (entry, *images):
        history = desk.workspace.cases.history(case.number)
        for change, before in zip(history, [None, *(own.state for own in history)], strict=False):
            what = _what_changed(change, before)
            if not (case.exam and what == "Added"):
                whose = f"{case.state.details.id}. " if case.exam else ""
                events[change.revision] = {"what": whose + what, "author": change.author, "at": change.at}
    return [events[revision] for revision in sorted(events)]


def _labels(desk: Desk, case: Case, sees_all: bool) -> Shown:
    classes, state = desk.workspace.predictor.card.classes, case.state
    if not sees_all:
        state = state.replace(opinions=tuple(own for own in state.opinions if own.reader == desk.key))
    return {
        "label": spelt_as(classes, state.label),
        "conflict": state.conflict,
        "opinions": [own.replace(label=spelt_as(classes, own.label)) for own in state.opinions],
        "own_label": spelt_as(classes, desk.own_label(case)),
    }


def _earlier(desk: Desk, case: Case) -> list[Shown]:
    return [with_grounds_only(own.answer) for own in desk.workspace.triage.earlier_results(case.number) if own.answer]


def _frames(desk: Desk, entry: Case, images: Sequence[Case], result: StoredResult) -> Iterator[Shown]:
    """One for each view, in the order of the files. A folder's name may be a label, so it is hidden with them."""
    sees_labels, sees_answer = desk.sees_labels(entry), desk.sees_answer(entry)
    views = [(image, view, picture) for image in images for view, picture in enumerate(image.state.pictures)]
    for place, (image, view, picture) in enumerate(views):
        is_drawn = entry.is_exam and sees_answer and picture.by_reader
        yield {
            **picture.model_dump(include={"digest", "frame", "box"}),
            **_labels(desk, image, sees_labels),
            "place": place,
            "number": image.number,
            "view": view,
            "name": picture.name if sees_labels else picture.file,
            "removed": image.state.removed,
            "fault": result.faults.get(place, ""),
            "unused": result.unused.get(place, "") if sees_answer else "",
            "earlier": _earlier(desk, image) if entry.is_exam and sees_answer else [],
            "drawn": shown_result(desk.workspace.triage.image_results([image])[0])["lesions"] if is_drawn else [],
        }


def _key_frames_first(frames: Sequence[Shown], result: StoredResult) -> list[Shown]:
    """Then the other views of lesions, those with none, and those that were set aside."""
    keys = [lesion.sightings[0].view for lesion in result.lesions]

    def rank(frame: Shown) -> tuple[int, int]:
        if frame["place"] in keys:
            return 0, keys.index(frame["place"])
        return {"": 1, "no_lesion_found": 2, "no_box": 2}.get(frame["unused"], 3), frame["place"]

    return sorted(frames, key=rank)


def _result(desk: Desk, entry: Case, is_receiving: bool) -> StoredResult | None:
    """A lone image is answered now. An exam takes seconds, so it goes to the head of the queue."""
    triage = desk.workspace.triage
    if not is_receiving and not _entries(desk, "1", "cases.number = ? AND tier NOTNULL", entry.number):
        triage.hurry(entry.number)
    if entry.is_exam:
        return triage.stored(entry.number, joint_inputs(triage.as_answered(entry)))
    return triage.image_results([entry])[0]


def show_entry(desk: Desk, case: Case) -> Shown:
    """The entry that a case is, or is an image of. While it is `hidden`, nothing in it comes from the model."""
    workspace, cases = desk.workspace, desk.workspace.cases
    entry = cases[case.exam or case.number]
    images, details, hidden = cases.images_of(entry), entry.state.details, not desk.sees_answer(entry)
    is_receiving = bool(workspace.database.value("SELECT receiving FROM cases WHERE number = ?", entry.number))
    found = _result(desk, entry, is_receiving)
    result = found or StoredResult()
    frames = list(_frames(desk, entry, images, result))
    return {
        "number": entry.number,
        "revision": max(own.revision for own in (entry, *images)),
        "is_exam": entry.is_exam,
        "details": details.replace(extra={}) if hidden else details,  # Any column may hold some model's answer.
        "plan": details.plan,
        "removed": entry.state.removed,
        **_labels(desk, entry, desk.sees_labels(entry)),
        "can_undo": desk.undoable(entry) is not None,
        "history": _history(desk, entry, images) if desk.sees_labels(entry) else [],
        "frames": frames if hidden else _key_frames_first(frames, result),
        "waits": "" if found else "receiving" if is_receiving else "triage",
        "error": result.error,
        "absent": result.absent,
        "hidden": hidden,
        "was_seen": desk.has_seen_answer(entry),
        **shown_result(StoredResult() if hidden else result),
        "earlier": [] if hidden else _earlier(desk, entry),
    }
