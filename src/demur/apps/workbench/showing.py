"""One case as a reader may see it."""

from typing import Any

from pydantic import BaseModel

from demur.apps.workbench.reading import Desk, undoable
from demur.apps.workbench.records import Case, Change, Details, Opinion, Picture, State
from demur.apps.workbench.workspace import Workspace
from demur.model.answers import Answer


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
    """The reader is blind, so `answer`, `earlier` and the further columns are empty."""
    answer: Answer | None
    earlier: list[Answer]
    """What other models said."""


def _new_labels(state: State, before: State | None) -> str:
    return " and ".join(own.label for own in state.opinions if not before or own not in before.opinions)


def _boxes(state: State) -> str:
    return "; ".join(", ".join(f"{edge:g}" for edge in own.box) if own.box else "none" for own in state.pictures)


def _event(change: Change, before: State | None) -> Event:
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
    return Event(what=f"Undo. {what}" if change.undoes else what, author=change.author, at=change.at)


def is_hidden(desk: Desk, case: Case) -> bool:
    return desk.reader.blind and not (desk.may_see_answer(case) and desk.was_revealed(case))


def show_case(workspace: Workspace, desk: Desk, case: Case) -> ShownCase:
    desk.note_answers_shown()
    state, history, hidden = case.state, workspace.cases.history(case.number), is_hidden(desk, case)
    (result,) = workspace.triage.results([(case.number, state)])
    extra = {} if hidden else state.details.extra  # Any column may hold some model's answer.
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
        history=list(map(_event, history, [None, *(change.state for change in history)])),
        error=result.error,
        absent=result.absent,
        hidden=hidden,
        answer=None if hidden or result.error else result.answer,
        earlier=earlier,
    )
