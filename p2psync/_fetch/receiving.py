"""Chunks from one peer. Each lane's worker thread asks, receives, decodes, verifies and stores."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Sequence

from p2psync._channel.health import TICK_S
from p2psync._channel.requests import Availability, ChunkRequest
from p2psync._channel.schedule import Schedule
from p2psync._channel.scheduled import ScheduledTransfer, ScheduledWorker
from p2psync._channel.window import Window
from p2psync._channel.worker import LaneWorker, reject
from p2psync._codec import Codec, CodecError, needs_base
from p2psync._errors import Blame, ProtocolError, SyncError, shortage
from p2psync._fetch.codec_choice import CodecChoice
from p2psync._fetch.remote_peer import HowFar, RemotePeer
from p2psync._fetch.resources import Resources
from p2psync._net.connection import DETOURS
from p2psync._net.lane import Lane, receive_buffer_size, scratch
from p2psync._store.assembly import Assembly, Base, Encoded, WrongChunk
from p2psync._store.history import MAX_CHAIN
from p2psync._threads import in_thread
from p2psync._wire.messages import Data, Offer, Read
from p2psync._wire.noise import TAG_BYTES
from p2psync._wire.records import MAX_RECORD

# Every lane to a peer that sends only whole chunks needs megabytes of buffers, and has the last chunks wait.
_MOST_LANES_FOR_CHUNKS = 48
# A few small tensors that change all over do not make an update dense.
_DENSE_BYTES = 512 << 10


class ChunkTransfer(ScheduledTransfer):
    def __init__(
        self,
        peer: RemotePeer,
        offer: Offer,
        schedule: Schedule,
        source: Availability,
        assembly: Assembly,
        resources: Resources,
    ) -> None:
        super().__init__(schedule, source, peer.standing.health, peer.pool.round_trip)
        self.peer, self.version, self.bbr = peer, offer.version, offer.bbr
        self.assembly, self.pace, compression = assembly, resources.pace, resources.compression
        # Deltas are kept and passed on by the chunk, so a follower's update comes in pieces only if nobody shares it
        # and it proves dense.
        self._in_pieces = not (peer.asker.following and peer.asker.version)
        self._is_alone, self._raw_bytes, self._wire_bytes = offer.alone, 0, 0
        self._is_on_detour = False
        self.writes_ahead = True
        self.choice = CodecChoice(
            "on" if offer.encode and compression == "auto" else compression,
            peer.pool.round_trip,
            now=time.monotonic(),
            size=assembly.total_bytes - assembly.done_bytes,
            deltas=bool(assembly.bases),
        )
        with schedule.changed:
            self._set_window(peer.pool.path, peer.pool.round_trip)

    async def receive(self, position: HowFar) -> None:
        """Returns when nothing is missing any more, whoever brought it."""
        await self.run(self.peer.pool, lambda: f"while downloading, at {position()}")

    def worker(self, lane: Lane) -> LaneWorker:
        lane.receive_pace = self.pace
        with self.schedule.changed:
            self._set_window(lane.path, lane.round_trip)
        return _ChunkWorker(lane, self)

    def note_size(self, lane: Lane, raw: int, wire: int) -> None:
        """Hold the schedule's lock."""
        self._raw_bytes, self._wire_bytes = self._raw_bytes + raw, self._wire_bytes + wire
        if self._is_alone and self._wire_bytes > max(_DENSE_BYTES, self._raw_bytes // 4):
            self._in_pieces = True
        self._set_window(lane.path, lane.round_trip)

    def _set_window(self, path: str | None, round_trip: float) -> None:
        """What was learnt on a detour does not hold for the path that replaces it."""
        is_detour = path in DETOURS
        is_due = self.source.window is None or (self._is_on_detour and not is_detour)
        if (self.schedule.crowd or 1) > 1:
            # Receivers that trade chunks fill each other's links in both directions. Every window would take that queue
            # for its own and shrink to nothing, the donor's too, on which they all depend.
            self.source.window = None
        elif is_due and self._in_pieces:
            self.source.window = Window(round_trip, bbr=bool(self.bbr) and not is_detour)
            self._is_on_detour = is_detour

    def most_lanes(self, target: int) -> int:
        return super().most_lanes(target if self.source.window else min(target, _MOST_LANES_FOR_CHUNKS))


class _ChunkWorker(ScheduledWorker):
    def __init__(self, lane: Lane, transfer: ChunkTransfer) -> None:
        super().__init__(lane, transfer)
        self._transfer, self._assembly, self._choice = transfer, transfer.assembly, transfer.choice
        self._asked: deque[tuple[bool, Base | None]] = deque()

    async def exchange(self) -> None:
        self._codec = Codec()
        self._sealed = scratch(receive_buffer_size(MAX_RECORD))
        self._plain, self._old, self._spare = (scratch(MAX_RECORD) for _ in range(3))
        self._choice.lanes += 1
        try:
            await in_thread(self._run, interrupt=self.interrupt)
        finally:
            self._choice.lanes -= 1

    def _run(self) -> None:
        schedule, state = self.schedule, self.state
        while True:
            with schedule.changed:
                if self.is_through:
                    return
                encode = self._choice.encode
                requests = [] if self.retiring else schedule.top_up(state, time.monotonic(), singly=encode)
                if not state.pending:
                    schedule.changed.wait(TICK_S)  # other lanes' requests fall overdue with time alone
                    continue
            if requests:
                self.lane.send(*(self._read(request, encode) for request in requests))
            self._receive(state.pending[0], *self._asked.popleft())

    def _read(self, request: ChunkRequest, encode: bool) -> Read:
        base = self._assembly.bases.get(request.chunks.start) if encode else None
        self._asked.append((encode, base))
        name, version = self._transfer.peer.name, self._transfer.version
        window = self.state.source.window
        rate = int(window.pace / self._choice.lanes) if window else 0
        piece = (request.offset, request.size) if request.split else (0, 0)
        return Read(
            name, version, request.remote, len(request.chunks), encode, base.hash if base else b"", *piece, rate
        )

    def _receive(self, request: ChunkRequest, encode: bool, base: Base | None) -> None:
        schedule, lane = self.schedule, self.lane
        answer = lane.receive()
        if not isinstance(answer, Data):
            reject(answer)
        if not (0 < answer.size <= request.size if encode else answer.size == request.size):
            raise ProtocolError(f"the peer sent {answer.size:,} bytes where {request.size:,} were asked for.")
        raw, seconds = answer.size == request.size, answer.cost / 1e6
        is_long = raw and len(request.chunks) > 1 and self._transfer.writes_ahead
        written, records = (
            self._write_ahead(request) if is_long else (0, lane.receive_payload(answer.size, self._sealed))
        )
        with schedule.changed:
            stored = schedule.claim(self.state)
            place = self._place(request) if stored else self._spare
        out = place[request.offset :][: request.size] if stored else place
        lane.decrypt(records, out[written:] if raw else self._plain)
        parts = [out] if raw else split_chain(self._plain[: answer.size], answer.parts)
        if stored:
            is_delta = not raw and base is not None and any(map(needs_base, parts))
            if is_delta and request.split:
                request.split.has_delta = True
            try:
                if not raw:
                    started = time.perf_counter()
                    self._decode(parts, out, self._load(base, request) if base and is_delta else None)
                    seconds += time.perf_counter() - started
                with schedule.changed:
                    is_whole = schedule.completes(request)
                if is_whole:
                    self._assembly.accept(request.chunks, place)
                if base is not None and not request.split and self._assembly.room_for_encoded > 0:
                    self._assembly.keep_encoded(request.chunks.start, Encoded(base.hash, tuple(map(bytes, parts))))
            except (WrongChunk, CodecError):
                # The records were authentic, so asking again would bring the same bytes, unless our base has changed,
                # or another peer's bad answer was written over the start of this one.
                if written:
                    self._transfer.writes_ahead = False
                elif not (is_delta or (request.split and request.split.has_delta)):
                    raise ProtocolError(
                        "the peer sent a chunk that does not match the manifest. Its memory may be faulty: "
                        "have it publish again, or fetch from another peer."
                    ) from None
                self._assembly.bases.pop(request.chunks.start, None)
                stored = False
            except (OSError, SyncError) as error:
                raise _our_fault(error) from None
        self._transfer.note_answer(answer.lanes)
        with schedule.changed:
            now, source = time.monotonic(), self.state.source
            if source.window is not None:
                # The sender sees only as far as the relay.
                queue = max(answer.queue / 1e6, lane.queue if lane.path in DETOURS else 0.0)
                source.window.note(now, request.size, answer.size, queue, schedule.on_order(source))
            schedule.answered(self.state, now, stored=stored)
            self._transfer.note_size(lane, request.size, answer.size)
            self._choice.record(now, encoded=encode, raw=request.size, wire=answer.size, seconds=seconds)
            if not schedule.missing:
                schedule.changed.notify_all()

    def _write_ahead(self, request: ChunkRequest) -> tuple[int, list[memoryview]]:
        """Decrypt a raw answer's records into their place as they come, while they are in the CPU's cache.

        Returns how many bytes that was, and the records that are left because another lane wants the same place.
        """
        schedule, lane, written = self.schedule, self.lane, 0
        while left := request.size - written:
            record = lane.receive_record(left, self._sealed)
            with schedule.changed:
                place = self._place(request) if schedule.claim_for_now(self.state) else None
            if place is None:
                rest = lane.receive_payload(left - (len(record) - TAG_BYTES), self._sealed[len(record) :])
                return written, [record, *rest]
            lane.decrypt([record], place[written:])
            written += len(record) - TAG_BYTES
            with schedule.changed:
                schedule.release(self.state)
        return written, []

    def _place(self, request: ChunkRequest) -> memoryview:
        """Where the request's chunks go. Hold the schedule's lock."""
        if (split := request.split) is None:
            return self._assembly.window(request.chunks, self._spare)
        if split.buffer is None:
            split.buffer = self._assembly.window(request.chunks)
        return split.buffer

    def _load(self, base: Base, request: ChunkRequest) -> memoryview:
        """The bytes that the answer is a delta against. The pieces of a chunk share one reading of them."""
        if (split := request.split) is None:
            base.load(old := self._old[: request.size])
            return old
        if (whole := split.base) is None:
            base.load(whole := memoryview(bytearray(split.size)))
            split.base = whole
        return whole[request.offset :][: request.size]

    def _decode(self, chain: list[memoryview], out: memoryview, old: memoryview | None) -> None:
        for number, link in enumerate(chain):
            if number and old is not None:
                old[:] = out
            self._codec.decode(link, out, old)


def split_chain(payload: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    if not sizes:
        return [payload]
    if len(sizes) > MAX_CHAIN or min(sizes) <= 0 or sum(sizes) != len(payload):
        raise ProtocolError("the peer sent a chain of deltas whose sizes do not add up.")
    return [payload[start:end] for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _our_fault(error: OSError | SyncError) -> SyncError:
    """Keeping a chunk involves no peer, and neither another lane nor another peer would do better."""
    if isinstance(error, OSError):
        error = shortage(error) or SyncError(f"cannot keep what has arrived: {error}. Check this machine's disk.")
    error.blame, error.transient = Blame.LOCAL, False
    return error
