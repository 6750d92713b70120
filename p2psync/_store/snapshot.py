"""One published version: an immutable copy of a state's bytes, hashed when first asked for."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Sequence

import torch

from p2psync._format import manifest
from p2psync._store.leases import Leases
from p2psync._store.live import POLL_S, Position
from p2psync._store.served import ChunkSource, Gone
from p2psync._threads import Stop, for_each


class Snapshot(ChunkSource):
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
        self.position: Position | None = None
        """Where its live source stood, once the copy is known to be whole."""
        self.leases = Leases()
        self.copied_bytes = 0
        self.manifest = b""
        self.version: bytes | None = None
        self.numbers: dict[bytes, int] = {}
        """A chunk's number by its hash, once it is hashed."""
        self._head = head
        self.hashes: dict[int, bytes] = {}
        self._hashing = threading.Lock()

    @property
    def hashed_chunks(self) -> int:
        return len(self.hashes)

    def compute_hashes(self, stop: Stop) -> None:
        """Work out `manifest` and `version`. Blocks. If it is stopped, the next call goes on from there."""
        with self._lock:
            while not self._changed.wait_for(lambda: self._retired or self.is_readable, POLL_S):
                stop.check()
        while not self._hashing.acquire(timeout=POLL_S):
            stop.check()
        try:
            if self.version is None:
                chunks = range(len(self.bounds) - 1)
                for_each([chunk for chunk in chunks if chunk not in self.hashes], self._hash, stop)
                self.manifest = manifest.finish(self._head, [self.hashes[chunk] for chunk in chunks])
                self._head = b""
                self.numbers = {chunk_hash: chunk for chunk, chunk_hash in self.hashes.items()}
                self.version = manifest.digest(self.manifest)
        finally:
            self._hashing.release()
        if self._retired:
            raise Gone

    def _hash(self, chunk: int) -> None:
        with self.reading(range(*self.bounds[chunk : chunk + 2])) as data:
            self.hashes[chunk] = manifest.digest(data)

    def lease(self, peer: bytes) -> None:
        self.leases.renew(peer, time.monotonic())
