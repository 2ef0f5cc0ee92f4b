"""A DICOM file's header, and where its pixel data lie."""

import struct
from dataclasses import dataclass
from itertools import product
from typing import IO, Any

from pydicom import Dataset, filereader, uid
from pydicom.multival import MultiValue

from demur.errors import LimitError
from demur.io import limits
from demur.io.images.pixels import cut_short
from demur.io.images.streams import Span, file_over, inflated, read_span

_PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM, _END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_FRAME_MACROS = (
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "PixelMeasuresSequence",
    "FramePixelDataPropertiesSequence",
)


@dataclass(frozen=True)
class PixelElement:
    keyword: str
    vr: str | None
    span: Span

    @property
    def is_encapsulated(self) -> bool:
        return self.span.length == _UNDEFINED_LENGTH


@dataclass(frozen=True)
class DicomFile:
    """`stream` is the file, or what it inflates to. `pixels` is None if the header runs to its end."""

    header: Dataset
    syntax: uid.UID
    sop_class: str
    stream: IO[bytes]
    pixels: PixelElement | None


def values_of(header: Dataset, keyword: str) -> list[Any]:
    """An element's values. One that is there but empty has none, like one that is absent."""
    value = header.get(keyword)
    values = value if isinstance(value, MultiValue | list) else [value]
    return [own for own in values if own is not None and own != ""]


def first_of(header: Dataset, keyword: str, default: Any = None) -> Any:
    return next(iter(values_of(header, keyword)), default)


def open_dicom(file: IO[bytes], name: str, last_tag: int = 0xFFFFFFFF) -> DicomFile:
    """Read the header as far as the pixel data, or `last_tag`."""
    stream, pixels = file, None

    def stop(tag: int, vr: str | None, length: int) -> bool:
        """pydicom calls this with the stream at the start of each element's value."""
        nonlocal pixels
        if tag in _PIXEL_KEYWORDS:
            pixels = PixelElement(_PIXEL_KEYWORDS[tag], vr, Span(stream.tell(), length))
        return pixels is not None or tag > last_tag

    filereader.read_preamble(file, force=False)
    explicit = {"is_implicit_VR": False, "is_little_endian": True}
    meta = filereader.read_dataset(file, **explicit, stop_when=lambda tag, vr, length: tag.group != 2)
    syntax = uid.UID(first_of(meta, "TransferSyntaxUID", ""))
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom would inflate the whole file at once.
        read_at, limit = inflated(file, file.tell()), limits.DEFLATED_HEADER_BYTES
        stream, file = file_over(read_at, limit), file_over(read_at, limit + _UNDEFINED_LENGTH)
        try:
            header = filereader.read_dataset(stream, **explicit, stop_when=stop)
        finally:
            if pixels is None and stream.tell() >= limit:
                raise LimitError(f"{name} has too long a header for a deflated file; the limit is {limit:,} bytes.")
    else:
        file.seek(0)
        header = filereader.read_partial(file, stop_when=stop)
    sop_class = first_of(header, "SOPClassUID") or first_of(meta, "MediaStorageSOPClassUID", "")
    return DicomFile(header, syntax, str(sop_class), file, pixels)


def fragments(stream: IO[bytes], start: int) -> list[Span]:
    """The items of encapsulated pixel data, after the table of offsets. All must be whole."""
    items = []
    while True:
        opening = read_span(stream, Span(start, 8))
        if not opening or opening[:4] == _END_OF_ITEMS:
            break
        if len(opening) < 8 or opening[:4] != _ITEM:
            raise cut_short()
        items.append(Span(start + 8, struct.unpack("<I", opening[4:])[0]))
        start += 8 + items[-1].length
    found = [item for item in items[1:] if item.length]
    if not found or not read_span(stream, Span(start - 1, 1)):
        raise cut_short()
    return found


def frame_header(header: Dataset, frame: int) -> Dataset:
    """The header with one frame's rescale, window and spacing, which enhanced files keep in functional groups."""
    shared, per_frame = (header.get(f"{own}FunctionalGroupsSequence") or [] for own in ("Shared", "PerFrame"))
    groups = [*shared[:1], *per_frame[frame : frame + 1]]
    merged = header[:] if groups else header
    for group, macro in product(groups, _FRAME_MACROS):
        for element in next(iter(group.get(macro) or []), []):
            if not element.is_empty:
                merged.add(element)
    return merged
