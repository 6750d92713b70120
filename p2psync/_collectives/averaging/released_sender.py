"""Sending shares to a reducer without channels. Each is a request, answered on the lane that brought it."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable

import trio

from p2psync._collectives.averaging.payloads import HEARTBEAT_S, Payloads
from p2psync._collectives.averaging.reducer import check_size
from p2psync._collectives.averaging.sending import Sending, left_out
from p2psync._errors import ungrouped
from p2psync._lanes.health import PeerHealth
from p2psync._lanes.pool import LanePool
from p2psync._lanes.requests import Availability, LaneState
from p2psync._lanes.schedule import Schedule
from p2psync._lanes.scheduled import ScheduledTransfer, ScheduledWorker
from p2psync._lanes.worker import LaneWorker, reject
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.lane import Lane
from p2psync._store.served import Gone
from p2psync._threads import in_thread
from p2psync._wire.messages import Data, Done, Share, Working

# While one share goes up and one answer comes down, the next of each must be waiting.
_MIN_PIPELINE = 4


async def send_by_requests(
    pool: LanePool, sending: Sending, crowd: int, timeout: float, adopt: Callable[[Lane], None]
) -> None:
    """`adopt` is shown each lane before it is used."""

    def where() -> str:
        return f"while averaging, at {1 - len(sending.unanswered) / len(sending.chunks):.0%} of its part"

    try:
        await _Shares(sending, crowd, timeout, adopt).run(pool, where)
    except Gone:
        raise left_out() from None
    finally:
        pool.tell(Done("", sending.round.id))
    if sending.unanswered and sending.error:
        raise sending.error


class _InStep(Schedule):
    """An answer waits for the other members' shares, and holds up those behind it."""

    def _has_room(self, lane: LaneState) -> bool:
        # What a broken lane owed must not wait for room: the others may be waiting for it, and we for them.
        unasked = self.missing & ~self._asked
        is_behind = 0 < unasked & -unasked < lane.owed
        return len(lane.pending) < _MIN_PIPELINE or is_behind or super()._has_room(lane)


class _Shares(ScheduledTransfer):
    def __init__(self, sending: Sending, crowd: int, timeout: float, adopt: Callable[[Lane], None]) -> None:
        chunks = range(len(sending.chunks))
        bounds = list(itertools.accumulate((chunk.nbytes for chunk in sending.chunks), initial=0))
        self.sending, self.heard_at, self._adopt = sending, time.monotonic(), adopt
        health = PeerHealth(timeout, lambda: time.monotonic() - self.heard_at > COMEBACK_S)
        super().__init__(_InStep(bounds, chunks, crowd=crowd), Availability({index: index for index in chunks}), health)

    def worker(self, lane: Lane) -> LaneWorker:
        self._adopt(lane)
        return _ShareWorker(lane, self)


class _ShareWorker(ScheduledWorker):
    """Shares go up on one thread while answers come down on another."""

    def __init__(self, lane: Lane, shares: _Shares) -> None:
        super().__init__(lane, shares)
        self._shares, self._sending = shares, shares.sending
        self._payloads = Payloads(lane)

    async def exchange(self) -> None:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for loop in (self._upload, self._download):
                    nursery.start_soon(functools.partial(in_thread, loop, interrupt=self.interrupt))

    def _upload(self) -> None:
        schedule, round_, spoke_at = self.schedule, self._sending.round, time.monotonic()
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
                data = round_.coding.share(self._sending.chunks[request.remote], round_.weight)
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
            self._receive(self.state.pending[0].remote)

    def _receive(self, index: int) -> None:
        schedule, sending = self.schedule, self._sending
        while isinstance(answer := self.lane.receive(), Working):
            self._shares.heard_at = time.monotonic()
        if not isinstance(answer, Data):
            reject(answer)
        check_size(answer.size, sending.round.coding.limit(sending.chunks[index]))
        data = self._payloads.receive(answer.size)
        with schedule.changed:
            first = schedule.claim(self.state)
        sending.note_ready()
        sending.apply(index, data)
        self._shares.heard_at = time.monotonic()
        self._shares.note_answer(answer.lanes)
        with schedule.changed:
            schedule.answered(self.state, time.monotonic(), stored=first)
            schedule.changed.notify_all()
