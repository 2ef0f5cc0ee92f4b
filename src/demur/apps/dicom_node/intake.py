"""Received instances: each is stored as a case or set aside, and they are counted."""

import hashlib
import io
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydicom.multival import MultiValue

from demur.apps.workbench.cases import Details, Picture, State
from demur.apps.workbench.merging import dicom_patient, swap_image
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import other_object, read_elements, reading_elements
from demur.io.exams import side_named
from demur.io.tables.patient_ids import is_placeholder
from demur.progress import say
from demur.report.text import Verdict

MAKER = "demur"
RETIRED_ULTRASOUND = ("1.2.840.10008.5.1.4.1.1.3", "1.2.840.10008.5.1.4.1.1.6")
_MAY_BE_ULTRASOUND = ("US", "SC", "OT", "")
_AUTHOR = "the DICOM node"
_READ = (
    *("Modality", "Manufacturer", "SeriesDescription", "PatientID", "IssuerOfPatientID"),
    *("StudyInstanceUID", "StudyDate", "AccessionNumber", "InstanceNumber", "ImageLaterality", "Laterality"),
)

_IMAGES = """
    SELECT count(*), count(*) - count(tier), total(tier = 'failed'), total(times - 1)
    FROM instances JOIN cases USING (number) LEFT JOIN results INDEXED BY results_in_brief
    ON model = ? AND results.number = cases.number AND results.inputs = cases.inputs
"""
_UNDER_TWO_PATIENTS = """
    SELECT count(*) - count(DISTINCT substr(key, 1, instr(key, '-')))
    FROM instances JOIN cases USING (number) WHERE NOT removed
"""

TRIAGED_CLASSES = (
    *RETIRED_ULTRASOUND,
    *(f"1.2.840.10008.5.1.4.1.1.{ending}" for ending in ("3.1", "6.1", "7", "7.2", "7.3", "7.4")),
)


def text_of(header: Any, name: str) -> str:
    """As it was sent. pydicom splits a text at each backslash."""
    value = header.get(name) or ""
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value)


def _texts(content: bytes) -> dict[str, str]:
    """Empty for a damaged header. Triage says what is wrong with it."""
    try:
        header: Any = read_elements(io.BytesIO(content), "")
        with reading_elements(""):
            return {name: text_of(header, name).strip() for name in _READ}
    except InputError:
        return dict.fromkeys(_READ, "")


def _why_set_aside(sop_class: str, header: Mapping[str, str]) -> str:
    if header["Manufacturer"] == MAKER or header["SeriesDescription"].startswith(f"{MAKER} triage"):
        return "one of demur's own results"
    if sop_class in TRIAGED_CLASSES and header["Modality"].upper() in _MAY_BE_ULTRASOUND:
        return ""
    return other_object(sop_class) or "an image of another modality"


def _details(key: str, instance_uid: str, header: Mapping[str, str]) -> Details:
    own_id, study_uid, accession = header["PatientID"], header["StudyInstanceUID"], header["AccessionNumber"]
    if own_id and not is_placeholder(own_id):
        patient = f"{own_id} ({header['IssuerOfPatientID']})" if header["IssuerOfPatientID"] else own_id
    else:
        patient = dicom_patient(study_uid) if study_uid else ""
    study = f"{header['StudyDate']} {accession or content_key(study_uid)[:6]}".strip() if study_uid else ""
    extra = {"accession": accession, "sop_instance_uid": instance_uid}
    return Details(id=f"IM{header['InstanceNumber']}-{key[-8:]}", patient=patient, study=study, extra=extra)


def _count(workspace: Workspace, key: str, why: str) -> None:
    statement = "INSERT INTO instances (key, set_aside) VALUES (?, ?) ON CONFLICT DO UPDATE SET times = times + 1"
    workspace.database.write(statement, key, why)


def _is_repeat(workspace: Workspace, key: str, digest: str) -> bool:
    """Other content under a known UID is taken only in place of a damaged file, or one that no result fits."""
    if not (known := workspace.database.rows("SELECT number, digest FROM instances WHERE key = ?", key)):
        return False
    number, first = known[0]
    if first == digest:
        _count(workspace, key, "")
        return True
    case = workspace.cases[number]
    (result,) = workspace.triage.results([(number, case.state)])
    unfit = workspace.database.value("SELECT 1 FROM instances WHERE number = ? AND stage = 'unfit'", number)
    if unfit or (result.error and not workspace.triage.was_answered(case)):
        return False
    _count(workspace, digest, "another version of an image that is already a case")
    return True


def _add(workspace: Workspace, key: str, state: State, header: Mapping[str, str], sends: bool) -> None:
    database, cases, digest = workspace.database, workspace.cases, state.pictures[0].digest
    with database.transaction():
        if not (known := database.rows("SELECT number, digest FROM instances WHERE key = ?", key)):
            number = cases.add(state, _AUTHOR).number
        elif known[0][1] == digest:
            return _count(workspace, key, "")
        else:
            number = known[0][0]
            swap_image(cases, cases[number], known[0][1], digest, _AUTHOR)
            workspace.triage.look_again()
        study = f"{state.details.patient}\n{state.details.study}" if state.details.study else key
        exam = (
            study,
            content_key(header["StudyInstanceUID"]),
            side_named(header["ImageLaterality"] or header["Laterality"]),
        )
        row = key, number, digest, *exam, time.time(), "to_send" if sends else "to_score"
        database.write("REPLACE INTO instances VALUES (?, ?, ?, '', 1, ?, ?, ?, ?, ?)", *row)


def take_in(workspace: Workspace, sop_class: str, instance_uid: str, content: bytes, sends: bool) -> None:
    """Stores an instance. It is known by its UID within its patient and study, as anonymisers may repeat UIDs."""
    header = _texts(content)
    key = f"{content_key(instance_uid)}-{content_key(instance_uid, header['StudyInstanceUID'], header['PatientID'])}"
    if why := _why_set_aside(sop_class, header):
        return _count(workspace, f"aside-{key}", why)
    if _is_repeat(workspace, key, hashlib.sha256(content).hexdigest()):
        return None
    details = _details(key, instance_uid, header)
    name = f"{details.id}.dcm"
    picture = Picture(digest=workspace.images.put(content, name), name=name)
    _add(workspace, key, State(details=details, pictures=(picture,)), header, sends)
    return workspace.triage.wake()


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
    received, waiting, failed, repeated = map(int, rows(_IMAGES, workspace.predictor.answer_key)[0])
    outbox = dict(rows("SELECT state, count(*) FROM outbox GROUP BY state"))
    unsent, ((unfit,),) = outbox.get("packed", 0), rows("SELECT count(*) FROM instances WHERE stage = 'unfit'")
    ((gathering,),) = rows("SELECT count(DISTINCT study) FROM instances WHERE stage IN ('to_score', 'to_send')")
    ((twice,),) = rows(_UNDER_TWO_PATIENTS)
    troubles = {
        f"The same instance UID came under more than one patient or study, for {amount(twice, 'image')}. Each is a "
        "case. If an id was corrected, remove the earlier one.": twice,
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
