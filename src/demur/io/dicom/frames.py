"""Open a DICOM file, and read the stored values of its frames from pixel data that agree with its header."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, filereader, uid
from pydicom.encaps import encapsulate
from pydicom.multival import MultiValue
from pydicom.pixels import get_decoder

from demur.errors import LimitError
from demur.io import limits
from demur.io.dicom.deflated import InflatedFile
from demur.io.formats import read_span
from demur.io.images.jpeg import OPENINGS, intact_jpeg, read_codestream
from demur.io.images.pixels import UnreadableError, cut_short, disagreement, reported_damage

Span = tuple[int, int]
"""A start and a length, in bytes."""

_ONE_SAMPLE = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_THREE_SAMPLES = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "YBR_PARTIAL_420", "YBR_PARTIAL_422")
_SYNTAX_OF = {
    "lossy JPEG": uid.JPEGBaseline8Bit,
    "lossless JPEG": uid.JPEGLossless,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000,
}
_JPEG_FAMILY = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, uid.JPEG2000Lossless, uid.JPEG2000)
_CONVERT = "Export it uncompressed, or convert it: gdcmconv --raw FILE out.dcm"
_SAMPLED_PIXELS = 2**19
_PIXEL_KEYWORDS = {0x7FE00010: "PixelData", 0x7FE00008: "FloatPixelData", 0x7FE00009: "DoubleFloatPixelData"}
_UNDEFINED_LENGTH = 0xFFFFFFFF
_ITEM, _END_OF_ITEMS = b"\xfe\xff\x00\xe0", b"\xfe\xff\xdd\xe0"
_FRAME_MACROS = (
    "PixelValueTransformationSequence",
    "FrameVOILUTSequence",
    "PixelMeasuresSequence",
    "FramePixelDataPropertiesSequence",
)
DECODED_SYNTAXES = (*uid.UncompressedTransferSyntaxes, *_JPEG_FAMILY, uid.RLELossless)


@dataclass(frozen=True)
class Layout:
    """The size, colours and depth of the pixel data, as the header states them."""

    rows: int
    columns: int
    frames: int
    samples: int
    colours: str
    bits_allocated: int
    bits_stored: int
    signed: bool

    def decoder_options(self) -> dict[str, Any]:
        """Options for pydicom. It keeps the unused bits, so that they can be checked before they are dropped."""
        return {
            "rows": self.rows,
            "columns": self.columns,
            "number_of_frames": self.frames,
            "samples_per_pixel": self.samples,
            "photometric_interpretation": self.colours,
            "bits_allocated": self.bits_allocated,
            "bits_stored": self.bits_stored,
            "pixel_representation": int(self.signed),
            "planar_configuration": 0,
            "correct_unused_bits": False,
            "raw": True,
        }


class Stored(NamedTuple):
    """A frame's values and their layout, whose `colours` are RGB or YBR_FULL if there are three samples."""

    values: NDArray[Any]
    layout: Layout


class PixelElement(NamedTuple):
    keyword: str
    vr: str | None
    start: int
    length: int


class DicomFile(NamedTuple):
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
            pixels = PixelElement(_PIXEL_KEYWORDS[tag], vr, stream.tell(), length)
        return pixels is not None or tag > last_tag

    filereader.read_preamble(file, force=False)
    explicit = {"is_implicit_VR": False, "is_little_endian": True}
    meta = filereader.read_dataset(file, **explicit, stop_when=lambda tag, vr, length: tag.group != 2)
    syntax = uid.UID(first_of(meta, "TransferSyntaxUID", ""))
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom would inflate the whole file at once.
        start, limit = file.tell(), limits.DEFLATED_HEADER_BYTES
        stream, file = InflatedFile(file, start, limit), InflatedFile(file, start, limit + _UNDEFINED_LENGTH)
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


