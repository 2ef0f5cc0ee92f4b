"""Results that are owed to the archive.

An entry is `due`, then `packed`, then `sent`; or `refused`, and tried again later. It is `none` if the image has no
result, and `unfit` if no object can be made for it. An object is stored before it is first sent, so one that is sent
again after a crash is the same in every byte.
"""

import io
import socket
import threading
import time
from typing import Any, NamedTuple

from pydicom import dcmread, uid
from pynetdicom import AE, evt

from demur.apps.dicom_node.results import AnsweredImage, secondary_capture, structured_report
from demur.apps.dicom_node.settings import Archive, NodeSettings
from demur.apps.dicom_node.state import Live
from demur.apps.workbench.workspace import Workspace
from demur.errors import StorageError
from demur.io.dicom.header import read_elements

_AT_ONCE = 16

_TIMEOUT_SECONDS = 30
_IDLE_SECONDS, _LONGEST_PAUSE = 0.5, 30
_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 2, 60
_DUPLICATE, _WARNINGS, _OUT_OF_RESOURCES = 0x0111, range(0xB000, 0xC000), range(0xA700, 0xA800)
_READY = f"""
    SELECT DISTINCT number FROM outbox WHERE state IN ('due', 'packed', 'refused') AND due <= ?
    AND EXISTS (SELECT 1 FROM results WHERE results.number = outbox.number) LIMIT {_AT_ONCE}
"""


class Parcel(NamedTuple):
    number: int
    kind: str
    content: bytes


class Outbox:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._database = workspace, workspace.database
        self._database.write("UPDATE outbox SET due = 0 WHERE state IN ('packed', 'refused')")

    def ready(self) -> list[int]:
        return self._database.column(_READY, time.time())

    def _objects(self, number: int) -> tuple[str, dict[str, bytes]]:
        workspace = self._workspace
        state = workspace.cases[number].state
        (result,) = workspace.triage.results([(number, state)])
        if result.error or result.answer is None:
            return "none", {}
        try:
            view = workspace.images.view(state.pictures[0])
            source = read_elements(io.BytesIO(view.content or b""), "")
            image = AnsweredImage.of(number, source, view, result.answer, workspace.predictor.card)
            if not all(source.get(name) for name in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")):
                return "unfit", {}
            return "packed", {"report": structured_report(image), "picture": secondary_capture(image)}
        except Exception:  # noqa: BLE001 (one odd header must not hold up every later result)
            return "unfit", {}

    def parcels(self, number: int) -> list[Parcel]:
        if self._database.value("SELECT 1 FROM outbox WHERE number = ? AND state = 'due'", number):
            state, objects = self._objects(number)
            with self._database.transaction():
                self._database.write("UPDATE outbox SET state = ? WHERE number = ?", state, number)
                for kind, content in objects.items():
                    self._database.write(
                        "UPDATE outbox SET content = ? WHERE number = ? AND kind = ?", content, number, kind
                    )
        query = "SELECT number, kind, content FROM outbox WHERE number = ? AND content IS NOT NULL"
        return list(map(Parcel._make, self._database.rows(query, number)))

    def sent(self, parcel: Parcel) -> None:
        self._database.write(
            "UPDATE outbox SET state = 'sent', content = NULL WHERE number = ? AND kind = ?", *parcel[:2]
        )

    def put_off(self, parcel: Parcel, state: str, seconds: float) -> None:
        """Each try waits twice as long as the last, up to an hour."""
        wait = "tries = tries + 1, due = ? + min(? * (1 << min(tries, 12)), 3600)"
        self._database.write(
            f"UPDATE outbox SET state = ?, {wait} WHERE number = ? AND kind = ?",
            state,
            time.time(),
            seconds,
            *parcel[:2],
        )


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
