"""An exam's results for the archive: a Structured Report (TID 1500) and a Secondary Capture, in its own study."""

import hashlib
import io
import string
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from highdicom import sc, sr
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.sr.coding import Code

from demur import __version__
from demur.apps.dicom_node.intake import MAKER, RETIRED_ULTRASOUND
from demur.apps.workbench.exams import text_of
from demur.data.case import View
from demur.data.labels import amount
from demur.data.policy import GATE_REASONS
from demur.data.recipe import Wording
from demur.errors import InputError
from demur.io.dicom.header import dicom_header, is_lossy
from demur.io.exams import side_named
from demur.io.images.crops import outlined
from demur.io.images.pixels import Decoded
from demur.io.loading import picture
from demur.model.card import RESEARCH_NOTICE
from demur.model.decide import Decisions, Region
from demur.model.exams import joined_case
from demur.model.predictor import Predictor
from demur.model.scoring import ScoredCase
from demur.report.text import REASONS, Terms, share

RESEARCH_ONLY = "RESEARCH USE ONLY"
UTF_8 = "ISO_IR 192"
OF_THE_STUDY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_IF_PRESENT = ("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription")
_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
_SERIES_NUMBERS = {"report": 9901, "picture": 9902}

_SUCCESSORS = dict.fromkeys(RETIRED_ULTRASOUND, uid.UltrasoundMultiFrameImageStorage)
_SCHEME = "99DEMUR"
_DEVICE, _COMMENT = Code("121007", "DCM", "Device"), Code("121106", "DCM", "Comment")
_IMAGING, _NO_UNITS = Code("363679005", "SCT", "Imaging procedure"), Code("1", "UCUM", "no units")
_MILLIMETRES = Code("mm", "UCUM", "millimeter")
_NO_TIER = "No tier is given: the model has no certificate for such exams"

_SIDES = 512, 1280
_LEAST_WIDTH = 480
_POINTS, _LINE, _MARGIN, _LETTER = 15, 22, 8, 9
_ASCII = string.ascii_letters + string.digits


def derived_uid(*parts: object) -> str:
    """The same for the same parts, so that an archive knows an object that is sent again."""
    return f"2.25.{int.from_bytes(hashlib.sha256(repr((MAKER, *parts)).encode()).digest()[:16])}"


def referable_headers(views: Sequence[View]) -> dict[View, Any]:
    """The headers of the images that have every UID that a reference needs."""
    headers = {}
    for view in views:
        with suppress(InputError):
            if view.on_disk and all(map((header := dicom_header(view.path)).get, _UIDS)):
                headers[view] = header
    return headers


