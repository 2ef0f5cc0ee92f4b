"""The node's parts, started and stopped together."""

import logging
import warnings

from pynetdicom import _config

from demur.apps.dicom_node.drift import DriftWatch
from demur.apps.dicom_node.listener import Listener
from demur.apps.dicom_node.sender import Sender
from demur.apps.dicom_node.settings import NodeSettings
from demur.apps.dicom_node.state import Live, NodeState, node_state
from demur.apps.workbench.workspace import Workspace


def _silence_libraries() -> None:
    """Their logs and warnings quote names, ids and UIDs."""
    _config.LOG_HANDLER_LEVEL = "none"
    for name in ("pynetdicom", "pydicom", "highdicom"):
        logger = logging.getLogger(name)
        logger.propagate, logger.handlers = False, [logging.NullHandler()]
    warnings.filterwarnings("ignore", module=r"pynetdicom|pydicom|highdicom|demur\.pacs")


class Node:
    def __init__(self, workspace: Workspace, settings: NodeSettings) -> None:
        _silence_libraries()
        self._workspace, self._live, self._drift = workspace, Live(), DriftWatch(workspace)
        self._listener, archive = Listener(workspace, settings, self._live), settings.archive
        self._sender = Sender(workspace, settings, archive, self._live) if archive else None
        self.port = self._listener.port
        sending = (
            f"Results go to {archive.title} at {archive.host} port {archive.port}."
            if archive
            else "It is silent: nothing is sent anywhere."
        )
        secure = ", with TLS" if settings.tls else ""
        self.summary = f"DICOM node {settings.title} listens on {settings.host} port {self.port}{secure}. {sending}"

    def state(self) -> NodeState:
        return node_state(self._workspace, self._live, self.summary, self._sender is not None, self._drift.verdicts())

    def stop(self) -> None:
        self._listener.stop()
        if self._sender:
            self._sender.stop()
