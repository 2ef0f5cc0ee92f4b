"""What the API and the workbench share: who may call, uploads held in memory, and pictures sent as PNGs."""

import asyncio
import base64
import io
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

from PIL import Image
from pydantic import TypeAdapter
from scipy.special import expit
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.addresses import is_loopback
from demur.data.boxes import Box, checked_box
from demur.data.case import UNUSABLE, View
from demur.errors import InputError, LimitError
from demur.io import limits, slides
from demur.io.bags import read_bag
from demur.io.formats import is_bag
from demur.io.loading import picture
from demur.io.tables.cells import Upload
from demur.io.tables.covariates import named_values
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.model.table import Answer, as_answered
from demur.report.slides import background, heat, is_at_hand, top_tiles
from demur.workers import workers

UPLOAD_BYTES = 128 * 2**20
_MAX_VIEWS = 16
_PREVIEW_SIDE, _SLIDE_SIDE = 2560, 1600

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


IDLE_SECONDS = 20.0
_BYTES_IN_HAND = 2**30


class _InMemory(MultiPartParser):
    """Starlette moves a file of over a megabyte to disk. An upload must never get there."""

    spool_max_size = 2 * UPLOAD_BYTES


@dataclass(frozen=True)
class Form:
    files: list[Upload]
    fields: dict[str, list[str]]

    def flag(self, name: str) -> bool:
        text = self.fields.get(name, [""])[0]
        try:
            return TypeAdapter(bool).validate_python(text or False)
        except ValueError:
            raise InputError(f"{name} is true or false, not {text!r}.") from None

    def _number(self, name: str, view: int) -> float | None:
        given = self.fields.get(name, [""] * len(self.files))
        if len(given) != len(self.files):
            raise InputError(f"Send {name} once for each image, or not at all.")
        try:
            return float(given[view]) if given[view] else None
        except ValueError:
            raise InputError(f"{name} is {given[view]!r}, not a number.") from None

    def _values(self, inputs: Sequence[str]) -> tuple[str, ...] | None:
        if not (texts := self.fields.get("inputs")):
            return None
        try:
            (given,) = map(TypeAdapter(dict[str, str | bool | int | float | None]).validate_json, texts)
        except ValueError:
            raise InputError('Send inputs once, as a JSON object such as {"age": 61, "sex": null}.') from None
        return named_values(given, inputs)

    def views(self, inputs: Sequence[str] = ()) -> list[View]:
        """One for each image. Several are views of one lesion. `inputs` are the model's clinical variables."""
        views, values = [], self._values(inputs)
        for number, file in enumerate(self.files):
            edges = [edge for name in Box._fields if (edge := self._number(name, number)) is not None]
            frame = self._number("frame", number)
            if len(edges) not in (0, 4):
                raise InputError("A box needs all of xmin, ymin, xmax and ymax.")
            if frame is not None and not frame.is_integer():
                raise InputError(f"frame is {frame:g}, not a whole number.")
            box = checked_box(file.name, *edges) if edges else None
            views.append(
                View(Path(file.name), None if frame is None else int(frame), box, content=file.content, values=values)
            )
        return views


async def read_form(request: Request, file_field: str, *fields: str, most: int = _MAX_VIEWS) -> Form:
    """Any field not named is refused, so nobody can think that they have set a threshold."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InputError(f"Send multipart/form-data with a file called {file_field}.")
    limits.check(int(request.headers.get("content-length", 0)), UPLOAD_BYTES, "bytes", "The upload")
    try:
        parsed = await _InMemory(request.headers, request.stream(), max_files=most, max_fields=12 * most).parse()
    except (MultiPartException, ValueError, ClientDisconnect) as error:
        raise InputError(f"The form could not be read: {error}") from None
    form = Form([], {})
    try:
        for name, value in parsed.multi_items():
            if isinstance(value, str) and name in fields:
                form.fields.setdefault(name, []).append(value.strip())
            elif not isinstance(value, str) and name == file_field:
                form.files.append(Upload(PureWindowsPath(value.filename or "").name or "upload", value.file.read()))
            else:
                raise InputError(
                    f"Unexpected field {name!r}. Send a file called "
                    f"{', and optionally '.join(filter(None, [file_field, ', '.join(fields)]))}."
                )
    finally:
        await parsed.close()
    if not form.files:
        raise InputError(f"Send a file called {file_field}.")
    return form


async def on_a_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """What `function` returns. It runs on an inference worker, so the event loop stays free."""
    return await asyncio.wrap_future(workers().submit(function, *arguments))


def scored_upload(predictor: Predictor, views: Sequence[View]) -> ScoredCase:
    """A blank image gets a tier, as in `demur predict`. One that can't be used at all is the sender's to fix."""
    (case,) = predictor.score([views], on_workers=False)
    for kind, detail in case.check.problems:
        if kind in UNUSABLE and kind != "blank":
            raise LimitError(detail) if kind == "too_large" else InputError(detail)
    return case


def _png_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _slide_explanation(predictor: Predictor, view: View) -> dict[str, Any] | None:
    (case,) = predictor.score([[view]], on_workers=False)
    if not case.tile_maps:
        return None
    (tiles,) = case.tile_maps
    under = background(view, tiles.layout)
    top = [{"picture": _png_uri(image), "place": place} for image, place in top_tiles(tiles)]
    return {
        "crop": _png_uri(under.image),
        "heat": _png_uri(heat(under, tiles.layout, expit(tiles.log_odds))),
        "tiles": top,
    }


def explanation(predictor: Predictor, view: View, answer: Answer) -> dict[str, Any] | None:
    """Of a case's first view, in the box that the answer is for."""
    card = predictor.card
    if not answer["predicted_class"]:
        return None
    if predictor.bags:
        return _slide_explanation(predictor, view)
    placed = as_answered(view, answer)
    shown = predictor.explainer(placed, [card.classes.index(answer["predicted_class"])], card.explain == "ensemble")
    return {"crop": _png_uri(shown.crop), "heat": _png_uri(shown.heat)} if shown else None


