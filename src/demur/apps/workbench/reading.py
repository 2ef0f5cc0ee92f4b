"""What a reader may see of the worklist and its cases, and what they do to a case.

A blind reader gets no order, count or cell that depends on the model. `seen` is the revision that was on their screen.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from demur.apps.workbench.cases import Case, Change, Kind, Opinion, Reader, State, now
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.errors import ConflictError, InputError

_PART = {"label": "opinions", "box": "pictures", "image": "pictures", "removed": "removed"}
"""The part of a state that each kind of change touches."""

ShownCase = dict[str, Any]
Show = Literal["all", "unlabelled", "labelled", "conflict", "failed", "removed", "review", "rule_in", "rule_out"]
Sort = Literal["tier", "probability", "id", "patient", "added", "newest"]

_LISTED = """
    cases LEFT JOIN results INDEXED BY results_in_brief
    ON model = ? AND results.number = cases.number AND results.inputs = cases.inputs
"""
_CONDITIONS = {
    "all": "1",
    "unlabelled": "label = ''",
    "labelled": "label != ''",
    "conflict": "conflict",
    "failed": "tier IN ('failed', 'absent')",
    "removed": "1",
    **{tier: f"tier = '{tier}'" for tier in ("review", "rule_in", "rule_out")},
}
_ORDERS = {
    "tier": "tier IS NULL, tier != 'review', tier = 'rule_out', tier = 'rule_in'",
    "probability": "probability DESC",
    "id": "length(id), id COLLATE NOCASE",
    "patient": "length(patient), patient COLLATE NOCASE, study",
    "added": "cases.number",
    "newest": "max(cases.number) OVER (PARTITION BY coalesce(nullif(patient, ''), cases.number)) DESC, study",
}
_BY_THE_MODEL = {"tier", "probability", "review", "rule_in", "rule_out"}


def undoable(history: Sequence[Change], reader: Reader) -> Change | None:
    """The reader's latest change that still stands."""
    undone = {change.undoes for change in history}
    standing = (change for change in reversed(history) if not change.undoes and change.revision not in undone)
    return next((change for change in standing if change.author == reader.name and change.kind in _PART), None)


