"""Chunk sources: the bytes of a version that a node serves, whether they lie in memory, in files or in a fetch."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from p2psync._codec import Element
from p2psync._errors import Gone as Gone
from p2psync._format.dtypes import UINT8, DType
from p2psync._format.manifest import chunks_under
from p2psync._store.assembly import Assembly
from p2psync._store.store import Store

Lend = Callable[[range], contextlib.AbstractContextManager[memoryview]]
"""Gives a span of a version's bytes for the length of a block. Raises `Gone` if they are no longer to be had."""


def in_memory(data: memoryview) -> Lend:
    return lambda span: data[span.start : span.stop]


def _by_chunks(store: Store) -> Lend:
    """For a store whose chunks do not lie together."""

    def lend(span: range) -> memoryview:
        chunks = chunks_under(store.bounds, span.start, span.stop)
        data = memoryview(b"".join(map(store.read, chunks)))
        if len(data) != store.bounds[chunks.stop] - store.bounds[chunks.start]:
            raise Gone
        return data[span.start - store.bounds[chunks.start] :][: len(span)]

    return lend


def dtype_runs(dtypes: Iterable[tuple[int, DType]]) -> list[tuple[int, DType]]:
    """Of ascending offsets with their dtypes, those at which the dtype changes."""
    return [next(run) for _, run in itertools.groupby(dtypes, operator.itemgetter(1))]


class ChunkSource:
    """Any thread may use it."""

    def __init__(self, bounds: Sequence[int], dtypes: Sequence[tuple[int, DType]]) -> None:
        """`dtypes` has, in order, the offsets at which the dtype changes."""
        self.bounds = bounds
        self._dtypes = dtypes
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._lend: Lend | None = None
        self._retired = False
        self._readers = 0

    def span(self, first: int, count: int) -> range | None:
        """Where these chunks lie in the bytes, if they are here."""
        if not 0 <= first < first + count < len(self.bounds):
            return None
        return range(self.bounds[first], self.bounds[first + count])

    def place(self, chunk: int) -> range:
        """Where a chunk that is part of this source lies, or will."""
        return range(self.bounds[chunk], self.bounds[chunk + 1])

    def element(self, offset: int) -> Element:
        """What the chunk that starts here is made of."""
        place = bisect.bisect_right(self._dtypes, offset, key=lambda entry: entry[0])
        return Element.of(self._dtypes[place - 1][1] if place else UINT8)

    def fill(self, lend: Lend) -> None:
        with self._lock:
            self._lend = None if self._retired else lend
            self._changed.notify_all()

    @property
    def is_readable(self) -> bool:
        return self._lend is not None

    def retire(self) -> None:
        """Let go of the bytes. Readers hold them for milliseconds, and this waits for those."""
        with self._lock:
            self._retired, self._lend = True, None
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._readers)

    @contextlib.contextmanager
    def reading(self, span: range) -> Iterator[memoryview]:
        """Borrow these bytes, for work that never waits for the network. Raises `Gone`."""
        with self._lock:
            if (lend := self._lend) is None:
                raise Gone
            self._readers += 1
        try:
            with lend(span) as data:
                yield data
        finally:
            del lend  # so that the memory is free by the time that `retire` returns
            with self._lock:
                self._readers -= 1
                if self._retired:
                    self._changed.notify_all()


class Seed(ChunkSource):
    """What a fetch, running or finished, has verified. The chunks keep the manifest's numbers."""

    def __init__(self, assembly: Assembly, base: bytes = b"") -> None:
        selection, blobs = assembly.selection, assembly.selection.manifest.blobs
        super().__init__(
            selection.bounds, dtype_runs(sorted((at, blobs[blob].dtype) for blob, at in selection.offsets.items()))
        )
        self.version = selection.manifest.version
        self.base = base
        """The version that the receiver held before."""
        self.encoded = assembly.encoded
        self.final = False
        self._verified = assembly.verified
        self._numbers = selection.remote
        self._count = len(selection.manifest.hashes)
        contents = assembly.store.contents()
        self.fill(in_memory(contents) if len(contents) else _by_chunks(assembly.store))

    def span(self, first: int, count: int) -> range | None:
        place = bisect.bisect_left(self._numbers, first)
        last = place + count - 1
        if not (place <= last < len(self._numbers) and self._numbers[last] == first + count - 1):
            return None
        return super().span(place, count) if all(self._verified[place : last + 1]) else None

    def place(self, chunk: int) -> range:
        return super().place(bisect.bisect_left(self._numbers, chunk))

    @property
    def serial(self) -> int:
        """It grows whenever the bitmap changes, or becomes final."""
        return 1 + self._verified.count(1) + len(self.encoded) + self.final + (not self.is_readable)

    def bitmap(self, *, deltas: bool = False) -> bytes:
        """A bit for each chunk of the manifest, lowest first. With `deltas`, also for those that are here encoded."""
        flags = np.zeros(self._count, np.uint8)
        if self.is_readable:
            flags[self._numbers] = self._verified
        if deltas:
            flags[list(self.encoded.copy())] = 1
        return np.packbits(flags, bitorder="little").tobytes()
