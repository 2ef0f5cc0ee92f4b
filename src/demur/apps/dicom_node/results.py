"""An answer as two DICOM objects in the source's study: a Structured Report (TID 1500) and a Secondary Capture."""

import hashlib
import io
import textwrap
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from highdicom import sc, sr
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.sr.coding import Code

from demur.apps.dicom_node.intake import MAKER, text_of
from demur.data.case import View
from demur.data.policy import GATE_REASONS
from demur.io.images.crops import outlined
from demur.io.images.pixels import Decoded
from demur.io.loading import picture
from demur.model.answers import Answer, as_answered
from demur.model.card import RESEARCH_NOTICE, ModelCard
from demur.report.text import Terms, share
from demur.version import __version__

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

    @classmethod
    def of(cls, number: int, source: Any, view: View, answer: Answer, card: ModelCard) -> "AnsweredImage":
        answered = as_answered(view, answer)
        return cls(number, source, answered, picture(answered), answer, card)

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


def filed_with_source(result: Dataset, finding: AnsweredImage) -> bytes:
    """Patient and study are copied unchecked: an archive must find them as it has them, valid or not."""
    for name in (*OF_THE_STUDY, *(own for own in _IF_PRESENT if own in finding.source)):
        result[name] = DataElement(
            name, dictionary_VR(name), text_of(finding.source, name), validation_mode=config.IGNORE
        )
    result.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _own_code(value: str, meaning: str) -> Code:
    return Code(value.upper(), _SCHEME, meaning[:64].replace("\\", "/"))


def _contents(finding: AnsweredImage) -> dict[str, Any]:
    answer, card = finding.answer, finding.card
    evaluations = [
        sr.QualitativeEvaluation(_own_code(name, meaning), _own_code(value, value))
        for name, meaning in (("tier", "Triage tier"), ("reason", "Reason for review"))
        if (value := answer[name])
    ]
    name = _own_code("probability", f"Probability of {Terms.of(card).positive_class}")
    measured = [] if finding.probability is None else [sr.Measurement(name, finding.probability, _NO_UNITS)]
    return {
        "tracking_identifier": sr.TrackingIdentifier(finding.uid("lesion"), f"{MAKER} case {finding.number}"),
        "algorithm_id": sr.AlgorithmIdentification(card.name, answer["model"]),
        "measurements": measured or None,
        "qualitative_evaluations": evaluations,
    }


def _group(finding: AnsweredImage) -> Any:
    frames = [finding.decoded.frame + 1] if finding.decoded.frames > 1 else None
    image = finding.source.SOPClassUID, finding.source.SOPInstanceUID, frames
    if (box := finding.view.box) is None:
        return sr.MeasurementsAndQualitativeEvaluations(
            source_images=[sr.SourceImageForMeasurementGroup(*image)], **_contents(finding)
        )
    left, top, right, bottom = box
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], float)
    region = sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(*image))
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **_contents(finding))


def _evidence(source: Any) -> Dataset:
    evidence = Dataset()
    evidence.update(dict.fromkeys(OF_THE_STUDY, ""))
    evidence.update(
        {name: source.get(name) for name in ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")}
    )
    return evidence


def structured_report(finding: AnsweredImage) -> bytes:
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(finding.answer["model"]), f"{MAKER} {__version__}")
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))
    group = _group(finding)
    for comment in (f"{RESEARCH_ONLY}. {finding.tier_words}. {RESEARCH_NOTICE}", *finding.answer["notices"]):
        group[0].ContentSequence.append(sr.TextContentItem(_COMMENT, comment, "CONTAINS"))
    content = sr.MeasurementReport(context, _IMAGING, [group])
    report = sr.ComprehensiveSR([_evidence(finding.source)], content[0], is_complete=True, **finding.identity("report"))
    report.CodingSchemeIdentificationSequence = [scheme := Dataset()]
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = _SCHEME, "demur triage"
    return filed_with_source(report, finding)


@cache
def _font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(16)


def _sentences(finding: AnsweredImage) -> list[str]:
    answer, decoded = finding.answer, finding.decoded
    reason = f" ({answer['reason'].replace('_', ' ')})" if answer["reason"] else ""
    sentences = [f"{RESEARCH_ONLY}. Not for diagnosis.", finding.tier_words + reason]
    if finding.probability is not None:
        sentences.append(f"Probability of {Terms.of(finding.card).positive_class}: {share(finding.probability)}")
    frame = f", frame {decoded.frame + 1} of {decoded.frames}" if decoded.frames > 1 else ""
    return [*sentences, f"demur model {answer['model']}{frame}"]


def _annotated(finding: AnsweredImage) -> Image.Image:
    image, box = finding.decoded.image, finding.view.box
    frame = outlined(image, [box] if box else [], None, int(np.clip(max(image.size), *_SIDES)))
    frame = frame.resize((max(round(frame.width * finding.decoded.pixel_aspect), 1), frame.height))
    width = max(frame.width, _LEAST_WIDTH)
    lines = [line for own in _sentences(finding) for line in textwrap.wrap(own, (width - 2 * _MARGIN) // _LETTER)]
    page = Image.new("RGB", (width, frame.height + _LINE * len(lines) + 2 * _MARGIN))
    page.paste(frame, ((width - frame.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        pen.text((_MARGIN, frame.height + _MARGIN + row * _LINE), line, "white" if row else "#ffd54a", _font())
    return page


def secondary_capture(finding: AnsweredImage) -> bytes:
    source = finding.source
    capture = sc.SCImage(
        np.asarray(_annotated(finding)),
        "RGB",
        8,
        "PATIENT",
        source.StudyInstanceUID,
        patient_orientation=("L", "F"),
        **finding.identity("picture"),
    )
    capture.PatientOrientation = ""  # highdicom wants one, and an ultrasound frame's is not known.
    capture.Laterality = side if (side := source.get("Laterality")) in ("L", "R") else ""
    capture.BurnedInAnnotation, capture.ImageComments = "YES", RESEARCH_ONLY
    capture.SourceImageSequence = [reference := Dataset()]
    reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID = source.SOPClassUID, source.SOPInstanceUID
    return filed_with_source(capture, finding)
