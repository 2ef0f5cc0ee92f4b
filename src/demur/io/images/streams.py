"""Seekable files over bytes that lie elsewhere, so that a large cine is never held whole."""

import io
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple

ReadAt = Callable[[int, int], bytes]
"""Takes a position and a count, and returns at most that many bytes: none only at the end."""

_BLOCK = 2**16
_LARGEST_READ = 2**22


class Span(NamedTuple):
    start: int
    length: int


class _RawFile(io.RawIOBase):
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


class _BufferedFile(io.BufferedReader):
    """A damaged length field asks for gigabytes. This sets aside no more memory than there are bytes."""

    def __init__(self, read_at: ReadAt, size: int) -> None:
        super().__init__(_RawFile(read_at, size), _BLOCK)
        self._size = size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(self._size if size is None or size < 0 else min(size, self._size))


def file_over(read_at: ReadAt, size: int) -> IO[bytes]:
    return _BufferedFile(read_at, size)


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


def inflated(file: IO[bytes], start: int) -> ReadAt:
    """A reader of the raw deflate stream at `start`. It holds one block, and going back further starts it again."""

    def blocks() -> Iterator[bytes]:
        file.seek(start)
        stream, packed = zlib.decompressobj(-zlib.MAX_WBITS), b"not yet read"
        while packed and not stream.eof:
            packed = stream.unconsumed_tail or file.read(_BLOCK)
            if block := stream.decompress(packed, 4 * _BLOCK):
                yield block

    rest, block, block_start = blocks(), b"", 0

    def read_at(position: int, count: int) -> bytes:
        nonlocal rest, block, block_start
        if position < block_start:
            rest, block, block_start = blocks(), b"", 0
        while position >= block_start + len(block):
            block_start, block = block_start + len(block), next(rest, b"")
            if not block:
                break
        return block[position - block_start : position - block_start + count]

    return read_at
