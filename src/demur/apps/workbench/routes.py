"""The page and its routes, which are private and may change. No request names a file.

Every route that tells anything of the workspace, or gives an answer, takes the reader's `Desk`.
"""

import pathlib
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Base64Bytes, BaseModel

from demur.apps.web import explanation, on_a_worker, preview, read_form, scored_upload
from demur.apps.workbench import browser_lists, drops, export, joining, showing
from demur.apps.workbench.about import about
from demur.apps.workbench.answers import result_of, shown_result
from demur.apps.workbench.desk import Desk, QuestionError
from demur.apps.workbench.showing import Shown, show_entry
from demur.apps.workbench.standing import Standing, standing
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box, checked_box, fit_to_image
from demur.data.case import View
from demur.data.labels import class_key
from demur.data.policy import LABEL_SOURCES
from demur.errors import InputError, StorageError
from demur.io.loading import picture
from demur.io.tables.cells import Upload
from demur.model.predictor import Predictor

_STATIC = pathlib.Path(__file__).with_name("static")
_THUMBNAIL_SIDE = 160
router = APIRouter()


def _name(demur_reader: Annotated[str, Header(max_length=600)] = "") -> str:
    return " ".join(unquote(demur_reader).split())


Name = Annotated[str, Depends(_name)]


def _desk(request: Request, name: Name, demur_stamp: Annotated[str, Header()] = "") -> Desk:
    """A page that was opened on another model or workspace is turned away: its case 5 may be another patient."""
    desk = Desk.of(request.app.state.workspace(), name or "unnamed reader")
    if demur_stamp not in ("", desk.stamp):
        raise HTTPException(412, "The server now has another model or workspace.")
    return desk


def _reading(desk: Annotated[Desk, Depends(_desk)]) -> Iterator[Desk]:
    """A case may arrive while the request is answered, so what was shown is noted after it too."""
    desk.note_answers_shown()
    yield desk
    with suppress(StorageError):
        desk.note_answers_shown()


AtDesk = Annotated[Desk, Depends(_reading)]
Number = Annotated[int, Path(ge=0, lt=2**63)]
Revision = Annotated[int, Body()]
Text = Annotated[str, Body()]
Switch = Annotated[bool, Body(embed=True)]
Answers = Annotated[dict[str, bool], Body(embed=True, default_factory=dict)]
"""The user's answers to the questions that this request has raised so far."""


class DroppedTable(BaseModel):
    name: str
    content: Base64Bytes


@router.post("/reader")
def set_blind(desk: Annotated[Desk, Depends(_desk)], blind: Switch) -> None:
    desk.set_blind(blind)


@router.get("/state")
def state(desk: AtDesk, request: Request) -> dict[str, Any]:
    workspace = desk.workspace
    return {
        "stamp": desk.stamp,
        "workspace": workspace.id,
        "has_folder": workspace.folder is not None,
        "has_node": request.app.state.node is not None,
        "blind": desk.blind,
        "plans": showing.plans(desk),
        "counts": showing.counts(desk),
        "touched": workspace.database.value("SELECT max(touched) FROM cases") or 0,
        "trouble": workspace.triage.trouble,
    }


@router.get("/order")
def order(
    desk: AtDesk,
    show: showing.Show = "all",
    sort: showing.Sort = "added",
    search: Annotated[str, Query(max_length=200)] = "",
) -> list[int]:
    return showing.order(desk, show, sort, search)


@router.get("/rows")
def rows(desk: AtDesk, number: Annotated[list[int], Query(max_length=500)]) -> list[showing.ListRow]:
    return showing.rows(desk, number)


@router.post("/files")
async def upload(desk: AtDesk, request: Request) -> drops.DroppedImage:
    form = await read_form(request, "image", "path")
    path = form.fields.get("path", [form.files[0].name])[0]
    return await run_in_threadpool(drops.upload_image, desk.workspace, path, form.files[0].content)


