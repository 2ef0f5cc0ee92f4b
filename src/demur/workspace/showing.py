"""One case as a reader may see it."""

from typing import Any

from pydantic import BaseModel

from demur.inference.answers import Answer
from demur.workflows.plan_files import SHOWS_A_SCORE
from demur.workspace.reading import Desk, undoable
from demur.workspace.records import Case, Change, Details, Opinion, Picture, State
from demur.workspace.workspace import Workspace


class Event(BaseModel):
    what: str
    author: str
    at: str


class ShownCase(BaseModel):
    number: int
    revision: int
    details: Details
    plan: str
    pictures: tuple[Picture, ...]
    label: str
    conflict: bool
    opinions: tuple[Opinion, ...]
    own_label: str
    removed: bool
    can_undo: bool
    history: list[Event]
    error: str
    absent: bool
    hidden: bool
    """The reader is blind, so `answer` and `earlier` are empty."""
    answer: Answer | None
    earlier: list[Answer]
    """What other models said."""


def _labels(state: State) -> str:
    return " and ".join(dict.fromkeys(own.label for own in state.opinions)) or "none"


def _event(change: Change) -> Event:
    what = {
        "added": f"Added, with the label {_labels(change.state)}" if change.state.opinions else "Added",
        "label": f"Label: {_labels(change.state)}",
        "box": "Box changed",
        "image": "Image replaced",
        "removed": "Removed" if change.state.removed else "Put back",
        "file": f"Updated from a file. Label: {_labels(change.state)}",
    }[change.kind]
    return Event(what=f"Undo. {what}" if change.undoes else what, author=change.author, at=change.at)


def is_hidden(desk: Desk, case: Case) -> bool:
    return desk.reader.blind and not (desk.may_see_answer(case) and desk.was_revealed(case))


def show_case(workspace: Workspace, desk: Desk, case: Case) -> ShownCase:
    desk.note_answers_shown()
    state, history, hidden = case.state, workspace.cases.history(case.number), is_hidden(desk, case)
    (result,) = workspace.triage.results([(case.number, state)])
    extra = {name: cell for name, cell in state.details.extra.items() if not (hidden and SHOWS_A_SCORE.fullmatch(name))}
    earlier: list[Any] = [] if hidden else [own.answer for own in workspace.triage.by_other_models(case.number)]
    return ShownCase(
        number=case.number,
        revision=case.revision,
        details=state.details.model_copy(update={"extra": extra}),
        plan=state.details.plan,
        pictures=state.pictures,
        label=state.label,
        conflict=state.conflict,
        opinions=state.opinions,
        own_label=desk.own_label(case),
        removed=state.removed,
        can_undo=undoable(history, desk.reader) is not None,
        history=list(map(_event, history)),
        error=result.error,
        absent=result.absent,
        hidden=hidden,
        answer=None if hidden or result.error else result.answer,
        earlier=earlier,
    )
