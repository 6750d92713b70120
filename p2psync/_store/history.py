"""The deltas and manifests that a donor has sent under one name.

Each delta is encoded once, however many ask. And a follower whose version is gone gets the deltas in between, one after
another, so that the donor need not keep a copy for it.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from p2psync._format import difference

# Each link of a chain costs the receiver a pass over the chunk.
MAX_CHAIN = 64
# Beyond this share of a chunk, its own encoding is about as short as a chain.
_LONGEST_CHAIN = 0.6
# The share of the state that is spent on deltas: on sparse ones, and while several peers ask for dense ones.
_SPARSE_SHARE, _DENSE_SHARE = 1 / 8, 1 / 2
_LEAST_BYTES = 4 << 20
_ENTRY_BYTES = 400
_MANIFEST_BYTES = 16 << 20
# With nobody asking for this long, the followers have left.
_IDLE_S = 600.0
# Threads that want one delta take turns at one of these.
_LOCKS = 64


class Change(NamedTuple):
    """From one chunk to another, by their hashes."""

    base: bytes
    new: bytes


class History:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._encoding = [threading.Lock() for _ in range(_LOCKS)]
        self._deltas: OrderedDict[Change, bytes] = OrderedDict()  # oldest first
        self._successors: dict[bytes, Change] = {}
        self._manifests: dict[bytes, bytes] = {}  # oldest first
        self._difference = (b"", b"", b"")
        self._used_at = 0.0
        self.size = 0

    def get(self, change: Change) -> bytes | None:
        return self._deltas.get(change)

    def delta(
        self, change: Change, encode: Callable[[], bytes | None], limit: Callable[[int], int | None]
    ) -> bytes | None:
        """`limit` gives the most bytes to keep in all, from the size of this delta, or None not to keep it."""
        with self._encoding[hash(change) % _LOCKS]:
            if (delta := self.get(change)) is None and (delta := encode()) and (most := limit(len(delta))):
                self._add(change, delta, max(most, self.size))
        return delta

    def chain(self, base: bytes, chunk_size: int, is_end: Callable[[bytes], bool]) -> tuple[list[bytes], bytes] | None:
        """The deltas that lead from a chunk to one that `is_end`, and that one's hash."""
        links: list[bytes] = []
        while not is_end(base):
            if (change := self._successors.get(base)) is None or (delta := self.get(change)) is None:
                return None
            links.append(delta)
            if len(links) >= MAX_CHAIN or not is_worth_sending(links, chunk_size):
                return None
            base = change.new
        return links, base

    def leads_on(self, base: bytes) -> bool:
        return base in self._successors

    def manifest(self, version: bytes, manifest: bytes, base: bytes, now: float) -> bytes | None:
        """Remember a manifest that is being sent. Returns its difference from `base`, if that is known and shorter."""
        with self._lock:
            self._used_at, old = now, self._manifests.get(base)
            self._manifests[version] = self._manifests.pop(version, manifest)
            while len(self._manifests) > 2 and (
                len(self._manifests) > MAX_CHAIN or sum(map(len, self._manifests.values())) > _MANIFEST_BYTES
            ):
                del self._manifests[next(iter(self._manifests))]
        if old is None:
            return None
        if (known := self._difference)[:2] != (base, version):
            self._difference = known = (base, version, difference.encode(manifest, old))
        return known[2] if len(known[2]) < len(manifest) else None

    def sweep(self, now: float) -> None:
        with self._lock:
            if now - self._used_at > _IDLE_S:
                self._trim(0)

    def _add(self, change: Change, delta: bytes, limit: int) -> None:
        with self._lock:
            self._deltas[change] = delta
            self.size += len(delta) + _ENTRY_BYTES
            self._successors[change.base] = change
            self._trim(limit)

    def _trim(self, limit: int) -> None:
        while self.size > limit:
            change, delta = self._deltas.popitem(last=False)
            self.size -= len(delta) + _ENTRY_BYTES
            if self._successors.get(change.base) == change:
                del self._successors[change.base]


def is_worth_sending(links: list[bytes], chunk_size: int) -> bool:
    return sum(map(len, links)) < _LONGEST_CHAIN * chunk_size


def is_sparse(delta_size: int, chunk_size: int) -> bool:
    return delta_size <= _SPARSE_SHARE * chunk_size


def budget(state_size: int, *, dense: bool) -> int:
    return max(_LEAST_BYTES, int(state_size * (_DENSE_SHARE if dense else _SPARSE_SHARE)))
