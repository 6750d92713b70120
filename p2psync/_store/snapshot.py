"""One published version: an immutable copy of a state's bytes, hashed when first asked for."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Sequence

import torch

from p2psync._format import manifest
from p2psync._store.served import Gone, Served
from p2psync._threads import Stop, for_each

__all__ = ["POLL_S", "Gone", "Snapshot"]

# A receiver that has gone quiet may be redialling, or checking a large cache.
_LEASE_S = 120.0
# One that has asked for data this recently is certainly still there.
_ACTIVE_S = 10.0
# How soon a wait for another thread's work notices cancellation.
POLL_S = 0.05


class Snapshot(Served):
    """Any thread may use it."""

    def __init__(
        self, step: int, head: bytes, bounds: list[int], dtypes: Sequence[tuple[int, torch.dtype]] = ()
    ) -> None:
        super().__init__(bounds, dtypes)
        self.step = step
        self.serial = secrets.randbits(62)
        self.created = time.monotonic()
        self.superseded = False
        """It must not become the current version again."""
        self.manifest = b""
        self.version: bytes | None = None
        self.numbers: dict[bytes, int] = {}
        """A chunk's number by its hash, once it is sealed."""
        self._head = head
        self._hashes: dict[int, bytes] = {}
        self._hashing = threading.Lock()
        self._leases: dict[bytes, float] = {}
        self._bases: dict[bytes, float] = {}

    @property
    def hashed_chunks(self) -> int:
        return len(self._hashes)

    def compute_hashes(self, stop: Stop) -> None:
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
                self.numbers = {chunk_hash: chunk for chunk, chunk_hash in self._hashes.items()}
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
        with self._changed:
            _renew(self._leases, peer)

    def release(self, peer: bytes, *, keep: bool = False) -> None:
        """`keep` means that the peer holds this version, and will want deltas against it."""
        with self._changed:
            self._leases.pop(peer, None)
            if keep:
                _renew(self._bases, peer)
            else:
                self._bases.pop(peer, None)

    def is_leased_to(self, peer: bytes) -> bool:
        with self._changed:
            return time.monotonic() - self._leases.get(peer, float("-inf")) < _LEASE_S

    def is_in_flight(self, now: float) -> bool:
        return self.demand(now) == 2

    def demand(self, now: float) -> int:
        """2 while a peer is fetching it, 1 while one may come back for it or for deltas against it, else 0."""
        with self._changed:
            idle = now - max(self._leases.values(), default=float("-inf"))
            as_base = now - max(self._bases.values(), default=float("-inf"))
        return (min(idle, as_base) < _LEASE_S) + (idle < _ACTIVE_S)


def _renew(times: dict[bytes, float], peer: bytes) -> None:
    now = time.monotonic()
    if peer not in times:
        for lapsed in [other for other, at in times.items() if now - at >= _LEASE_S]:
            del times[lapsed]
    times[peer] = now
