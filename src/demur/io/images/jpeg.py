"""JPEG, through a decoder that reports damage.

Pillow passes over libjpeg's warnings, so a file that has lost a block decodes shifted and looks whole.
"""

import re
import struct
from dataclasses import dataclass
from typing import Literal

import simplejpeg
from PIL import Image

from demur.io.images.pixels import cut_short, reported_damage

_DAMAGE = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_PADDING = re.compile(rb"(?:(?<=\xff\x00)|(?<![\x00\xff]))\x00++(?=\xff[\xd0-\xd7\xd9])")
_END = b"\xff\xd9"
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _FIRST_METADATA = 0xDA, 0xE0
_SEQUENTIAL = (0xC0, 0xC1)
_WHOLE_SPECTRUM = b"\x00\x3f\x00"

Coding = Literal["lossy JPEG", "lossless JPEG", "JPEG-LS", "JPEG 2000"]
Colours = Literal["RGB", "YBR_FULL", ""]

_JPEG, _J2K, _JP2 = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\x00\x00\x00\x0cjP  "
_SEQUENTIAL_FRAMES = {0xC0, 0xC1}
_APP0, _APP14, _HUFFMAN_TABLES, _START_OF_SCAN = 0xE0, 0xEE, 0xC4, 0xDA
_SIZE, _CODING_STYLE, _COMPONENT_STYLE, _START_OF_TILE = 0x51, 0x52, 0x53, 0x90
_HOLE_BYTES = 128


def _plain_header(data: bytes) -> bytes:
    """The file without what libjpeg warns of though no pixel depends on it. It reports only its first warning.

    That is metadata, stray bytes between segments, scan parameters that only progressive files use, and
    a missing last marker.
    """
    kept, position, sequential = [_START], len(_START), False
    while found := _SEGMENT.search(data, position):
        marker, position = found[1][0], found.start(2) + max(2, int.from_bytes(found[2]))
        segment = data[found.start() : position]
        sequential = sequential or marker in _SEQUENTIAL
        if marker == _SCAN:
            return b"".join([*kept, segment[:-3] + _WHOLE_SPECTRUM if sequential else segment, data[position:], _END])
        if marker < _FIRST_METADATA:
            kept.append(segment)
    return data


def _is_corrupt(data: bytes) -> bool:
    """What this decoder does not support, such as a rare subsampling, is not damage."""
    try:
        is_ink = simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK")
        simplejpeg.decode_jpeg(data, "CMYK" if is_ink else "GRAY", min_height=1, min_width=1, min_factor=8)
    except (ValueError, KeyError) as error:
        return any(sign in str(error) for sign in _DAMAGE)
    return False


def is_damaged(data: bytes) -> bool:
    """Whether the coded picture has more blocks or fewer than it should, or codes that mean nothing."""
    plain = _plain_header(data)
    return _is_corrupt(plain) and _is_corrupt(_PADDING.sub(b"", plain))


def flawless_picture(data: bytes) -> Image.Image | None:
    """A grey or RGB file's pixels, which are the same as Pillow's. None if the decoder has any complaint."""
    try:
        return Image.fromarray(simplejpeg.decode_jpeg(data, strict=True))
    except (ValueError, KeyError):
        return None


OPENINGS = (_JPEG, _J2K, _JP2)
_CODINGS: dict[int, Coding] = {
    0xC0: "lossy JPEG",
    0xC1: "lossy JPEG",
    0xC2: "lossy JPEG",
    0xC3: "lossless JPEG",
    0xF7: "JPEG-LS",
}


@dataclass(frozen=True)
class Codestream:
    """`colours` is what the decoder will hand back, and is empty if only the DICOM header can say."""

    content: bytes
    coding: Coding
    rows: int
    columns: int
    samples: int
    precision: int
    colours: Colours


def _segments(content: bytes, position: int, last: int) -> list[tuple[int, int, bytes]]:
    """Each marker up to `last`, with where its parameters end and what they are."""
    found: list[tuple[int, int, bytes]] = []
    while not found or found[-1][0] != last:
        if content[position : position + 2] == b"\xff\xff":
            position += 1
            continue
        mark, marker, length = struct.unpack_from(">BBH", content, position)
        if mark != 0xFF or length < 2:
            raise reported_damage()
        start, position = position + 4, position + 2 + length
        found.append((marker, position, content[start:position]))
    return found


