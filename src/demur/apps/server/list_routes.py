"""The workbench's routes for the list as a whole."""

from base64 import b64encode
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Base64Bytes, BaseModel

from demur.apps.server.forms import read_form
from demur.apps.server.visits import Visiting
from demur.apps.workbench import browser_lists, drops, export, listing
from demur.apps.workbench.standing import Standing, standing
from demur.io.tables.cells import Upload

router = APIRouter()


class ListState(BaseModel):
    stamp: str
    workspace: str
    has_folder: bool
    has_node: bool
    blind: bool
    plans: list[str]
    counts: listing.Counts
    revision: int
    trouble: str


class Table(BaseModel):
    name: str
    content: Base64Bytes


class Drop(BaseModel):
    images: list[drops.DroppedImage]
    tables: list[Table]
    agreed: bool | None = None


class BrowserList(BaseModel):
    model: str
    cases: list[browser_lists.OldCase]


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
def drop(visit: Visiting, body: Drop) -> drops.Outcome:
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
