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
from p2psync._lanes.health import PeerHealth
from p2psync._lanes.pool import LanePool
from p2psync._lanes.schedule import Availability, LaneState, Schedule
from p2psync._lanes.scheduled import ScheduledTransfer, ScheduledWorker
from p2psync._lanes.worker import LaneWorker, reject
from p2psync._net.dial.dialer import Dialer
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.lane import Lane
from p2psync._store.served import Gone
from p2psync._threads import Stop, in_thread
from p2psync._wire.messages import Data, Done, Share, Working

# While one share goes up and one answer comes down, the next of each must be waiting.
_MIN_PIPELINE = 4


class _InStep(Schedule):
    """An answer waits for the other members' shares, and holds up those behind it."""

    def _has_room(self, lane: LaneState) -> bool:
        # What a broken lane owed must not wait for room: the others may be waiting for it, and we for them.
        unasked = self.missing & ~self._asked
        is_behind = 0 < unasked & -unasked < lane.owed
        return len(lane.pending) < _MIN_PIPELINE or is_behind or super()._has_room(lane)


class ShareSender:
    """Its lanes, and what it has learnt of the link, carry over from round to round."""

    def __init__(self, dialer: Dialer, stall_timeout: float, pace: Callable[[int, Stop], int] | None) -> None:
        self._stall_timeout = stall_timeout
        self._pace = pace
        self._schedule = _InStep([0], [])
        self._chunks: list[Chunk] = []
        self.heard_at = time.monotonic()
        self.pool = LanePool(dialer)

    @property
    def share_done(self) -> float:
        return 1 - self._schedule.missing.bit_count() / max(1, len(self._chunks))

    async def run(self, round_: Round, reducer: bytes, crowd: int) -> None:
        """Raises a `SyncError` if the reducer fails. Chunks that it has not answered then stay as they are."""
        self._chunks = chunks = round_.spans[reducer]
        bounds = list(itertools.accumulate((chunk.nbytes for chunk in chunks), initial=0))
        self._schedule = _InStep(bounds, range(len(chunks)), crowd=crowd)
        self._hear()
        timeout = round_.reducer_timeout or self._stall_timeout
        health = PeerHealth(timeout, lambda: time.monotonic() - self.heard_at > COMEBACK_S)
        transfer = _Shares(self._schedule, health, round_, chunks, self._pace, self._hear)
        try:
            await transfer.run(self.pool, lambda: f"while averaging, at {self.share_done:.0%} of its part")
        except Gone:
            raise NoStateError("the peer has left the round, or has gone on without this one.") from None
        finally:
            self.pool.tell(Done("", round_.id))

    def _hear(self) -> None:
        self.heard_at = time.monotonic()


class _Shares(ScheduledTransfer):
    def __init__(
        self,
        schedule: Schedule,
        health: PeerHealth,
        round_: Round,
        chunks: list[Chunk],
        pace: Callable[[int, Stop], int] | None,
        hear: Callable[[], None],
    ) -> None:
        super().__init__(schedule, Availability({index: index for index in range(len(chunks))}), health)
        self.round, self.chunks, self.hear = round_, chunks, hear
        self._pace = pace

    def worker(self, lane: Lane) -> LaneWorker:
        lane.pace = self._pace
        return _ShareWorker(lane, self)


class _ShareWorker(ScheduledWorker):
    """Shares go up on one thread while answers come down on another."""

    def __init__(self, lane: Lane, transfer: _Shares) -> None:
        super().__init__(lane, transfer)
        self._round, self._chunks = transfer.round, transfer.chunks
        self._took, self._hear = transfer.note_answer, transfer.hear
        self._payloads = Payloads(lane)

    async def exchange(self) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for loop in (self._upload, self._download):
                    nursery.start_soon(functools.partial(in_thread, loop, interrupt=self.interrupt))

    def _upload(self) -> None:
        schedule, round_, spoke_at = self.schedule, self._round, time.monotonic()
        while not self.lane.aborted.is_set():
            with schedule.changed:
                if self.is_through:
                    return
                requests = [] if self.retiring else schedule.top_up(self.state, time.monotonic(), singly=True)
                if requests:
                    schedule.changed.notify_all()
                else:
                    schedule.changed.wait(HEARTBEAT_S)
                    if not self.state.pending or time.monotonic() - spoke_at < HEARTBEAT_S:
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
            with self.schedule.changed:
                if self.is_through:
                    return
                if not self.state.pending:
                    self.schedule.changed.wait(HEARTBEAT_S)
                    continue
            self._receive(self._chunks[self.state.pending[0].remote])

    def _receive(self, chunk: Chunk) -> None:
        schedule, coding = self.schedule, self._round.coding
        while isinstance(answer := self.lane.receive(), Working):
            self._hear()
        if not isinstance(answer, Data):
            reject(answer)
        data = self._payloads.receive(answer.size, coding.limit(chunk))
        with schedule.changed:
            first = schedule.claim(self.state)
        if first and data:  # an empty answer means that no member had any weight
            coding.apply(chunk, data, self._round.alpha)
        self._hear()
        self._took(answer.lanes)
        with schedule.changed:
            schedule.answered(self.state, time.monotonic(), stored=first)
            schedule.changed.notify_all()
