"""JPEG, through a decoder that reports damage.

Pillow passes over libjpeg's warnings, so a file that has lost a block decodes shifted and looks whole.
"""

import re

import simplejpeg
from PIL import Image

_DAMAGE = ("Corrupt JPEG data", "Premature end", "Inconsistent progression")
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_PADDING = re.compile(rb"(?:(?<=\xff\x00)|(?<![\x00\xff]))\x00++(?=\xff[\xd0-\xd7\xd9])")
_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _FIRST_METADATA = 0xDA, 0xE0
_SEQUENTIAL = (0xC0, 0xC1)
_WHOLE_SPECTRUM = b"\x00\x3f\x00"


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
