"""The node and its listening side: who may associate, what they may send, and how much."""

import logging
import socket
import socketserver
import threading
import warnings
from collections import Counter
from typing import Any

from pydicom import uid
from pynetdicom import AE, _config, build_context, evt
from pynetdicom.events import Event
from pynetdicom.service_class import StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import register_uid, uid_to_service_class
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from demur.apps.dicom_node.drift import DriftWatch
from demur.apps.dicom_node.intake import RETIRED_ULTRASOUND, TRIAGED_CLASSES, Live, node_state, take_in
from demur.apps.dicom_node.outbox import Gatherer, Sender
from demur.apps.dicom_node.settings import NodeSettings
from demur.apps.workbench.workspace import Workspace
from demur.errors import InputError, StorageError, option
from demur.io.dicom.frames import DECODED_SYNTAXES
from demur.progress import say

ASSOCIATIONS = 8
INSTANCE_BYTES = 512 * 2**20
IDLE_SECONDS = 60.0
_PDU_BYTES = 2**17
_LONGEST_READ = 2**20
_SUCCESS, _OUT_OF_RESOURCES = 0x0000, 0xA700
_UNKNOWN_CALLER = 1, 1, 3
"""An A-ASSOCIATE-RJ's result, source and reason (PS3.8, 9.3.4)."""


def _silence_libraries() -> None:
    """Their logs and warnings quote names, ids and UIDs."""
    _config.LOG_HANDLER_LEVEL = "none"
    for name in ("pynetdicom", "pydicom", "highdicom"):
        logger = logging.getLogger(name)
        logger.propagate, logger.handlers = False, [logging.NullHandler()]
    warnings.filterwarnings("ignore", module=r"pynetdicom|pydicom|highdicom|demur\.apps\.dicom_node")


def _contexts(proposed: list[Any]) -> list[Any]:
    """Each gets its own first usable syntax, so that the caller need not transcode. What is set aside may be in any.

    pynetdicom keeps one order of preference for a class, so each proposal is first cut down to that syntax.
    """
    syntaxes: dict[str, list[uid.UID]] = {}
    for context in proposed:
        sop_class = context.abstract_syntax
        usable = [own for own in context.transfer_syntax if own in DECODED_SYNTAXES or sop_class not in TRIAGED_CLASSES]
        if usable and uid_to_service_class(sop_class) in (StorageServiceClass, VerificationServiceClass):
            context.transfer_syntax = usable[:1]
            syntaxes.setdefault(sop_class, []).append(usable[0])
    return [build_context(sop_class, list(dict.fromkeys(own))) for sop_class, own in syntaxes.items()]


class Node:
    """It listens, and sends if it has an archive, from when it is made until it is stopped."""

    def __init__(self, workspace: Workspace, settings: NodeSettings) -> None:
        _silence_libraries()
        self._workspace, self._settings = workspace, settings
        self._live, self._drift = Live(), DriftWatch(workspace)
        for number, sop_class in enumerate(RETIRED_ULTRASOUND):
            if uid_to_service_class(sop_class) is not StorageServiceClass:
                register_uid(sop_class, f"RetiredUltrasound{number}", StorageServiceClass)
        self._entity = entity = AE(settings.title)
        entity.maximum_associations, entity.maximum_pdu_size = ASSOCIATIONS, _PDU_BYTES
        entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = IDLE_SECONDS
        entity.add_supported_context("1.2.840.10008.1.1")
        handlers: Any = [
            (evt.EVT_CONN_OPEN, self._meter),
            (evt.EVT_REQUESTED, self._negotiate),
            (evt.EVT_C_STORE, self._store),
        ]
        try:
            self._server = entity.make_server(
                (settings.host, settings.port),
                evt_handlers=handlers,
                server_class=ThreadedAssociationServer,
                request_handler=self._connect,
            )
        except OSError as error:
            raise InputError(
                f"Can't listen for DICOM on {settings.host} port {settings.port}: {error.strerror}. "
                f"Try another {option('dicom_port')}."
            ) from None
        self._server.daemon_threads = True
        self._handshakes = threading.Semaphore(2 * ASSOCIATIONS)
        self.port: int = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, name="demur-dicom", daemon=True).start()
        self._gatherer = Gatherer(workspace, settings.quiet_seconds, self._live)
        self._gatherer.start()
        self._sender = Sender(workspace, settings, settings.archive, self._live) if settings.archive else None

    @property
    def summary(self) -> str:
        settings, sending = self._settings, "It is silent: nothing is sent anywhere."
        if archive := settings.archive:
            sending = f"Results go to {archive.title} at {archive.host} port {archive.port}."
        quiet = f"A study is answered once no image has come for {settings.quiet_seconds:g} seconds."
        secure = ", with TLS" if settings.tls else ""
        return f"DICOM node {settings.title} listens on {settings.host} port {self.port}{secure}. {sending} {quiet}"

    def state(self) -> dict[str, Any]:
        return node_state(self._workspace, self._live, self.summary, self._sender is not None, self._drift.verdicts())

    def _connect(self, connection: socket.socket, address: tuple[str, int], server: Any) -> None:
        """On the connection's own thread, so that a stalled TLS handshake holds up no one else."""
        crowded = len(self._entity.active_associations) >= 2 * ASSOCIATIONS
        if not self._settings.admits(address[0]) or crowded or not self._handshakes.acquire(blocking=False):
            self._live.rejected += 1
            return connection.close()
        try:
            connection.settimeout(IDLE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls := self._settings.tls:
                connection = tls.listening.wrap_socket(connection, server_side=True)
            RequestHandler(connection, address, server)
        except OSError:
            self._live.rejected += 1
            connection.close()
        finally:
            self._handshakes.release()

    def _meter(self, event: Event) -> None:
        """pynetdicom would hold a message of any length in memory, so its reads are counted."""
        connection: Any = event.assoc.dul.socket
        read, used = connection.recv, Counter[str]()

        def metered(count: int) -> Any:
            used["bytes"] += count
            if count > _LONGEST_READ or used["bytes"] > INSTANCE_BYTES:
                self._live.too_large += 1
                raise OSError("too large")
            return read(count)

        connection.recv = metered
        event.assoc.bind(evt.EVT_DIMSE_RECV, lambda _: used.clear())

    def _negotiate(self, event: Event) -> None:
        association: Any = event.assoc
        request = association.requestor.primitive
        if self._settings.admits(association.requestor.address, request.calling_ae_title.strip()):
            association.acceptor.supported_contexts = _contexts(request.presentation_context_definition_list)
        else:
            self._live.rejected += 1
            say(
                f"DICOM node: a caller at {association.requestor.address} has a title "
                f"that {option('dicom_allow')} does not name."
            )
            association.acse.send_reject(*_UNKNOWN_CALLER)
            association.kill()

    def _store(self, event: Event) -> int:
        request: Any = event.request
        names = str(request.AffectedSOPClassUID), str(request.AffectedSOPInstanceUID)
        try:
            take_in(self._workspace, *names, event.encoded_dataset(), sends=self._settings.archive is not None)
        except StorageError as error:
            self._live.report("storing", f"Images are being refused. {error}")
            return _OUT_OF_RESOURCES
        self._live.report("storing", "")
        return _SUCCESS

    def stop(self) -> None:
        socketserver.BaseServer.shutdown(self._server)
        self._server.server_close()
        self._entity.shutdown()
        if self._sender:
            self._sender.stop()
        self._gatherer.stop()