def read_layout(dicom: DicomFile, name: str) -> Layout:
    header = dicom.header
    for keyword in ("Rows", "Columns", "BitsAllocated", "PhotometricInterpretation"):
        if not first_of(header, keyword):
            raise UnreadableError(f"has no {keyword} in its header. Export it again from its source.")
    layout = Layout(
        rows=int(header.Rows),
        columns=int(header.Columns),
        frames=int(first_of(header, "NumberOfFrames") or 1),
        samples=int(first_of(header, "SamplesPerPixel", 1)),
        colours=str(header.PhotometricInterpretation).strip().upper(),
        bits_allocated=int(header.BitsAllocated),
        bits_stored=int(first_of(header, "BitsStored", header.BitsAllocated)),
        signed=bool(first_of(header, "PixelRepresentation")),
    )
    limits.check(layout.rows * layout.columns, limits.PIXELS, "pixels", name)
    limits.check(layout.frames, limits.FRAMES, "frames", name)
    if layout.colours not in (*_ONE_SAMPLE, *_THREE_SAMPLES):
        raise UnreadableError("has colours that are not grey, a palette, RGB or YBR. Export it as RGB.")
    if layout.samples != (1 if layout.colours in _ONE_SAMPLE else 3):
        raise disagreement(f"it says {layout.colours}, with SamplesPerPixel {layout.samples}")
    if layout.frames < 1:
        raise disagreement(f"it says {layout.frames} frames")
    if layout.bits_allocated not in (1, 8, 16, 32, 64) or not 0 < layout.bits_stored <= layout.bits_allocated:
        raise disagreement(f"it says {layout.bits_stored} bits stored in {layout.bits_allocated}")
    return layout


def _as_decoded(layout: Layout) -> Layout:
    """The layout once decoding has undone chroma subsampling and JPEG 2000's own colour transforms."""
    if layout.colours.startswith("YBR_PARTIAL"):
        raise UnreadableError(f"has the colours {layout.colours}, which belong to video. Export it as RGB.")
    plain = {"YBR_FULL_422": "YBR_FULL", "YBR_ICT": "RGB", "YBR_RCT": "RGB"}
    return replace(layout, colours=plain.get(layout.colours, layout.colours))


def _check_native_length(stream: IO[bytes], pixels: PixelElement, layout: Layout) -> None:
    """Refuse data that are too short, or too long by anything but some zeros that could not be further rows."""
    samples = 2 if layout.colours == "YBR_FULL_422" else layout.samples
    row_bits = layout.columns * samples * layout.bits_allocated
    needed = math.ceil(row_bits * layout.rows * layout.frames / 8)
    spare = pixels.length - needed
    fits = 0 <= spare <= 1
    if 1 < spare < needed / layout.frames / 8:
        shifts_frames = layout.frames > 1 and spare * 8 % (row_bits * layout.frames) == 0
        fits = not shifts_frames and not any(read_span(stream, pixels.start + needed, spare))
    if not fits:
        raise disagreement(
            f"{layout.frames:,} frame(s) of {layout.columns} x {layout.rows} {layout.bits_allocated}-bit "
            f"{layout.colours} take {needed:,} bytes, and it has {pixels.length:,}"
        )
    if not read_span(stream, pixels.start + needed - 1, 1):
        raise cut_short()


def _native(dicom: DicomFile, pixels: PixelElement, layout: Layout, index: int) -> Stored:
    if layout.bits_allocated == 1:
        count = layout.rows * layout.columns
        first_byte, skipped = divmod(index * count, 8)  # A frame may start inside a byte.
        packed = read_span(dicom.stream, pixels.start + first_byte, math.ceil((skipped + count) / 8))
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        return Stored(bits[skipped : skipped + count].reshape(layout.rows, layout.columns), layout)
    options = layout.decoder_options() | {"pixel_keyword": pixels.keyword, "pixel_vr": pixels.vr}
    if layout.colours != "YBR_FULL_422":
        options["planar_configuration"] = first_of(dicom.header, "PlanarConfiguration", 0)
    dicom.stream.seek(pixels.start)
    values = get_decoder(dicom.syntax).as_array(dicom.stream, index=index, **options)[0]
    return Stored(values, _as_decoded(layout))


