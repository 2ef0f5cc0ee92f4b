"""The routes. Those under /v1 are the API; those under /page serve the workbench and may change."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from demur.errors import InputError, LimitError
from demur.images.boxes import Box
from demur.inference.predictor import Predictor
from demur.schema.model import RESEARCH_NOTICE
from demur.server import answers
from demur.server.forms import read_form
from demur.server.guard import Guard
from demur.server.schemas import PREDICT_REQUEST, REFUSALS, ModelInfo, Prediction
from demur.version import __version__
from demur.workers import workers

QUEUE = 32
_STATIC = Path(__file__).with_name("static")


def create_app(predictor: Predictor, token: str | None = None, any_host: bool = False, queue: int = QUEUE) -> FastAPI:
    # The interactive documentation pages load scripts from a CDN, so they are off.
    app = FastAPI(title="demur", version=__version__, description=RESEARCH_NOTICE, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token, any_host=any_host, queue=queue)
    app.mount("/static", StaticFiles(directory=_STATIC))
    info = answers.describe(predictor)

    async def work(function: Callable[..., Any], *arguments: Any) -> JSONResponse:
        return JSONResponse(await asyncio.wrap_future(workers().submit(function, *arguments)))

    @app.exception_handler(InputError)
    async def refuse(_: Request, error: InputError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 413 if isinstance(error, LimitError) else 422)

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

    @app.post("/page/preview", include_in_schema=False)
    async def preview(request: Request) -> JSONResponse:
        return await work(answers.preview, (await read_form(request, "image", "frame")).views()[0])

    @app.post("/page/manifest", include_in_schema=False)
    async def manifest(request: Request) -> JSONResponse:
        return await work(answers.manifest_cases, (await read_form(request, "manifest")).files[0], info.classes)

    return app
