"""Dialling a channel's lanes, and keeping the right number of them open."""

from __future__ import annotations

import math
from collections.abc import Callable

import trio

from p2psync._backoff import Backoff
from p2psync._channel.channel import Channel
from p2psync._channel.health import SILENT_S
from p2psync._channel.lane_count import FAR_S, NEAR_S, START, Sample, usual_count
from p2psync._channel.learner import Learner
from p2psync._channel.outbox import FIRST_FLIGHT
from p2psync._channel.worker import KEEPALIVE_S, Worker
from p2psync._errors import Blame, NotAuthorizedError, SyncError, UnreachableError, shortage, ungrouped
from p2psync._net.connection import DETOURS, SSH
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._wire.keys import peer_name

# Room for lanes that are silent, on their way out or still dialling, beside those that are wanted.
_SPARE_LANES = 16
# A peer arranges no more than 64 punches or callbacks at a time.
_MOST_DIALS = 60
# After a lane has failed there is no hurry while others work. With none, the pause is a tenth of the outage so far.
_LONGEST_PAUSE_S, _URGENT_PAUSE_S = 30.0, 0.2
# The first flights of this many lanes hold 64 kB and a few short messages, which then take half a round trip.
_LEAST_FAR_LANES = 8
# With both directions busy, acknowledgements wait in a queue too. A far lane without BBR then carries less, and the
# link looks full to the lane count before it is.
_TWO_WAY_LANES = 1.6
# Where slow start is soon over, a lane's handshake is not worth fewer bytes than this.
_BYTES_PER_LANE = 2 << 20


def _is_passing(error: Exception) -> bool:
    """Whether it costs only a lane: one broke, the peer is down, or this machine is short of threads or sockets."""
    return isinstance(error, (*LANE_FAULTS, UnreachableError)) or (isinstance(error, SyncError) and error.transient)