@contextmanager
def _refusing_stderr() -> Iterator[None]:
    """Take anything printed for damage: GDCM prints what it finds wrong, and returns a picture all the same.

    This takes over the process's standard error, so it is for the decoding process alone.
    """
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = os.dup(2)
    os.dup2(writing, 2)
    os.close(writing)
    try:
        yield
    finally:
        os.dup2(before, 2)
        os.close(before)
        complaint = os.read(reading, 4096)
        os.close(reading)
    if complaint.strip():
        raise reported_damage()


def _decompress(content: bytes, syntax: uid.UID, layout: Layout) -> NDArray[Any]:
    options = layout.decoder_options() | {"number_of_frames": 1}
    if syntax == uid.RLELossless:
        options["decoding_plugin"] = "pydicom"
    count = layout.rows * layout.columns
    with _refusing_stderr(), warnings.catch_warnings():
        warnings.filterwarnings("error", f"The decoded RLE segment(?!.* {count + 1} vs)")
        try:
            return np.asarray(get_decoder(syntax).as_array(encapsulate([content]), index=0, **options)[0])
        except (RuntimeError, ValueError):
            raise reported_damage() from None


def _from_codestream(content: bytes, layout: Layout) -> Stored:
    """The frame is decoded as what it is, whichever of its family the header names. Decoders abort otherwise."""
    stream = read_codestream(content)
    if (stream.columns, stream.rows) != (layout.columns, layout.rows):
        raise disagreement(f"it says {layout.columns} x {layout.rows}, and they are {stream.columns} x {stream.rows}")
    if stream.samples != layout.samples:
        raise disagreement(f"it says {layout.samples} sample(s) to a pixel, and they have {stream.samples}")
    if stream.precision > layout.bits_allocated:
        raise disagreement(f"it says {layout.bits_allocated} bits, and they have {stream.precision}")
    if stream.coding == "lossy JPEG" and stream.precision > 8:
        raise UnreadableError(f"is {stream.precision}-bit lossy JPEG, which demur does not read. {_CONVERT}")
    content = intact_jpeg(stream.content) if stream.coding == "lossy JPEG" else stream.content
    if stream.samples == 3 and stream.colours:
        layout = replace(layout, colours=stream.colours)
    container = next(bits for bits in (8, 16, 32, 64) if bits >= stream.precision)
    layout = replace(_as_decoded(layout), bits_allocated=container, bits_stored=min(layout.bits_stored, container))
    coded = replace(layout, bits_stored=max(layout.bits_stored, stream.precision))
    return Stored(_decompress(content, _SYNTAX_OF[stream.coding], coded), layout)


def fragments(stream: IO[bytes], start: int) -> list[Span]:
    """The items of encapsulated pixel data, after the table of offsets. All must be whole."""
    items = []
    while (opening := read_span(stream, start, 8)) and opening[:4] != _END_OF_ITEMS:
        if len(opening) < 8 or opening[:4] != _ITEM:
            raise cut_short()
        length = int.from_bytes(opening[4:], "little")
        items.append((start + 8, length))
        start += 8 + length
    found = [(place, length) for place, length in items[1:] if length]
    if not found or not read_span(stream, start - 1, 1):
        raise cut_short()
    return found


def joined(stream: IO[bytes], spans: list[Span]) -> bytes:
    return b"".join(read_span(stream, *span) for span in spans)


def _frame_fragments(dicom: DicomFile, pixels: PixelElement, layout: Layout) -> list[list[Span]]:
    """Each frame's fragments. Frames are told by their first bytes, since a table of offsets may be absent or wrong."""
    frames: list[list[Span]] = []
    for start, length in fragments(dicom.stream, pixels.start):
        if dicom.syntax == uid.RLELossless or read_span(dicom.stream, start, 8).startswith(OPENINGS):
            frames.append([])
        if not frames:
            raise reported_damage()
        frames[-1].append((start, length))
    if len(frames) != layout.frames:
        raise disagreement(f"it says {layout.frames:,} frame(s), and there are {len(frames):,}")
    return frames