def _jpeg_colours(segments: list[tuple[int, int, bytes]], components: bytes, coding: Coding) -> Colours:
    """Markers name the colours. Failing those, only luma and chroma are given unlike sampling or tables."""
    names, sampling, tables = components[0::3], components[1::3], components[2::3]
    if names.upper() == b"RGB":
        return "RGB"
    if coding != "lossy JPEG":
        return ""
    if any(marker == _APP0 and own.startswith(b"JFIF") for marker, _, own in segments):
        return "YBR_FULL"
    for marker, _, own in segments:
        if marker == _APP14 and own.startswith(b"Adobe") and len(own) >= 12:
            return "YBR_FULL" if own[11] else "RGB"
    return "YBR_FULL" if len(set(sampling)) > 1 or len(set(tables)) > 1 else ""


def _has_hole(content: bytes, start: int, length: int = _HOLE_BYTES) -> bool:
    """A run of zeros, other than padding at the end. Decoders take one for data, and often never notice."""
    return bytes(length) in content[start : content.rfind(_END)].rstrip(b"\0")


def _zeros_are_flat_blocks(segments: list[tuple[int, int, bytes]]) -> bool:
    """True if every AC table's code of zeros ends a block, as in the optimised JPEG of a picture with much black."""
    first_symbols = []
    for tables in (own for marker, _, own in segments if marker == _HUFFMAN_TABLES):
        while len(tables) > 17:
            if tables[0] >> 4:
                first_symbols.append(tables[17])
            tables = tables[17 + sum(tables[1:17]) :]
    return bool(first_symbols) and not any(first_symbols)


def _read_jpeg(content: bytes) -> Codestream:
    segments = _segments(content, 2, _START_OF_SCAN)
    marker, frame = next((marker, own) for marker, _, own in segments if marker in _CODINGS)
    precision, rows, columns, samples = struct.unpack_from(">BHHB", frame)
    if marker in _SEQUENTIAL_FRAMES:
        scan = segments[-1][1]
        is_one_scan = segments[-1][2][0] == samples
        if is_one_scan and _has_hole(content, scan) and not _zeros_are_flat_blocks(segments):
            raise reported_damage()
        # These three bytes mean nothing here. Some scanners leave them zero, and libjpeg warns of it.
        content = content[: scan - 3] + b"\x00\x3f\x00" + content[scan:]
    coding = _CODINGS[marker]
    return Codestream(content, coding, rows, columns, samples, precision, _jpeg_colours(segments, frame[6:], coding))


def _read_jpeg_2000(content: bytes) -> Codestream:
    found = _segments(content, content.index(_J2K) + 2, _START_OF_TILE)
    segments = {marker: own for marker, _, own in found}
    right, bottom, left, top, samples, depth = struct.unpack_from(">2xIIII16xHB", segments[_SIZE])
    style, layers, transform, levels, block_style = struct.unpack_from(">BxHBB2xB", segments[_CODING_STYLE])
    # An empty packet is one zero. Precincts multiply the packets, and bits that bypass the coder may be zeros.
    may_hold_zeros = style & 1 or block_style & 1 or _COMPONENT_STYLE in segments
    if not may_hold_zeros and _has_hole(content, found[-1][1], _HOLE_BYTES + layers * (levels + 1) * samples):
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


def _passes_strictly(content: bytes) -> bool:
    import simplejpeg

    try:
        simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError:
        return False
    return True


def intact_jpeg(content: bytes) -> bytes:
    """A lossy JPEG that libjpeg reads with no warning, less any zeros that pad it before its end."""
    if _passes_strictly(content):
        return content
    body = content[: content.rfind(_END)]
    bare = body.rstrip(b"\0")
    if bare.endswith(b"\xff"):
        bare += b"\0"
    if len(bare) < len(body) and _passes_strictly(bare + _END):
        return bare + _END
    raise reported_damage()
