"""Chunks that a node serves: a published snapshot, or what a running fetch has verified so far."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from p2psync._codec import Element
from p2psync._store.assembly import Assembly


class Gone(Exception):
    """The version was evicted or unpublished."""


class Served:
    """Any thread may use it."""

    def __init__(self, bounds: Sequence[int], dtypes: Sequence[tuple[int, torch.dtype]]) -> None:
        """`dtypes` has each tensor's offset and dtype, in order."""
        self.bounds = bounds
        self._dtypes = dtypes
        self._changed = threading.Condition()
        self._data: memoryview | None = None
        self._retired = False
        self._readers = 0

    def span(self, first: int, count: int) -> range | None:
        """Where these chunks lie in the bytes, if they are here."""
        if not 0 <= first < first + count < len(self.bounds):
            return None
        return range(self.bounds[first], self.bounds[first + count])

    def element(self, offset: int) -> Element:
        """What the chunk that starts here is made of."""
        place = bisect.bisect_right(self._dtypes, offset, key=lambda entry: entry[0])
        dtype = self._dtypes[place - 1][1] if place else torch.uint8
        return Element(dtype.itemsize // (1 + dtype.is_complex), dtype.is_floating_point or dtype.is_complex)

    def fill(self, data: memoryview) -> None:
        with self._changed:
            self._data = None if self._retired else data
            self._changed.notify_all()

    @property
    def is_readable(self) -> bool:
        return self._data is not None

    def retire(self) -> None:
        """Let go of the bytes. Readers hold them for milliseconds, and this waits for those."""
        with self._changed:
            self._retired, self._data = True, None
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._readers)

    @contextlib.contextmanager
    def reading(self) -> Iterator[memoryview]:
        """Borrow the bytes, for work that never waits. Raises `Gone`."""
        with self._changed:
            if self._data is None:
                raise Gone
            data = self._data[:]
            self._readers += 1
        try:
            yield data
        finally:
            data.release()
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()


class Seed(Served):
    """Part of a version, growing. Its chunks have the manifest's numbers, but lie where the fetch keeps them."""

    def __init__(self, assembly: Assembly) -> None:
        selection, blobs = assembly.selection, assembly.selection.manifest.blobs
        super().__init__(selection.bounds, sorted((at, blobs[blob].dtype) for blob, at in selection.offsets.items()))
        self.version = selection.manifest.version
        self._verified = assembly.verified
        self._numbers = selection.remote
        self._count = len(selection.manifest.hashes)
        self.fill(assembly.store.contents())

    def span(self, first: int, count: int) -> range | None:
        place = bisect.bisect_left(self._numbers, first)
        last = place + count - 1
        if not (place <= last < len(self._numbers) and self._numbers[last] == first + count - 1):
            return None
        return super().span(place, count) if all(self._verified[place : last + 1]) else None

    def bitmap(self) -> bytes:
        """A bit for each chunk of the manifest, lowest first."""
        flags = np.zeros(self._count, np.uint8)
        flags[self._numbers] = self._verified
        return np.packbits(flags, bitorder="little").tobytes()
