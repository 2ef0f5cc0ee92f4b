"""The page and its routes, which are private and may change. No request names a file."""

import pathlib
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Base64Bytes, BaseModel, Field

from demur.apps.web import explanation, on_a_worker, preview, read_form
from demur.apps.workbench import browser_lists, drops, export, listing
from demur.apps.workbench.about import About, about
from demur.apps.workbench.cases import Case, Reader
from demur.apps.workbench.reading import Desk, ShownCase, show_case
from demur.apps.workbench.standing import Standing, standing
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import checked_box, fit_to_image
from demur.data.case import View
from demur.errors import InputError
from demur.io.loading import picture
from demur.io.tables.cells import Upload
from demur.model.predictor import Predictor

_STATIC = pathlib.Path(__file__).with_name("static")
router = APIRouter()

Number = Annotated[int, Path(ge=0, lt=2**63)]


@dataclass(frozen=True)
class Visit:
    workspace: Workspace
    desk: Desk

    @property
    def stamp(self) -> str:
        return f"{self.workspace.predictor.id}.{self.workspace.id}"


def _visit(
    request: Request,
    demur_reader: Annotated[str, Header(max_length=600)] = "",
    demur_blind: Annotated[Literal["yes", "no", "auto"], Header()] = "auto",
    demur_stamp: Annotated[str, Header()] = "",
) -> Visit:
    """A page that was opened on another model or workspace is turned away: its case 5 may be another patient."""
    workspace = request.app.state.workspace()
    blind = bool(listing.plans(workspace)) if demur_blind == "auto" else demur_blind == "yes"
    reader = Reader(" ".join(unquote(demur_reader).split()) or "unnamed reader", blind)
    visit = Visit(workspace, Desk(workspace.database, workspace.cases, reader))
    if demur_stamp not in ("", visit.stamp):
        raise HTTPException(412, "The server now has another model or workspace.")
    return visit


Visiting = Annotated[Visit, Depends(_visit)]


class ListState(BaseModel):
    stamp: str
    workspace: str
    has_folder: bool
    has_node: bool
    blind: bool
    plans: list[str]
    counts: listing.ListCounts
    revision: int
    trouble: str


class DroppedTable(BaseModel):
    name: str
    content: Base64Bytes


class Drop(BaseModel):
    images: list[drops.DroppedImage]
    tables: list[DroppedTable]
    agreed: bool | None = None


class BrowserList(BaseModel):
    model: str
    cases: list[browser_lists.OldCase]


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


@router.get("/state")
def state(visit: Visiting, request: Request) -> ListState:
    workspace = visit.workspace
    return ListState(
        stamp=visit.stamp,
        workspace=workspace.id,
        has_folder=workspace.folder is not None,
        has_node=request.app.state.node is not None,
        blind=visit.desk.reader.blind,
        plans=listing.plans(workspace),
        counts=listing.counts(workspace, visit.desk.reader),
        revision=workspace.database.value("SELECT max(revision) FROM changes") or 0,
        trouble=workspace.triage.trouble,
    )


@router.get("/order")
def order(
    visit: Visiting,
    show: listing.Show = "all",
    sort: listing.Sort = "added",
    search: Annotated[str, Query(max_length=200)] = "",
) -> list[int]:
    visit.desk.note_answers_shown()
    return listing.order(visit.workspace, visit.desk.reader, show, sort, search)


@router.get("/rows")
def rows(visit: Visiting, number: Annotated[list[int], Query(max_length=500)]) -> list[listing.ListRow]:
    visit.desk.note_answers_shown()
    return listing.rows(visit.workspace, visit.desk.reader, number)


@router.post("/files")
async def upload(visit: Visiting, request: Request) -> drops.DroppedImage:
    form = await read_form(request, "image", "path")
    path = form.fields.get("path", [form.files[0].name])[0]
    return await run_in_threadpool(drops.upload_image, visit.workspace, path, form.files[0].content)


@router.post("/drop")
def drop(visit: Visiting, body: Drop) -> drops.DropOutcome:
    tables = [Upload(table.name, table.content) for table in body.tables]
    return drops.take_drop(visit.workspace, body.images, tables, visit.desk.reader.name, body.agreed)


@router.post("/browser-list")
def browser_list(visit: Visiting, body: BrowserList) -> str:
    return browser_lists.bring_over(visit.workspace, body.model, body.cases)


