"""Empty the outbox into the archive, for as long as the node runs."""

import io
import socket
import threading
from typing import Any

from pydicom import dcmread, uid
from pynetdicom import AE, evt

from demur.apps.dicom_node.outbox import Outbox, Parcel
from demur.apps.dicom_node.settings import Archive, NodeSettings
from demur.apps.dicom_node.state import Live
from demur.apps.workbench.workspace import Workspace
from demur.errors import StorageError

_TIMEOUT_SECONDS = 30
_IDLE_SECONDS, _LONGEST_PAUSE = 0.5, 30
_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 2, 60
_DUPLICATE, _WARNINGS, _OUT_OF_RESOURCES = 0x0111, range(0xB000, 0xC000), range(0xA700, 0xA800)


def _without_delay(event: Any) -> None:
    event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class Sender:
    def __init__(self, workspace: Workspace, settings: NodeSettings, archive: Archive, live: Live) -> None:
        self._outbox, self._archive, self._tls, self._live = Outbox(workspace), archive, settings.tls, live
        self._entity = entity = AE(settings.title)
        entity.connection_timeout = entity.acse_timeout = entity.dimse_timeout = entity.network_timeout = (
            _TIMEOUT_SECONDS
        )
        for sop_class in (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage):
            entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="demur-send", daemon=True)
        self._thread.start()

    def _send(self, association: Any, parcel: Parcel) -> None:
        result = dcmread(io.BytesIO(parcel.content))
        if result.SOPClassUID not in [context.abstract_syntax for context in association.accepted_contexts]:
            return self._outbox.put_off(parcel, "refused", _RETRY_REFUSED_SECONDS)
        status = association.send_c_store(result).get("Status")
        if status in (0, _DUPLICATE) or status in _WARNINGS:
            return self._outbox.sent(parcel)
        if status is None or status in _OUT_OF_RESOURCES:
            return self._outbox.put_off(parcel, "packed", _RETRY_SECONDS)
        return self._outbox.put_off(parcel, "refused", _RETRY_REFUSED_SECONDS)

    def _deliver(self) -> str:
        """Over one association. Gives what went wrong, if anything did."""
        archive = self._archive
        association = self._entity.associate(
            archive.host,
            archive.port,
            ae_title=archive.title,
            tls_args=(self._tls.sending, archive.host) if self._tls else None,
            evt_handlers=[(evt.EVT_CONN_OPEN, _without_delay)],
        )
        if association.is_rejected:
            return "The archive rejects this node. Check both titles, and that the archive knows this one."
        if not association.is_established:
            return "The archive can't be reached, or takes neither kind of result." + (
                " Check its TLS too." if self._tls else ""
            )
        self._live.report("sending", "")
        try:
            while numbers := self._outbox.ready():
                for parcel in (parcel for number in numbers for parcel in self._outbox.parcels(number)):
                    if self._stopping.is_set():
                        return ""
                    self._send(association, parcel)
        finally:
            association.release()
        return ""

    def _run(self) -> None:
        pause = _IDLE_SECONDS
        while not self._stopping.wait(pause):
            try:
                trouble = self._deliver() if self._outbox.ready() else ""
            except StorageError as error:
                trouble = str(error)
            except (OSError, RuntimeError, ValueError):
                trouble = "The archive can't be reached, or broke off."
            self._live.report("sending", f"{trouble} Results wait in the outbox." if trouble else "")
            pause = min(2 * pause, _LONGEST_PAUSE) if trouble else _IDLE_SECONDS

    def stop(self) -> None:
        self._stopping.set()
        self._entity.shutdown()
        self._thread.join(_RETRY_SECONDS)
