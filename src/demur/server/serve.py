"""`demur serve`: the web workbench and the HTTP API."""

import socket

import uvicorn

from demur.arguments import checks_arguments
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.inference.model import Model, predictor_of
from demur.progress import say
from demur.server.app import create_app
from demur.server.guard import is_loopback


@checks_arguments
@documented(port="0 picks a free one.", host="The address to listen on.", token="A secret that clients must send.")
def serve(
    model: Model | PathLike,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: str | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> None:
    """Serve until interrupted. Any `host` but loopback needs a `token`."""
    if not is_loopback(host) and not token:
        raise InputError(f"Serving on {host} lets other machines in, so it needs a secret: set DEMUR_TOKEN or --token.")
    app = create_app(predictor_of(model, device, precision), token, any_host=not is_loopback(host))
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {host} port {port}: {error.strerror}. Try another --port.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]} until Ctrl-C.")
        # With no logging settings, uvicorn leaves the host program's loggers as they are.
        uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, server_header=False)).run([listener])
