"""Chunks from one peer. Each lane's worker thread asks, receives, decodes, verifies and stores."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable

from p2psync._codec import Codec, CodecError
from p2psync._errors import ProtocolError
from p2psync._fetch.codec_choice import CodecChoice
from p2psync._lanes.lane_count import LaneCount
from p2psync._lanes.pool import LanePool
from p2psync._lanes.remote_peer import TICK_S, RemotePeer, reject
from p2psync._lanes.schedule import Availability, LaneState, Request
from p2psync._lanes.worker import Board, LaneWorker
from p2psync._net.lane import Lane, receive_buffer_size, scratch
from p2psync._store.assembly import Assembly, Base, WrongChunk
from p2psync._threads import in_thread
from p2psync._wire.messages import Data, Offer, Read
from p2psync._wire.records import MAX_RECORD


async def receive_chunks(
    donor: RemotePeer,
    holder: Availability,
    board: Board,
    assembly: Assembly,
    offer: Offer,
    round_trip: float,
    compression: str,
) -> None:
    """Returns when nothing is missing any more, whoever brought it."""
    choice = CodecChoice("on" if offer.encode and compression == "auto" else compression, round_trip)
    make_pump = functools.partial(_ChunkWorker, assembly, choice, Read(donor.name, offer.version, 0, 0))
    count = LaneCount(time.monotonic(), round_trip, bbr=offer.bbr)
    await LanePool(donor, holder, board, count, make_pump).run("downloading")


class _ChunkWorker(LaneWorker):
    def __init__(
        self,
        assembly: Assembly,
        choice: CodecChoice,
        template: Read,
        lane: Lane,
        flow: LaneState,
        board: Board,
        took: Callable[[Data], None],
    ) -> None:
        """`template` has the name and the version to ask for."""
        super().__init__(lane, flow, board)
        self._assembly = assembly
        self._choice = choice
        self._template = template
        self._took = took
        self._asked: deque[tuple[bool, Base | None]] = deque()
        self._codec = Codec()
        self._sealed = scratch(receive_buffer_size(MAX_RECORD))
        self._plain, self._old, self._spare = (scratch(MAX_RECORD) for _ in range(3))

    async def work(self) -> None:
        self._choice.lanes += 1
        try:
            await in_thread(self._run, interrupt=self.interrupt)
        finally:
            self._choice.lanes -= 1

    def _run(self) -> None:
        board, schedule, flow = self.board, self.board.schedule, self.flow
        while True:
            with board.changed:
                if self.is_through:
                    return
                encode = self._choice.encode
                requests = [] if self.retiring else schedule.top_up(flow, time.monotonic(), singly=encode)
                if not flow.pending:
                    board.changed.wait(TICK_S)
                    continue
            if requests:
                self.lane.send(*(self._read(request, encode) for request in requests))
            self._receive(flow.pending[0], *self._asked.popleft())

    def _read(self, request: Request, encode: bool) -> Read:
        base = self._assembly.bases.get(request.chunks.start) if encode else None
        self._asked.append((encode, base))
        name, version = self._template.name, self._template.version
        return Read(name, version, request.remote, len(request.chunks), encode, base.hash if base else b"")

    def _receive(self, request: Request, encode: bool, base: Base | None) -> None:
        board, lane = self.board, self.lane
        answer = lane.receive()
        if not isinstance(answer, Data):
            reject(answer)
        if not (0 < answer.size <= request.size if encode else answer.size == request.size):
            raise ProtocolError(f"the peer sent {answer.size:,} bytes where {request.size:,} were asked for.")
        records = lane.receive_payload(answer.size, self._sealed)
        with board.changed:
            stored = board.schedule.claim(self.flow)
        raw, seconds = answer.size == request.size, answer.cost / 1e6
        window = self._assembly.store.window(request.chunks, self._spare) if stored else self._spare
        lane.decrypt(records, window if raw else self._plain)
        if stored:
            try:
                if not raw:
                    seconds += self._decode(self._plain[: answer.size], window, base)
                self._assembly.accept(request.chunks, window)
            except (WrongChunk, CodecError):
                if raw or base is None:  # the record was authentic, so asking again would bring the same bytes
                    raise ProtocolError(
                        "the peer sent a chunk that does not match the manifest. Its memory may be faulty: "
                        "have it publish again, or fetch from another peer."
                    ) from None
                self._assembly.bases.pop(request.chunks.start, None)  # it has changed: ask for the whole chunk
                stored = False
        self._took(answer)
        with board.changed:
            now = time.monotonic()
            board.schedule.answered(self.flow, now, stored=stored)
            self._choice.record(now, encoded=encode, raw=request.size, wire=answer.size, seconds=seconds)
            if not board.schedule.missing:
                board.changed.notify_all()

    def _decode(self, encoded: memoryview, window: memoryview, base: Base | None) -> float:
        """Returns the seconds that it took."""
        started, old = time.perf_counter(), None
        if base is not None:
            base.load(old := self._old[: len(window)])
        self._codec.decode(encoded, window, old)
        return time.perf_counter() - started