@router.post("/clear")
def clear(visit: Visiting) -> None:
    visit.workspace.clear()


@router.get("/export")
def manifest(visit: Visiting, labelled: bool = True, plan: str = "") -> dict[str, object]:
    found = export.manifest(visit.workspace, labelled, plan)
    return {"content": b64encode(found.content).decode(), "left_out": found.left_out}


@router.get("/standing")
def verdicts(visit: Visiting) -> Standing:
    visit.desk.note_standing_shown()
    return standing(visit.workspace)


@router.get("/node")
def node(request: Request, _: Visiting) -> object:
    return request.app.state.node and request.app.state.node()


@router.get("/about")
def about_the_model(request: Request) -> About:
    return about(request.app.state.predictor.card)


@router.post("/preview")
async def preview_upload(request: Request) -> JSONResponse:
    form = await read_form(request, "image", "frame")
    return JSONResponse(await on_a_worker(preview, form.views()[0]))


def _shown(visit: Visit, case: Case) -> ShownCase:
    return show_case(visit.workspace, visit.desk, case)


def _view(visit: Visit, number: int, view: int) -> View:
    pictures = visit.workspace.cases[number].state.pictures
    if view >= len(pictures):
        raise InputError(f"This case has no view {view + 1}.")
    return visit.workspace.images.view(pictures[view])


@router.get("/cases/{number}")
def show(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.workspace.cases[number])


@router.get("/cases/{number}/views/{view}")
def view_picture(visit: Visiting, number: Number, view: Number, frame: int | None = None) -> dict[str, Any]:
    own = _view(visit, number, view)
    return preview(own if frame is None else replace(own, frame=frame))


@router.get("/cases/{number}/explanation")
def grad_cam(visit: Visiting, number: Number) -> dict[str, str] | None:
    answer = show(visit, number).answer
    return explanation(visit.workspace.predictor, _view(visit, number, 0), answer) if answer else None


@router.post("/cases/{number}/label")
def label(visit: Visiting, number: Number, body: NewLabel) -> ShownCase:
    given = [own.label for own in visit.workspace.cases[number].state.opinions]
    if body.label not in ("", *visit.workspace.predictor.card.classes, *given):
        raise InputError(f"The model has no class {body.label!r}.")
    return _shown(visit, visit.desk.label(number, body.label, body.seen, body.settles))


@router.post("/cases/{number}/views/{view}/box")
def box(visit: Visiting, number: Number, view: Number, body: NewBox) -> ShownCase:
    decoded = picture(replace(_view(visit, number, view), frame=body.frame))
    fitted = fit_to_image(checked_box("The box", *body.box), decoded.image.size) if body.box else None
    frame = body.frame if decoded.frames > 1 else None
    return _shown(visit, visit.desk.set_box(number, view, fitted, frame, body.seen))


@router.post("/cases/{number}/views/{view}/image")
async def image(visit: Visiting, number: Number, view: Number, seen: int, request: Request) -> ShownCase:
    (file, *_) = (await read_form(request, "image")).files

    def replaced() -> ShownCase:
        digest = visit.workspace.images.put(file.content, file.name)
        case = visit.desk.replace_image(number, view, digest, file.name, seen)
        visit.workspace.triage.images_arrived()
        return _shown(visit, case)

    return await run_in_threadpool(replaced)


@router.post("/cases/{number}/removed")
def removed(visit: Visiting, number: Number, body: Removal) -> ShownCase:
    return _shown(visit, visit.desk.set_removed(number, body.removed))


@router.post("/cases/{number}/undo")
def undo(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.desk.undo(number))


@router.post("/cases/{number}/reveal")
def reveal(visit: Visiting, number: Number) -> ShownCase:
    return _shown(visit, visit.desk.reveal(number))


def mount(
    app: FastAPI, predictor: Predictor, workspace: Callable[[], Workspace], node: Callable[[], object] | None
) -> None:
    """Add the page and its routes to `app`. `node` returns the DICOM node's state."""
    app.state.predictor, app.state.workspace, app.state.node = predictor, workspace, node
    app.include_router(router, prefix="/page", include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_route("/", lambda _: FileResponse(_STATIC / "index.html"), include_in_schema=False)