class LanePool:
    """Use it in the trio thread."""

    def __init__(self, dialer: Dialer, channel: Channel) -> None:
        self.label = dialer.label
        self.newest: Lane | None = None
        self.dialled = 0
        self._dialer, self._channel = dialer, channel
        self._workers: list[Worker] = []
        self._tired: list[Worker] = []
        self._has_rested = False
        self._starting = 0
        self._learner = Learner()
        self._backoff = Backoff(SILENT_S, _LONGEST_PAUSE_S)
        self._failing_since: float | None = None
        self._retry_at = 0.0
        self._trial: Worker | None = None

    async def run(
        self, is_dispensable: Callable[[], bool], on_fault: Callable[[Exception], object] = lambda _: None
    ) -> None:
        """Until cancelled, which closes the lanes that it has dialled. `on_fault` is told what costs only a lane.

        Raises what no further lane would cure, and that the peer is down while it `is_dispensable`.
        """

        async def work() -> None:
            try:
                await self._work()
            except Exception as fault:
                is_refused = isinstance(fault, NotAuthorizedError)
                is_down = isinstance(fault, SyncError) and fault.blame is Blame.PEER
                is_alive = any(worker.is_attached and not worker.is_silent for worker in self._workers)
                if self._channel.in_use:
                    self._note_fault()
                is_final = not is_alive and (is_refused or (is_down and is_dispensable()))
                if is_final or not (is_refused or _is_passing(fault)):
                    raise
                if self._channel.in_use:
                    on_fault(shortage(fault) or fault)

        channel, rescue_at, silent = self._channel, 0.0, set[Worker]()
        with ungrouped():
            async with trio.open_nursery() as nursery:
                while True:
                    known, silent = silent, {worker for worker in self._workers if worker.is_silent}
                    for worker in silent - known:
                        self._dialer.note_silence(worker.lane)
                    starts, is_cut_off = self._review(), channel.quiet > channel.heartbeat + channel.silent_after
                    if is_cut_off and self._workers:  # TCP's own retries back off to minutes
                        starts = int(channel.clock >= rescue_at)
                        rescue_at = channel.clock + SILENT_S if starts else rescue_at
                    for _ in range(min(starts, _MOST_DIALS - self._starting)):
                        if self._take_turn():
                            self._starting += 1
                            nursery.start_soon(work)
                    await channel.tick()

    def _review(self) -> int:
        """Retire the lanes that are too many or on a worse path. Returns how many more to dial."""
        channel = self._channel
        if self._trial is not None and self._trial.is_attached and not self._trial.lane.aborted.is_set():
            self._failing_since = self._trial = None
            self._backoff.reset()
        target, useful = self._lanes_wanted()
        sound = [worker for worker in self._workers if worker.takes_pieces]
        best = [worker for worker in sound if not (self._dialer.has_better_than(worker.lane) or worker in self._tired)]
        kept = min(max(useful, START), target) if channel.steering.rested > 2 * KEEPALIVE_S else target
        # Each of the others carries on until a better one has taken its place.
        kept = min(kept, max(useful, len(best), 1)) if len(best) < len(sound) else kept
        for worker in [*best, *(worker for worker in sound if worker not in best)][kept:]:
            worker.retire()
        return min(min(target, useful) - len(best), target + _SPARE_LANES - len(self._workers)) - self._starting

    def _lanes_wanted(self) -> tuple[int, int]:
        """How many may be open, and how many the work at hand is worth opening."""
        channel, lane = self._channel, self.newest
        accepted = sum(worker.is_accepted and not worker.is_silent for worker in channel.workers)
        if channel.gives_way and 0 < accepted < channel.most:
            return 1, 0
        is_two_way = channel.demand is None
        if lane is None or (is_two_way and not channel.has_peer):
            return 1, int(channel.in_use)
        # A relay sends the second half of the way, and may lack BBR whatever the peers have.
        peers_bbr = lane.bbr if channel.peer_has_bbr is None else channel.peer_has_bbr
        bbr = peers_bbr and (lane.bbr or not is_two_way) and lane.path not in DETOURS
        is_far = NEAR_S <= channel.outbox.round_trip < math.inf and not channel.outbox.is_near
        least = _LEAST_FAR_LANES if is_two_way and is_far and channel.crowd <= _LEAST_FAR_LANES else 1
        if channel.demand is None:
            useful = channel.most if channel.is_busy else least
        else:  # slow start doubles what a lane carries in each round trip, so a short fetch is over sooner on many
            is_cheap = is_far and not bbr and lane.path != SSH
            useful = 1 + channel.demand // (2 * FIRST_FLIGHT if is_cheap else _BYTES_PER_LANE)
            if channel.is_eager and lane.distance >= FAR_S and lane.path not in DETOURS:
                useful = channel.most
        useful *= channel.in_use
        sample = Sample(channel.traffic.received + channel.traffic.sent, len(self._workers), channel.steering.queue)
        # In a crowd, more BBR lanes would gain only what they take from the others.
        may_learn = channel.is_busy and useful >= len(self._workers) and (channel.crowd == 1 or not bbr)
        target = self._learner.target(channel.clock, lane, sample if may_learn else None, bbr=bbr)
        if self._begins_long_work(lane) and lane.distance >= FAR_S and not bbr:
            self._tired = self._workers.copy()
        if least > 1 and not bbr:
            target = int(target * _TWO_WAY_LANES)
        if lane.path == SSH and not self._learner.has_overshot:  # a login is dear, so one that does no harm is kept
            target = max(target, len(self._workers))
        most = int(min(channel.most, self._dialer.most_lanes_like(lane)))
        return max(1, min(max(min(target, 2 * target // channel.crowd), least), most)), useful

    def _begins_long_work(self, lane: Lane) -> bool:
        """Whether bulk for ten round trips has come, after a rest, to lanes that have served before.

        Loss leaves a cubic stream a low threshold for its next slow start. A new one is up to speed seconds sooner.
        """
        channel, served = self._channel, self._channel.steering.busy_for
        if not channel.is_busy or served <= SILENT_S:
            self._has_rested = not channel.is_busy
            return False
        usual_rate = max(channel.traffic.sent, channel.traffic.received) / served
        is_long = max(channel.outbox.backlog, channel.demand or 0) > usual_rate * 10 * lane.distance
        begins, self._has_rested = self._has_rested and is_long, self._has_rested and not is_long
        return begins

    @staticmethod
    def _spares(round_trip: float, bbr: bool) -> int:
        return usual_count(round_trip, bbr=bbr) - 1 if round_trip >= FAR_S else 0

    async def _work(self) -> None:
        """The life of one lane."""
        try:
            lane = await self._dialer.dial(self._spares if self._channel.is_eager and not self.dialled else None)
        finally:
            self._starting -= 1
        self.dialled += 1
        if self.newest is None or not self._dialer.has_better_than(lane):  # a detour may open after its shortcut
            self.label, self.newest = peer_name(lane.peer_key), lane
        self._workers.append(worker := self._channel.worker(lane))
        if self._failing_since is not None:
            self._trial = worker
        self._channel.wake()
        try:
            await self._channel.work(worker)
        finally:
            self._workers.remove(worker)
            lane.close()

    def _note_fault(self) -> None:
        now = trio.current_time()
        if self._failing_since is None:
            self._failing_since, self._retry_at = now, now + self._pause(now)
        elif not self._workers:  # it has become urgent
            self._retry_at = min(self._retry_at, now + self._urgent_pause(now))

    def _take_turn(self) -> bool:
        """Whether one more lane may be dialled now. After a fault they go singly, until one has been served."""
        if self._failing_since is not None:
            if (now := trio.current_time()) < self._retry_at:
                return False
            self._retry_at = now + self._pause(now)
        return True

    def _pause(self, now: float) -> float:
        is_working = any(not worker.is_silent for worker in self._workers)
        return self._backoff.next(at_most=_LONGEST_PAUSE_S if is_working else self._urgent_pause(now))

    def _urgent_pause(self, now: float) -> float:
        return max(_URGENT_PAUSE_S, (now - (self._failing_since or now)) / 10)
