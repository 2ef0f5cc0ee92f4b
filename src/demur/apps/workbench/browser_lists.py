"""The worklists that release 0.1.0 kept in the browser, brought into a workspace."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from demur.apps.workbench.answers import StoredResult
from demur.apps.workbench.cases import Case, Cases, Details, Opinion, Picture, State, now
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.data.labels import amount
from demur.files import content_key

_AUTHOR = "the browser's list"
_FNV_START, _FNV_PRIME = 0x811C9DC5, 0x01000193


def _print(content: bytes) -> str:
    value = _FNV_START
    for byte in content:
        value = (value ^ byte) * _FNV_PRIME & 0xFFFFFFFF
    return f"print:{len(content)}-{value}"


def restore_awaited(workspace: Workspace, content: bytes, digest: str) -> None:
    """If this is the file of a case that was brought over, give it to that case."""
    of_this_size = f"print:{len(content)}-", f"print:{len(content)}."
    if workspace.database.value("SELECT 1 FROM views WHERE digest BETWEEN ? AND ?", *of_this_size):
        awaited = _print(content)
        with workspace.database.transaction():
            for case in workspace.cases.showing(awaited):
                workspace.cases.swap_image(case, awaited, digest, _AUTHOR)


class OldView(BaseModel):
    """A browser's list has no pixels. `print` is the file's size and FNV-1a hash."""

    image: str
    box: Box | None = None
    frame: int | None = None
    print: str = ""


class OldCase(BaseModel):
    id: str
    label: str = ""
    patient: str = ""
    error: str = ""
    result: dict[str, Any] | None = None
    views: list[OldView]


def _state(old: OldCase) -> State:
    pictures = tuple(
        Picture(
            digest=f"print:{own.print}" if own.print else f"missing:{content_key(old.patient, own.image)}",
            name=own.image,
            frame=own.frame,
            box=own.box,
        )
        for own in old.views
    )
    # That page showed the answer beside every label.
    opinions = (Opinion(label=old.label, author=_AUTHOR, at=now(), blind=False),) if old.label else ()
    return State(details=Details(id=old.id, patient=old.patient), pictures=pictures, opinions=opinions)


def _brought_before(cases: Cases, state: State) -> Case | None:
    for case in cases.where("id = ?", state.details.id):
        first = cases.history(case.number)[0].state
        if (first.details, first.pictures) == (state.details, state.pictures):
            return case
    return None


def bring_over(workspace: Workspace, model: str, old_cases: Sequence[OldCase]) -> str:
    """Every case, label and result. Bringing a list over again adds only what is new."""
    cases, added = workspace.cases, 0
    with workspace.database.transaction():
        for old in old_cases:
            state = _state(old)
            known = _brought_before(cases, state)
            case = known or cases.add(state, _AUTHOR)
            added += not known
            held = {own.label for change in cases.history(case.number) for own in change.state.opinions}
            if old.label and old.label not in held:
                labelled = case.state.replace(opinions=case.state.opinions + state.opinions)
                cases.change(case.number, "file", labelled, _AUTHOR)
            if old.result and not known:
                workspace.triage.store(
                    model, case.number, state.inputs, StoredResult(answer=old.result | {"model": model})
                )
    workspace.triage.images_arrived()
    return f"{amount(added, 'case')} brought over from this browser's list. Drop their images again to see them."