def _middle(values: NDArray[Any]) -> NDArray[np.float64]:
    """The middle rows of the first sample, end to end."""
    plane = values if values.ndim == 2 else values[..., 0]
    count = max(_SAMPLED_PIXELS // plane.shape[1], 8)
    start = max(len(plane) - count, 0) // 2
    return plane[start : start + count].astype(np.float64).ravel()


def _roughness(line: NDArray[np.float64], step: int) -> float:
    return float(np.abs(line[step:] - line[:-step]).mean()) if 0 < step < len(line) else np.inf


def _without_unused_bits(stored: Stored, high_bit: int) -> Stored:
    """Bits outside BitsStored may hold anything (PS3.5 8.1.1), but not a part of the picture."""
    values, layout = stored
    unused = values.dtype.itemsize * 8 - layout.bits_stored
    if values.dtype.kind == "f" or layout.bits_allocated == 1 or unused <= 0:
        return stored
    kept = values << unused
    kept >>= unused
    if np.array_equal(kept, values):
        return Stored(kept, layout)
    above = layout.bits_allocated - 1 - high_bit
    if 0 <= above < unused and (values.min() < 0 or values.max() >= 2**layout.bits_stored):
        return Stored((values << above) >> unused, layout)
    # Dropping an overlay or stray bits leaves a smoother picture. Dropping its top bits leaves jumps, or noise.
    if _roughness(_middle(kept), 1) > min(_roughness(_middle(values), 1), 2**layout.bits_stored / 6):
        raise disagreement(f"it says {layout.bits_stored} bits, and their values reach {values.max()}")
    return Stored(kept, layout)


def _is_near_depth(stored: Stored) -> bool:
    """Lossy JPEG 2000 and JPEG-LS overshoot a little, which is no sign of unused bits."""
    top = 2 ** (stored.layout.bits_stored - stored.layout.signed)
    return bool(-1.25 * top <= stored.values.min() and stored.values.max() <= 1.25 * top)


def check_width(stored: Stored, pixels: PixelElement) -> None:
    """Refuse uncompressed or RLE data, which state no width, if their rows line up at another than the header's.

    Then pixels are far more like those `width` further on than those below them, and about as like as those beside.
    """
    layout, line = stored.layout, _middle(stored.values)
    widths = {layout.rows}
    if pixels.length != _UNDEFINED_LENGTH:
        widths.add(pixels.length * 8 // (layout.frames * layout.rows * layout.samples * layout.bits_allocated))
    for width in widths - {layout.columns}:
        beside, below, otherwise = (_roughness(line, step) for step in (1, layout.columns, width))
        if min(layout.rows, width) >= 16 and otherwise < 4 * beside and otherwise < below / 1.5:
            raise disagreement(f"it says {layout.columns} columns, and they line up as {width}")


def stored_frames(dicom: DicomFile, pixels: PixelElement, layout: Layout, numbers: range) -> Iterator[Stored]:
    """The frames with these numbers. The length of all the pixel data is checked first, whichever they are."""
    syntax, high_bit = dicom.syntax, int(first_of(dicom.header, "HighBit", layout.bits_stored - 1))
    is_native = syntax in uid.UncompressedTransferSyntaxes
    if syntax not in DECODED_SYNTAXES:
        stated = syntax.name if syntax.is_valid else "missing"
        raise UnreadableError(f"has a transfer syntax that demur does not read ({stated}). {_CONVERT}")
    if is_native == (pixels.length == _UNDEFINED_LENGTH):
        raise disagreement(f"it says {syntax.name}, and they are not stored so")
    if is_native:
        _check_native_length(dicom.stream, pixels, layout)
        yield from (_without_unused_bits(_native(dicom, pixels, layout, index), high_bit) for index in numbers)
        return
    frames = _frame_fragments(dicom, pixels, layout)
    for index in numbers:
        content = joined(dicom.stream, frames[index])
        if syntax == uid.RLELossless:
            layout = _as_decoded(layout)
            stored = Stored(_decompress(content, syntax, layout), layout)
        else:
            stored = _from_codestream(content, layout)
        may_overshoot = syntax != uid.RLELossless and syntax not in uid.JPEGTransferSyntaxes
        yield stored if may_overshoot and _is_near_depth(stored) else _without_unused_bits(stored, high_bit)