@dataclass(frozen=True)
class AnsweredExam:
    """`views` has one for each of the case's parts. `earlier` are the series and instance UIDs of what it replaces."""

    predictor: Predictor
    case: ScoredCase
    views: Sequence[View]
    headers: Mapping[View, Any]
    side: str
    inputs: str
    number: int
    earlier: Sequence[tuple[str, str]]

    @cached_property
    def decisions(self) -> Decisions:
        return self.predictor.decide([self.case])

    @cached_property
    def region(self) -> Region:
        """An unreadable image leaves the exam undecided, but the other images' lesions are still reported."""
        readable = [part for part in self.case.parts if not part.check.status]
        case = joined_case(readable, "exam", self.predictor.familiarity) if readable else self.case
        region: Region = self.predictor.decide([case]).region[0]
        return region

    @property
    def lesions(self) -> list[Region]:
        return [own for own, _, _ in self.region.lesions if own.box]

    @property
    def is_certified(self) -> bool:
        return self.predictor.certificate_for(*self.case.kind).in_force and self.reason != "no_certificate"

    @property
    def reason(self) -> str:
        return str(self.decisions.reason[0])

    @property
    def probability(self) -> float | None:
        """None where it is no estimate: with no certificate, after a gate, or if no lesion was found."""
        is_estimate = self.is_certified and self.reason not in GATE_REASONS and not self.case.no_lesion
        return float(self.decisions.probability[0]) if is_estimate else None

    def verdict(self, wording: Wording) -> str:
        words = getattr(wording, self.decisions.tier[0]) if self.is_certified else _NO_TIER
        return words if self.reason in ("", "no_certificate") else f"{words} ({REASONS[self.reason]})"

    @property
    def findings(self) -> str:
        opening = f"{amount(len(self.views), 'image')}{f' of the {self.side} side' if self.side else ''}"
        if lesions := self.lesions:
            sizes = ", ".join(f"{own.size_mm:.1f} mm" if own.size_mm > 0 else "size unknown" for own in lesions)
            of_size = f": {sizes}" if any(own.size_mm > 0 for own in lesions) else " of unknown size"
            return f"{opening}, with {amount(len(lesions), 'lesion')}{of_size}."
        return f"{opening}. No lesion was found." if self.case.no_lesion == "no_lesion_found" else f"{opening}."

    @property
    def set_aside(self) -> list[tuple[View, str]]:
        reasons = (part.check.status or part.objection for part in self.case.parts)
        return [(view, why) for view, why in zip(self.views, reasons, strict=True) if why in REASONS]

    @property
    def source(self) -> Any:
        return next(iter(self.headers.values()))

    def header_of(self, view: View) -> Any:
        """None for an image that can't be referred to."""
        return next((header for own, header in self.headers.items() if own.part == view.part), None)

    def uid(self, *role: object) -> str:
        return derived_uid(*role, self.series("report"), self.predictor.answer_key, self.inputs, self.earlier)

    def series(self, kind: str) -> str:
        """With the patient, as a study that is filed under another one keeps its UIDs."""
        return derived_uid(kind, self.predictor.id, self.source.StudyInstanceUID, text_of(self.source, "PatientID"))

    def identity(self, kind: str) -> dict[str, Any]:
        """Keywords for highdicom. A study gets one series of each kind from each model."""
        return {
            "series_instance_uid": self.series(kind),
            "series_number": _SERIES_NUMBERS[kind],
            "series_description": f"{MAKER} triage {kind}, {RESEARCH_ONLY.lower()}",
            "sop_instance_uid": self.uid(kind),
            "instance_number": self.number,
            "manufacturer": MAKER,
            "manufacturer_model_name": self.predictor.id,
            "software_versions": __version__,
            "specific_character_set": UTF_8,
        }


def _items_within(dataset: Dataset) -> Iterator[Dataset]:
    return (item for element in dataset.iterall() if element.VR == "SQ" for item in element.value)


def _filed_with(result: Dataset, exam: AnsweredExam) -> bytes:
    """Patient and study are copied byte for byte, with their character set, so that an archive finds them as its own.

    An item with text of ours that is not ASCII then states a character set for itself.
    """
    source = dicom_header(next(iter(exam.headers)).path)
    del result.SpecificCharacterSet
    for name in (*OF_THE_STUDY, *(own for own in _IF_PRESENT if own in source)):
        stored = source.get_item(name).value if name in source else None
        result[name] = DataElement(name, dictionary_VR(name), stored, validation_mode=config.IGNORE)
    classes = {header.SOPInstanceUID: header.SOPClassUID for header in exam.headers.values()}
    for item in list(_items_within(result)):
        if not all(str(element.value).isascii() for element in item if element.VR != "SQ"):
            item.SpecificCharacterSet = UTF_8
        if item.get("ReferencedSOPInstanceUID") in classes:
            item.ReferencedSOPClassUID = classes[item.ReferencedSOPInstanceUID]
    result.save_as(file := io.BytesIO(), enforce_file_format=True)
    return file.getvalue()


def _own_code(value: str, meaning: str) -> Code:
    return Code(value.upper(), _SCHEME, meaning[:64].replace("\\", "/"))


def _evaluation(name: str, meaning: str, value: str) -> Any:
    return sr.QualitativeEvaluation(_own_code(name, meaning), _own_code(value, REASONS.get(value) or value))


def _reference(header: Any, frame: int | None = None) -> tuple[str, str, list[int] | None]:
    """highdicom knows no retired class, so its successor stands in until the result is filed."""
    is_cine = frame is not None and int(header.get("NumberOfFrames") or 1) > 1
    sop_class = _SUCCESSORS.get(header.SOPClassUID, header.SOPClassUID)
    return sop_class, header.SOPInstanceUID, [(frame or 0) + 1] if is_cine else None


