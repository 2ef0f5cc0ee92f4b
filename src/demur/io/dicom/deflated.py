"""A seekable file over a deflate stream, so that a deflated cine is never held whole."""

import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

_BLOCK = 2**16


class _Inflater(io.RawIOBase):
    """It holds one block, and going back further starts the stream again."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0
        self._rest, self._block, self._block_start = self._blocks(), b"", 0

    def _blocks(self) -> Iterator[bytes]:
        self._file.seek(self._start)
        stream, packed = zlib.decompressobj(-zlib.MAX_WBITS), b"not yet read"
        while packed and not stream.eof:
            packed = stream.unconsumed_tail or self._file.read(_BLOCK)
            if block := stream.decompress(packed, 4 * _BLOCK):
                yield block

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position < self._block_start:
            self._rest, self._block, self._block_start = self._blocks(), b"", 0
        while (skipped := self._position - self._block_start) >= len(self._block):
            self._block_start += len(self._block)
            self._block = next(self._rest, b"")
            if not self._block:
                return 0
        found = self._block[skipped : skipped + min(len(buffer), max(self._size - self._position, 0))]
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


class InflatedFile(io.BufferedReader):
    """The first `size` bytes of what the raw deflate stream at `start` inflates to."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        super().__init__(_Inflater(file, start, size), _BLOCK)
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        """A damaged length field asks for gigabytes. This sets aside no more memory than there may be bytes."""
        return super().read(self._size if size is None or size < 0 else min(size, self._size))
