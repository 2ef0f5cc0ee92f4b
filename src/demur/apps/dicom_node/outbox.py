"""Studies that have gone quiet are answered, and their results wait in the outbox until the archive has them.

An instance's stage is `to_score` or `to_send` until its study is answered, then `done`, or `unfit` if no report can be
made. An object is `packed`, then `sent`; or `refused`, and tried again later. It is stored before it is first sent, so
one that is sent again after a crash is the same in every byte. If the answer key changes first, it is `withdrawn`.
"""

import io
import json
import socket
import ssl
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydicom import dcmread, uid
from pynetdicom import AE, evt
from pynetdicom.status import STATUS_WARNING, code_to_category

from demur.apps.dicom_node.intake import Live
from demur.apps.dicom_node.results import AnsweredExam, referable_headers, secondary_capture, structured_report
from demur.apps.dicom_node.settings import Archive, NodeSettings
from demur.apps.workbench.cases import Case, joint_inputs
from demur.apps.workbench.workspace import Workspace
from demur.errors import StorageError

_AT_ONCE = 16

_TIMEOUT_SECONDS = 30
_IDLE_SECONDS, _LONGEST_PAUSE = 0.5, 30
_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 2, 60
_DUPLICATE, _OUT_OF_RESOURCES = 0x0111, range(0xA700, 0xA800)

_UNSENT = "state IN ('packed', 'refused')"
_UNANSWERED = "(SELECT study FROM instances WHERE stage IN ('to_score', 'to_send'))"
_EXAMS = "SELECT exam FROM cases WHERE study_key IN"
_QUIET = f"""
    SELECT study, max(arrived), max(stage = 'to_send') FROM instances WHERE study IN {_UNANSWERED}
    GROUP BY study HAVING max(arrived) <= ? ORDER BY min(number) LIMIT 1
"""
_PACK = """
    INSERT INTO outbox (state, kind, content, series, uid, model, study, images, inputs)
    VALUES ('packed', ?, ?, ?, ?, ?, ?, ?, ?)
"""


class Gatherer:
    """Answers each study once it is quiet. The wait starts again with the node, as an archive may have more to send."""

    def __init__(self, workspace: Workspace, quiet_seconds: float, live: Live) -> None:
        self._workspace, self._database, self._live = workspace, workspace.database, live
        self._quiet_seconds, self._started = quiet_seconds, time.time()
        self._key = workspace.predictor.answer_key
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="demur-gather", daemon=True)
        stale, write = f"FROM outbox WHERE {_UNSENT} AND model != ?", self._database.write
        with self._database.transaction():
            write(f"UPDATE instances SET stage = 'to_send' WHERE study IN (SELECT study {stale})", self._key)
            write(f"UPDATE outbox SET inputs = NULL WHERE inputs IN (SELECT inputs {stale})", self._key)
            write(f"UPDATE outbox SET state = 'withdrawn', content = NULL WHERE {_UNSENT} AND model != ?", self._key)
            write(f"UPDATE cases SET receiving = 1 WHERE number IN ({_EXAMS} {_UNANSWERED})")

    def _objects(self, study: str, exam: Case, images: Sequence[Case]) -> list[tuple[object, ...]] | None:
        """Rows for the outbox: none if the exam is as it was last reported. None if no report can be made."""
        query = "SELECT series, uid, images, inputs FROM outbox WHERE study = ? AND kind = 'report' ORDER BY number"
        reports, numbers, inputs = (
            self._database.rows(query, study),
            [own.number for own in images],
            joint_inputs(images),
        )
        earlier = [own for own in reports if not set(numbers).isdisjoint(json.loads(own[2]))]
        if earlier and earlier[-1][3] == inputs:
            return []
        triage, side = self._workspace.triage, exam.state.details.side
        _, case = triage.score_exam(exam, images)
        views, replaced = triage.exam_views(images), [(own[0], own[1]) for own in earlier]
        try:
            if case is None or not (headers := referable_headers(views)):
                return None
            answered = AnsweredExam(
                self._workspace.predictor, case, views, headers, side, inputs, max(numbers), replaced
            )
            objects = {"report": structured_report(answered), "picture": secondary_capture(answered)}
        except Exception:  # noqa: BLE001 (one odd header must not hold up every later result)
            return None
        about = self._key, study, json.dumps(numbers), inputs
        return [(kind, own, answered.series(kind), answered.uid(kind), *about) for kind, own in objects.items() if own]

    def _answer(self, study: str, arrived: float, sends: bool) -> None:
        """Nothing is packed if another image comes meanwhile: the study is then not quiet after all."""
        cases, triage = self._workspace.cases, self._workspace.triage
        exams, rows, stages = (
            cases.where(f"number IN ({_EXAMS} (?))", study),
            list[tuple[object, ...]](),
            dict[int, str](),
        )
        for exam in exams:
            images = list(map(triage.as_tested, cases.images_of(exam)))
            objects = self._objects(study, exam, images) if sends else []
            rows += objects or []
            stages |= {image.number: "unfit" if objects is None else "done" for image in images}
        with self._database.transaction():
            if self._database.value("SELECT max(arrived) FROM instances WHERE study = ?", study) == arrived:
                for row in rows:
                    self._database.write(_PACK, *row)
                for number, stage in stages.items():
                    self._database.write("UPDATE instances SET stage = ? WHERE number = ?", stage, number)
                for exam in exams:
                    cases.update(exam.number, receiving=False)
        triage.look_again()

    def step(self) -> bool:
        """Answers one quiet study. False if there is none."""
        since = time.time() - self._quiet_seconds
        quiet = self._database.rows(_QUIET, since) if self._started <= since else []
        for study in quiet:
            self._answer(*study)
        return bool(quiet)

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                pause, trouble = 0 if self.step() else _RETRY_SECONDS, ""
            except StorageError as error:
                pause, trouble = _RETRY_SECONDS, f"Studies wait for their answer. {error}"
            self._live.report("answering", trouble)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()