@dataclass(frozen=True)
class Desk:
    """One reader at one workspace."""

    workspace: Workspace
    reader: Reader

    @property
    def stamp(self) -> str:
        """What an open page must still agree with."""
        return f"{self.workspace.predictor.answer_key}.{self.workspace.id}"

    @property
    def _key(self) -> str:
        return self.reader.name.casefold()

    def note_answers_shown(self) -> None:
        """Called before a reader who is not blind sees the list. No later label of theirs on those cases is blind."""
        newest = self.workspace.database.value("SELECT max(number) FROM cases") or 0
        if not self.reader.blind and newest > self._saw_answers_to():
            self.workspace.database.write("REPLACE INTO readers VALUES (?, ?)", self._key, newest)

    def _saw_answers_to(self) -> int:
        return self.workspace.database.value("SELECT saw_answers_to FROM readers WHERE name = ?", self._key) or 0

    def _is_own(self, opinion: Opinion) -> bool:
        return not opinion.by_file and opinion.author.casefold() == self._key

    def own_label(self, case: Case) -> str:
        return next((own.label for own in reversed(case.state.opinions) if self._is_own(own)), "")

    def may_see_answer(self, case: Case) -> bool:
        return not self.reader.blind or bool(self.own_label(case))

    def reveal(self, number: int) -> Case:
        """For a blind reader who asks for the answer. A label that they change afterwards is no longer blind."""
        if not self.may_see_answer(case := self.workspace.cases[number]):
            raise InputError("Give your own label first.")
        self.workspace.database.write("REPLACE INTO revealed VALUES (?, ?)", self._key, number)
        return case

    def note_standing_shown(self) -> None:
        """The standing moves with each label, which can give that case's tier away."""
        if self.reader.blind:
            with self.workspace.database.transaction():
                for case in filter(self.own_label, self.workspace.cases.where("label != '' OR conflict")):
                    self.reveal(case.number)

    def was_revealed(self, case: Case) -> bool:
        query = "SELECT 1 FROM revealed WHERE name = ? AND number = ?"
        return bool(self.workspace.database.value(query, self._key, case.number))

    def has_seen_answer(self, case: Case) -> bool:
        return not self.reader.blind or case.number <= self._saw_answers_to() or self.was_revealed(case)

    def _changed(self, case: Case, kind: Kind, value: object, undoes: int | None = None) -> Case:
        if value == getattr(case.state, _PART[kind]) and not undoes:
            return case
        state = case.state.model_copy(update={_PART[kind]: value})
        return self.workspace.cases.change(case.number, kind, state, self.reader.name, undoes)

    def _as_seen(self, case: Case, seen: int) -> Change:
        history = self.workspace.cases.history(case.number)
        return next((change for change in reversed(history) if change.revision <= seen), history[0])

    def label(self, number: int, label: str, seen: int, settles: bool = False) -> Case:
        """It replaces only labels that the reader had before them: their own, or to settle a conflict, all."""
        with self.workspace.database.transaction():
            case = self.workspace.cases[number]
            known = self._as_seen(case, seen).state.opinions
            mine, differing = list(filter(self._is_own, known)), [own for own in known if own.label != label]
            replaced = [*mine, *differing] if settles else [own for own in mine if own in differing]
            kept = [own for own in case.state.opinions if own not in replaced]
            if label and not any(self._is_own(own) and own.label == label for own in kept):
                could_copy = any(own.blind is False for own in known)
                blind = not (self.has_seen_answer(case) or could_copy)
                kept.append(Opinion(label=label, author=self.reader.name, at=now(), blind=blind, settles=settles))
            return self._changed(case, "label", tuple(kept))

    def _editable(self, number: int, view: int, seen: int) -> Case:
        case = self.workspace.cases[number]
        if not 0 <= view < len(case.state.pictures):
            raise InputError(f"This case has no view {view + 1}.")
        if case.state.pictures != self._as_seen(case, seen).state.pictures:
            raise ConflictError("Someone has just changed this case's box or image. Theirs is shown now.")
        return case

    def _with_picture(self, case: Case, kind: Kind, view: int, **changes: object) -> Case:
        pictures = list(case.state.pictures)
        pictures[view] = pictures[view].replace(**changes)
        return self._changed(case, kind, tuple(pictures))

    def set_box(self, number: int, view: int, box: Box | None, frame: int | None, seen: int) -> Case:
        with self.workspace.database.transaction():
            case = self._editable(number, view, seen)
            if case.state.details.plan:
                raise InputError("A plan chose this case by its score with this box, so the box can't be changed.")
            drawn = {"box": box, "frame": frame, "stated_size": None, "fault": "", "by_reader": box is not None}
            return self._with_picture(case, "box", view, **drawn)

    def replace_image(self, number: int, view: int, digest: str, name: str, seen: int) -> Case:
        with self.workspace.database.transaction():
            return self._with_picture(self._editable(number, view, seen), "image", view, digest=digest, name=name)

    def set_removed(self, number: int, removed: bool) -> Case:
        with self.workspace.database.transaction():
            return self._changed(self.workspace.cases[number], "removed", removed)

    def undo(self, number: int) -> Case:
        with self.workspace.database.transaction():
            case, history = self.workspace.cases[number], self.workspace.cases.history(number)
            if (change := undoable(history, self.reader)) is None:
                raise InputError("You have made no change to this case that could be undone.")
            part, before = _PART[change.kind], history[history.index(change) - 1]
            if getattr(change.state, part) != getattr(case.state, part):
                raise ConflictError("Someone has changed this since you did, so undoing yours would lose theirs.")
            return self._changed(case, change.kind, getattr(before.state, part), change.revision)


def _new_labels(state: State, before: State | None) -> str:
    return " and ".join(own.label for own in state.opinions if not before or own not in before.opinions)


def _boxes(state: State) -> str:
    return "; ".join(", ".join(f"{edge:g}" for edge in own.box) if own.box else "none" for own in state.pictures)


def _event(change: Change, before: State | None) -> dict[str, str]:
    """What this change itself did."""
    state, labels = change.state, _new_labels(change.state, before)
    from_file = [f"label {labels}"] * bool(labels) + [f"box {_boxes(state)}"] * (
        any(own.box for own in state.pictures) and (not before or _boxes(before) != _boxes(state))
    )
    with_these = f", with {' and '.join(from_file)}" if from_file else ""
    what = {
        "added": f"Added{with_these}",
        "label": f"Label: {labels}" if labels else "Label taken back",
        "box": f"Box: {_boxes(state)}",
        "image": "Image replaced",
        "removed": "Removed" if state.removed else "Put back",
        "file": f"Updated from a file{with_these}",
    }[change.kind]
    return {"what": f"Undo. {what}" if change.undoes else what, "author": change.author, "at": change.at}


