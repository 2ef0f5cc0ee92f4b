"""A result as a Structured Report, by template TID 1500."""

from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from demur.apps.dicom_node.intake import MAKER
from demur.apps.dicom_node.objects import OF_THE_STUDY, RESEARCH_ONLY, Finding, derived_uid, filed_with_source
from demur.model.card import RESEARCH_NOTICE
from demur.report.text import Terms
from demur.version import __version__

_SCHEME = "99DEMUR"
_DEVICE, _COMMENT = Code("121007", "DCM", "Device"), Code("121106", "DCM", "Comment")
_IMAGING, _NO_UNITS = Code("363679005", "SCT", "Imaging procedure"), Code("1", "UCUM", "no units")


def _own_code(value: str, meaning: str) -> Code:
    return Code(value.upper(), _SCHEME, meaning[:64].replace("\\", "/"))


def _contents(finding: Finding) -> dict[str, Any]:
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


def _group(finding: Finding) -> Any:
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


def structured_report(finding: Finding) -> bytes:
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
