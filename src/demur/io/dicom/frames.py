"""The stored values of DICOM frames, from pixel data that agree with their header."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder

from demur.io import limits
from demur.io.dicom.file import DicomFile, PixelElement, first_of, fragments
from demur.io.images.jpeg import OPENINGS, intact_jpeg, read_codestream
from demur.io.images.pixels import UnreadableError, cut_short, disagreement, reported_damage
from demur.io.images.streams import Span, joined, read_span

_ONE_SAMPLE = ("MONOCHROME1", "MONOCHROME2", "PALETTE COLOR")
_THREE_SAMPLES = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT", "YBR_PARTIAL_420", "YBR_PARTIAL_422")
_SYNTAX_OF = {
    "lossy JPEG": uid.JPEGBaseline8Bit,
    "lossless JPEG": uid.JPEGLossless,
    "JPEG-LS": uid.JPEGLSLossless,
    "JPEG 2000": uid.JPEG2000,
}
_JPEG_FAMILY = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, uid.JPEG2000Lossless, uid.JPEG2000)
DECODED_SYNTAXES = (*uid.UncompressedTransferSyntaxes, *_JPEG_FAMILY, uid.RLELossless)
_CONVERT = "Export it uncompressed, or convert it: gdcmconv --raw FILE out.dcm"
_SAMPLED_PIXELS = 2**19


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


@dataclass(frozen=True)
class Stored:
    """A frame's values and their layout, whose `colours` are RGB or YBR_FULL if there are three samples."""

    values: NDArray[Any]
    layout: Layout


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


def _check_native_length(stream: IO[bytes], span: Span, layout: Layout) -> None:
    """Refuse data that are too short, or too long by anything but some zeros that could not be further rows."""
    samples = 2 if layout.colours == "YBR_FULL_422" else layout.samples
    row_bits = layout.columns * samples * layout.bits_allocated
    needed = math.ceil(row_bits * layout.rows * layout.frames / 8)
    spare = span.length - needed
    fits = 0 <= spare <= 1
    if 1 < spare < needed / layout.frames / 8:
        shifts_frames = layout.frames > 1 and spare * 8 % (row_bits * layout.frames) == 0
        fits = not shifts_frames and not any(read_span(stream, Span(span.start + needed, spare)))
    if not fits:
        raise disagreement(
            f"{layout.frames:,} frame(s) of {layout.columns} x {layout.rows} {layout.bits_allocated}-bit "
            f"{layout.colours} take {needed:,} bytes, and it has {span.length:,}"
        )
    if not read_span(stream, Span(span.start + needed - 1, 1)):
        raise cut_short()


def _single_bits(stream: IO[bytes], start: int, layout: Layout, index: int) -> NDArray[np.uint8]:
    """A 1-bit frame as 0 and 1. It may start inside a byte."""
    count = layout.rows * layout.columns
    first_byte, skipped = divmod(index * count, 8)
    packed = read_span(stream, Span(start + first_byte, math.ceil((skipped + count) / 8)))
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return bits[skipped : skipped + count].reshape(layout.rows, layout.columns)


def _native(dicom: DicomFile, pixels: PixelElement, layout: Layout, index: int) -> Stored:
    if layout.bits_allocated == 1:
        return Stored(_single_bits(dicom.stream, pixels.span.start, layout, index), layout)
    options = layout.decoder_options() | {"pixel_keyword": pixels.keyword, "pixel_vr": pixels.vr}
    if layout.colours != "YBR_FULL_422":
        options["planar_configuration"] = first_of(dicom.header, "PlanarConfiguration", 0)
    dicom.stream.seek(pixels.span.start)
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
            values: NDArray[Any] = get_decoder(syntax).as_array(encapsulate([content]), index=0, **options)[0]
        except (RuntimeError, ValueError):
            raise reported_damage() from None
    return values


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


def _frame_fragments(dicom: DicomFile, pixels: PixelElement, layout: Layout) -> list[list[Span]]:
    """Each frame's fragments. Frames are told by their first bytes, since a table of offsets may be absent or wrong."""
    frames: list[list[Span]] = []
    for fragment in fragments(dicom.stream, pixels.span.start):
        if dicom.syntax == uid.RLELossless or read_span(dicom.stream, Span(fragment.start, 8)).startswith(OPENINGS):
            frames.append([])
        if not frames:
            raise reported_damage()
        frames[-1].append(fragment)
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


def _high_bits_are_picture(values: NDArray[Any], kept: NDArray[Any], bits: int) -> bool:
    """Dropping an overlay or stray bits leaves a smoother picture. Dropping its top bits leaves jumps, or noise."""
    whole, rest = _roughness(_middle(values), 1), _roughness(_middle(kept), 1)
    return rest > whole or rest > 2**bits / 6


def _without_unused_bits(stored: Stored, high_bit: int) -> Stored:
    """Bits outside BitsStored may hold anything (PS3.5 8.1.1), but not a part of the picture."""
    values, layout = stored.values, stored.layout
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
    if _high_bits_are_picture(values, kept, layout.bits_stored):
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
    if not pixels.is_encapsulated:
        widths.add(pixels.span.length * 8 // (layout.frames * layout.rows * layout.samples * layout.bits_allocated))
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
    if is_native == pixels.is_encapsulated:
        raise disagreement(f"it says {syntax.name}, and they are not stored so")
    if is_native:
        _check_native_length(dicom.stream, pixels.span, layout)
        yield from (_without_unused_bits(_native(dicom, pixels, layout, index), high_bit) for index in numbers)
        return
    frames = _frame_fragments(dicom, pixels, layout)
    for index in numbers:
        content = joined(dicom.stream, frames[index]).read()
        if syntax == uid.RLELossless:
            layout = _as_decoded(layout)
            stored = Stored(_decompress(content, syntax, layout), layout)
        else:
            stored = _from_codestream(content, layout)
        may_overshoot = syntax != uid.RLELossless and syntax not in uid.JPEGTransferSyntaxes
        yield stored if may_overshoot and _is_near_depth(stored) else _without_unused_bits(stored, high_bit)