class Parcel(NamedTuple):
    number: int
    kind: str
    content: bytes


class Outbox:
    def __init__(self, workspace: Workspace) -> None:
        self._database = workspace.database
        self._database.write(f"UPDATE outbox SET due = 0 WHERE {_UNSENT}")

    def ready(self) -> list[Parcel]:
        query = f"SELECT number, kind, content FROM outbox WHERE {_UNSENT} AND due <= ? ORDER BY 1 LIMIT {_AT_ONCE}"
        return list(map(Parcel._make, self._database.rows(query, time.time())))

    def _update(self, parcel: Parcel, changes: str, *values: object) -> None:
        self._database.write(f"UPDATE outbox SET {changes} WHERE number = ?", *values, parcel.number)

    def sent(self, parcel: Parcel) -> None:
        self._update(parcel, "state = 'sent', content = NULL")

    def put_off(self, parcel: Parcel, state: str, seconds: float) -> None:
        """Each try waits twice as long as the last, up to an hour."""
        changes = "state = ?, tries = tries + 1, due = ? + min(? * (1 << min(tries, 12)), 3600)"
        self._update(parcel, changes, state, time.time(), seconds)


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
        if status in (0, _DUPLICATE) or (status is not None and code_to_category(status) == STATUS_WARNING):
            return self._outbox.sent(parcel)
        if status is None or status in _OUT_OF_RESOURCES:
            return self._outbox.put_off(parcel, "packed", _RETRY_SECONDS)
        return self._outbox.put_off(parcel, "refused", _RETRY_REFUSED_SECONDS)

    def _tls_fault(self) -> str:
        """pynetdicom keeps the cause of a failed handshake to itself, so this makes one more."""
        if self._tls is None:
            return ""
        try:
            with socket.create_connection((self._archive.host, self._archive.port), _TIMEOUT_SECONDS) as connection:
                self._tls.sending.wrap_socket(connection, server_hostname=self._archive.host).close()
        except ssl.SSLCertVerificationError as error:
            return f"The archive's certificate is refused: {error.verify_message.removesuffix('.')}."
        except ssl.SSLError as error:
            return f"TLS with the archive failed ({error.reason})."
        return ""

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
            return self._tls_fault() or "The archive can't be reached, or takes neither kind of result."
        self._live.report("sending", "")
        try:
            while parcels := self._outbox.ready():
                for parcel in parcels:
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