def show_case(desk: Desk, case: Case) -> ShownCase:
    """While the case is `hidden` from a blind reader, `answer`, `earlier` and its further columns are empty."""
    desk.note_answers_shown()
    workspace, state = desk.workspace, case.state
    history = workspace.cases.history(case.number)
    hidden = desk.reader.blind and not (desk.may_see_answer(case) and desk.was_revealed(case))
    (result,) = workspace.triage.results([(case.number, state)])
    extra = {} if hidden else state.details.extra  # Any column may hold some model's answer.
    earlier = [] if hidden else [own.answer for own in workspace.triage.earlier_results(case.number)]
    return {
        "number": case.number,
        "revision": case.revision,
        "details": state.details.replace(extra=extra),
        "plan": state.details.plan,
        "pictures": state.pictures,
        "label": state.label,
        "conflict": state.conflict,
        "opinions": state.opinions,
        "own_label": desk.own_label(case),
        "removed": state.removed,
        "can_undo": undoable(history, desk.reader) is not None,
        "history": list(map(_event, history, [None, *(change.state for change in history)])),
        "error": result.error,
        "absent": result.absent,
        "hidden": hidden,
        "answer": None if hidden or result.error else result.answer,
        "earlier": earlier,
    }


class ListRow(BaseModel):
    number: int
    id: str
    patient: str
    study: str
    label: str
    conflict: bool
    removed: bool
    tier: str | None
    """Also `failed`, `absent` or `hidden`, and None while it waits."""
    reason: str | None
    probability: float | None


def counts(workspace: Workspace, reader: Reader) -> dict[str, int | None]:
    totals = ", ".join(f"total({_CONDITIONS[name]})" for name in ("failed", "labelled", "conflict", "review"))
    query = f"SELECT count(*), count(tier), {totals} FROM {_LISTED} WHERE NOT removed"
    (row,) = workspace.database.rows(query, workspace.predictor.answer_key)
    cases, done, failed, labelled, conflicts, review = map(int, row)
    found = {"cases": cases, "triaged": done - failed, "failed": failed, "labelled": labelled, "conflicts": conflicts}
    return {**found, "review": None if reader.blind else review}


def order(workspace: Workspace, reader: Reader, show: Show, sort: Sort, search: str) -> list[int]:
    """The page keeps this while the reader works, so that no label moves a row."""
    if reader.blind and _BY_THE_MODEL & {show, sort}:
        raise InputError("That would show what the model thinks. Turn blind labelling off first.")
    conditions, values = [_CONDITIONS[show], "removed" if show == "removed" else "NOT removed"], []
    for word in search.split():
        conditions.append(
            "(instr(lower(id || ' ' || patient || ' ' || study), lower(?)) "
            "OR cases.number IN (SELECT number FROM views WHERE instr(name, ?)))"
        )
        values += [word, word.casefold()]
    query = (
        f"SELECT cases.number FROM {_LISTED} WHERE {' AND '.join(conditions)} ORDER BY {_ORDERS[sort]}, cases.number"
    )
    return workspace.database.column(query, workspace.predictor.answer_key, *values)


def rows(workspace: Workspace, reader: Reader, numbers: Sequence[int]) -> list[ListRow]:
    columns = ", ".join(["cases.number", *list(ListRow.model_fields)[1:]])
    query = f"SELECT {columns} FROM {_LISTED} WHERE cases.number IN (SELECT value FROM json_each(?))"
    found = [
        ListRow.model_validate(dict(zip(ListRow.model_fields, row, strict=True)))
        for row in workspace.database.rows(query, workspace.predictor.answer_key, json.dumps(list(numbers)))
    ]
    hidden = {"tier": "hidden", "reason": None, "probability": None}
    return [
        row.model_copy(update=hidden) if reader.blind and row.tier not in ("failed", "absent") else row for row in found
    ]


def plans(workspace: Workspace) -> list[str]:
    return workspace.database.column("SELECT DISTINCT plan FROM cases WHERE plan != ''")
