"""What the HTTP API and the workbench share: images that come in as forms, held in memory, and go out as PNGs."""

import asyncio
import base64
import io
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from PIL import Image
from pydantic import TypeAdapter
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from demur.data.boxes import Box, checked_box
from demur.data.case import View
from demur.errors import InputError
from demur.io import limits
from demur.io.loading import picture
from demur.io.tables.cells import Upload
from demur.model.predictor import Predictor
from demur.model.table import Answer, as_answered
from demur.workers import workers

UPLOAD_BYTES = 128 * 2**20
_MAX_VIEWS = 16
_PREVIEW_SIDE = 2560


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

    def views(self) -> list[View]:
        """One for each image. Several are views of one lesion."""
        views = []
        for number, file in enumerate(self.files):
            edges = [edge for name in Box._fields if (edge := self._number(name, number)) is not None]
            frame = self._number("frame", number)
            if len(edges) not in (0, 4):
                raise InputError("A box needs all of xmin, ymin, xmax and ymax.")
            if frame is not None and not frame.is_integer():
                raise InputError(f"frame is {frame:g}, not a whole number.")
            box = checked_box(file.name, *edges) if edges else None
            views.append(View(Path(file.name), None if frame is None else int(frame), box, content=file.content))
        return views


async def read_form(request: Request, file_field: str, *fields: str) -> Form:
    """Any field not named is refused, so nobody can think that they have set a threshold."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InputError(f"Send multipart/form-data with a file called {file_field}.")
    limits.check(int(request.headers.get("content-length", 0)), UPLOAD_BYTES, "bytes", "The upload")
    try:
        parsed = await _InMemory(request.headers, request.stream(), max_files=_MAX_VIEWS, max_fields=200).parse()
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


def _png_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def explanation(predictor: Predictor, view: View, answer: Answer) -> dict[str, str] | None:
    """Of a case's first view, in the box that the answer is for."""
    card = predictor.card
    if not answer["predicted_class"]:
        return None
    placed = as_answered(view, answer)
    shown = predictor.explainer(placed, [card.classes.index(answer["predicted_class"])], card.explain == "ensemble")
    return {"crop": _png_uri(shown.crop), "heat": _png_uri(shown.heat)} if shown else None


def preview(view: View) -> dict[str, Any]:
    """The picture as the model decodes it, so that a box drawn on it lands on the same pixels."""
    decoded = picture(view)
    image = decoded.image
    width, height = image.size
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    shape = {"width": width, "height": height, "pixel_aspect": decoded.pixel_aspect}
    return {"picture": _png_uri(image), **shape, "frame": decoded.frame, "frames": decoded.frames}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
