"""Collecting the chunks of one version, from wherever they can be had, and verifying each."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections.abc import Sequence

import torch

from p2psync._staging import Stager, Streams
from p2psync._state.manifest import digest
from p2psync._state.selection import Selection
from p2psync._state.store import Store
from p2psync._threads import Stop, for_each

# The receiver's own tensors are compared with the manifest this much at a time.
_COMPARE_BYTES = 64 << 20


class WrongChunk(Exception):
    """A chunk does not match its hash."""


class Assembly:
    """Threads may add different chunks at once."""

    def __init__(self, selection: Selection, store: Store) -> None:
        self.selection = selection
        self.store = store
        self.total_bytes = sum(selection.payload)
        self.done_bytes = 0
        self.fetched_bytes = 0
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
        """Take what a store holds of this version, be it an earlier fetch's or this fetch's own."""
        bounds = self.selection.bounds

        def take(chunk: int) -> None:
            chunk_hash = store.hashes[chunk]
            if twins := self._wanted.get(chunk_hash):
                data = store.read(chunk)
                fits = len(data) == bounds[twins[0] + 1] - bounds[twins[0]]
                if fits and (not store.durable or digest(data) == chunk_hash):
                    self._settle(chunk_hash, data, kept=chunk if store is self.store else None)

        for_each(list(itertools.compress(itertools.count(), store.held)), take, stop)

    def adopt_tensors(
        self, tensors: Sequence[tuple[torch.Tensor, int]], stager: Stager, streams: Streams, stop: Stop
    ) -> None:
        """Take the chunks that the receiver's own tensors already spell. Each comes with its blob's number."""
        bounds, hashes, offsets = self.selection.bounds, self.selection.hashes, self.selection.offsets
        own = sorted({offsets[blob]: tensor for tensor, blob in tensors if blob in offsets}.items())
        starts = [start for start, _ in own]
        candidates = {
            chunk
            for start, tensor in own
            for chunk in range(
                bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, start + tensor.nbytes)
            )
            if hashes[chunk] in self._wanted
        }
        if not candidates:
            return
        gpu = next((tensor.device for _, tensor in own if tensor.is_cuda), None)
        buffer = stager.allocate(min(_COMPARE_BYTES, self.selection.size), pin_for=gpu)
        queue = sorted(candidates)
        while queue:
            start = bounds[queue[0]]
            fitting = bisect.bisect_right(queue, start + len(buffer), key=lambda chunk: bounds[chunk + 1])
            batch, queue = queue[:fitting], queue[fitting:]
            end = bounds[batch[-1] + 1]
            inside = own[max(0, bisect.bisect_right(starts, start) - 1) : bisect.bisect_left(starts, end)]
            stager.gather([(tensor, at) for at, tensor in inside], buffer[: end - start], streams, start=start)

            def compare(chunk: int, start: int = start) -> None:
                data = buffer[bounds[chunk] - start : bounds[chunk + 1] - start]
                if digest(data) == hashes[chunk]:
                    self._settle(hashes[chunk], data)

            for_each(batch, compare, stop)

    def accept(self, chunks: range, window: memoryview) -> None:
        """Verify and keep chunks that were fetched into the store's `window`. Raises `WrongChunk`."""
        bounds, hashes = self.selection.bounds, self.selection.hashes
        base = bounds[chunks.start]
        parts = [window[bounds[chunk] - base : bounds[chunk + 1] - base] for chunk in chunks]
        if any(digest(data) != hashes[chunk] for chunk, data in zip(chunks, parts, strict=True)):
            raise WrongChunk
        for chunk, data in zip(chunks, parts, strict=True):
            self.store.keep(chunk, data)
            self._settle(hashes[chunk], data, kept=chunk, fetched=True)

    def _settle(self, chunk_hash: bytes, data: memoryview, kept: int | None = None, fetched: bool = False) -> None:
        """Put verified bytes in every place that wants them, other than the one where they are `kept`."""
        with self._lock:
            twins = self._wanted.pop(chunk_hash, [])
        for chunk in twins:
            if chunk != kept:
                window = self.store.window(range(chunk, chunk + 1))
                window[:] = data
                self.store.keep(chunk, window)
        payload = self.selection.payload
        with self._lock:
            self.done_bytes += sum(payload[chunk] for chunk in twins)
            if fetched and kept is not None:
                self.fetched_bytes += payload[kept]
