"""Received instances: each is stored as a case or set aside, and they are counted and watched for drift."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
from pydicom.multival import MultiValue

from demur.apps.workbench.cases import Details, Picture, State, StoredResult
from demur.apps.workbench.merging import dicom_patient, swap_image
from demur.apps.workbench.workspace import Workspace
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS
from demur.errors import InputError
from demur.files import content_key
from demur.io.dicom.header import other_object, read_elements, reading_elements
from demur.io.tables.patient_ids import is_placeholder
from demur.model.table import Answer
from demur.progress import say
from demur.report.text import DRIFT_NAMES, Verdict, percent
from demur.stats.drift import FALSE_ALARM_RATE, Batch, DriftTest, drift_tests, rate_at_look

MAKER = "demur"
KINDS = ("report", "picture")
RETIRED_ULTRASOUND = ("1.2.840.10008.5.1.4.1.1.3", "1.2.840.10008.5.1.4.1.1.6")
_MAY_BE_ULTRASOUND = ("US", "SC", "OT", "")
_AUTHOR = "the DICOM node"
_READ = (
    *("Modality", "Manufacturer", "SeriesDescription", "PatientID", "IssuerOfPatientID"),
    *("StudyInstanceUID", "StudyDate", "AccessionNumber", "InstanceNumber"),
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

BLOCK = 50
_FIRSTS = """
    SELECT results.rowid, tier FROM (
        SELECT min(number) AS number FROM instances JOIN cases USING (number)
        GROUP BY coalesce(nullif(patient, ''), number)
    ) AS firsts LEFT JOIN results ON results.rowid = (
        SELECT rowid FROM results WHERE model = ? AND results.number = firsts.number
        ORDER BY tier IN ('failed', 'absent'), rowid LIMIT 1
    ) ORDER BY firsts.number
"""
"""Each patient's first image, with its result from before any reader drew a box."""
_NO_CERTIFICATE = "This model has no certificate in force for such images, so drift is not watched."
_NEEDS_BOX = "This model needs a box and finds none itself, so every image goes to review and drift is not watched."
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
    _add(workspace, key, State(details=details, pictures=(picture,)), sends)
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
    unsent, unfit = outbox.get("due", 0) + outbox.get("packed", 0), outbox.get("unfit", 0) // 2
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
        "sent": outbox.get("sent", 0),
        "unsent": unsent,
        "refused": outbox.get("refused", 0),
        "set_aside": dict(rows("SELECT set_aside, count(*) FROM instances WHERE set_aside != '' GROUP BY set_aside")),
        "troubles": [*filter(None, live.troubles.values()), *filter(troubles.get, troubles)],
        "drift": drift,
    }


def _batch(answers: Sequence[Answer]) -> Batch:
    unfamiliarity = np.array([own["unfamiliarity"] for own in answers], dtype=float)
    probability = np.array([own["probability"] for own in answers], dtype=float)
    tiers = np.array([own["tier"] for own in answers], dtype=object)
    return Batch(unfamiliarity, probability, tiers, np.array([own["reason"] in GATE_REASONS for own in answers]))


def _latest(alarms: Sequence[DriftTest]) -> Verdict:
    if moved := "; ".join(f"{DRIFT_NAMES[own.name]} from {own.reference:.2f} to {own.batch:.2f}" for own in alarms):
        return Verdict("fails", f"Drift alarm. The latest {BLOCK} patients differ from the model's reference: {moved}.")
    return Verdict("holds", f"No alarm in the latest {BLOCK} patients. That does not show that the answers are right.")


class DriftWatch:
    """Tests each block of new patients, by their first images, against the model's reference."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, predictor = workspace, workspace.predictor
        self._certificate = predictor.certificate_for("image", "found" if predictor.finds else "none")
        self._alarms: dict[tuple[int, ...], list[DriftTest]] = {}

    def _look(self, look: int, rows: tuple[int, ...]) -> list[DriftTest]:
        if rows not in self._alarms:
            stored = (self._workspace.database.value("SELECT result FROM results WHERE rowid = ?", row) for row in rows)
            answers = [answer for text in stored if (answer := StoredResult.model_validate_json(text).answer)]
            tests = drift_tests(self._certificate.reference, _batch(answers), rate_at_look(look))
            self._alarms[rows] = [test for test in tests if test.alarm]
        return self._alarms[rows]

    def verdicts(self) -> list[Verdict]:
        if self._workspace.predictor.needs_box:
            return [Verdict("closed", _NEEDS_BOX)]
        if not self._certificate.in_force:
            return [Verdict("closed", _NO_CERTIFICATE)]
        firsts = self._workspace.database.rows(_FIRSTS, self._workspace.predictor.answer_key)
        rows = [row for row, tier in takewhile(lambda first: first[0], firsts) if tier not in ("failed", "absent")]
        looks = [self._look(at + 1, tuple(rows[at * BLOCK : (at + 1) * BLOCK])) for at in range(len(rows) // BLOCK)]
        method = (
            f"Each block of {BLOCK} new patients is tested once, by their first images; the next has "
            f"{len(rows) % BLOCK}. If nothing has changed, the chance of any false alarm, ever, is at most "
            f"{percent(FALSE_ALARM_RATE)}."
        )
        if not looks:
            return [Verdict("too_few", "There are too few patients to look for drift yet."), Verdict("info", method)]
        verdicts = [_latest(looks[-1])]
        if past := sum(map(bool, looks[:-1])):
            verdicts.append(Verdict("fails", f"Of {amount(len(looks) - 1, 'earlier block')}, {past} raised the alarm."))
        return [*verdicts, Verdict("info", method)]
