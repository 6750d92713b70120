"""A version that is served from the files in which its bytes lie, without a copy."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from p2psync._format.dtypes import DType
from p2psync._store.files.extents import Extents
from p2psync._store.files.hash_cache import HashCache, for_chunks, key_of
from p2psync._store.files.held import Changed, HeldFile
from p2psync._store.live import POLL_S
from p2psync._store.snapshot import Snapshot
from p2psync._threads import Stop

# Fresh memory for each read would cost more than the read.
_spare_buffers: collections.deque[bytearray] = collections.deque(maxlen=16)


class Draft(NamedTuple):
    head: bytes
    """The manifest, up to its hashes."""
    bounds: list[int]
    dtypes: Sequence[tuple[int, DType]]
    extents: Extents[HeldFile]


class FileSnapshot(Snapshot):
    def __init__(self, step: int, draft: Callable[[], Draft], cache: HashCache | None = None) -> None:
        """`draft` is called only when the hashes are first wanted."""
        super().__init__(step, b"", [0])
        self._draft: Callable[[], Draft] | None = draft
        self._drafting = threading.Lock()
        self._cache = cache
        self._keys: list[bytes | None] = []
        self.spoilt: set[str] = set()
        """The files that a read has found changed."""

    def compute_hashes(self, stop: Stop) -> None:
        while not self._drafting.acquire(timeout=POLL_S):
            stop.check()
        try:
            if self._draft is not None and not self._retired:
                self._take(self._draft())
            if self.version is None:
                spans = list(itertools.starmap(range, itertools.pairwise(self.bounds)))
                for_chunks([chunk for chunk in range(len(spans)) if chunk not in self.hashes], spans, self._hash, stop)
            super().compute_hashes(stop)
        except Changed as error:
            self.spoilt.add(error.path)
            raise
        finally:
            if self._cache is not None and (keys := self._keys):
                self._keys = [] if self.version else keys
                self._cache.add({key: value for c, value in self.hashes.copy().items() if (key := keys[c])})
            self._drafting.release()

    def _take(self, draft: Draft) -> None:
        self._head, self.bounds, self._dtypes, extents = draft
        self._draft = None
        if cache := self._cache:
            self._keys = [key_of(extents, range(*pair)) for pair in itertools.pairwise(self.bounds)]
            self.hashes = {chunk: known for chunk, key in enumerate(self._keys) if key and (known := cache.get(key))}
        self.fill(functools.partial(_lend, extents, self.spoilt))

    def retire(self) -> None:
        super().retire()
        self._draft = None


@contextlib.contextmanager
def _lend(extents: Extents[HeldFile], spoilt: set[str], span: range) -> Iterator[memoryview]:
    for _, size, file, offset in itertools.islice(extents.within(span), 1):
        if size == len(span) and file.copy is not None:
            yield file.copy[offset : offset + size]
            return
    try:
        buffer = _spare_buffers.pop()
    except IndexError:
        buffer = bytearray()
    if len(buffer) < len(span):
        buffer = bytearray(len(span))
    try:
        extents.read_into(span, out := memoryview(buffer)[: len(span)])
        yield out
    except Changed as error:
        spoilt.add(error.path)
        raise
    finally:
        _spare_buffers.append(buffer)
