"""Where the bytes of a version's stream lie in files."""

from __future__ import annotations

import bisect
import operator
import os
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar


class Readable(Protocol):
    def read_into(self, offset: int, out: memoryview) -> None:
        """Fills `out`, or raises."""


F = TypeVar("F", bound=Readable)


class Extent(NamedTuple, Generic[F]):
    """`size` bytes of the stream, from `start`, lie in `file` at `offset`."""

    start: int
    size: int
    file: F
    offset: int


class Extents(Generic[F]):
    """Two extents cover the same bytes or none in common. What none covers is padding, and is zero."""

    def __init__(self, extents: Iterable[Extent[F]]) -> None:
        self._extents = sorted((extent for extent in extents if extent.size), key=operator.itemgetter(0))
        self._ends = [extent.start + extent.size for extent in self._extents]

    def __iter__(self) -> Iterator[Extent[F]]:
        return iter(self._extents)

    def within(self, span: range) -> Iterator[tuple[int, int, F, int]]:
        """Cut to the span, and counted from its start."""
        begin, stop, extents = span.start, span.stop, self._extents
        for index in range(bisect.bisect_right(self._ends, begin), len(extents)):
            start, size, file, offset = extents[index]
            if start >= stop:
                return
            if start < begin:
                start, size, offset = begin, size - (begin - start), offset + begin - start
            yield start - begin, size if start + size <= stop else stop - start, file, offset

    def read_into(self, span: range, out: memoryview) -> bool:
        """False if bytes that lie in two places differ."""
        done, agree = 0, True
        for start, size, file, offset in self.within(span):
            if start < done:
                file.read_into(offset, memoryview(again := bytearray(size)))
                agree &= again == bytes(out[start : start + size])
                continue
            if start > done:
                out[done:start] = bytes(start - done)
            file.read_into(offset, out[start : start + size])
            done = start + size
        out[done:] = bytes(len(out) - done)
        return agree


def pread_into(fd: int, offset: int, out: memoryview) -> None:
    """Raises `EOFError` if the file is too short."""
    while out:
        if not (count := os.preadv(fd, [out], offset)):
            raise EOFError
        out, offset = out[count:], offset + count


def pwrite_all(fd: int, offset: int, data: bytes | memoryview) -> None:
    view = memoryview(data)
    while view:
        count = os.pwrite(fd, view, offset)
        view, offset = view[count:], offset + count
