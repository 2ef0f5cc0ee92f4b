"""A result as a Secondary Capture: the frame with its box, and the answer burned in below it."""

import textwrap
from functools import cache

import numpy as np
from highdicom import sc
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset

from demur.apps.dicom_node.objects import RESEARCH_ONLY, Finding, filed_with_source
from demur.io.images.outlines import outlined
from demur.report.text import Terms, share

_SIDES = 512, 1280
_LEAST_WIDTH = 480
_LINE, _MARGIN, _LETTER = 22, 8, 9


@cache
def _font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    return ImageFont.load_default(16)


def _sentences(finding: Finding) -> list[str]:
    answer, decoded = finding.answer, finding.decoded
    reason = f" ({answer['reason'].replace('_', ' ')})" if answer["reason"] else ""
    sentences = [f"{RESEARCH_ONLY}. Not for diagnosis.", finding.tier_words + reason]
    if finding.probability is not None:
        sentences.append(f"Probability of {Terms.of(finding.card).positive_class}: {share(finding.probability)}")
    frame = f", frame {decoded.frame + 1} of {decoded.frames}" if decoded.frames > 1 else ""
    return [*sentences, f"demur model {answer['model']}{frame}"]


def _annotated(finding: Finding) -> Image.Image:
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


def secondary_capture(finding: Finding) -> bytes:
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