@router.post("/drop")
def drop(desk: AtDesk, images: list[drops.DroppedImage], tables: list[DroppedTable], answers: Answers) -> list[str]:
    uploads = [Upload(table.name, table.content) for table in tables]
    return drops.take_drop(desk.workspace, images, uploads, desk.name, answers)


@router.post("/drop/cancel")
def cancel_drop(desk: AtDesk, images: Annotated[list[drops.DroppedImage], Body(embed=True)]) -> None:
    desk.workspace.images.discard_unused(own.digest for own in images)


@router.post("/join")
def join(
    desk: AtDesk, table: DroppedTable, settings: joining.Settings, answers: Answers, apply: Switch = False
) -> joining.Preview:
    return joining.join(desk, Upload(table.name, table.content), settings, apply, answers.get("unblind", False))


@router.post("/browser-list")
def browser_list(desk: AtDesk, model: Text, cases: list[browser_lists.OldCase]) -> str:
    return browser_lists.bring_over(desk.workspace, model, cases)


@router.post("/clear")
def clear(desk: AtDesk) -> None:
    desk.workspace.clear()


@router.get("/exports")
def export_choices(desk: AtDesk) -> list[dict[str, str]]:
    return [choice._asdict() for choice in export.choices(desk.workspace)]


@router.post("/export")
def manifest(
    desk: AtDesk, unit: Annotated[export.Unit, Body()], answers: Answers, plan: Text = ""
) -> dict[str, object]:
    content, notes = export.manifest(desk, unit, plan, answers.get("unblind", False))
    return {"content": b64encode(content).decode(), "notes": notes}


@router.get("/standing")
def verdicts(desk: AtDesk) -> Standing:
    return standing(desk)


@router.post("/standing")
def unblinding_verdicts(desk: AtDesk, answers: Answers) -> Standing:
    return standing(desk, answers.get("unblind", False))


@router.get("/node")
def node(request: Request, desk: AtDesk) -> dict[str, Any] | None:
    """The drift alarm rests on the model's answers."""
    found: dict[str, Any] | None = request.app.state.node and request.app.state.node()
    return found and found | ({"drift": None} if desk.blind else {})


@router.get("/about")
def about_the_model(request: Request) -> dict[str, object]:
    return about(request.app.state.predictor)


@router.post("/preview")
async def preview_upload(request: Request) -> JSONResponse:
    form = await read_form(request, "image", "frame")
    return JSONResponse(await on_a_worker(preview, form.views()[0]))


def _not_blind(request: Request, name: Name) -> None:
    """Only a server with no workspace of its own answers someone who has not said who they are."""
    if (name or request.app.state.has_workspace) and _desk(request, name).blind:
        raise InputError("Blind labelling is on, so no answer is shown. Turn it off in the worklist.")


def _one_case(predictor: Predictor, views: list[View], explain: bool) -> object:
    shown = shown_result(result_of(predictor, views, scored_upload(predictor, views)))
    return explanation(predictor, views[0], shown["answer"]) if explain else shown


@router.post("/answer", dependencies=[Depends(_not_blind)])
async def answer(request: Request) -> Any:
    """For an image that is not kept."""
    form = await read_form(request, "image", *Box._fields, "frame", "cropped", "explain")
    predictor = replace(request.app.state.predictor, cropped=form.flag("cropped"))
    return await on_a_worker(_one_case, predictor, form.views(), form.flag("explain"))


def _view(desk: Desk, number: int, view: int) -> View:
    pictures = desk.workspace.cases[number].state.pictures
    if view >= len(pictures):
        raise InputError(f"This case has no view {view + 1}.")
    return desk.workspace.images.view(pictures[view])


@router.get("/cases/{number}")
def show(desk: AtDesk, number: Number) -> Shown:
    return show_entry(desk, desk.workspace.cases[number])


