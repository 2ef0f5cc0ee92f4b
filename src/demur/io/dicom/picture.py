"""From a DICOM file to one frame. This runs in the decoding process: elsewhere, call `dicom`."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from pydicom import uid
from pydicom.errors import BytesLengthException, InvalidDicomError

from demur.io.dicom.file import DicomFile, PixelElement, first_of, fragments, lift_frame_settings, open_dicom
from demur.io.dicom.frames import Layout, check_width, read_layout, read_stored
from demur.io.dicom.kinds import WHOLE_SLIDE, other_object, way_out
from demur.io.dicom.shades import as_rgb, shades
from demur.io.dicom.spacing import pixel_aspect
from demur.io.images.damage import AGAIN, UnreadableError, disagreement
from demur.io.images.isolation import Frame
from demur.io.images.pixels import choose_frame
from demur.io.images.streams import joined

_FAULTS = (
    *(InvalidDicomError, BytesLengthException, struct.error, zlib.error, AttributeError, EOFError, LookupError),
    *(ArithmeticError, OSError, RuntimeError, StopIteration, TypeError, ValueError),
)


@contextmanager
def _faults_named() -> Iterator[None]:
    """pydicom parses an element when it is first used, so a damaged one can raise anywhere."""
    try:
        yield
    except _FAULTS:
        raise UnreadableError(f"is not a readable DICOM image: it is damaged or cut short. {AGAIN}") from None


def _refuse_other_object(dicom: DicomFile) -> None:
    is_tiled = bool(first_of(dicom.header, "TotalPixelMatrixColumns")) and not other_object(dicom.sop_class)
    sop_class = WHOLE_SLIDE if is_tiled else dicom.sop_class
    if kind := other_object(sop_class):
        raise UnreadableError(f"is {kind}, not a single picture. {way_out(sop_class)}")


def _pixel_element(dicom: DicomFile) -> PixelElement:
    if dicom.pixels and dicom.pixels.span.length:
        return dicom.pixels
    _refuse_other_object(dicom)
    raise UnreadableError(f"is a DICOM file with no pixel data: it is cut short, or holds no picture. {AGAIN}")


def _video_frame(dicom: DicomFile, pixels: PixelElement, layout: Layout, name: str, index: int) -> Frame:
    from demur.io.images.video_frames import read_video

    video = joined(dicom.stream, fragments(dicom.stream, pixels.span.start))
    found = read_video(video, name, index, stated_frames=layout.frames)
    rows, columns = found.values.shape[:2]
    if sorted((rows, columns)) != sorted((layout.rows, layout.columns)):
        raise disagreement(f"it says {layout.columns} x {layout.rows}, and they are {columns} x {rows}")
    aspect = pixel_aspect(dicom.header)
    if aspect is None:
        return found
    return found._replace(pixel_aspect=aspect if rows == layout.rows else 1 / aspect)


def read_picture(file: IO[bytes], name: str, frame: int | None) -> Frame:
    with _faults_named():
        dicom = open_dicom(file, name)
        _refuse_other_object(dicom)
        pixels, layout = _pixel_element(dicom), read_layout(dicom, name)
        index = choose_frame(frame, layout.frames, name)
        lift_frame_settings(dicom.header, index)
        if dicom.syntax in uid.MPEGTransferSyntaxes:
            return _video_frame(dicom, pixels, layout, name, index)
        stored = read_stored(dicom, pixels, layout, index)
        if not pixels.is_encapsulated or dicom.syntax == uid.RLELossless:
            check_width(stored, pixels)
        return Frame(shades(dicom.header, stored), index, layout.frames, pixel_aspect(dicom.header) or 1.0)


def read_values(file: IO[bytes], name: str, frame: int | None) -> Frame:
    with _faults_named():
        dicom = open_dicom(file, name)
        pixels, layout = _pixel_element(dicom), read_layout(dicom, name)
        index = choose_frame(frame, layout.frames, name)
        return Frame(as_rgb(read_stored(dicom, pixels, layout, index)), index, layout.frames)
