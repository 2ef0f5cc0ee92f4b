"""Middleware that limits who may call the server, and how many uploads it holds at once."""

import asyncio
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demur.apps.web import UPLOAD_BYTES, is_loopback

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}

IDLE_SECONDS = 20.0
_BYTES_IN_HAND = 2**30


def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False


class Guard:
    """Refuses a request before any of its body is read.

    Without a token, only a loopback Host is served, which stops another site from pointing its own
    name at this machine. With one, the token does that job. A foreign Origin is always refused.
    """

    def __init__(self, app: ASGIApp, token: str | None, any_host: bool) -> None:
        self._app, self._token, self._any_host = app, token, any_host

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        host, origin, path = headers.get("host", ""), headers.get("origin"), scope["path"]
        if not (self._any_host or _names_loopback(host)):
            return JSONResponse({"detail": "This server answers only to localhost and 127.0.0.1."}, 403)
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return JSONResponse({"detail": "Requests from other sites are refused."}, 403)
        public = path in ("/", "/healthz") or path.startswith("/static/")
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


def _busy() -> HTTPException:
    return HTTPException(503, "The queue is full. Try again shortly.", {"Retry-After": "1"})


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
                raise _busy()
            if is_upload and whole:
                places, self._places = 1, self._places - 1
            return message

        try:
            await self._app(scope, admitted, send)
        finally:
            self._places, self._bytes = self._places + places, self._bytes + received
