"""Putting chunks on a lane, raw or encoded, within a fixed amount of memory however many lanes there are."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from p2psync._codec import Codec
from p2psync._net.lane import Lane, scratch, send_buffer_size
from p2psync._store.served import ChunkSource, Gone
from p2psync._wire.messages import Data
from p2psync._wire.records import MAX_RECORD

T = TypeVar("T")

# Lanes borrow a buffer for full-sized records, and use a small one of their own when none is left. So
# receivers that are slow cannot hold up the rest.
_LARGE_BUFFERS = 8
SMALL_RECORD = 112 << 10
# A codec is held only while it computes, so lanes wait for one.
_CODECS = 6
# An encoded chunk is held until it is sent. Beyond this many, chunks go raw.
_ENCODED_CHUNKS = 48
# Every lane may hold a piece this small, which is what many slow lanes ask for.
_SMALL_PIECE = 256 << 10


def record_buffer(record: int) -> memoryview:
    return scratch(send_buffer_size(record))


class _Pool(Generic[T]):
    def __init__(self, size: int, make: Callable[[], T]) -> None:
        self._available = threading.Semaphore(size)
        self._make = make
        self.free: list[T] = []

    @contextlib.contextmanager
    def borrow(self, *, wait: bool) -> Iterator[T | None]:
        if not self._available.acquire(blocking=wait):
            yield None
            return
        try:
            try:
                item = self.free.pop()  # the last one used, which is still in the CPU's cache
            except IndexError:
                item = self._make()
            try:
                yield item
            finally:
                self.free.append(item)
        finally:
            self._available.release()


class ChunkSender:
    """Lanes' threads call it."""

    def __init__(self) -> None:
        self._buffers = _Pool(_LARGE_BUFFERS, lambda: record_buffer(MAX_RECORD))
        self._codecs = _Pool(_CODECS, Codec)
        self._places = _Pool(_ENCODED_CHUNKS, object)

    def trim(self) -> None:
        self._buffers.free.clear()
        self._codecs.free.clear()

    def send_raw(self, lane: Lane, source: ChunkSource, span: range, data: Data, own_buffer: memoryview) -> None:
        try:
            with self._buffers.borrow(wait=False) as buffer:
                lane.send_with_payload(data, source.reading, span, buffer or own_buffer)
        except Gone:  # too late to say so on this lane; the receiver's next one will be told
            raise ConnectionAbortedError from None

    def send_parts(self, lane: Lane, parts: Sequence[bytes], raw: Data, own_buffer: memoryview) -> None:
        """A chunk that is encoded already, in one step or as a chain of deltas."""
        payload = b"".join(parts)
        data = dataclasses.replace(raw, size=len(payload), parts=tuple(map(len, parts)) if len(parts) > 1 else ())
        with self._buffers.borrow(wait=False) as buffer:
            lane.send_with_bytes(data, payload, buffer or own_buffer)

    def send_encoded(
        self,
        lane: Lane,
        source: ChunkSource,
        span: range,
        base: tuple[ChunkSource, range] | None,
        raw: Data,
        own_buffer: memoryview,
    ) -> None:
        """Falls back to raw bytes where encoding does not pay. Raises `Gone` before it has sent anything."""
        with self._places.borrow(wait=False) as place:
            started = time.perf_counter()
            encoded = self.encode(source, span, base) if place or len(span) <= _SMALL_PIECE else None
            data = dataclasses.replace(
                raw, size=len(encoded or span), cost=round((time.perf_counter() - started) * 1e6)
            )
            if encoded:
                with self._buffers.borrow(wait=False) as buffer:
                    return lane.send_with_bytes(data, encoded, buffer or own_buffer)
        self.send_raw(lane, source, span, data, own_buffer)

    def encode(self, source: ChunkSource, span: range, base: tuple[ChunkSource, range] | None) -> bytes | None:
        with self._codecs.borrow(wait=True) as codec, source.reading(span) as chunk, contextlib.ExitStack() as stack:
            assert codec is not None
            old = None
            if base is not None:
                with contextlib.suppress(Gone):
                    old = stack.enter_context(base[0].reading(base[1]))
            return codec.encode(chunk, source.element(span.start), old)
