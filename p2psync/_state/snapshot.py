"""One published version: an immutable copy of a state's bytes, hashed when first asked for."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from p2psync._state import manifest
from p2psync._threads import Stop, for_each

# A receiver that has gone quiet may be redialling, or checking a large cache.
_LEASE_S = 120.0
# One that has asked for data this recently is certainly still there.
_ACTIVE_S = 10.0
# How soon a wait for another thread's work notices cancellation.
POLL_S = 0.05


class Gone(Exception):
    """The version was evicted or unpublished."""


class Snapshot:
    """Any thread may use it."""

    def __init__(self, step: int, head: bytes, bounds: list[int]) -> None:
        self.step = step
        self.bounds = bounds
        self.created = time.monotonic()
        self.manifest = b""
        self.version: bytes | None = None
        self._head = head
        self._hashes: dict[int, bytes] = {}
        self._hashing = threading.Lock()
        self._changed = threading.Condition()
        self._data: memoryview | None = None
        self._retired = False
        self._readers = 0
        self._leases: dict[bytes, float] = {}

    @property
    def hashed_chunks(self) -> int:
        return len(self._hashes)

    def fill(self, data: memoryview) -> None:
        with self._changed:
            self._data = None if self._retired else data
            self._changed.notify_all()

    def retire(self) -> None:
        """Free the memory. Readers hold it for milliseconds, and this waits for them."""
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

    def seal(self, stop: Stop) -> None:
        """Work out `manifest` and `version`. Blocks. If it is stopped, the next call goes on from there."""
        with self._changed:
            while not self._changed.wait_for(lambda: self._retired or self._data is not None, POLL_S):
                stop.check()
        while not self._hashing.acquire(timeout=POLL_S):
            stop.check()
        try:
            if self.version is None:
                chunks = range(len(self.bounds) - 1)
                for_each([chunk for chunk in chunks if chunk not in self._hashes], self._hash, stop)
                self.manifest = manifest.finish(self._head, [self._hashes[chunk] for chunk in chunks])
                self._head = b""
                self.version = manifest.digest(self.manifest)
        finally:
            self._hashing.release()
        if self._retired:
            raise Gone

    def _hash(self, chunk: int) -> None:
        with self.reading() as data:
            self._hashes[chunk] = manifest.digest(data[self.bounds[chunk] : self.bounds[chunk + 1]])

    def lease(self, peer: bytes) -> None:
        """Note that a peer is fetching this version, which makes it the last to be evicted."""
        now = time.monotonic()
        with self._changed:
            if peer not in self._leases:
                self._leases = {other: at for other, at in self._leases.items() if now - at < _LEASE_S}
            self._leases[peer] = now

    def release(self, peer: bytes) -> None:
        with self._changed:
            self._leases.pop(peer, None)

    def is_leased_to(self, peer: bytes) -> bool:
        with self._changed:
            return time.monotonic() - self._leases.get(peer, float("-inf")) < _LEASE_S

    def demand(self, now: float) -> int:
        """2 while a peer is fetching it, 1 while one may come back for it, else 0."""
        with self._changed:
            idle = now - max(self._leases.values(), default=float("-inf"))
        return (idle < _LEASE_S) + (idle < _ACTIVE_S)
