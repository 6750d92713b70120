"""Where a fetch keeps its chunks, and the in-memory kind of such a place."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from p2psync import _limits
from p2psync._errors import Blame, LimitExceededError
from p2psync._format.manifest import CHUNK_BYTES
from p2psync._staging import Pool, Stager
from p2psync._store.selection import Selection
from p2psync._text import format_bytes
from p2psync._threads import Stop
from p2psync._torch import Device

# Unfinished fetches kept in memory when no `cache_limit` is set. Each holds up to a whole state.
_DEFAULT_KEPT = 2
# The usual answer. Windows of one size can take each other's place.
_WINDOW_BYTES = 4 * CHUNK_BYTES


class Store(Protocol):
    """Room for a selection's chunks. Threads may work on different chunks at once."""

    bounds: Sequence[int]
    hashes: Sequence[bytes]
    held: bytearray
    """Nonzero for each chunk that was verified when it was stored."""
    stale: dict[int, bytes]
    """The hash of what lies in a chunk's place, where that is left from an earlier version."""
    durable: bool
    """If so its chunks have been out of our sight, and `held` is only a hint."""

    def window(self, chunks: range) -> memoryview:
        """Memory in which to put these chunks before they are verified: their own place, if they have one."""

    def keep(self, chunk: int, data: memoryview) -> None:
        """Hold on to a verified chunk, which lies in a window."""

    def read(self, chunk: int) -> memoryview: ...

    def contents(self) -> memoryview:
        """All the bytes, for the caller to own and change."""


class Windows:
    """Gives the `window` of chunks that have no place of their own in memory.

    Large ones are pooled, since the heap would keep many of them for each thread that has had one.
    """

    def __init__(self, bounds: Sequence[int]) -> None:
        self._bounds, self._pool = bounds, Pool()

    def lend(self, chunks: range) -> memoryview:
        if (size := self._bounds[chunks.stop] - self._bounds[chunks.start]) <= CHUNK_BYTES:
            return np.empty(size, np.uint8).data
        return self._pool.lend(max(size, _WINDOW_BYTES))[:size]


class Cache(Protocol):
    """What fetches leave behind for later ones."""

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        """A store for the selection, perhaps part full, and others that may hold some of its chunks. Blocks."""

    def done_reading(self, stores: list[Store]) -> None:
        """Let go of the other stores that `open` gave."""

    def close(self, name: str, store: Store, *, delivered: bool) -> None: ...

    def discard(self, store: Store, *, keeping: Sequence[Store]) -> None:
        """Drop what is left of a closed store, unless one of the others has it too."""

    def clear(self) -> None:
        """The node is closing."""


class MemoryStore:
    durable = False

    def __init__(self, selection: Selection, data: memoryview) -> None:
        self.bounds: Sequence[int] = selection.bounds
        self.hashes: Sequence[bytes] = selection.hashes
        self.held = bytearray(len(selection))
        self.stale: dict[int, bytes] = {}
        self.owed_to: str | None = None
        """The name under which it goes back to the cache after lending its chunks."""
        self._data = data

    def retarget(self, hashes: Sequence[bytes]) -> None:
        """Become the store of another version with the same layout, keeping the chunks that match."""
        for chunk, (old, new) in enumerate(zip(self.hashes, hashes, strict=True)):
            if self.held[chunk] and old != new:
                self.held[chunk], self.stale[chunk] = 0, old
        self.hashes = hashes

    def window(self, chunks: range) -> memoryview:
        return self._data[self.bounds[chunks.start] : self.bounds[chunks.stop]]

    def keep(self, chunk: int, data: memoryview) -> None:
        self.held[chunk] = 1
        self.stale.pop(chunk, None)

    def read(self, chunk: int) -> memoryview:
        return self.window(range(chunk, chunk + 1))

    def contents(self) -> memoryview:
        return self._data

    def release(self) -> None:
        """Let go of the memory now, whatever may still refer to this object."""
        self._data = memoryview(b"")


class MemoryCache:
    """Keeps the latest unfinished fetch of each name."""

    def __init__(self, stager: Stager, limit: int | None) -> None:
        self._stager = stager
        self._limit = limit
        self._lock = threading.Lock()
        self._cleared = False
        self._unfinished: dict[str, MemoryStore] = {}  # oldest first

    def open(self, name: str, selection: Selection, gpu: Device | None, stop: Stop) -> tuple[Store, list[Store]]:
        if selection.size > (memory := _limits.memory_limit()):
            raise LimitExceededError(
                f"the peer offers {format_bytes(selection.size)}, and this machine has {format_bytes(memory)} of "
                "memory. Set cache_dir to fetch it through the disk, or fetch part of it with include=.",
                blame=Blame.LOCAL,
            )
        with self._lock:
            old = self._unfinished.pop(name, None)
        if old is not None and old.bounds == selection.bounds:
            old.retarget(selection.hashes)
            return old, []
        if old is not None and old.bounds[-1] > 2 * selection.size:
            old.owed_to = name  # a look at a small part must not cost a large download its progress
        elif old is not None and set(old.hashes).isdisjoint(selection.hashes):
            old = None
        store = MemoryStore(selection, self._stager.allocate(selection.size, pin_for=gpu))
        return store, [old] if old else []

    def done_reading(self, stores: list[Store]) -> None:
        while stores:
            store = stores.pop()
            assert isinstance(store, MemoryStore)
            if (name := store.owed_to) is not None:
                store.owed_to = None
                self.close(name, store, delivered=False)

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        assert isinstance(store, MemoryStore)
        with self._lock:
            if self._cleared or delivered or not any(store.held):
                return store.release()
            other = self._unfinished.pop(name, store)
            self._unfinished[name] = max(store, other, key=lambda kept: kept.held.count(1))
            while self._too_much():
                del self._unfinished[next(iter(self._unfinished))]

    def discard(self, store: Store, *, keeping: Sequence[Store]) -> None:
        pass

    def _too_much(self) -> bool:
        if self._limit is None:
            # The fetches from the ranks of one run count as one. They differ only after a NUL.
            return len({name.partition("\0")[0] for name in self._unfinished}) > _DEFAULT_KEPT
        return sum(store.bounds[-1] for store in self._unfinished.values()) > self._limit

    def clear(self) -> None:
        with self._lock:
            self._cleared = True  # a fetch that the closing cancelled may be yet to end
            self._unfinished.clear()


class RollingCache:
    """A cache for one series of versions, as `follow` fetches. Each that is delivered replaces those before it."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._delivered: list[Store] = []
        self._unfinished: list[Store] = []
        self.open, self.done_reading, self.discard, self.clear = (
            cache.open,
            cache.done_reading,
            cache.discard,
            cache.clear,
        )

    def close(self, name: str, store: Store, *, delivered: bool) -> None:
        self._cache.close(name, store, delivered=delivered)
        if not store.durable:
            return
        earlier = [*self._delivered, *self._unfinished]
        self._delivered, self._unfinished = ([store], []) if delivered else (self._delivered, [store])
        for old in earlier:
            self._cache.discard(old, keeping=[*self._delivered, *self._unfinished])