@router.get("/cases/{number}/views/{view}")
def view_picture(
    desk: AtDesk, number: Number, view: Number, frame: int | None = None, small: bool = False
) -> dict[str, Any]:
    own = _view(desk, number, view)
    own = own if frame is None else replace(own, frame=frame)
    return preview(own, _THUMBNAIL_SIDE) if small else preview(own)


@router.get("/cases/{number}/explanation")
def grad_cam(desk: AtDesk, number: Number) -> dict[str, Any] | None:
    """Of the riskiest lesion's key frame, or else of the first view."""
    shown = show(desk, number)
    if not shown["answer"]:
        return None
    view = _view(desk, shown["frames"][0]["number"], shown["frames"][0]["view"])
    if shown["lesions"]:
        key = shown["lesions"][0].sightings[0]
        view = replace(view, box=key.box, frame=key.frame)
    return explanation(desk.workspace.predictor, view, shown["answer"] | {"box_source": ""})


@router.post("/cases/{number}/label")
def set_label(
    desk: AtDesk, number: Number, label: Text, seen: Revision, source: Text = "reading", settles: Switch = False
) -> Shown:
    given = [own.label for own in desk.workspace.cases[number].state.opinions if settles]
    if class_key(label) not in map(class_key, ("", *desk.workspace.predictor.card.classes, *given)):
        raise InputError(f"The model has no class {label!r}.")
    if source not in LABEL_SOURCES:
        raise InputError(f"A label's source is one of {', '.join(LABEL_SOURCES)}.")
    return show_entry(desk, desk.label(number, label, seen, source, settles))


@router.post("/cases/{number}/views/{view}/box")
def set_box(
    desk: AtDesk,
    number: Number,
    view: Number,
    seen: Revision,
    box: Annotated[tuple[float, float, float, float] | None, Body()] = None,
    frame: Annotated[int | None, Body(ge=0)] = None,
) -> Shown:
    decoded = picture(replace(_view(desk, number, view), frame=frame))
    fitted = fit_to_image(checked_box("The box", *box), decoded.image.size) if box else None
    return show_entry(desk, desk.set_box(number, view, fitted, frame if decoded.frames > 1 else None, seen))


@router.post("/cases/{number}/views/{view}/image")
async def replace_image(desk: AtDesk, number: Number, view: Number, seen: int, request: Request) -> Shown:
    (file, *_) = (await read_form(request, "image")).files

    def replaced() -> Shown:
        digest = desk.workspace.images.put(file.content, file.name)
        case = desk.replace_image(number, view, digest, file.name, seen)
        desk.workspace.triage.images_arrived()
        return show_entry(desk, case)

    return await run_in_threadpool(replaced)


@router.post("/cases/{number}/removed")
def set_removed(desk: AtDesk, number: Number, removed: Switch) -> Shown:
    return show_entry(desk, desk.set_removed(number, removed))


@router.post("/cases/{number}/undo")
def undo(desk: AtDesk, number: Number) -> Shown:
    return show_entry(desk, desk.undo(number))


@router.post("/cases/{number}/reveal")
def reveal(desk: AtDesk, number: Number) -> Shown:
    return show_entry(desk, desk.reveal(number))


async def _ask(_: Request, error: Any) -> JSONResponse:
    return JSONResponse({"detail": str(error), "key": error.key, "yes": error.yes, "no": error.no}, 409)


def mount(
    app: FastAPI,
    predictor: Predictor,
    workspace: Callable[[], Workspace],
    has_workspace: bool,
    node: Callable[[], dict[str, Any]] | None,
) -> None:
    """Add the page and its routes to `app`. `node` returns the DICOM node's state."""
    app.state.predictor, app.state.node = predictor, node
    app.state.workspace, app.state.has_workspace = workspace, has_workspace
    app.include_router(router, prefix="/page", include_in_schema=False)
    app.add_exception_handler(QuestionError, _ask)
    app.mount("/static", StaticFiles(directory=_STATIC))
    app.add_route("/", lambda _: FileResponse(_STATIC / "index.html"), include_in_schema=False)
