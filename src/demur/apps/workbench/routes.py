"""The page and its routes, which are private and may change. No request names a file."""

import pathlib
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Base64Bytes, BaseModel

from demur.apps.web import explanation, on_a_worker, preview, read_form
from demur.apps.workbench import drops, merging, reading
from demur.apps.workbench.cases import Reader
from demur.apps.workbench.reading import Desk, ShownCase, show_case
from demur.apps.workbench.standing import Standing, about, standing
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import checked_box, fit_to_image
from demur.data.case import View
from demur.errors import InputError
from demur.io.loading import picture
from demur.io.tables.cells import Upload
from demur.model.predictor import Predictor

_STATIC = pathlib.Path(__file__).with_name("static")
router = APIRouter()


def _desk(
    request: Request,
    demur_reader: Annotated[str, Header(max_length=600)] = "",
    demur_blind: Annotated[Literal["yes", "no", "auto"], Header()] = "auto",
    demur_stamp: Annotated[str, Header()] = "",
) -> Desk:
    """A page that was opened on another model or workspace is turned away: its case 5 may be another patient."""
    workspace = request.app.state.workspace()
    blind = bool(reading.plans(workspace)) if demur_blind == "auto" else demur_blind == "yes"
    desk = Desk(workspace, Reader(" ".join(unquote(demur_reader).split()) or "unnamed reader", blind))
    if demur_stamp not in ("", desk.stamp):
        raise HTTPException(412, "The server now has another model or workspace.")
    return desk


AtDesk = Annotated[Desk, Depends(_desk)]
Number = Annotated[int, Path(ge=0, lt=2**63)]
Revision = Annotated[int, Body()]
Text = Annotated[str, Body()]
Switch = Annotated[bool, Body(embed=True)]


class DroppedTable(BaseModel):
    name: str
    content: Base64Bytes


@router.get("/state")
def state(desk: AtDesk, request: Request) -> dict[str, Any]:
    workspace = desk.workspace
    return {
        "stamp": desk.stamp,
        "workspace": workspace.id,
        "has_folder": workspace.folder is not None,
        "has_node": request.app.state.node is not None,
        "blind": desk.reader.blind,
        "plans": reading.plans(workspace),
        "counts": reading.counts(workspace, desk.reader),
        "revision": workspace.database.value("SELECT max(revision) FROM changes") or 0,
        "trouble": workspace.triage.trouble,
    }


@router.get("/order")
def order(
    desk: AtDesk,
    show: reading.Show = "all",
    sort: reading.Sort = "added",
    search: Annotated[str, Query(max_length=200)] = "",
) -> list[int]:
    desk.note_answers_shown()
    return reading.order(desk.workspace, desk.reader, show, sort, search)


@router.get("/rows")
def rows(desk: AtDesk, number: Annotated[list[int], Query(max_length=500)]) -> list[reading.ListRow]:
    desk.note_answers_shown()
    return reading.rows(desk.workspace, desk.reader, number)


@router.post("/files")
async def upload(desk: AtDesk, request: Request) -> drops.DroppedImage:
    form = await read_form(request, "image", "path")
    path = form.fields.get("path", [form.files[0].name])[0]
    return await run_in_threadpool(drops.upload_image, desk.workspace, path, form.files[0].content)


@router.post("/drop")
def drop(
    desk: AtDesk,
    images: list[drops.DroppedImage],
    tables: list[DroppedTable],
    agreed: Annotated[bool | None, Body()] = None,
) -> dict[str, list[str]]:
    uploads = [Upload(table.name, table.content) for table in tables]
    return drops.take_drop(desk.workspace, images, uploads, desk.reader.name, agreed)


@router.post("/browser-list")
def browser_list(desk: AtDesk, model: Text, cases: list[drops.OldCase]) -> str:
    return drops.bring_over(desk.workspace, model, cases)


@router.post("/clear")
def clear(desk: AtDesk) -> None:
    desk.workspace.clear()


@router.get("/export")
def manifest(desk: AtDesk, plan: str = "") -> dict[str, object]:
    content, notes = merging.manifest(desk.workspace, plan)
    return {"content": b64encode(content).decode(), "notes": notes}


