"""A received instance becomes a case, or is counted and set aside. Either is on the disk before this returns."""

import hashlib
import io
from collections.abc import Mapping
from typing import Any

from pydicom.multival import MultiValue

from demur.apps.workbench.cases import Details, Picture, State
from demur.apps.workbench.merging import dicom_patient, swap_image
from demur.apps.workbench.workspace import Workspace
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import other_object, read_elements, reading_elements
from demur.io.tables.patient_ids import is_placeholder

MAKER = "demur"
KINDS = ("report", "picture")
RETIRED_ULTRASOUND = ("1.2.840.10008.5.1.4.1.1.3", "1.2.840.10008.5.1.4.1.1.6")
TRIAGED_CLASSES = (
    *RETIRED_ULTRASOUND,
    *(f"1.2.840.10008.5.1.4.1.1.{ending}" for ending in ("3.1", "6.1", "7", "7.2", "7.3", "7.4")),
)
_MAY_BE_ULTRASOUND = ("US", "SC", "OT", "")
_AUTHOR = "the DICOM node"
_READ = (
    *("Modality", "Manufacturer", "SeriesDescription", "PatientID", "IssuerOfPatientID"),
    *("StudyInstanceUID", "StudyDate", "AccessionNumber", "InstanceNumber"),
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
    unfit = workspace.database.value("SELECT 1 FROM outbox WHERE number = ? AND state = 'unfit'", number)
    if unfit or (result.error and not workspace.triage.was_answered(case)):
        return False
    _count(workspace, digest, "another version of an image that is already a case")
    return True


def _add(workspace: Workspace, key: str, state: State, sends: bool) -> None:
    database, cases, digest = workspace.database, workspace.cases, state.pictures[0].digest
    with database.transaction():
        if not (known := database.rows("SELECT number, digest FROM instances WHERE key = ?", key)):
            number = cases.add(state, _AUTHOR).number
        elif known[0][1] == digest:
            return _count(workspace, key, "")
        else:
            number = known[0][0]
            swap_image(cases, cases[number], known[0][1], digest, _AUTHOR)
            database.write("DELETE FROM outbox WHERE number = ? AND state IN ('none', 'unfit')", number)
            workspace.triage.look_again()
        database.write("REPLACE INTO instances VALUES (?, ?, ?, '', 1)", key, number, digest)
        for kind in KINDS if sends else ():
            database.write("INSERT OR IGNORE INTO outbox (number, kind, state) VALUES (?, ?, 'due')", number, kind)


def take_in(workspace: Workspace, sop_class: str, instance_uid: str, content: bytes, sends: bool) -> None:
    """An instance is known by its UID within its patient and study, as anonymisers are known to repeat UIDs."""
    header = _texts(content)
    key = f"{content_key(instance_uid)}-{content_key(instance_uid, header['StudyInstanceUID'], header['PatientID'])}"
    if why := _why_set_aside(sop_class, header):
        return _count(workspace, f"aside-{key}", why)
    if _is_repeat(workspace, key, hashlib.sha256(content).hexdigest()):
        return None
    details = _details(key, instance_uid, header)
    name = f"{details.id}.dcm"
    picture = Picture(digest=workspace.images.put(content, name), name=name)
    _add(workspace, key, State(details=details, pictures=(picture,)), sends)
    return workspace.triage.wake()
