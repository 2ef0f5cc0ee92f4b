"""Results for the archive: a Structured Report (TID 1500) and a Secondary Capture, in the source's study.

An entry is `due`, then `packed`, then `sent`; or `refused`, and tried again later. It is `none` if the image has no
result, and `unfit` if no object can be made for it. An object is stored before it is first sent, so one that is sent
again after a crash is the same in every byte. One that is still unsent when the answer key changes is `due` again.
"""

import hashlib
import io
import socket
import textwrap
import threading
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from highdicom import sc, sr
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, config, dcmread, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.sr.coding import Code
from pynetdicom import AE, evt

from demur import __version__
from demur.apps.dicom_node.intake import KINDS, MAKER, Live, text_of
from demur.apps.dicom_node.settings import Archive, NodeSettings
from demur.apps.workbench.workspace import Workspace
from demur.data.case import View
from demur.data.policy import GATE_REASONS
from demur.errors import StorageError
from demur.io.dicom.header import read_elements
from demur.io.images.crops import outlined
from demur.io.images.pixels import Decoded
from demur.io.loading import picture
from demur.model.card import RESEARCH_NOTICE, ModelCard
from demur.model.table import Answer, as_answered
from demur.report.text import REASONS, Terms, share

RESEARCH_ONLY = "RESEARCH USE ONLY"
UTF_8 = "ISO_IR 192"
OF_THE_STUDY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_IF_PRESENT = ("IssuerOfPatientID", "StudyDescription")
_SERIES_NUMBERS = {"report": 9901, "picture": 9902}

_SCHEME = "99DEMUR"
_DEVICE, _COMMENT = Code("121007", "DCM", "Device"), Code("121106", "DCM", "Comment")
_IMAGING, _NO_UNITS = Code("363679005", "SCT", "Imaging procedure"), Code("1", "UCUM", "no units")

_SIDES = 512, 1280
_LEAST_WIDTH = 480
_LINE, _MARGIN, _LETTER = 22, 8, 9

_AT_ONCE = 16

_TIMEOUT_SECONDS = 30
_IDLE_SECONDS, _LONGEST_PAUSE = 0.5, 30
_RETRY_SECONDS, _RETRY_REFUSED_SECONDS = 2, 60
_DUPLICATE, _WARNINGS, _OUT_OF_RESOURCES = 0x0111, range(0xB000, 0xC000), range(0xA700, 0xA800)


def derived_uid(*parts: object) -> str:
    """The same for the same parts, so that an archive knows an object that is sent again."""
    return f"2.25.{int.from_bytes(hashlib.sha256(repr((MAKER, *parts)).encode()).digest()[:16])}"


@dataclass(frozen=True)
class AnsweredImage:
    """One image's answer. `view` has the box and the frame that the answer is for."""

    number: int
    source: Any
    view: View
    decoded: Decoded
    answer: Answer
    card: ModelCard

    @property
    def probability(self) -> float | None:
        """None where a gate stopped the case, as the number would then mean nothing."""
        return None if self.answer["reason"] in GATE_REASONS else self.answer["probability"]

    @property
    def tier_words(self) -> str:
        return str(getattr(self.card.wording, self.answer["tier"]))

    @property
    def _study(self) -> tuple[str, ...]:
        """With the patient, as a study that is filed under another one keeps its UIDs."""
        return str(self.answer["model"]), self.source.StudyInstanceUID, text_of(self.source, "PatientID")

    def uid(self, role: str) -> str:
        return derived_uid(role, *self._study, self.source.SOPInstanceUID)

    def identity(self, kind: str) -> dict[str, Any]:
        """Keywords for highdicom. A study gets one series of each kind from each model."""
        return {
            "series_instance_uid": derived_uid(kind, *self._study),
            "series_number": _SERIES_NUMBERS[kind],
            "series_description": f"{MAKER} triage {kind}, {RESEARCH_ONLY.lower()}",
            "sop_instance_uid": self.uid(kind),
            "instance_number": self.number,
            "manufacturer": MAKER,
            "manufacturer_model_name": self.answer["model"],
            "software_versions": __version__,
            "specific_character_set": UTF_8,
        }


def filed_with_source(result: Dataset, image: AnsweredImage) -> bytes:
    """Patient and study are copied unchecked: an archive must find them as it has them, valid or not."""
    for name in (*OF_THE_STUDY, *(own for own in _IF_PRESENT if own in image.source)):
        result[name] = DataElement(
            name, dictionary_VR(name), text_of(image.source, name), validation_mode=config.IGNORE
        )
    result.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _own_code(value: str, meaning: str) -> Code:
    return Code(value.upper(), _SCHEME, meaning[:64].replace("\\", "/"))


def _contents(image: AnsweredImage) -> dict[str, Any]:
    answer, card = image.answer, image.card
    evaluations = [
        sr.QualitativeEvaluation(_own_code(name, meaning), _own_code(value, REASONS.get(value) or value))
        for name, meaning in (("tier", "Triage tier"), ("reason", "Reason for review"))
        if (value := answer[name])
    ]
    name = _own_code("probability", f"Probability of {Terms.of(card).positive_class}")
    measured = [] if image.probability is None else [sr.Measurement(name, image.probability, _NO_UNITS)]
    return {
        "tracking_identifier": sr.TrackingIdentifier(image.uid("lesion"), f"{MAKER} case {image.number}"),
        "algorithm_id": sr.AlgorithmIdentification(card.name, answer["model"]),
        "measurements": measured or None,
        "qualitative_evaluations": evaluations,
    }


