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

from demur import __version__
from demur.apps.dicom_node.intake import MAKER, text_of
from demur.data.case import View
from demur.data.policy import GATE_REASONS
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
        placed = as_answered(view, answer)
        return cls(number, source, placed, picture(placed), answer, card)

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


@cache
def _font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(16)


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
    pen = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        pen.text((_MARGIN, frame.height + _MARGIN + row * _LINE), line, "white" if row else "#ffd54a", _font())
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
