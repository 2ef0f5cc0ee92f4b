"""What a TIFF's tags say that its pages are: frames, channels, or the levels of a slide."""

import os
import re
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Literal

from PIL import TiffImagePlugin as tags
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Page

from demur.errors import InputError
from demur.io import limits
from demur.io.formats import read_span
from demur.io.images import jpeg

_MAX_SAMPLE_VALUE = 281
_JPEG, _DEFLATE = (7,), (8, 32946)
_BIG_TIFF = (b"II+\0", b"MM\0+")
_MICRONS = {"µm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4}


def _pages(file: IO[bytes]) -> Iterator[Page]:
    """The tags alone, which can be read whatever the pixels' compression."""
    header = read_span(file, 0, 8)
    if header[:4] not in tags.PREFIXES:
        return
    byte_order = header[:2]
    if header[:4] in _BIG_TIFF:
        header = _BIG_TIFF[0] + header[4:] + file.read(8)  # Pillow knows a BigTIFF in one byte order only.
    offset, seen = Page(header, byte_order).next, set[int]()
    while offset and offset not in seen and len(seen) <= limits.FRAMES:
        seen.add(offset)
        page = Page(header, byte_order)
        file.seek(offset)
        with warnings.catch_warnings(action="ignore"):
            page.load(file)
        yield page
        offset = page.next


def _size(page: Page) -> tuple[int, int]:
    return page[tags.IMAGEWIDTH], page[tags.IMAGELENGTH]


def _description(page: Page) -> str:
    return str(page.get(tags.IMAGEDESCRIPTION, ""))


def _ome_attribute(description: str, name: str) -> str:
    """Of the first image that OME's XML describes."""
    pixels = re.search(r"<(?:\w+:)?Pixels\s[^>]*", description)
    found = re.search(rf"""\s{name}=["']([^"']*)""", pixels[0]) if pixels else None
    return found[1] if found else ""


def _imagej_count(page: Page, name: str) -> int:
    found = re.match(rf"ImageJ=.*?\n{name}=(\d+)", _description(page), re.DOTALL)
    return int(found[1]) if found else 1


def ome_microns_per_pixel(description: str) -> float | None:
    """The XML is UTF-8, and writers often leave the resolution tags at a default."""
    unit = _ome_attribute(description, "PhysicalSizeXUnit").replace("&#181;", "µ").replace("μ", "µ") or "µm"
    try:
        return float(_ome_attribute(description, "PhysicalSizeX")) * _MICRONS[unit]
    except (ValueError, KeyError):
        return None


def _has_pages_under(page: Page, file: IO[bytes]) -> bool:
    """Pillow drops the SubIFDs tag when it has BigTIFF's type, so its number is looked for among the entries."""
    count_bytes, entry_bytes = (8, 20) if read_span(file, 0, 4) in _BIG_TIFF else (2, 12)
    order: Literal["little", "big"] = "little" if page.prefix == b"II" else "big"
    file.seek(page.offset or 0)
    entries = file.read(min(int.from_bytes(file.read(count_bytes), order), 2**16) * entry_bytes)
    return tags.SUBIFD.to_bytes(2, order) in (entries[at : at + 2] for at in range(0, len(entries), entry_bytes))


def is_slide(file: IO[bytes]) -> bool:
    """A pyramid, in later pages or under the first, or a tiled picture that is too large to be read whole."""
    try:
        pages = _pages(file)
        if (first := next(pages, None)) is None:
            return False
        width, height = _size(first)
        has_levels = _has_pages_under(first, file)
        if tags.TILEWIDTH not in first:
            return has_levels and bool(_ome_attribute(_description(first), "SizeX"))
        return has_levels or width * height > limits.PIXELS or _size([first, *pages][-1]) != (width, height)
    except (OSError, SyntaxError, ValueError, KeyError, TypeError, OverflowError, struct.error):
        return False  # Decoding it as a picture reports what is wrong.


def refuse_channels(file: IO[bytes], name: str) -> None:
    """Which colour each channel stands for, and how bright, is a viewer's setting. Other formats pass."""
    page = next(_pages(file), Page())
    samples, ome_channels = page.get(tags.SAMPLESPERPIXEL, 1), _ome_attribute(_description(page), "SizeC")
    in_pages = int(ome_channels) // max(samples, 1) if ome_channels.isdecimal() else _imagej_count(page, "channels")
    is_grey = page.get(tags.PHOTOMETRIC_INTERPRETATION) in (0, 1)
    in_samples = samples if is_grey and not any(page.get(tags.EXTRASAMPLES, ())) else 1
    if (channels := max(in_pages, in_samples)) > 1:
        raise InputError(
            f"{name} holds {channels} separate channels, as ImageJ and OME-TIFF store them, and not one picture. "
            "Save it as RGB (in ImageJ, Image > Type > RGB Color), or save one channel. If they are really "
            "frames, say so in Image > Properties."
        )


def _pieces(page: Page) -> Iterator[tuple[int, int]]:
    """The offset and length of each strip or tile."""
    offsets = page.get(tags.TILEOFFSETS) or page.get(tags.STRIPOFFSETS, ())
    lengths = page.get(tags.TILEBYTECOUNTS) or page.get(tags.STRIPBYTECOUNTS, ())
    return zip(offsets, lengths, strict=False)


def frame_count(file: IO[bytes], name: str) -> int:
    """Pages of one size are a stack of frames. A smaller last page is a thumbnail."""
    pages, size = list(_pages(file)), file.seek(0, os.SEEK_END)
    limits.check(len(pages), limits.FRAMES, "frames", name)
    last = pages[-1]
    ends = [offset + length for offset, length in _pieces(last)]
    if len(pages) < _imagej_count(pages[0], "images") or (len(pages) > 1 and (not ends or max(ends) > size)):
        raise InputError(f"{name} is damaged: its last frames are missing. Copy or export it again.")
    return len(pages) if _size(last) == _size(pages[0]) else 1


def declared_bits(page: Page) -> int | None:
    """MaxSampleValue counts only as the top of some number of bits: many writers put the brightest pixel there."""
    stored = max(page.get(tags.BITSPERSAMPLE, (1,)))
    if stored < 16:
        return int(stored)
    if (significant := _ome_attribute(_description(page), "SignificantBits")).isdecimal():
        return int(significant)
    stated = page.get(_MAX_SAMPLE_VALUE, 0)
    top = stated[0] if isinstance(stated, tuple) else stated
    return next((bits for bits in range(8, 16) if top == 2**bits - 1), None)


def _fails_its_checksum(deflated: bytes, most: int) -> bool:
    inflater = zlib.decompressobj()
    with suppress(zlib.error):
        inflater.decompress(deflated, most)
    return not inflater.eof


def is_damaged(page: Page, file: IO[bytes]) -> bool:
    """libtiff stops once it has a strip's pixels, and so sees neither a checksum nor what JPEG has left over."""
    compression = page.get(tags.COMPRESSION)
    if compression not in (*_JPEG, *_DEFLATE):
        return False
    tables, size = page.get(tags.JPEGTABLES, b""), file.seek(0, os.SEEK_END)
    width, height = _size(page)
    most_bytes = 16 * (width + page.get(tags.TILEWIDTH, 0)) * (height + page.get(tags.TILELENGTH, 0))
    for offset, length in _pieces(page):
        if offset + length > size:
            return True
        piece = read_span(file, offset, length)
        if piece and compression in _DEFLATE and _fails_its_checksum(piece, most_bytes):
            return True
        if piece and compression in _JPEG and jpeg.is_damaged(tables[:-2] + piece[2:] if tables else piece):
            return True
    return False
