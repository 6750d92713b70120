"""Keeping the right lanes open to one peer while chunks come from it."""

from __future__ import annotations

import time
from collections.abc import Callable

import trio

from p2psync._errors import NotAuthorizedError, SyncError, UnreachableError, ungrouped
from p2psync._lanes.lane_count import START, LaneCount
from p2psync._lanes.remote_peer import REDIAL_PAUSE_S, TICK_S, Busy, RemotePeer
from p2psync._lanes.schedule import Availability, LaneState
from p2psync._lanes.worker import Board, LaneWorker
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._wire.messages import Data

# While a peer is silent a fresh lane is tried this often, because TCP's own retries back off to minutes.
_RESCUE_S = 1.0
# Room for lanes that are silent, on their way out or still dialling, beside those that are wanted.
_SPARE_LANES = 16
# A lane's handshake is not worth less than this many chunks. One that joins many others starts slowly, and needs more.
_CHUNKS_PER_LANE, _CHUNKS_PER_FURTHER_LANE = 2, 6


MakeWorker = Callable[[Lane, LaneState, Board, Callable[[Data], None]], LaneWorker]
"""The pump tells its last argument of each answer that was sound."""


class LanePool:
    def __init__(
        self, donor: RemotePeer, holder: Availability, board: Board, count: LaneCount, make_pump: MakeWorker
    ) -> None:
        self._donor = donor
        self._holder = holder
        self._board = board
        self._count = count
        self._make_pump = make_pump
        self._fair_lanes = 0
        self._pumps: list[LaneWorker] = []
        self._silent: set[LaneWorker] = set()
        self._workers = 0

    async def run(self, phase: str) -> None:
        """Returns when nothing is missing any more, whoever brought it. `phase` is for errors."""
        schedule = self._board.schedule
        with self._board.changed:
            schedule.add_holder(self._holder)
        try:
            async with self._donor.watched(phase, self._expecting):
                with ungrouped():
                    async with trio.open_nursery() as nursery:
                        await self._manage(nursery)
        finally:
            with self._board.changed:
                schedule.remove_holder(self._holder)

    def _useful(self) -> int:
        return (self._board.schedule.missing & self._holder.chunks).bit_count()

    def _expecting(self) -> bool:
        return any(pump.flow.pending for pump in self._pumps) if self._pumps else self._useful() > 0

    def _target(self) -> int:
        """With many suppliers, each needs fewer lanes for them to fill our link together."""
        target = self._count.target
        suppliers = max(self._board.crowd or 1, self._board.schedule.holders)
        return max(1, min(target, 2 * target // suppliers, self._fair_lanes or target))

    async def _manage(self, nursery: trio.Nursery) -> None:
        rescue_at = 0.0
        while True:
            now = time.monotonic()
            # In a crowd, more BBR lanes would gain only what they take from the other receivers.
            if self._board.crowd == 1 or not self._count.bbr:
                self._count.observe(now, self._donor.lanes.wire_bytes)
            self._mark_silent_lanes(now)
            target = self._target()
            sound = [pump for pump in self._pumps if pump not in self._silent and not pump.retiring]
            best = [pump for pump in sound if not self._donor.lanes.dialer.has_better_than(pump.lane)]
            # Lanes on a worse path carry on until one on the better path is open.
            for pump in set(sound) - set(best[:target] or sound):
                pump.retiring = True
            useful = self._useful()
            wanted = min(target, -(-useful // _CHUNKS_PER_LANE), max(START, useful // _CHUNKS_PER_FURTHER_LANE))
            starts = wanted - len(best) - (self._workers - len(self._pumps))
            if sound or starts > 0:
                rescue_at = now + _RESCUE_S + 5 * self._count.round_trip
            elif wanted and now >= rescue_at:
                rescue_at, starts = now + _RESCUE_S, 1
            for _ in range(min(starts, target + _SPARE_LANES - self._workers)):
                self._workers += 1
                nursery.start_soon(self._work, nursery.cancel_scope)
            await trio.sleep(TICK_S)

    def _mark_silent_lanes(self, now: float) -> None:
        with self._board.changed:
            for pump in self._pumps:
                pump.flow.hear(pump.lane.received, now)
            silent = {pump for pump in self._pumps if pump.flow.is_silent(now)}
        for pump in silent - self._silent:
            self._donor.lanes.dialer.note_silence(pump.lane)
        self._silent = silent

    async def _work(self, everything: trio.CancelScope) -> None:
        """The life of one lane. If it breaks, `_manage` starts another."""
        donor = self._donor
        try:
            async with donor.lanes.borrow() as lane:
                if await self._is_needed():
                    await self._use(lane)
            if not self._board.schedule.missing:
                everything.cancel()
        except (*LANE_FAULTS, UnreachableError, NotAuthorizedError) as fault:
            final = isinstance(fault, NotAuthorizedError) or (isinstance(fault, SyncError) and donor.is_dispensable())
            if final and not donor.lanes.count:
                raise
            donor.note_fault(fault)
            # A peer that turns a lane away while others work may have too many, so there is no hurry.
            turned_away = self._pumps and isinstance(fault, Busy | SyncError)
            await trio.sleep(_RESCUE_S if turned_away else REDIAL_PAUSE_S)
        finally:
            self._workers -= 1

    async def _is_needed(self) -> bool:
        """Until the crowd is known, lanes are dialled but only one asks: others might be asking for the same."""
        if self._board.crowd is not None:
            return True
        while self._board.crowd is None and any(pump not in self._silent for pump in self._pumps):
            await trio.sleep(TICK_S / 10)
        return len(self._pumps) < self._target()

    async def _use(self, lane: Lane) -> None:
        board = self._board
        lane.patience = self._donor.stall_timeout + 1  # by then the fetch has given up, or has other lanes
        with board.changed:
            flow = board.schedule.open_flow(self._holder, lane.round_trip, time.monotonic())
        self._pumps.append(pump := self._make_pump(lane, flow, board, self._took))
        try:
            await pump.work()
        finally:
            self._pumps.remove(pump)
            with board.changed:
                if flow.pending:
                    lane.abort()
                board.schedule.close_flow(flow)
                board.changed.notify_all()
        if board.schedule.missing:  # it was one too many, or on a worse path
            lane.abort()

    def _took(self, answer: Data) -> None:
        self._fair_lanes = max(0, answer.lanes)
        self._board.crowd = self._board.crowd or 1
        self._donor.note_progress()
