"""Received instances: each is stored as an image of its exam or set aside, and they are counted."""

import hashlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from demur.apps.workbench.cases import IS_ENTRY, Details, Picture, State
from demur.apps.workbench.exams import Study, gather_study, header_texts
from demur.apps.workbench.triage import WITH_TRIAGE
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.files import content_key
from demur.io.dicom.header import other_object
from demur.progress import say
from demur.report.text import Verdict

MAKER = "demur"
RETIRED_ULTRASOUND = ("1.2.840.10008.5.1.4.1.1.3", "1.2.840.10008.5.1.4.1.1.6")
_MAY_BE_ULTRASOUND = ("US", "SC", "OT", "")
_AUTHOR = "the DICOM node"

_RECEIVED = """
    SELECT count(DISTINCT nullif(patient, '')), count(DISTINCT exam), count(*), total(times - 1), total(EXISTS (
        SELECT 1 FROM results WHERE results.number = cases.number AND results.inputs = cases.inputs AND tier = 'failed'
    )) FROM instances JOIN cases USING (number)
"""
_EXAMS_THAT_WAIT = f"SELECT total(receiving), total(NOT receiving) FROM {WITH_TRIAGE} WHERE {IS_ENTRY} AND tier IS NULL"
_UNDER_TWO_PATIENTS = """
    SELECT count(*) - count(DISTINCT substr(key, 1, instr(key, '-')))
    FROM instances JOIN cases USING (number) JOIN cases AS exams ON exams.number = cases.exam WHERE NOT exams.removed
"""

TRIAGED_CLASSES = (
    *RETIRED_ULTRASOUND,
    *(f"1.2.840.10008.5.1.4.1.1.{ending}" for ending in ("3.1", "6.1", "7", "7.2", "7.3", "7.4")),
)


def _why_set_aside(sop_class: str, header: Mapping[str, str]) -> str:
    if header["Manufacturer"] == MAKER or header["SeriesDescription"].startswith(f"{MAKER} triage"):
        return "one of demur's own results"
    if sop_class in TRIAGED_CLASSES and header["Modality"].upper() in _MAY_BE_ULTRASOUND:
        return ""
    return other_object(sop_class) or "an image of another modality"


def _count(workspace: Workspace, key: str, why: str) -> None:
    with workspace.database.transaction():
        workspace.database.write("INSERT OR IGNORE INTO instances (key, set_aside, times) VALUES (?, ?, 0)", key, why)
        workspace.database.write("UPDATE instances SET times = times + 1 WHERE key = ?", key)


def _is_repeat(workspace: Workspace, key: str, digest: str) -> bool:
    """Other content under a known UID is taken only in place of a damaged file, or one that no result fits."""
    if not (known := workspace.database.rows("SELECT number, digest FROM instances WHERE key = ?", key)):
        return False
    number, first = known[0]
    if first == digest:
        _count(workspace, key, "")
        return True
    (result,) = workspace.triage.image_results([workspace.cases[number]])
    unfit = workspace.database.value("SELECT 1 FROM instances WHERE number = ? AND stage = 'unfit'", number)
    if unfit or result.tier == "failed":
        return False
    _count(workspace, digest, "another version of an image that is already a case")
    return True


def _study_key(workspace: Workspace, study: Study) -> str:
    """Release 0.2.0 kept no study's UID, so a late image of one of its studies is known by patient and name."""
    by_name = f"{study.patient}\n{study.name}"
    return by_name if workspace.database.value("SELECT 1 FROM cases WHERE study_key = ?", by_name) else study.key


def _add(workspace: Workspace, key: str, state: State, study: Study, sends: bool) -> None:
    """An image that names no study stays by itself, and no result can be filed for it."""
    database, cases, digest = workspace.database, workspace.cases, state.pictures[0].digest
    with database.transaction():
        if not (known := database.rows("SELECT number, digest FROM instances WHERE key = ?", key)):
            number = cases.add(state, _AUTHOR).number
        elif known[0][1] == digest:
            return _count(workspace, key, "")
        else:
            number = known[0][0]
            cases.swap_image(cases[number], known[0][1], digest, _AUTHOR)
        stage, study_key = "unfit" if sends else "done", _study_key(workspace, study)
        if study_key:
            stage = "to_send" if sends else "to_score"
            cases.update(number, study_key=study_key)
            for exam in gather_study(cases, study_key, _AUTHOR):
                cases.update(exam.number, receiving=True)
        database.write(
            "REPLACE INTO instances VALUES (?, ?, ?, '', 1, ?, ?, ?)",
            key,
            number,
            digest,
            study_key,
            time.time(),
            stage,
        )
    return None if study_key else workspace.triage.look_again()