def _slide_preview(view: View, side: int) -> dict[str, Any]:
    """A slide's thumbnail, or the shape of the tissue that a file of features covers."""
    if not is_bag(view.path):
        image, (width, height) = slides.thumbnail(view.path, min(side, _SLIDE_SIDE)), slides.slide_size(view.path)
    elif layout := read_bag(view).layout:
        image = background(view, layout).image
        width, height = image.size
    else:
        raise InputError(f"{view.path.name} holds features and no coordinates, so there is no picture.")
    return {"picture": _png_uri(image), "width": width, "height": height, "pixel_aspect": 1, "frame": 0, "frames": 1}


def preview(view: View, side: int = _PREVIEW_SIDE) -> dict[str, Any]:
    """The picture as the model decodes it, so that a box drawn on it lands on the same pixels."""
    if is_bag(view.path) or is_at_hand(view):
        return _slide_preview(view, side)
    decoded = picture(view)
    image = decoded.image
    width, height = image.size
    image.thumbnail((side, side))
    shape = {"width": width, "height": height, "pixel_aspect": decoded.pixel_aspect}
    return {"picture": _png_uri(image), **shape, "frame": decoded.frame, "frames": decoded.frames}


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


class Guard:
    """Refuses a request before any of its body is read.

    Unless `any_host`, only a loopback Host is served, which stops another site from pointing its own name at this
    machine. A foreign Origin is always refused. With `open_api`, /v1 needs no token, as it stores and recalls nothing.
    """

    def __init__(self, app: ASGIApp, token: str | None, any_host: bool, open_api: bool) -> None:
        self._app, self._token, self._any_host = app, token, any_host
        self._public = ("/static/", "/v1/", "/openapi.json") if open_api else ("/static/",)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host, origin, path = headers.get("host", ""), headers.get("origin"), scope["path"]
        if not (self._any_host or _names_loopback(host)):
            return JSONResponse({"detail": "This server answers only to localhost and 127.0.0.1."}, 403)
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
        public = path in ("/", "/healthz") or path.startswith(self._public)
        sent = headers.get("authorization", "").encode("latin-1")
        if self._token and not public and not secrets.compare_digest(sent, f"Bearer {self._token}".encode()):
            return JSONResponse(
                {"detail": "Send the token as 'Authorization: Bearer TOKEN'."}, 401, {"WWW-Authenticate": "Bearer"}
            )
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, with_headers)


class Admission:
    """Bounds the uploads in hand. One takes a place only when its body is in, so a slow sender takes none."""

    def __init__(self, app: ASGIApp, queue: int) -> None:
        self._app, self._places, self._bytes = app, queue, _BYTES_IN_HAND

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        is_upload = Headers(scope=scope).get("content-type", "").lower().startswith("multipart/")
        received, places, whole = 0, 0, False

        async def admitted() -> Message:
            nonlocal received, places, whole
            if whole:
                return await receive()
            try:
                message = await asyncio.wait_for(receive(), IDLE_SECONDS)
            except TimeoutError:
                raise HTTPException(408, "The upload stalled.", {"Connection": "close"}) from None
            size, whole = len(message.get("body", b"")), not message.get("more_body")
            received, self._bytes = received + size, self._bytes - size
            if received > UPLOAD_BYTES:
                raise HTTPException(413, f"The upload is past the limit of {UPLOAD_BYTES:,} bytes.")
            if is_upload and (self._bytes < 0 or self._places <= 0):
                raise HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})
            if is_upload and whole:
                places, self._places = 1, self._places - 1
            return message

        try:
            await self._app(scope, admitted, send)
        finally:
            self._places, self._bytes = self._places + places, self._bytes + received
