"""Who may talk to the server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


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
