"""Collecting the chunks of one version, from wherever they can be had, and verifying each."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from p2psync._format.manifest import digest
from p2psync._staging import Stager, Streams
from p2psync._store.own_tensors import OwnTensors, copied
from p2psync._store.selection import Selection
from p2psync._store.store import MemoryStore, Store
from p2psync._threads import Stop, for_each
from p2psync._torch import Tensor


class WrongChunk(Exception):
    """A chunk does not match its hash."""


class Base(NamedTuple):
    """Bytes that were in a chunk's place in an earlier version. They may have changed since they were hashed."""

    hash: bytes
    load: Callable[[memoryview], None]


class Encoded(NamedTuple):
    """A chunk as it travelled, which can be passed on to a receiver with the same base."""

    base: bytes
    parts: tuple[bytes, ...]


def _copy_chunk(store: Store, chunk: int, out: memoryview) -> None:
    if len(data := store.read(chunk)) == len(out):
        out[:] = data


class Assembly:
    """Threads may add different chunks at once."""

    def __init__(self, selection: Selection, store: Store) -> None:
        self.selection = selection
        self.store = store
        self.total_bytes = sum(selection.payload)
        self.done_bytes = 0
        self.fetched_bytes = 0
        self.verified = bytearray(len(selection))
        """Nonzero for each chunk that lies verified in the store."""
        self.encoded: dict[int, Encoded] = {}
        """By the manifest's numbers."""
        self.room_for_encoded = 0
        self.bases: dict[int, Base] = {}
        self._lock = threading.Lock()
        # Equal chunks, such as the zeros of a fresh optimizer, are fetched once.
        self._wanted: dict[bytes, list[int]] = {}
        for chunk, chunk_hash in enumerate(selection.hashes):
            self._wanted.setdefault(chunk_hash, []).append(chunk)

    def missing(self) -> list[int]:
        """The chunks to fetch, in order."""
        with self._lock:
            return [twins[0] for twins in self._wanted.values()]

    def adopt(self, store: Store, stop: Stop) -> None:
        """Take what a store holds of this version, be it an earlier fetch's or this fetch's own.

        If it has the same layout, its other chunks become bases, and it must stay open.
        """
        bounds = self.selection.bounds
        held = list(itertools.compress(itertools.count(), store.held))

        def take(chunk: int) -> None:
            chunk_hash = store.hashes[chunk]
            if twins := self._wanted.get(chunk_hash):
                data = store.read(chunk)
                fits = len(data) == bounds[twins[0] + 1] - bounds[twins[0]]
                if fits and (not store.durable or digest(data) == chunk_hash):
                    if store is self.store:
                        self._stored(chunk)
                    self._settle(chunk_hash, data, kept=chunk if store is self.store else None)

        for_each(held, take, stop)
        if store.bounds == bounds:
            earlier = store.stale if store is self.store else {chunk: store.hashes[chunk] for chunk in held}
            for chunk, chunk_hash in earlier.items():
                self.bases[chunk] = Base(chunk_hash, functools.partial(_copy_chunk, store, chunk))

    def adopt_earlier(self, earlier: Assembly, stop: Stop) -> None:
        """Like `adopt`, for a complete assembly that may be of more chunks than this one. It must stay open."""
        self.adopt(earlier.store, stop)
        theirs, ours = earlier.selection, self.selection
        if theirs.manifest.bounds == ours.manifest.bounds:
            places = {number: chunk for chunk, number in enumerate(theirs.remote)}
            for chunk, number in enumerate(ours.remote):
                if (place := places.get(number)) is not None:
                    self.bases[chunk] = Base(theirs.hashes[place], functools.partial(_copy_chunk, earlier.store, place))

    def adopt_tensors(
        self, tensors: Sequence[tuple[Tensor, int]], stager: Stager, streams: Streams, stop: Stop
    ) -> None:
        """Take the chunks that the receiver's own tensors already spell. Each comes with its blob's number.

        What they spell instead becomes the base of the other chunks.
        """
        own, hashes = OwnTensors(self.selection, tensors, stager, streams), self.selection.hashes

        def compare(chunk: int, data: memoryview) -> None:
            data = copied(data)  # the caller may be writing to it, and what is kept must be what was hashed
            if (own_hash := digest(data)) == hashes[chunk]:
                self._settle(own_hash, data)
            else:
                self.bases.setdefault(chunk, Base(own_hash, functools.partial(own.load, chunk, None)))

        own.read_each({c: None for c in range(len(hashes)) if hashes[c] in self._wanted and own.has(c)}, compare, stop)
        own.free_batch()

    @property
    def has_places(self) -> bool:
        """Whether a `window` is where its chunks will stay."""
        return isinstance(self.store, MemoryStore)

    def window(self, chunks: range) -> memoryview:
        """Memory in which to put these chunks before they are verified."""
        return self.store.window(chunks)

    def keep_encoded(self, chunk: int, encoded: Encoded) -> None:
        with self._lock:
            self.room_for_encoded -= sum(map(len, encoded.parts))
            if self.room_for_encoded >= 0:
                self.encoded[self.selection.remote[chunk]] = encoded

    def finish(self) -> None:
        """Let go of what only the transfer needed."""
        self.bases.clear()

    def accept(self, chunks: range, window: memoryview) -> None:
        """Verify and keep chunks that were fetched into their `window`. Raises `WrongChunk`."""
        bounds, hashes = self.selection.bounds, self.selection.hashes
        base = bounds[chunks.start]
        parts = [window[bounds[chunk] - base : bounds[chunk + 1] - base] for chunk in chunks]
        if any(digest(data) != hashes[chunk] for chunk, data in zip(chunks, parts, strict=True)):
            raise WrongChunk
        for chunk, data in zip(chunks, parts, strict=True):
            self._keep(chunk, data, in_window=True)
            self._settle(hashes[chunk], data, kept=chunk, fetched=True)

    def _keep(self, chunk: int, data: memoryview, *, in_window: bool) -> None:
        if not in_window:
            window = self.store.window(range(chunk, chunk + 1))
            window[:] = data
            data = window
        self.store.keep(chunk, data)
        self._stored(chunk)

    def _stored(self, chunk: int) -> None:
        self.verified[chunk] = 1

    def _settle(self, chunk_hash: bytes, data: memoryview, kept: int | None = None, fetched: bool = False) -> None:
        """Put verified bytes in every place that wants them, other than the one where they are `kept`."""
        with self._lock:
            twins = self._wanted.pop(chunk_hash, [])
        for chunk in twins:
            if chunk != kept:
                self._keep(chunk, data, in_window=False)
        payload = self.selection.payload
        with self._lock:
            self.done_bytes += sum(payload[chunk] for chunk in twins)
            if fetched and kept is not None:
                self.fetched_bytes += payload[kept]