def _group(exam: AnsweredExam, name: str, view: View | None = None, lesion: Region | None = None, **rest: Any) -> Any:
    rest["tracking_identifier"] = sr.TrackingIdentifier(exam.uid(name, view and view.part), name)
    rest["algorithm_id"] = sr.AlgorithmIdentification(exam.predictor.card.name, exam.predictor.id)
    if view is None or (header := exam.header_of(view)) is None:
        return sr.MeasurementsAndQualitativeEvaluations(**rest)
    if not (lesion and lesion.box):
        source = sr.SourceImageForMeasurementGroup(*_reference(header))
        return sr.MeasurementsAndQualitativeEvaluations(source_images=[source], **rest)
    left, top, right, bottom = lesion.box
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], float)
    region = sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(*_reference(header, view.frame)))
    return sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **rest)


def _exam_group(exam: AnsweredExam) -> Any:
    predictor, evaluations = exam.predictor, []
    if exam.is_certified:
        evaluations.append(_evaluation("tier", "Triage tier", exam.decisions.tier[0]))
    if reason := exam.reason if exam.is_certified else "no_certificate":
        evaluations.append(_evaluation("reason", "Reason for review", reason))
    if exam.side:
        evaluations.append(_evaluation("side", "Side", exam.side))
    name = _own_code("probability", f"Probability of {Terms.of(predictor.card).positive_class}")
    measured = None if exam.probability is None else [sr.Measurement(name, exam.probability, _NO_UNITS)]
    group = _group(exam, "Exam", measurements=measured, qualitative_evaluations=evaluations)
    boxed = np.array([any(view.box for view in exam.views)])
    notices = [*predictor.box_notices(boxed, ""), *predictor.notices]
    for comment in (
        f"{RESEARCH_ONLY}. {exam.verdict(predictor.card.wording)}. {RESEARCH_NOTICE}",
        exam.findings,
        *notices,
    ):
        group[0].ContentSequence.append(sr.TextContentItem(_COMMENT, comment, "CONTAINS"))
    return group


def _groups(exam: AnsweredExam) -> Iterator[Any]:
    """The exam, then each lesion, then each image that is not in the score."""
    yield _exam_group(exam)
    for number, lesion in enumerate(exam.lesions, 1):
        name, size = _own_code("size", "Longest side of the lesion's box"), round(lesion.size_mm, 1)
        measured = [sr.Measurement(name, size, _MILLIMETRES)] if size > 0 else None
        yield _group(exam, f"Lesion {number}", lesion.view, lesion, measurements=measured)
    for view, why in exam.set_aside:
        evaluation = _evaluation("set_aside", "Not in the score", why)
        yield _group(exam, f"Image {view.part and view.part.image}", view, qualitative_evaluations=[evaluation])


def _stub(*uids: str) -> Dataset:
    stub = Dataset()
    stub.update(dict.fromkeys(OF_THE_STUDY, "") | dict(zip(_UIDS, uids, strict=True)))
    return stub


def structured_report(exam: AnsweredExam) -> bytes:
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(exam.predictor.id), f"{MAKER} {__version__}")
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(_DEVICE, device))
    content = sr.MeasurementReport(context, _IMAGING, list(_groups(exam)))
    evidence = [
        _stub(own.StudyInstanceUID, own.SeriesInstanceUID, *_reference(own)[:2]) for own in exam.headers.values()
    ]
    earlier = [
        _stub(exam.source.StudyInstanceUID, series, uid.ComprehensiveSRStorage, own) for series, own in exam.earlier
    ]
    report = sr.ComprehensiveSR(
        evidence, content[0], is_complete=True, previous_versions=earlier or None, **exam.identity("report")
    )
    report.CodingSchemeIdentificationSequence = [scheme := Dataset()]
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = _SCHEME, "demur triage"
    return _filed_with(report, exam)


def _key_frame(exam: AnsweredExam) -> View | None:
    """The view that decides. If none does, an image that was searched, or else any that can be read."""
    readable = [own for own in zip(exam.views, exam.case.parts, strict=True) if not own[1].check.status]
    return exam.region.view or next((view for view, _ in sorted(readable, key=lambda own: own[1].objection)), None)


