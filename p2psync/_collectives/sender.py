"""Sending shares to one reducer, and applying its answers."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable

import trio

from p2psync._collectives.chunks import Chunk, Round
from p2psync._collectives.payloads import HEARTBEAT_S, Payloads
from p2psync._errors import NoStateError, ungrouped
from p2psync._lanes.lane_count import START, LaneCount
from p2psync._lanes.pool import LanePool
from p2psync._lanes.remote_peer import RemotePeer, reject
from p2psync._lanes.schedule import Availability, LaneState, Schedule
from p2psync._lanes.worker import Board, LaneWorker
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.lane import Lane
from p2psync._store.served import Gone
from p2psync._threads import Stop, in_thread
from p2psync._wire.messages import Data, Done, Share, Working

# While one share goes up and one answer comes down, the next of each must be waiting.
_MIN_PIPELINE = 4
# Assumed until a lane has measured it.
_ROUND_TRIP_S = 0.1


class _InStep(Schedule):
    """An answer waits for the other members' shares, and holds up those behind it."""

    def _has_room(self, flow: LaneState) -> bool:
        # What a broken lane owed must not wait for room: the others may be waiting for it, and we for them.
        unasked = self.missing & ~self._asked
        is_behind = 0 < unasked & -unasked < flow.owed
        return len(flow.pending) < _MIN_PIPELINE or is_behind or super()._has_room(flow)


class ShareSender:
    """Its lanes, and what it has learnt of the link, carry over from round to round."""

    def __init__(self, dialer: Dialer, stall_timeout: float, pace: Callable[[int, Stop], int] | None) -> None:
        self._stall_timeout = stall_timeout
        self._pace = pace
        self._count = LaneCount(0, _ROUND_TRIP_S, bbr=False, start=START)
        self._round_trip, self._bbr = _ROUND_TRIP_S, False
        self._schedule = _InStep([0], [])
        self._chunks: list[Chunk] = []
        self.heard_at = time.monotonic()
        self.donor = RemotePeer(dialer, "", stall_timeout, lambda: f"{self.share_done:.0%} of its part")
        self.donor.is_dispensable = lambda: time.monotonic() - self.heard_at > COMEBACK_S

    @property
    def share_done(self) -> float:
        return 1 - self._schedule.missing.bit_count() / max(1, len(self._chunks))

    async def run(self, round_: Round, reducer: bytes, crowd: int) -> None:
        """Raises a `SyncError` if the reducer fails. Chunks that it has not answered then stay as they are."""
        self._chunks = chunks = round_.spans[reducer]
        bounds = list(itertools.accumulate((chunk.nbytes for chunk in chunks), initial=0))
        self._schedule = _InStep(bounds, range(len(chunks)))
        self.heard_at = now = time.monotonic()
        self._count = LaneCount(now, self._round_trip, bbr=self._bbr, start=self._count.target)
        self.donor.start_afresh()
        self.donor.note_progress()
        self.donor.stall_timeout = round_.reducer_timeout or self._stall_timeout
        holder, board = Availability({index: index for index in range(len(chunks))}), Board(self._schedule, crowd)
        try:
            await LanePool(self.donor, holder, board, self._count, functools.partial(self._pump, round_)).run(
                "averaging"
            )
        except Gone:
            raise NoStateError("the peer has left the round, or has gone on without this one.") from None
        finally:
            self.donor.lanes.tell(Done("", round_.id))

    def _pump(
        self, round_: Round, lane: Lane, flow: LaneState, board: Board, took: Callable[[Data], None]
    ) -> LaneWorker:
        lane.pace = self._pace
        self._round_trip, self._bbr = lane.round_trip, lane.bbr
        return _ShareWorker(lane, flow, board, round_, self._chunks, took, self._hear)

    def _hear(self) -> None:
        self.heard_at = time.monotonic()


class _ShareWorker(LaneWorker):
    """Shares go up on one thread while answers come down on another."""

    def __init__(
        self,
        lane: Lane,
        flow: LaneState,
        board: Board,
        round_: Round,
        chunks: list[Chunk],
        took: Callable[[Data], None],
        hear: Callable[[], None],
    ) -> None:
        super().__init__(lane, flow, board)
        self._round = round_
        self._chunks = chunks
        self._took, self._hear = took, hear
        self._payloads = Payloads(lane)

    async def work(self) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for loop in (self._upload, self._download):
                    nursery.start_soon(functools.partial(in_thread, loop, interrupt=self.interrupt))

    def _upload(self) -> None:
        board, round_, spoke_at = self.board, self._round, time.monotonic()
        while not self.lane.aborted.is_set():
            with board.changed:
                if self.is_through:
                    return
                requests = [] if self.retiring else board.schedule.top_up(self.flow, time.monotonic(), singly=True)
                if requests:
                    board.changed.notify_all()
                else:
                    board.changed.wait(HEARTBEAT_S)
                    if not self.flow.pending or time.monotonic() - spoke_at < HEARTBEAT_S:
                        continue
            for request in requests:
                # If another lane is applying this chunk's answer just now, the reducer has counted us already.
                data = round_.coding.share(self._chunks[request.remote], round_.weight)
                self._payloads.send(Share(round_.id, round_.layout, request.remote, round_.weight, len(data)), data)
            if not requests:
                self.lane.send(Working("waiting for answers"))
            spoke_at = time.monotonic()

    def _download(self) -> None:
        while True:
            with self.board.changed:
                if self.is_through:
                    return
                if not self.flow.pending:
                    self.board.changed.wait(HEARTBEAT_S)
                    continue
            self._receive(self._chunks[self.flow.pending[0].remote])

    def _receive(self, chunk: Chunk) -> None:
        board, coding = self.board, self._round.coding
        while isinstance(answer := self.lane.receive(), Working):
            self._hear()
        if not isinstance(answer, Data):
            reject(answer)
        data = self._payloads.receive(answer.size, coding.limit(chunk))
        with board.changed:
            first = board.schedule.claim(self.flow)
        if first and data:  # an empty answer means that no member had any weight
            coding.apply(chunk, data, self._round.alpha)
        self._hear()
        self._took(answer)
        with board.changed:
            board.schedule.answered(self.flow, time.monotonic(), stored=first)
            board.changed.notify_all()
