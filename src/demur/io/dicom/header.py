"""What a DICOM file says of itself, without its pixels. Its ids only group cases, and are never shown.

pydicom is slow to import, so it is imported when the first DICOM file is met.
"""

import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from demur.errors import InputError
from demur.io.formats import is_dicom, opened_file

_STORAGE = "1.2.840.10008.5.1.4.1.1"
WHOLE_SLIDE = f"{_STORAGE}.77.1.6"
SEGMENTATIONS = (f"{_STORAGE}.66.4", f"{_STORAGE}.66.7")
_DIRECTORY = "1.2.840.10008.1.3.10"
_ITS_IMAGES = "Give the images that it belongs to."
_KINDS = (
    (("66.4", "66.7", "66.8"), "segmentation", "Give its image as the case, and this file as the mask."),
    (("77.1.6",), "whole-slide image", "Export the slide as SVS or tiled TIFF, or its regions as PNG."),
    (("104.1",), "file that holds a PDF document", "Export the images themselves from the archive."),
    (("104",), "file that holds a document or a 3-D model", _ITS_IMAGES),
    (("88.59",), "key object selection", _ITS_IMAGES),
    (("88", "78", "79", "80", "90"), "structured report", _ITS_IMAGES),
    (("11", "131"), "presentation state", _ITS_IMAGES),
    (("481.1", "481.23", "481.24"), "", ""),
    (("481.2",), "radiotherapy dose", _ITS_IMAGES),
    (("481",), "radiotherapy structure set, plan or record", _ITS_IMAGES),
    (("9", "129"), "waveform", _ITS_IMAGES),
    (("4.2", "8", "10", "66", "67", "68", "91", "200", "201"), "object that holds no picture", _ITS_IMAGES),
)
"""SOP classes (PS3.4, B.5). The first row that fits counts, and 88 covers 88.11. Rows with no name are images."""
_TAGS = ("SOPClassUID", "SOPInstanceUID", "PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID")
_LAST_TAG = 0x00200062


class Header(NamedTuple):
    patient: str = ""
    person: str = ""
    """The name and the date of birth."""
    study: str = ""
    instance: str = ""
    other_object: str = ""
    """What it is, if it is no image: a report, a segmentation and so on."""
    is_segmentation: bool = False
    side: str = ""
    """L, R, or another of DICOM's codes."""


def kind_and_advice(sop_class: str) -> tuple[str, str]:
    """What an object that is no single picture is, such as "a DICOM segmentation", and what to give in its place."""
    if sop_class == _DIRECTORY:
        return "a DICOM directory (DICOMDIR)", "Give the folder that holds it."
    for endings, kind, advice in _KINDS:
        if any(f"{sop_class}.".startswith(f"{_STORAGE}.{ending}.") for ending in endings):
            return kind and f"a DICOM {kind}", advice
    return "", ""


def other_object(sop_class: str) -> str:
    """What the object is. Empty for an image, or a class that is not known."""
    return kind_and_advice(sop_class)[0]


@contextmanager
def reading_elements(name: str, fault: str = "has a DICOM header that is damaged or incomplete") -> Iterator[None]:
    """Turn pydicom's errors into a message. It parses an element at its first use, so any use can raise."""
    from pydicom.errors import BytesLengthException, InvalidDicomError

    usual = ArithmeticError, AttributeError, EOFError, LookupError, OSError, RuntimeError, TypeError, ValueError
    try:
        yield
    except (InvalidDicomError, BytesLengthException, StopIteration, struct.error, zlib.error, *usual):
        raise InputError(f"{name} {fault}. Export or copy it again.") from None


def read_elements(file: IO[bytes], name: str, last_tag: int = 0xFFFFFFFF) -> Any:
    """A pydicom dataset of the elements before the pixels, or of those up to `last_tag`."""
    from demur.io.dicom.frames import open_dicom

    with reading_elements(name), warnings.catch_warnings(action="ignore"):
        return open_dicom(file, name, last_tag).header


def dicom_header(path: Path) -> Any:
    with opened_file(path, path.name) as file:
        return read_elements(file, path.name)


def read_header(path: Path) -> Header:
    """Empty for a file that is not DICOM, or is damaged: decoding its pixels reports that."""
    if not is_dicom(path):
        return Header()
    with suppress(InputError), reading_elements(path.name), path.open("rb") as file:
        elements = read_elements(file, path.name, _LAST_TAG)
        with warnings.catch_warnings(action="ignore"):
            kind, instance, name, patient, born, study = (str(elements.get(tag) or "").strip() for tag in _TAGS)
            side = str(elements.get("ImageLaterality") or elements.get("Laterality") or "").strip()
        person = f"{name} {born}".strip().casefold()
        return Header(patient, person, study, instance, other_object(kind), kind in SEGMENTATIONS, side)
    return Header()


def files_on_disc(index: Path) -> list[str] | None:
    """The images that a DICOMDIR lists, as paths from its folder. None if it can't be read."""
    import pydicom

    with suppress(InputError), reading_elements(index.name), warnings.catch_warnings(action="ignore"):
        records = pydicom.dcmread(index).DirectoryRecordSequence
        listed = [own.ReferencedFileID for own in records if own.DirectoryRecordType == "IMAGE"]
        return [parts if isinstance(parts, str) else "/".join(parts) for parts in listed]
    return None


def is_lossy(header: Any) -> bool:
    syntax = getattr(header, "file_meta", {}).get("TransferSyntaxUID")
    lossy_syntaxes = [f"1.2.840.10008.1.2.4.{number}" for number in (50, 51, 81, 91, 203)]
    return header.get("LossyImageCompression") == "01" or syntax in lossy_syntaxes
