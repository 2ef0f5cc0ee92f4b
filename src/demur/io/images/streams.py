"""Seekable files over bytes that lie elsewhere, so that a large cine is never held whole."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple

ReadAt = Callable[[int, int], bytes]
"""From a position and a count to at most that many bytes. It gives none only at the end."""

_BLOCK = 2**16
_LARGEST_READ = 2**22


class Span(NamedTuple):
    start: int
    length: int


class _Positioned(io.RawIOBase):
    name = ""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        self._read_at, self._size, self._position = read_at, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position, _LARGEST_READ)
        found = self._read_at(self._position, count) if count > 0 else b""
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)


class _Bounded(io.BufferedReader):
    """A damaged length field asks for gigabytes. This sets aside no more memory than there are bytes."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        super().__init__(_Positioned(read_at, size), _BLOCK)
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(self._size if size is None or size < 0 else min(size, self._size))


def file_over(read_at: ReadAt, size: int) -> IO[bytes]:
    return _Bounded(read_at, size)


def read_span(file: IO[bytes], span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.length)


def joined(file: IO[bytes], spans: Sequence[Span]) -> IO[bytes]:
    """Parts of `file`, one after another."""
    starts = [0, *accumulate(span.length for span in spans)]

    def read_at(position: int, count: int) -> bytes:
        part = bisect_right(starts, position) - 1
        skipped = position - starts[part]
        return read_span(file, Span(spans[part].start + skipped, min(count, spans[part].length - skipped)))

    return file_over(read_at, starts[-1])


class Inflater:
    """Reads within a raw deflate stream. Going back starts it again."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file, self._start = file, start
        self._restart()

    def _restart(self) -> None:
        self._file.seek(self._start)
        self._stream, self._position = zlib.decompressobj(-zlib.MAX_WBITS), 0

    def _next(self, count: int) -> bytes:
        while not self._stream.eof:
            packed = self._stream.unconsumed_tail or self._file.read(_BLOCK)
            found = self._stream.decompress(packed, min(count, _LARGEST_READ))
            self._position += len(found)
            if found or not packed:
                return found
        return b""

    def read_at(self, position: int, count: int) -> bytes:
        if position < self._position:
            self._restart()
        while self._position < position:
            if not self._next(position - self._position):
                return b""
        return self._next(count)
