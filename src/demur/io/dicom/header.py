"""What a DICOM file says of itself, without its pixels. Its ids only group cases, and are never shown."""

import io
import struct
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from demur.io.dicom.kinds import other_object
from demur.io.images.decoding import is_dicom

_TAGS = ("SOPClassUID", "SOPInstanceUID", "PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID")
_SEGMENTATIONS = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")
_LAST_TAG = 0x0020000D
_DEFLATED_HEADER_BYTES = 4 * 2**20


class Header(NamedTuple):
    patient: str = ""
    person: str = ""
    """The name and the date of birth."""
    study: str = ""
    instance: str = ""
    other_object: str = ""
    """What it is, if it is no image: a report, a segmentation and so on."""
    is_segmentation: bool = False


def _faults() -> tuple[type[Exception], ...]:
    from pydicom.errors import BytesLengthException, InvalidDicomError

    usual = OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError
    return InvalidDicomError, BytesLengthException, struct.error, zlib.error, *usual


def _first_elements(path: Path) -> Any:
    """pydicom inflates the whole of a deflated file to read one tag, so only its start is inflated here."""
    from pydicom import filereader

    def past_the_last(tag: int, *_: object) -> bool:
        return tag > _LAST_TAG

    meta = filereader.read_file_meta_info(path)
    with path.open("rb") as file:
        if meta.get("TransferSyntaxUID") != "1.2.840.10008.1.2.1.99":
            return filereader.read_partial(file, past_the_last)
        file.seek(144 + meta.FileMetaInformationGroupLength)
        start = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
            file.read(_DEFLATED_HEADER_BYTES), _DEFLATED_HEADER_BYTES
        )
        return filereader.read_dataset(io.BytesIO(start), False, True, stop_when=past_the_last)


def read_header(path: Path) -> Header:
    """Empty for a file that is not DICOM, or is damaged: decoding its pixels reports that."""
    if not is_dicom(path):
        return Header()
    try:
        with warnings.catch_warnings(action="ignore"):
            elements = _first_elements(path)
            kind, instance, name, patient, born, study = (str(elements.get(tag) or "").strip() for tag in _TAGS)
    except _faults():
        return Header()
    return Header(
        patient, f"{name} {born}".strip().casefold(), study, instance, other_object(kind), kind in _SEGMENTATIONS
    )


def files_on_disc(index: Path) -> list[str] | None:
    """The images that a DICOMDIR lists, as paths from its folder. None if it can't be read."""
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            records = pydicom.dcmread(index).DirectoryRecordSequence
            listed = [own.ReferencedFileID for own in records if own.DirectoryRecordType == "IMAGE"]
    except _faults():
        return None
    return [parts if isinstance(parts, str) else "/".join(parts) for parts in listed]
