"""Find damage in JPEG, JPEG-LS and JPEG 2000 data, and read the size and colours that they state.

Pillow passes over libjpeg's warnings, so a file that has lost a block decodes shifted and looks whole.
simplejpeg reports them.
"""

import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import simplejpeg

from demur.io.images.pixels import cut_short, reported_damage

Coding = Literal["lossy JPEG", "lossless JPEG", "JPEG-LS", "JPEG 2000"]
Colours = Literal["RGB", "YBR_FULL", ""]

_JPEG, _J2K, _JP2 = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP  "
OPENINGS = (_JPEG, _J2K, _JP2)
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SEQUENTIAL = (0xC0, 0xC1)
_CODINGS: dict[int, Coding] = {
    0xC0: "lossy JPEG",
    0xC1: "lossy JPEG",
    0xC2: "lossy JPEG",
    0xC3: "lossless JPEG",
    0xF7: "JPEG-LS",
}
_APP0, _APP14, _HUFFMAN_TABLES, _START_OF_SCAN = 0xE0, 0xEE, 0xC4, 0xDA
_SIZE, _CODING_STYLE, _COMPONENT_STYLE, _START_OF_TILE = 0x51, 0x52, 0x53, 0x90
_MARKER = re.compile(rb"\xff([\x50-\x90\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_PADDING = re.compile(rb"(?:(?<=\xff\x00)|(?<![\x00\xff]))\x00++(?=\xff[\xd0-\xd7\xd9])")
_JFIF_VERSION = re.compile(rb"(\xff\xe0..JFIF\x00)..", re.DOTALL)
_DAMAGE = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")
_HOLE_BYTES = 128


class _Segment(NamedTuple):
    marker: int
    parameters: bytes
    start: int
    end: int


class Codestream(NamedTuple):
    """A compressed frame. `colours` is what its decoder returns, and is empty if only the DICOM header can say."""

    content: bytes
    coding: Coding
    rows: int
    columns: int
    samples: int
    precision: int
    colours: Colours


def _segments(content: bytes, position: int, last: int) -> Iterator[_Segment]:
    """The header's segments, up to the marker `last`. Stray bytes between them are passed over."""
    while found := _MARKER.search(content, position):
        position = found.start(2) + max(2, int.from_bytes(found[2]))
        yield _Segment(found[1][0], content[found.end() : position], found.start(), position)
        if found[1][0] == last:
            return


def _with_whole_spectrum(content: bytes, scan: _Segment) -> bytes:
    """Three bytes mean nothing in a sequential JPEG. Some scanners leave them zero, and libjpeg warns of it."""
    return content[: scan.end - 3] + b"\x00\x3f\x00" + content[scan.end :]


def _warning(content: bytes, colours: str = "GRAY") -> str:
    """libjpeg's first complaint as it decodes to `colours`, or nothing."""
    try:
        simplejpeg.decode_jpeg(content, colours, min_height=1, min_width=1, min_factor=8, strict=True)
    except (ValueError, KeyError) as error:
        return repr(error)
    return ""


def is_damaged(content: bytes) -> bool:
    """Whether a JPEG file has more blocks or fewer than it should, or codes that mean nothing.

    Only the first warning is reported, so harmless causes are removed: metadata, stray bytes, odd scan parameters
    and a missing last marker. What the decoder does not support, such as a rare subsampling, is not damage.
    """
    segments = list(_segments(content, 2, _START_OF_SCAN))
    if segments and (scan := segments[-1]).marker == _START_OF_SCAN:
        if any(own.marker in _SEQUENTIAL for own in segments):
            content = _with_whole_spectrum(content, scan)
        kept = [content[own.start : own.end] for own in segments if own.marker < _APP0]
        content = b"".join([_START, *kept, content[scan.end :], _END])
    has_four_inks = any(own.marker in _CODINGS and own.parameters[5:6] == b"\x04" for own in segments)
    colours = "CMYK" if has_four_inks else "GRAY"
    if not _DAMAGE.search(_warning(content, colours)):
        return False
    return bool(_DAMAGE.search(_warning(_PADDING.sub(b"", content), colours)))


def intact_jpeg(content: bytes) -> bytes:
    """A cine's or DICOM file's lossy frame, less any zeros that pad its end. Any warning from libjpeg is damage.

    It also warns of a JFIF version that it does not know, which changes nothing in the picture.
    """
    content = _JFIF_VERSION.sub(lambda found: found[1] + b"\x01\x01", content, count=1)
    if not _warning(content):
        return content
    body = content[: content.rfind(_END)]
    bare = body.rstrip(b"\0")
    if bare.endswith(b"\xff"):
        bare += b"\0"
    if len(bare) < len(body) and not _warning(bare + _END):
        return bare + _END
    raise reported_damage()


def _strict_segments(content: bytes, position: int, last: int) -> list[_Segment]:
    """As `_segments`, but nothing except fill bytes may lie between them."""
    segments = list(_segments(content, position, last))
    ends = [position, *(own.end for own in segments[:-1])]
    gaps = b"".join(content[end : own.start] for end, own in zip(ends, segments, strict=True))
    if gaps.strip(b"\xff") or segments[-1].marker != last:
        raise reported_damage()
    return segments


def _jpeg_colours(segments: list[_Segment], components: bytes, coding: Coding) -> Colours:
    """Markers name the colours. Failing those, only luma and chroma are given unlike sampling or tables."""
    names, sampling, tables = components[0::3], components[1::3], components[2::3]
    if names.upper() == b"RGB":
        return "RGB"
    if coding != "lossy JPEG":
        return ""
    if any(marker == _APP0 and own.startswith(b"JFIF") for marker, own, _, _ in segments):
        return "YBR_FULL"
    for marker, own, _, _ in segments:
        if marker == _APP14 and own.startswith(b"Adobe") and len(own) >= 12:
            return "YBR_FULL" if own[11] else "RGB"
    return "YBR_FULL" if len(set(sampling)) > 1 or len(set(tables)) > 1 else ""


def _has_hole(content: bytes, start: int, length: int = _HOLE_BYTES) -> bool:
    """A run of zeros, other than padding at the end. Decoders take one for data, and often never notice."""
    return bytes(length) in content[start : content.rfind(_END)].rstrip(b"\0")


def _zeros_are_flat_blocks(segments: list[_Segment]) -> bool:
    """True if every AC table's code of zeros ends a block, as in the optimised JPEG of a picture with much black."""
    first_symbols = []
    for tables in (own for marker, own, _, _ in segments if marker == _HUFFMAN_TABLES):
        while len(tables) > 17:
            if tables[0] >> 4:
                first_symbols.append(tables[17])
            tables = tables[17 + sum(tables[1:17]) :]
    return bool(first_symbols) and not any(first_symbols)


def _read_jpeg(content: bytes) -> Codestream:
    segments = _strict_segments(content, 2, _START_OF_SCAN)
    frame, scan = next(own for own in segments if own.marker in _CODINGS), segments[-1]
    precision, rows, columns, samples = struct.unpack_from(">BHHB", frame.parameters)
    if frame.marker in _SEQUENTIAL:
        is_one_scan = scan.parameters[0] == samples
        if is_one_scan and _has_hole(content, scan.end) and not _zeros_are_flat_blocks(segments):
            raise reported_damage()
        content = _with_whole_spectrum(content, scan)
    coding = _CODINGS[frame.marker]
    colours = _jpeg_colours(segments, frame.parameters[6:], coding)
    return Codestream(content, coding, rows, columns, samples, precision, colours)


def _read_jpeg_2000(content: bytes) -> Codestream:
    found = _strict_segments(content, content.index(_J2K) + 2, _START_OF_TILE)
    segments = {marker: own for marker, own, _, _ in found}
    right, bottom, left, top, samples, depth = struct.unpack_from(">2xIIII16xHB", segments[_SIZE])
    style, layers, transform, levels, block_style = struct.unpack_from(">BxHBB2xB", segments[_CODING_STYLE])
    # An empty packet is one zero. Precincts multiply the packets, and bits that bypass the coder may be zeros.
    may_hold_zeros = style & 1 or block_style & 1 or _COMPONENT_STYLE in segments
    if not may_hold_zeros and _has_hole(content, found[-1].end, _HOLE_BYTES + layers * (levels + 1) * samples):
        raise reported_damage()
    colours: Colours = "RGB" if transform else ""
    return Codestream(content, "JPEG 2000", bottom - top, right - left, samples, (depth & 0x7F) + 1, colours)


def read_codestream(content: bytes) -> Codestream:
    try:
        found = _read_jpeg(content) if content.startswith(_JPEG) else _read_jpeg_2000(content)
    except (struct.error, LookupError, StopIteration, ValueError):
        raise reported_damage() from None
    if _END not in content:
        raise cut_short()
    return found
