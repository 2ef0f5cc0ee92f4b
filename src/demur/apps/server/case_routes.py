"""The workbench's routes for one case. A case and a view are named by numbers, so no request names a file."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from demur.apps.server import answers
from demur.apps.server.forms import read_form
from demur.apps.server.visits import Visit, Visiting
from demur.apps.workbench.records import Case
from demur.apps.workbench.showing import ShownCase, show_case
from demur.data.boxes import checked_box, fit_to_image
from demur.data.case import View
from demur.errors import InputError
from demur.io.loading import picture

router = APIRouter(prefix="/cases/{number}")
Number = Annotated[int, Path(ge=0, lt=2**63)]


class NewLabel(BaseModel):
    label: str
    seen: int
    settles: bool = False


class NewBox(BaseModel):
    box: tuple[float, float, float, float] | None
    frame: int | None = Field(ge=0)
    seen: int


class Removal(BaseModel):
    removed: bool


def _shown(visit: Visit, case: Case) -> ShownCase:
    return show_case(visit.workspace, visit.desk, case)


def _view(visit: Visit, number: int, view: int) -> View:
    pictures = visit.workspace.cases[number].state.pictures
    if view >= len(pictures):
        raise InputError(f"This case has no view {view + 1}.")
    return visit.workspace.images.view(pictures[view])


@router.get("")
def show(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.workspace.cases[number])


@router.get("/views/{view}")
def view_picture(visit: Visiting, number: Number, view: Number, frame: int | None = None) -> dict[str, Any]:
    own = _view(visit, number, view)
    return answers.preview(own if frame is None else replace(own, frame=frame))


@router.get("/explanation")
def explanation(visit: Visiting, number: Number) -> dict[str, str] | None:
    answer = show(visit, number).answer
    return answers.explanation(visit.workspace.predictor, _view(visit, number, 0), answer) if answer else None


@router.post("/label")
def label(visit: Visiting, number: Number, body: NewLabel) -> ShownCase:
    given = [own.label for own in visit.workspace.cases[number].state.opinions]
    if body.label not in ("", *visit.workspace.predictor.card.classes, *given):
        raise InputError(f"The model has no class {body.label!r}.")
    return _shown(visit, visit.desk.label(number, body.label, body.seen, body.settles))


@router.post("/views/{view}/box")
def box(visit: Visiting, number: Number, view: Number, body: NewBox) -> ShownCase:
    decoded = picture(replace(_view(visit, number, view), frame=body.frame))
    fitted = fit_to_image(checked_box("The box", *body.box), decoded.image.size) if body.box else None
    frame = body.frame if decoded.frames > 1 else None
    return _shown(visit, visit.desk.set_box(number, view, fitted, frame, body.seen))


@router.post("/views/{view}/image")
async def image(visit: Visiting, number: Number, view: Number, seen: int, request: Request) -> ShownCase:
    (file, *_) = (await read_form(request, "image")).files

    def replaced() -> ShownCase:
        digest = visit.workspace.images.put(file.content, file.name)
        case = visit.desk.replace_image(number, view, digest, file.name, seen)
        visit.workspace.triage.images_arrived()
        return _shown(visit, case)

    return await run_in_threadpool(replaced)


@router.post("/removed")
def removed(visit: Visiting, number: Number, body: Removal) -> ShownCase:
    return _shown(visit, visit.desk.set_removed(number, body.removed))


@router.post("/undo")
def undo(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.desk.undo(number))


@router.post("/reveal")
def reveal(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.desk.reveal(number))
