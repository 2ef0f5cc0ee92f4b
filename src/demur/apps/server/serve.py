"""`demur serve`: the web workbench, the HTTP API and the DICOM node."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import uvicorn

from demur.apps.dicom_node.settings import NodeOptions, NodeSettings
from demur.apps.server.app import create_app
from demur.apps.web import is_loopback
from demur.apps.workbench.merging import open_cohort
from demur.apps.workbench.workspace import Workspace
from demur.arguments import command, values_of
from demur.errors import InputError
from demur.io.reading import CohortSource, Purpose, as_sources, paths_among, read_cohort
from demur.io.rows import ReadOptions
from demur.model.loaded import predictor_of
from demur.options import DicomOptions, Reading, ServeOptions
from demur.progress import Notices, say

_SECONDS_TO_FINISH = 3


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Can't listen on {host} port {port}: {error.strerror}. Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_cohort(workspace: Workspace, cohort: CohortSource, reading: Reading) -> None:
    """Its labels may become a reference standard, so a doubt about them or about its patients stops it."""
    card = workspace.predictor.card
    purpose = Purpose(card.positive, card.classes, card.inputs.mask_cases == "components")
    read = read_cohort(as_sources([cohort]), ReadOptions.of(reading), Notices(), purpose)
    say(" ".join(open_cohort(workspace, read, next(iter(paths_among([cohort])), None))))


def _start_node(workspace: Workspace, settings: NodeSettings, stack: ExitStack) -> Callable[[], object]:
    from demur.apps.dicom_node.node import Node

    node = Node(workspace, settings)
    stack.callback(node.stop)
    say(node.summary)
    say(f"{workspace.folder} will hold patient data. Only its owner can open it, and it is not encrypted.")
    if workspace.predictor.needs_box:
        say("Note: This model finds no lesions itself, so every image that arrives goes to review until it has a box.")
    return node.state


@command(ServeOptions)
def serve(options: ServeOptions) -> None:
    """Serve until interrupted. Any `host` but loopback needs a `token`."""
    host = options.host
    if not is_loopback(host) and not options.token:
        raise InputError(f"Serving on {host} lets other machines in, so it needs a secret: set DEMUR_TOKEN or --token.")
    if options.workspace is None and (options.cohort is not None or options.keep_days is not None):
        raise InputError("--cohort and --keep-days need --workspace FOLDER, where the labels are kept.")
    settings = NodeOptions(**values_of(options, DicomOptions)).settings(options.workspace is not None)
    predictor = predictor_of(options.model, options.device, options.precision)
    with ExitStack() as stack:
        listener, opened, node = stack.enter_context(_listen(host, options.port)), None, None
        if options.workspace is not None:
            opened = Workspace(predictor, Path(options.workspace))
            stack.callback(opened.close)
            if options.cohort is not None:
                _open_cohort(opened, options.cohort, options)
            opened.triage.start()
            if options.keep_days is not None:
                opened.keep_pixels_for(options.keep_days)
            node = _start_node(opened, settings, stack) if settings else None
        app = create_app(predictor, options.token, not is_loopback(host), workspace=opened, node=node)
        say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]} until Ctrl-C.")
        # With no logging settings, uvicorn leaves the host program's loggers as they are.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
        )
        uvicorn.Server(config).run([listener])
