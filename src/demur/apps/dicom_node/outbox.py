"""Results that are owed to the archive.

An entry is `due`, then `packed`, then `sent`; or `refused`, and tried again later. It is `none` if the image has no
result, and `unfit` if no object can be made for it. An object is stored before it is first sent, so one that is sent
again after a crash is the same in every byte.
"""

import io
import time
from typing import NamedTuple

from demur.apps.dicom_node.objects import Finding
from demur.apps.dicom_node.secondary_capture import secondary_capture
from demur.apps.dicom_node.structured_report import structured_report
from demur.apps.workbench.workspace import Workspace
from demur.io.dicom.elements import read_header

_AT_ONCE = 16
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
            source = read_header(io.BytesIO(view.content or b""), "")
            finding = Finding.of(number, source, view, result.answer, workspace.predictor.card)
            if not all(source.get(name) for name in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")):
                return "unfit", {}
            return "packed", {"report": structured_report(finding), "picture": secondary_capture(finding)}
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
