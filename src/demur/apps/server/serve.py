"""`demur serve`: the web workbench, the HTTP API and the DICOM node."""

import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

import uvicorn

from demur.apps.dicom_node.settings import NodeOptions, NodeSettings
from demur.apps.server.app import create_app
from demur.apps.web import is_loopback
from demur.apps.workbench.merging import open_cohort
from demur.apps.workbench.workspace import Workspace
from demur.arguments import checks_arguments
from demur.documented import documented
from demur.errors import InputError
from demur.files import PathLike
from demur.io.reading import CohortSource, Purpose, as_sources, paths_among, read_cohort
from demur.io.rows import Reading, ReadOptions
from demur.model.loaded import Model, predictor_of
from demur.progress import Notices, say
from demur.studies.options import Names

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


@checks_arguments
@documented(
    port="0 picks a free one.",
    host="The address to listen on.",
    token="A secret that clients must send.",
    workspace="A folder that keeps cases, images, results and labels.",
    keep_days="Delete the workspace's own images after this many days. Labels and results stay.",
    dicom_port="Start the DICOM node on this port. 0 picks a free one.",
    dicom_host="The address that the node listens on. Any but loopback needs `dicom_allow`.",
    dicom_title="The node's AE title.",
    dicom_allow='The callers to let in, each as `"TITLE@ADDRESS"`.',
    send_to='The archive that gets results, as `"TITLE@HOST:PORT"`. Without it, nothing is sent.',
    dicom_cert="A PEM certificate, which turns TLS on in both directions.",
    dicom_key="The certificate's private key.",
    dicom_ca="The authority that must have signed the certificates of callers and of the archive.",
)
def serve(
    model: Model | PathLike,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: str | None = None,
    workspace: PathLike | None = None,
    cohort: CohortSource | None = None,
    keep_days: float | None = None,
    dicom_port: int | None = None,
    dicom_host: str = "127.0.0.1",
    dicom_title: str = "DEMUR",
    dicom_allow: Names = None,
    send_to: str | None = None,
    dicom_cert: PathLike | None = None,
    dicom_key: PathLike | None = None,
    dicom_ca: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    **reading: Unpack[Reading],
) -> None:
    """Serve until interrupted. Any `host` but loopback needs a `token`."""
    if not is_loopback(host) and not token:
        raise InputError(f"Serving on {host} lets other machines in, so it needs a secret: set DEMUR_TOKEN or --token.")
    if workspace is None and (cohort is not None or keep_days is not None):
        raise InputError("--cohort and --keep-days need --workspace FOLDER, where the labels are kept.")
    options = NodeOptions(dicom_port, dicom_host, dicom_title, dicom_allow, send_to, dicom_cert, dicom_key, dicom_ca)
    settings, predictor = options.settings(workspace is not None), predictor_of(model, device, precision)
    with ExitStack() as stack:
        listener, opened, node = stack.enter_context(_listen(host, port)), None, None
        if workspace is not None:
            opened = Workspace(predictor, Path(workspace))
            stack.callback(opened.close)
            if cohort is not None:
                _open_cohort(opened, cohort, reading)
            opened.triage.start()
            if keep_days is not None:
                opened.keep_pixels_for(keep_days)
            node = _start_node(opened, settings, stack) if settings else None
        app = create_app(predictor, token, not is_loopback(host), workspace=opened, node=node)
        say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]} until Ctrl-C.")
        # With no logging settings, uvicorn leaves the host program's loggers as they are.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
        )
        uvicorn.Server(config).run([listener])
