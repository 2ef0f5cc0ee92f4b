"""How many requests are in hand at once. One takes a place only when its body is in, so a slow sender takes none."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.apps.server import forms

IDLE_SECONDS = 20.0
_BYTES_IN_HAND = 2**30


def _busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})


class Admission:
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
            if received > forms.UPLOAD_BYTES:
                raise HTTPException(413, f"The upload is past the limit of {forms.UPLOAD_BYTES:,} bytes.")
            if is_upload and (self._bytes < 0 or self._places <= 0):
                raise _busy()
            if is_upload and whole:
                places, self._places = 1, self._places - 1
            return message

        try:
            await self._app(scope, admitted, send)
        finally:
            self._places, self._bytes = self._places + places, self._bytes + received
