"""One published version: an immutable copy of a state's bytes, hashed when first asked for."""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from collections.abc import Callable, Sequence

from p2psync._format import manifest
from p2psync._format.dtypes import DType
from p2psync._store.assembly import Base
from p2psync._store.leases import Leases
from p2psync._store.live import POLL_S, Position
from p2psync._store.served import ChunkSource, Gone
from p2psync._threads import Stop, for_each

BaseAt = Callable[[range], Base | None]
"""What a model that the state derives from has in the place of a span. It reads nothing, and `load` may raise `Gone`.

The `hash` is a name that both sides come to if they have that model. If their bytes differ nevertheless, the chunk
fails its own hash, and is fetched again without a base.
"""


class Snapshot(ChunkSource):
    """Any thread may use it."""

    def __init__(self, step: int, head: bytes, bounds: list[int], dtypes: Sequence[tuple[int, DType]] = ()) -> None:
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
        self.base_at: BaseAt | None = None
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
            chunk_hash = manifest.digest(data)
        self.numbers[chunk_hash], self.hashes[chunk] = chunk, chunk_hash

    @property
    def is_searchable(self) -> bool:
        """Whether `search` may yet find a chunk that `numbers` lacks."""
        return self.is_readable and len(self.hashes) < len(self.bounds) - 1

    def search(self, chunk_hash: bytes, near: int, most: int) -> None:
        """Hash at most so many further chunks, the nearest first, until `numbers` has this hash. Raises `Gone`."""
        count = len(self.bounds) - 1
        outwards = itertools.zip_longest(range(near, count), reversed(range(min(near, count))))
        unhashed = (chunk for pair in outwards for chunk in pair if chunk is not None and chunk not in self.hashes)
        for chunk in itertools.islice(unhashed, most):
            if chunk_hash in self.numbers:
                return
            self._hash(chunk)

    def lease(self, peer: bytes) -> None:
        self.leases.renew(peer, time.monotonic())
