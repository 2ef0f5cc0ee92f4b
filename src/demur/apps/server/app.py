"""The routes. Those under /v1 are the API; those under /page serve the workbench and may change."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from demur.apps.server import answers, case_routes, list_routes
from demur.apps.server.about import About, about
from demur.apps.server.admission import Admission
from demur.apps.server.forms import read_form
from demur.apps.server.guard import Guard
from demur.apps.server.schemas import PREDICT_REQUEST, REFUSALS, ModelInfo, Prediction
from demur.apps.server.visits import UsualWorkspace
from demur.apps.workbench.drops import QuestionError
from demur.apps.workbench.workspace import Workspace
from demur.data.boxes import Box
from demur.errors import ConflictError, DemurError, InputError, LimitError, StorageError
from demur.model.card import RESEARCH_NOTICE
from demur.model.predictor import Predictor
from demur.version import __version__
from demur.workers import workers

QUEUE = 32
_STATIC = Path(__file__).with_name("static")
_STATUSES = {LimitError: 413, ConflictError: 409, QuestionError: 409, StorageError: 507}


def create_app(
    predictor: Predictor,
    token: str | None = None,
    any_host: bool = False,
    queue: int = QUEUE,
    workspace: Workspace | None = None,
    node: Callable[[], object] | None = None,
) -> FastAPI:
    """`node` gives the DICOM node's state. Whoever passes a `workspace` starts its triage, and closes it."""
    usual = UsualWorkspace(predictor)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        usual.close()

    # The interactive documentation pages load scripts from a CDN, so they are off.
    app = FastAPI(
        title="demur",
        version=__version__,
        description=RESEARCH_NOTICE,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.state.workspace, app.state.node = (lambda: workspace) if workspace else usual, node
    app.add_middleware(Admission, queue=queue)
    app.add_middleware(Guard, token=token, any_host=any_host)
    app.mount("/static", StaticFiles(directory=_STATIC))
    for router in (list_routes.router, case_routes.router):
        app.include_router(router, prefix="/page", include_in_schema=False)
    info = answers.describe(predictor)

    async def work(function: Callable[..., Any], *arguments: Any) -> JSONResponse:
        return JSONResponse(await asyncio.wrap_future(workers().submit(function, *arguments)))

    @app.exception_handler(InputError)
    @app.exception_handler(StorageError)
    async def refuse(_: Request, error: DemurError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 422))

    @app.get("/healthz")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/v1/model")
    async def model() -> ModelInfo:
        """What the model was trained on, its targets and their evidence."""
        return info

    @app.post("/v1/predict", response_model=Prediction, responses=REFUSALS, openapi_extra=PREDICT_REQUEST)
    async def predict(request: Request) -> JSONResponse:
        """Triage one case. The upload is neither kept nor logged."""
        form = await read_form(request, "image", *Box._fields, "frame", "cropped", "explain")
        own = replace(predictor, cropped=form.flag("cropped"))
        return await work(answers.predict, own, form.views(), form.flag("explain"))

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    @app.get("/page/about", include_in_schema=False)
    def in_sentences() -> About:
        return about(predictor.card)

    @app.post("/page/preview", include_in_schema=False)
    async def preview(request: Request) -> JSONResponse:
        return await work(answers.preview, (await read_form(request, "image", "frame")).views()[0])

    @app.post("/page/manifest", include_in_schema=False)
    async def manifest(request: Request) -> JSONResponse:
        return await work(answers.manifest_cases, (await read_form(request, "manifest")).files[0], info.classes)

    return app
