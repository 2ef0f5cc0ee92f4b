"""What Pillow passes over in a PNG: the checksums of its pixels, and the bits in use."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import IO

_SIGNATURE_BYTES = 8
_MAY_HOLD_ORIENTATION = (b"eXIf", b"tEXt", b"zTXt", b"iTXt")


def _chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Each whole chunk's kind and length, with the file at its content."""
    position, size = _SIGNATURE_BYTES, file.seek(0, os.SEEK_END)
    while position + 12 <= size:
        file.seek(position)
        length, kind = struct.unpack(">I4s", file.read(8))
        position += length + 12
        if kind == b"IEND" or not kind.isalpha() or position > size:
            return
        yield kind, length


def is_damaged(file: IO[bytes]) -> bool:
    return any(
        zlib.crc32(kind + file.read(length)) != int.from_bytes(file.read(4))
        for kind, length in _chunks(file)
        if kind == b"IDAT"
    )


def declared_bits(file: IO[bytes]) -> int | None:
    """The first channel's, from the sBIT chunk."""
    return next((file.read(1)[0] for kind, length in _chunks(file) if kind == b"sBIT" and length), None)


def has_late_metadata(file: IO[bytes]) -> bool:
    """Pillow decodes all the pixels to reach any that follows them."""
    kinds = [kind for kind, _ in _chunks(file)]
    return b"IDAT" in kinds and any(kind in _MAY_HOLD_ORIENTATION for kind in kinds[kinds.index(b"IDAT") :])