@router.get("/standing")
def verdicts(desk: AtDesk) -> Standing:
    desk.note_standing_shown()
    return standing(desk.workspace)


@router.get("/node")
def node(request: Request, _: AtDesk) -> object:
    return request.app.state.node and request.app.state.node()


@router.get("/about")
def about_the_model(request: Request) -> dict[str, object]:
    return about(request.app.state.predictor)


@router.post("/preview")
async def preview_upload(request: Request) -> JSONResponse:
    form = await read_form(request, "image", "frame")
    return JSONResponse(await on_a_worker(preview, form.views()[0]))


def _view(desk: Desk, number: int, view: int) -> View:
    pictures = desk.workspace.cases[number].state.pictures
    if view >= len(pictures):
        raise InputError(f"This case has no view {view + 1}.")
    return desk.workspace.images.view(pictures[view])


@router.get("/cases/{number}")
def show(desk: AtDesk, number: Number) -> ShownCase:
    return show_case(desk, desk.workspace.cases[number])


@router.get("/cases/{number}/views/{view}")
def view_picture(desk: AtDesk, number: Number, view: Number, frame: int | None = None) -> dict[str, Any]:
    own = _view(desk, number, view)
    return preview(own if frame is None else replace(own, frame=frame))


@router.get("/cases/{number}/explanation")
def grad_cam(desk: AtDesk, number: Number) -> dict[str, str] | None:
    answer = show(desk, number)["answer"]
    return explanation(desk.workspace.predictor, _view(desk, number, 0), answer) if answer else None


@router.post("/cases/{number}/label")
def set_label(desk: AtDesk, number: Number, label: Text, seen: Revision, settles: Switch = False) -> ShownCase:
    given = [own.label for own in desk.workspace.cases[number].state.opinions]
    if label not in ("", *desk.workspace.predictor.card.classes, *given):
        raise InputError(f"The model has no class {label!r}.")
    return show_case(desk, desk.label(number, label, seen, settles))


@router.post("/cases/{number}/views/{view}/box")
def set_box(
    desk: AtDesk,
    number: Number,
    view: Number,
    seen: Revision,
    box: Annotated[tuple[float, float, float, float] | None, Body()] = None,
    frame: Annotated[int | None, Body(ge=0)] = None,
) -> ShownCase:
    decoded = picture(replace(_view(desk, number, view), frame=frame))
    fitted = fit_to_image(checked_box("The box", *box), decoded.image.size) if box else None
    return show_case(desk, desk.set_box(number, view, fitted, frame if decoded.frames > 1 else None, seen))


@router.post("/cases/{number}/views/{view}/image")
async def replace_image(desk: AtDesk, number: Number, view: Number, seen: int, request: Request) -> ShownCase:
    (file, *_) = (await read_form(request, "image")).files

    def replaced() -> ShownCase:
        digest = desk.workspace.images.put(file.content, file.name)
        case = desk.replace_image(number, view, digest, file.name, seen)
        desk.workspace.triage.images_arrived()
        return show_case(desk, case)

    return await run_in_threadpool(replaced)


@router.post("/cases/{number}/removed")
def set_removed(desk: AtDesk, number: Number, removed: Switch) -> ShownCase:
    return show_case(desk, desk.set_removed(number, removed))


@router.post("/cases/{number}/undo")
def undo(desk: AtDesk, number: Number) -> ShownCase:
    return show_case(desk, desk.undo(number))


@router.post("/cases/{number}/reveal")
def reveal(desk: AtDesk, number: Number) -> ShownCase:
    return show_case(desk, desk.reveal(number))


def mount(
    app: FastAPI, predictor: Predictor, workspace: Callable[[], Workspace], node: Callable[[], object] | None
) -> None:
    """Add the page and its routes to `app`. `node` returns the DICOM node's state."""
    app.state.predictor, app.state.workspace, app.state.node = predictor, workspace, node
    app.include_router(router, prefix="/page", include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_route("/", lambda _: FileResponse(_STATIC / "index.html"), include_in_schema=False)