def take_in(workspace: Workspace, sop_class: str, instance_uid: str, content: bytes, sends: bool) -> None:
    """Stores an instance. It is known by its UID within its patient and study, as anonymisers may repeat UIDs."""
    header = header_texts(content)
    key = f"{content_key(instance_uid)}-{content_key(instance_uid, header['StudyInstanceUID'], header['PatientID'])}"
    if why := _why_set_aside(sop_class, header):
        return _count(workspace, f"aside-{key}", why)
    digest = hashlib.sha256(content).hexdigest()
    if workspace.cases.showing(digest) and workspace.images.path(digest) is None:
        workspace.images.put(content, "again.dcm")
        workspace.triage.images_arrived()
    if _is_repeat(workspace, key, digest):
        return None
    name, study = f"IM{header['InstanceNumber']}-{key[-8:]}", Study.of(header)
    details = study.added_to(Details(id=name, extra={"sop_instance_uid": instance_uid}))
    picture = Picture(digest=workspace.images.put(content, f"{name}.dcm"), name=f"{name}.dcm")
    return _add(workspace, key, State(details=details, pictures=(picture,)), study, sends)


@dataclass
class Live:
    """What is known only since the node started."""

    rejected: int = 0
    too_large: int = 0
    troubles: dict[str, str] = field(default_factory=dict)

    def report(self, part: str, trouble: str) -> None:
        if trouble != self.troubles.get(part, ""):
            say(f"DICOM node: {trouble or f'{part} works again.'}")
        self.troubles[part] = trouble


def node_state(workspace: Workspace, live: Live, summary: str, sends: bool, drift: list[Verdict]) -> dict[str, Any]:
    """The counts for the page. Nothing in them names a patient or an instance."""
    rows = workspace.database.rows
    patients, exams, received, repeated, failed = map(int, rows(_RECEIVED)[0])
    gathering, waiting = map(int, rows(_EXAMS_THAT_WAIT, workspace.predictor.answer_key)[0])
    outbox = dict(rows("SELECT state, count(*) FROM outbox GROUP BY state"))
    unsent, ((unfit,),) = outbox.get("packed", 0), rows("SELECT count(*) FROM instances WHERE stage = 'unfit'")
    ((twice,),) = rows(_UNDER_TWO_PATIENTS)
    troubles = {
        f"The same instance UID came under more than one patient or study, for {amount(twice, 'image')}. Both are "
        "in the list. If an id was corrected, remove the earlier exam.": twice,
        f"Since the start, {amount(live.rejected, 'connection')} did not get in: "
        "an unknown caller, bad TLS, or too many.": live.rejected,
        f"Since the start, {amount(live.too_large, 'connection')} broke the size limit.": live.too_large,
        f"No result can be sent for {amount(unfit, 'image')}, as the header lacks a UID or is damaged.": unfit,
        f"The outbox holds {amount(unsent, 'object')} from an earlier run. This node sends nothing.": unsent
        and not sends,
    }
    return {
        "summary": summary,
        "sends": sends,
        "patients": patients,
        "exams": exams,
        "received": received,
        "waiting": waiting,
        "failed": failed,
        "repeated": repeated,
        "gathering": gathering,
        "sent": outbox.get("sent", 0),
        "unsent": unsent,
        "refused": outbox.get("refused", 0),
        "set_aside": dict(rows("SELECT set_aside, count(*) FROM instances WHERE set_aside != '' GROUP BY set_aside")),
        "troubles": [*filter(None, live.troubles.values()), *filter(troubles.get, troubles)],
        "drift": drift,
    }
