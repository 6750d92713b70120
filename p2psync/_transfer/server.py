"""Answering a receiver's requests from the catalog."""

from __future__ import annotations

import collections
import contextlib
import functools
import mmap
import threading
from collections.abc import Callable, Iterator

import trio

from p2psync._errors import NoStateError, SyncError, ungrouped
from p2psync._net.lane import Lane, send_buffer_size
from p2psync._net.throttle import Throttle
from p2psync._state.catalog import Catalog
from p2psync._state.snapshot import Gone, Snapshot
from p2psync._text import printable
from p2psync._threads import Stop, stoppable
from p2psync._wire import messages
from p2psync._wire.messages import Data, Describe, Done, Failure, Message, Offer, Read, Working
from p2psync._wire.records import MAX_RECORD

# Each lane has a thread. The second half is kept for peers that have no lane yet.
MAX_LANES = 256
# Lanes borrow a buffer for full-sized records, and use a small one of their own when none is left. So memory
# has a bound (64 + 32 MiB), and receivers that are slow cannot hold up the rest.
_LARGE_BUFFERS = 16
_SMALL_RECORD = 112 << 10
# A receiver redials at no loss, so an unused lane need not be kept for long.
_IDLE_S = 120.0
# Also how soon a donor notices that the receiver it is hashing for has gone.
_HEARTBEAT_S = 0.2


def _buffer(record: int) -> memoryview:
    return memoryview(mmap.mmap(-1, send_buffer_size(record), flags=mmap.MAP_PRIVATE))


class _Buffers:
    def __init__(self) -> None:
        self._available = threading.Semaphore(_LARGE_BUFFERS)
        self._free: list[memoryview] = []

    @contextlib.contextmanager
    def borrow(self, fallback: memoryview) -> Iterator[memoryview]:
        if not self._available.acquire(blocking=False):
            yield fallback
            return
        try:
            buffer = self._free.pop()  # the last one used, which is still in the CPU's cache
        except IndexError:
            buffer = _buffer(MAX_RECORD)
        try:
            yield buffer
        finally:
            self._free.append(buffer)
            self._available.release()

    def trim(self) -> None:
        self._free.clear()


class Server:
    def __init__(
        self,
        catalog: Catalog,
        may_read: Callable[[bytes, str], bool],
        stall_timeout: float,
        upload_limit: float | None,
    ) -> None:
        """`may_read` says whether a key opens a name. It is asked for every request, so access can end."""
        self._catalog = catalog
        self._may_read = may_read
        self._stall_timeout = stall_timeout
        self._throttle = None if upload_limit is None else Throttle(upload_limit)
        self._buffers = _Buffers()
        self._lanes: collections.Counter[bytes] = collections.Counter()

    async def serve(self, lane: Lane) -> None:
        """Answer requests until the lane breaks, which raises."""
        if self._lanes.total() >= (MAX_LANES // 2 if self._lanes[lane.peer_key] else MAX_LANES):
            lane.patience = 0
            lane.send(Failure(messages.BUSY))  # a new socket's buffer is empty, so this cannot block
            return
        lane.throttle = self._throttle
        own_buffer = _buffer(_SMALL_RECORD)
        self._lanes[lane.peer_key] += 1
        try:
            while True:
                request = await lane.run(functools.partial(self._serve_reads, lane, own_buffer))
                await self._describe(lane, request, own_buffer)
        finally:
            self._lanes -= collections.Counter([lane.peer_key])
            if not self._lanes:
                self._buffers.trim()

    def _serve_reads(self, lane: Lane, own_buffer: memoryview) -> Describe:
        """The worker thread. Returns the first request that may have to wait, which is trio's business."""
        while True:
            lane.patience = max(_IDLE_S, self._stall_timeout)
            request = lane.receive()
            if isinstance(request, Describe):
                return request
            if not isinstance(request, Read | Done):
                lane.send(Failure(messages.UNSUPPORTED, "this release does not know that request"))
                continue
            try:
                if not self._may_read(lane.key, request.name):
                    raise Gone
                snapshot = self._catalog.find(request.name, request.version)
            except Gone:
                if isinstance(request, Read):
                    lane.send(Failure(messages.GONE))
                continue
            if isinstance(request, Done):
                snapshot.release(lane.peer_key)
            else:
                self._send_chunks(lane, snapshot, request, own_buffer)

    def _send_chunks(self, lane: Lane, snapshot: Snapshot, request: Read, own_buffer: memoryview) -> None:
        if not 0 <= request.first < request.first + request.count < len(snapshot.bounds):
            lane.send(Failure(messages.INVALID, "there are no such chunks"))
            return
        snapshot.lease(lane.peer_key)
        span = range(snapshot.bounds[request.first], snapshot.bounds[request.first + request.count])
        try:
            with self._buffers.borrow(own_buffer) as buffer:
                lane.send_with_payload(Data(len(span)), snapshot.reading, span, buffer)
        except Gone:  # too late to say so on this lane; the receiver's next one will be told
            raise ConnectionAbortedError from None

    async def _describe(self, lane: Lane, request: Describe, own_buffer: memoryview) -> None:
        work = _Preparation(self._catalog, request, lane.peer_key)
        answer: Message
        manifest = memoryview(b"")
        try:
            if not self._may_read(lane.key, request.name):
                raise NoStateError(f"nothing is published under the name '{printable(request.name, 80)}'")
            if request.peek:
                answer = Offer(self._catalog.peek(request.name, request.step))
            else:
                snapshot = await self._with_heartbeats(lane, work)
                assert snapshot.version is not None
                manifest = memoryview(snapshot.manifest)
                answer = Offer(snapshot.step, snapshot.version, len(manifest), lane.bbr)
        except Gone:
            answer = Failure(messages.GONE)
        except SyncError as error:
            names = [name for name in self._catalog.names() if self._may_read(lane.key, name)]
            hint = f". It has: {', '.join(map(repr, names[:8]))}" if names and request.name not in names else ""
            answer = Failure(messages.NO_STATE, f"{str(error).rstrip('.')}{hint}."[:1000])
        lent = contextlib.nullcontext(manifest)
        await lane.run(lambda: lane.send_with_payload(answer, lambda: lent, range(len(manifest)), own_buffer))

    async def _with_heartbeats(self, lane: Lane, work: _Preparation) -> Snapshot:
        ready = trio.Event()

        async def beat() -> None:
            while True:
                with trio.move_on_after(_HEARTBEAT_S):
                    return await ready.wait()
                await lane.run(lambda: lane.send(work.status()))

        outcome: Snapshot | Exception
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(beat)
                try:
                    outcome = await stoppable(work.run)
                except (
                    Gone,
                    SyncError,
                ) as error:  # raising here would cancel a heartbeat, and the lane with it
                    outcome = error
                ready.set()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class _Preparation:
    """Getting a version ready to be offered."""

    def __init__(self, catalog: Catalog, request: Describe, peer: bytes) -> None:
        self._checkout = functools.partial(catalog.checkout, request.name, request.step, peer)
        self._phase = "copying its state"
        self._snapshot: Snapshot | None = None

    def run(self, stop: Stop) -> Snapshot:
        self._snapshot = snapshot = self._checkout(stop, self._waiting_for)
        self._phase = "copying its state"
        snapshot.seal(stop)
        return snapshot

    def _waiting_for(self, phase: str) -> None:
        self._phase = phase

    def status(self) -> Working:
        hashed = self._snapshot.hashed_chunks if self._snapshot else 0
        return Working("hashing its state" if hashed else self._phase, hashed)
