"""A DICOM header, for those who need no pixels."""

import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from pydicom.errors import BytesLengthException, InvalidDicomError

from demur.data.boxes import Size
from demur.errors import InputError
from demur.io import limits
from demur.io.dicom.file import open_dicom
from demur.io.images.damage import UnreadableError

_FAULTS = (
    *(InvalidDicomError, BytesLengthException, UnreadableError, struct.error, zlib.error, ArithmeticError),
    *(AttributeError, EOFError, LookupError, OSError, RuntimeError, StopIteration, TypeError, ValueError),
)


@contextmanager
def reading_elements(name: str) -> Iterator[None]:
    """pydicom parses an element when it is first used, so a damaged one can raise at any use."""
    try:
        yield
    except _FAULTS:
        raise InputError(f"{name} has a DICOM header that is damaged or incomplete. Export it again.") from None


def read_header(file: IO[bytes], name: str) -> Any:
    with reading_elements(name), warnings.catch_warnings(action="ignore"):
        return open_dicom(file, name).header


def stated_shape(file: IO[bytes], name: str) -> tuple[Size, int] | None:
    """The size and the number of frames. None for an object that states no picture."""
    header = read_header(file, name)
    with reading_elements(name):
        width, height, frames = (int(header.get(own) or 0) for own in ("Columns", "Rows", "NumberOfFrames"))
    limits.check(width * height, limits.PIXELS, "pixels", name)
    limits.check(frames, limits.FRAMES, "frames", name)
    return ((width, height), max(frames, 1)) if width > 0 and height > 0 else None