def _group(image: AnsweredImage) -> Any:
    frames = [image.decoded.frame + 1] if image.decoded.frames > 1 else None
    reference = image.source.SOPClassUID, image.source.SOPInstanceUID, frames
    if (box := image.view.box) is None:
        return sr.MeasurementsAndQualitativeEvaluations(
            source_images=[sr.SourceImageForMeasurementGroup(*reference)], **_contents(image)
        )
    left, top, right, bottom = box
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], float)
    region = sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(*reference))
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **_contents(image))


def _evidence(source: Any) -> Dataset:
    evidence = Dataset()
    evidence.update(dict.fromkeys(OF_THE_STUDY, ""))
    evidence.update(
        {name: source.get(name) for name in ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")}
    )
    return evidence


def structured_report(image: AnsweredImage) -> bytes:
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(image.answer["model"]), f"{MAKER} {__version__}")
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))
    group = _group(image)
    for comment in (f"{RESEARCH_ONLY}. {image.tier_words}. {RESEARCH_NOTICE}", *image.answer["notices"]):
        group[0].ContentSequence.append(sr.TextContentItem(_COMMENT, comment, "CONTAINS"))
    content = sr.MeasurementReport(context, _IMAGING, [group])
    report = sr.ComprehensiveSR([_evidence(image.source)], content[0], is_complete=True, **image.identity("report"))
    report.CodingSchemeIdentificationSequence = [scheme := Dataset()]
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = _SCHEME, "demur triage"
    return filed_with_source(report, image)


def _sentences(image: AnsweredImage) -> list[str]:
    answer, decoded = image.answer, image.decoded
    reason = f" ({REASONS[answer['reason']]})" if answer["reason"] else ""
    sentences = [f"{RESEARCH_ONLY}. Not for diagnosis.", image.tier_words + reason]
    if image.probability is not None:
        sentences.append(f"Probability of {Terms.of(image.card).positive_class}: {share(image.probability)}")
    frame = f", frame {decoded.frame + 1} of {decoded.frames}" if decoded.frames > 1 else ""
    return [*sentences, f"demur model {answer['model']}{frame}"]


def _annotated(image: AnsweredImage) -> Image.Image:
    whole, box = image.decoded.image, image.view.box
    frame = outlined(whole, [box] if box else [], None, int(np.clip(max(whole.size), *_SIDES)))
    frame = frame.resize((max(round(frame.width * image.decoded.pixel_aspect), 1), frame.height))
    width = max(frame.width, _LEAST_WIDTH)
    lines = [line for own in _sentences(image) for line in textwrap.wrap(own, (width - 2 * _MARGIN) // _LETTER)]
    page = Image.new("RGB", (width, frame.height + _LINE * len(lines) + 2 * _MARGIN))
    page.paste(frame, ((width - frame.width) // 2, 0))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(16)
    for row, line in enumerate(lines):
        pen.text((_MARGIN, frame.height + _MARGIN + row * _LINE), line, "white" if row else "#ffd54a", font)
    return page


def secondary_capture(image: AnsweredImage) -> bytes:
    source = image.source
    capture = sc.SCImage(
        np.asarray(_annotated(image)),
        "RGB",
        8,
        "PATIENT",
        source.StudyInstanceUID,
        patient_orientation=("L", "F"),
        **image.identity("picture"),
    )
    capture.PatientOrientation = ""  # highdicom wants one, and an ultrasound frame's is not known.
    capture.Laterality = side if (side := source.get("Laterality")) in ("L", "R") else ""
    capture.BurnedInAnnotation, capture.ImageComments = "YES", RESEARCH_ONLY
    capture.SourceImageSequence = [reference := Dataset()]
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = source.SOPClassUID, source.SOPInstanceUID
    return filed_with_source(capture, image)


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
        self._key, unsent = workspace.predictor.answer_key, "state IN ('packed', 'refused')"
        self._database.write(f"UPDATE outbox SET due = 0 WHERE {unsent}")
        stale = f"{unsent} AND model IS NOT ?"
        self._database.write(f"UPDATE outbox SET state = 'due', content = NULL WHERE {stale}", self._key)

    def ready(self) -> list[int]:
        return self._database.column(_READY, time.time())

    def _objects(self, number: int) -> tuple[str, dict[str, bytes]]:
        workspace = self._workspace
        state = workspace.cases[number].state
        (result,) = workspace.triage.results([(number, state)])
        if result.error or result.answer is None:
            return "none", {}
        try:
            view = as_answered(workspace.images.view(state.pictures[0]), result.answer)
            source = read_elements(io.BytesIO(view.content or b""), "")
            image = AnsweredImage(number, source, view, picture(view), result.answer, workspace.predictor.card)
            if not all(source.get(name) for name in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID")):
                return "unfit", {}
            return "packed", {"report": structured_report(image), "picture": secondary_capture(image)}
        except Exception:  # noqa: BLE001 (one odd header must not hold up every later result)
            return "unfit", {}

    def parcels(self, number: int) -> list[Parcel]:
        if self._database.value("SELECT 1 FROM outbox WHERE number = ? AND state = 'due'", number):
            state, objects = self._objects(number)
            pack = "UPDATE outbox SET state = ?, content = ?, model = ? WHERE number = ? AND kind = ? AND state = 'due'"
            with self._database.transaction():
                for kind in KINDS:
                    self._database.write(pack, state, objects.get(kind), self._key, number, kind)
        query = "SELECT number, kind, content FROM outbox WHERE number = ? AND content IS NOT NULL"
        return list(map(Parcel._make, self._database.rows(query, number)))

    def _update(self, parcel: Parcel, changes: str, *values: object) -> None:
        self._database.write(f"UPDATE outbox SET {changes} WHERE number = ? AND kind = ?", *values, *parcel[:2])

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