@cache
def _font_for(text: str) -> ImageFont.FreeTypeFont | None:
    """Matplotlib's own font, or else one of the system's, that has every letter of the text."""
    for file in (font_manager.findfont("DejaVu Sans"), *sorted(font_manager.findSystemFonts())):
        with suppress(OSError, RuntimeError):
            if font_manager.get_font(file).get_charmap().keys() >= set(map(ord, text)):
                return ImageFont.truetype(str(file), _POINTS)
    return None


def _sentences(exam: AnsweredExam, wording: Wording, positive: str) -> Iterator[str]:
    yield from (f"{RESEARCH_ONLY}. Not for diagnosis.", exam.verdict(wording))
    if exam.probability is not None:
        yield f"Probability of {positive}: {share(exam.probability)}"
    yield exam.findings
    if exam.set_aside:
        yield f"Not in the score: {amount(len(exam.set_aside), 'image')}. See the report."
    if exam.earlier:
        yield "This replaces an earlier result."


def _annotated(exam: AnsweredExam, key: View, decoded: Decoded) -> Image.Image:
    frames = (own for part in exam.case.parts for own in part.parts or [part] if not (own.no_lesion or own.objection))
    views = (own.view for frame in frames for own in frame.instances)
    boxes = [view.box for view in views if view and view.box and (view.part, view.frame) == (key.part, key.frame)]
    frame = outlined(decoded.image, boxes, None, int(np.clip(max(decoded.image.size), *_SIDES)))
    frame = frame.resize((max(round(frame.width * decoded.pixel_aspect), 1), frame.height))
    width = max(frame.width, _LEAST_WIDTH)
    of_cine = f", frame {decoded.frame + 1} of {decoded.frames}" if decoded.frames > 1 else ""
    wording, positive = exam.predictor.card.wording, Terms.of(exam.predictor.card).positive_class
    if (font := _font_for(f"{_ASCII}{wording.rule_out}{wording.rule_in}{wording.review}{positive}")) is None:
        wording, positive, font = Wording(), "the positive class", _font_for(_ASCII)
    credit = f"demur model {exam.predictor.id}, image {key.part and key.part.image}{of_cine}"
    lines = []
    for sentence in (*_sentences(exam, wording, positive), credit):
        lines += textwrap.wrap(sentence, (width - 2 * _MARGIN) // (_LETTER if sentence.isascii() else _POINTS))
    page = Image.new("RGB", (width, frame.height + _LINE * len(lines) + 2 * _MARGIN))
    page.paste(frame, ((width - frame.width) // 2, 0))
    pen = ImageDraw.Draw(page)
    for row, line in enumerate(lines):
        pen.text((_MARGIN, frame.height + _MARGIN + row * _LINE), line, "white" if row else "#ffd54a", font)
    return page


def secondary_capture(exam: AnsweredExam) -> bytes | None:
    """None if no image can be read."""
    if (key := _key_frame(exam)) is None:
        return None
    capture = sc.SCImage(
        np.asarray(_annotated(exam, key, shown := picture(key))),
        "RGB",
        8,
        "PATIENT",
        exam.source.StudyInstanceUID,
        patient_orientation=("L", "F"),
        **exam.identity("picture"),
    )
    capture.PatientOrientation = ""  # highdicom wants one, and an ultrasound frame's is not known.
    source = exam.header_of(key) or Dataset()
    if side := exam.side or side_named(text_of(source, "ImageLaterality") or text_of(source, "Laterality")):
        capture.ImageLaterality = side[0].upper()  # Laterality is the series', which both sides share.
    else:
        capture.Laterality = ""
    capture.BurnedInAnnotation, capture.ImageComments = "YES", RESEARCH_ONLY
    if source:
        capture.SourceImageSequence = [reference := Dataset()]
        reference.ReferencedSOPClassUID, reference.ReferencedSOPInstanceUID, frames = _reference(source, shown.frame)
        if frames:
            reference.ReferencedFrameNumber = frames
        if is_lossy(source):
            capture.LossyImageCompression = "01"
    return _filed_with(capture, exam)
