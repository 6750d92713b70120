"""A transfer whose work is the chunks of a `Schedule`, which the lanes to several peers may share."""

from __future__ import annotations

import abc
from collections.abc import Callable

from p2psync._channel.health import PeerHealth
from p2psync._channel.lane_count import START, usual_count
from p2psync._channel.pieces import MIN_PIECE
from p2psync._channel.pool import LanePool
from p2psync._channel.requests import Availability
from p2psync._channel.schedule import Schedule
from p2psync._channel.worker import LaneWorker, Transfer
from p2psync._net.lane import Lane

# A lane's handshake is not worth less than this many chunks. One that joins many others starts slowly, and needs more.
_CHUNKS_PER_LANE, _CHUNKS_PER_FURTHER_LANE = 2, 6
# Lanes that share chunks in pieces need less each.
_LANES_PER_SHARED_CHUNK = 2


class ScheduledTransfer(Transfer):
    """Finished when nothing is missing any more, whoever brought it."""

    def __init__(self, schedule: Schedule, source: Availability, health: PeerHealth, round_trip: float) -> None:
        self.schedule = schedule
        self.source = source
        self._health = health
        self._fair_lanes = 0
        self._first_flights = min(schedule.left // MIN_PIECE, usual_count(round_trip, bbr=False))

    async def run(self, pool: LanePool, where: Callable[[], str]) -> None:
        with self.schedule.changed:
            self.schedule.add_source(self.source)
        try:
            await pool.run(self, self._health, where)
        finally:
            with self.schedule.changed:
                self.schedule.remove_source(self.source)

    @property
    def is_finished(self) -> bool:
        return not self.schedule.missing

    @property
    def is_alone(self) -> bool:
        return self.schedule.crowd == 1

    @property
    def queue(self) -> float | None:
        return window.own_queue if (window := self.source.window) else None

    def most_lanes(self, target: int) -> int:
        """With many sources, each needs fewer lanes for them to fill our link together."""
        if self.schedule.crowd is None:  # others might be asking for the same chunks
            return 1
        sources = max(self.schedule.crowd, self.schedule.sources)
        return min(target, 2 * target // sources, self._fair_lanes or target)

    def expect(self, lanes: int) -> None:
        self.source.lanes = lanes

    def useful_lanes(self) -> int:
        chunks = (self.schedule.missing & self.source.chunks).bit_count()
        if self.source.window is not None and self.bbr is False:
            # Slow start doubles what a lane carries in each round trip, so a short fetch is over sooner on many.
            return max(chunks * _LANES_PER_SHARED_CHUNK if chunks > 1 else chunks, self._first_flights if chunks else 0)
        return min(-(-chunks // _CHUNKS_PER_LANE), max(START, chunks // _CHUNKS_PER_FURTHER_LANE))

    def note_answer(self, fair_lanes: int = 0) -> None:
        """A sound answer has come. It may name the most lanes that the peer wants us to use."""
        self._fair_lanes = max(0, fair_lanes)
        self.schedule.crowd = self.schedule.crowd or 1
        self._health.note_progress()


class ScheduledWorker(LaneWorker):
    def __init__(self, lane: Lane, transfer: ScheduledTransfer) -> None:
        super().__init__(lane)
        self.schedule = transfer.schedule
        with self.schedule.changed:
            self.state = self.schedule.open_lane(transfer.source, lane.round_trip, lambda: lane.received)
            self.state.is_far = lane.is_far
            self.state.throttled_until = lambda: lane.throttled_until

    @abc.abstractmethod
    async def exchange(self) -> None:
        """Ask and receive until the worker `is_through`. Its threads are cancelled with `interrupt`."""

    async def work(self) -> None:
        try:
            await self.exchange()
        finally:
            with self.schedule.changed:
                if self.state.pending:
                    self.lane.abort()
                self.schedule.close_lane(self.state)
                self.schedule.changed.notify_all()

    @property
    def is_owed(self) -> bool:
        return bool(self.state.pending)

    @property
    def is_through(self) -> bool:
        """Hold the schedule's lock."""
        return not self.state.pending and (self.retiring or not self.schedule.missing)

    def is_silent(self, now: float) -> bool:
        self.state.silent = super().is_silent(now)
        return self.state.silent

    def retire(self) -> None:
        with self.schedule.changed:
            super().retire()
            self.schedule.changed.notify_all()

    def interrupt(self) -> None:
        """Make the worker's threads end soon. A lane that is owed nothing stays usable."""
        self.retire()
        if self.state.pending:
            self.lane.abort()
