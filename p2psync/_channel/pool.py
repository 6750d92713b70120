"""The lanes to one peer: opening them, lending them, and keeping the right number at work."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import trio

from p2psync._backoff import Backoff
from p2psync._channel.health import REFUSAL_BYTES, TICK_S, PeerHealth
from p2psync._channel.lane_count import START, Sample, usual_count
from p2psync._channel.learner import Learner
from p2psync._channel.traffic import Traffic
from p2psync._channel.worker import LaneWorker, Transfer
from p2psync._errors import Blame, NotAuthorizedError, SyncError, UnreachableError, shortage, ungrouped
from p2psync._net.connection import DETOURS
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import LANE_FAULTS, Lane
from p2psync._wire.keys import peer_name
from p2psync._wire.messages import Message

T = TypeVar("T")

# Home routers may forget a mapping that idles for a minute, and a lane through one would then be silently dead.
_IDLE_S = 45.0
# While a peer is silent a fresh lane is tried this often, because TCP's own retries back off to minutes.
_RESCUE_S = 1.0
# Room for lanes that are silent, on their way out or still dialling, beside those that are wanted.
_SPARE_LANES = 16
# A peer arranges no more than 64 punches or callbacks at a time.
_MOST_DIALS = 60
_QUEUE_SAMPLES = 9
# After a lane has failed there is no hurry while others work. With none, the pause is a tenth of the outage so far.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _URGENT_PAUSE_S = 1.0, 30.0, 0.2
# A dial takes two round trips. One that takes this many is given up, since a borrower may be waiting for it.
_AHEAD_ROUND_TRIPS = 12


def _is_passing(error: Exception) -> bool:
    """Whether it costs only a lane: one broke, the peer is down, or this machine is short of threads or sockets."""
    return isinstance(error, (*LANE_FAULTS, UnreachableError)) or (isinstance(error, SyncError) and error.transient)


class LanePool:
    """Its lanes, and what it has learnt of the link, last from one transfer to the next. Use it in the trio thread."""

    def __init__(self, dialer: Dialer) -> None:
        self.label = dialer.label
        self.path: str | None = None
        """That of the newest lane. None until one has opened."""
        self.traffic, self._side_traffic = Traffic(), Traffic()
        self._dialer = dialer
        self._newest: Lane | None = None
        self._opened = trio.Event()
        self._idle: list[tuple[Lane, float]] = []
        self._coming = 0
        self._waiting = trio.lowlevel.ParkingLot()
        self._workers: list[LaneWorker] = []
        self._starting = 0
        self._woken = trio.Event()
        self._backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        self._failing_since: float | None = None
        self._retry_at = 0.0
        self._trial: Lane | None = None

    @property
    def lanes(self) -> int:
        return len(self.traffic.open)

    @property
    def round_trip(self) -> float:
        return self._newest.round_trip if self._newest else 0.0

    def received_by_path(self) -> Counter[str]:
        """All the bytes that have ever come."""
        return self.traffic.received_by_path() + self._side_traffic.received_by_path()

    async def ask(self, exchange: Callable[[Lane], T], health: PeerHealth, where: Callable[[], str]) -> T:
        """Do a blocking exchange on one lane, and again on another if that breaks.

        A peer that has never answered gets one try. `where` is for errors, as in "while waiting for the manifest".
        """
        async with self._watched(health, where, lambda: self.path is not None):
            while True:
                while not (self._idle or self._take_turn()):
                    await trio.sleep_until(self._retry_at)
                try:
                    async with self.borrow() as lane:
                        # The peer speaks several times a second while it works, so a silent lane is a dead one.
                        lane.patience = max(health.stall_timeout / 3, 5.0)
                        if lane.was_kept and not lane.received:
                            lane.patience = _RESCUE_S + 4 * lane.round_trip
                        answer = await lane.run(functools.partial(exchange, lane))
                except Exception as fault:
                    self._note_fault(fault, health)
                    if self.path is None or not _is_passing(fault):
                        raise
                    if isinstance(fault, TimeoutError):
                        self._dialer.note_silence(lane)
                        self._close_idle()  # they have the same path
                else:
                    self._recover()
                    health.note_progress()
                    return answer

    async def run(self, transfer: Transfer, health: PeerHealth, where: Callable[[], str]) -> None:
        """Keep lanes at work until the transfer is finished. One transfer runs at a time.

        Raises a `SyncError` when the peer is given up, and whatever a worker raises that is no lane's fault.
        Cancellation closes the lanes that are owed something, and keeps the others.
        """

        def is_owed() -> bool:
            return any(worker.is_owed for worker in self._workers) if self._workers else transfer.useful_lanes() > 0

        async with self._watched(health, where, is_owed) as nursery:
            await self._staff(transfer, functools.partial(nursery.start_soon, self._work, transfer, health))

    def wake(self) -> None:
        """The running transfer is finished or wants more lanes, and that should not wait for the next tick."""
        self._woken.set()

    @contextlib.asynccontextmanager
    async def borrow(self, *, aside: bool = False) -> AsyncIterator[Lane]:
        """An idle lane or a new one. It is kept for the next block unless it broke or was aborted.

        A lane that is `aside` is always new and never kept, and what it brings is no sign that a transfer moves.
        """
        self._drop_stale()
        if not (aside or self._idle) and self._coming > len(self._waiting):
            await self._waiting.park()
        traffic = self._side_traffic if aside else self.traffic
        lane = self._idle.pop()[0] if self._idle and not aside else await self._dial(traffic)
        try:
            yield lane
        except Exception:
            lane.abort()
            raise
        finally:
            if aside or lane.aborted.is_set():
                traffic.remove(lane)
                lane.close()
            else:
                self._idle.append((lane, trio.current_time()))

    async def dial_ahead(self, *, few: bool = False) -> None:
        """Once a lane shows the peer to be far, open the others, so that they are there when a transfer begins.

        With `few`, only as many as suit a transfer that is known to be small or shared.
        """

        async def dial(patience: float) -> None:
            try:
                with trio.move_on_after(patience), contextlib.suppress(*LANE_FAULTS, SyncError):
                    self._idle.append((await self._dial(self.traffic), trio.current_time()))
            finally:
                self._coming -= 1
                self._waiting.unpark()

        await self._opened.wait()
        lane = self._newest
        if lane and lane.is_far and lane.path not in DETOURS and self._failing_since is None:
            async with trio.open_nursery() as nursery:
                for _ in range(usual_count(lane.round_trip, bbr=few or lane.bbr) - self.lanes - self._coming):
                    self._coming += 1
                    nursery.start_soon(dial, _AHEAD_ROUND_TRIPS * lane.round_trip)

    def tell(self, message: Message) -> None:
        """If a lane is idle. Its buffer is then empty, so this cannot block."""
        if self._idle:
            lane, _ = self._idle[-1]
            lane.patience, lane.pace = 0, None
            with contextlib.suppress(*LANE_FAULTS):
                lane.send(message)

    def close(self, *, warm: bool = False) -> None:
        """Hang up, or let the dialer keep the lanes `warm`. A later transfer dials again."""
        if not warm:
            self._close_idle()
        spare, self._idle = [lane for lane, _ in self._idle], []
        for lane in spare:
            self.traffic.remove(lane)
        self._dialer.close(spare)

    def _drop_stale(self) -> None:
        """Leave a lane that is worth borrowing on top, or none."""
        while self._idle and self._idle[0][1] < trio.current_time() - _IDLE_S:
            self._close(self._idle.pop(0)[0])
        while self._idle and not self._idle[-1][0].is_sound:
            self._close(self._idle.pop()[0])

    def _close_idle(self) -> None:
        while self._idle:
            self._close(self._idle.pop()[0])

    def _close(self, lane: Lane) -> None:
        self.traffic.remove(lane)
        lane.close()

    async def _dial(self, traffic: Traffic) -> Lane:
        traffic.add(lane := await self._dialer.dial())
        if self._newest is None or not self._dialer.has_better_than(lane):  # a detour may open after its shortcut
            self.label, self.path, self._newest = peer_name(lane.peer_key), lane.path, lane
        if self._failing_since is not None and traffic is self.traffic:
            self._trial = lane
        self._opened.set()
        return lane

    def _note_fault(self, fault: Exception, health: PeerHealth) -> None:
        health.note_fault(shortage(fault) or fault)
        now = trio.current_time()
        if self._failing_since is None:
            self._failing_since, self._retry_at = now, now + self._pause(now)
        elif not self._workers:  # it has become urgent
            self._retry_at = min(self._retry_at, now + self._urgent_pause(now))

    def _take_turn(self) -> bool:
        """Whether one more lane may be dialled now. After a fault they go singly, until one has been served."""
        self._review_trial()
        if self._failing_since is not None:
            if (now := trio.current_time()) < self._retry_at:
                return False
            self._retry_at = now + self._pause(now)
        return True

    def _review_trial(self) -> None:
        if self._trial is not None and self._trial.received > REFUSAL_BYTES and not self._trial.aborted.is_set():
            self._recover()

    def _pause(self, now: float) -> float:
        return self._backoff.next(at_most=_LONGEST_PAUSE_S if self._workers else self._urgent_pause(now))

    def _urgent_pause(self, now: float) -> float:
        return max(_URGENT_PAUSE_S, (now - (self._failing_since or now)) / 10)

    def _recover(self) -> None:
        self._failing_since = self._trial = None
        self._backoff.reset()

    @contextlib.asynccontextmanager
    async def _watched(
        self, health: PeerHealth, where: Callable[[], str], is_owed: Callable[[], bool]
    ) -> AsyncIterator[trio.Nursery]:
        """Raises out of the block once the peer's health says to give up. Its tasks are cancelled when it ends."""

        async def watch() -> None:
            while not (stall := health.check(trio.current_time(), self.traffic.received, owed=is_owed())):
                await trio.sleep(TICK_S)
            raise health.error(stall, f"Peer {self.label} ({self.path})", where())

        health.begin(trio.current_time(), self.traffic.received)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(watch)
                yield nursery
                nursery.cancel_scope.cancel()

    async def _staff(self, transfer: Transfer, start_worker: Callable[[], None]) -> None:
        learner, rescue_at = Learner(), 0.0
        silent: set[LaneWorker] = set()
        while not transfer.is_finished:
            now = trio.current_time()
            self._review_trial()  # or a fault much later would count as the same outage, and get a long pause
            target = max(1, transfer.most_lanes(learner.target(now, transfer, self._newest, self._sample(transfer))))
            known, silent = silent, {worker for worker in self._workers if worker.is_silent(now)}
            for worker in silent - known:
                self._dialer.note_silence(worker.lane)
            sound = [worker for worker in self._workers if worker not in silent and not worker.retiring]
            best = [worker for worker in sound if not self._dialer.has_better_than(worker.lane)]
            # Lanes on a worse path carry on until one on the better path is open.
            for worker in set(sound) - set(best[:target] or sound):
                worker.retire()

            transfer.expect(wanted := min(target, transfer.useful_lanes()))
            while len(self._idle) > max(START, target):
                self._close(self._idle.pop(0)[0])
            starts = wanted - len(best) - self._starting
            if sound or starts > 0:
                rescue_at = now + _RESCUE_S + 5 * self.round_trip
            elif wanted and now >= rescue_at:
                rescue_at, starts = now + _RESCUE_S, 1
            for _ in range(
                min(starts, target + _SPARE_LANES - len(self._workers) - self._starting, _MOST_DIALS - self._starting)
            ):
                if len(self._idle) <= self._starting and not self._take_turn():
                    break
                self._starting += 1
                start_worker()
            with trio.move_on_after(TICK_S):
                await self._woken.wait()
                self._woken = trio.Event()

    def _sample(self, transfer: Transfer) -> Sample:
        busy = [worker.lane for worker in self._workers if worker.is_owed]
        if (queue := transfer.queue) is None:
            queue = statistics.median([lane.queue for lane in busy[:_QUEUE_SAMPLES]] or [0.0])
        return Sample(self.traffic.received + self.traffic.sent, len(self._workers), len(busy), queue)

    async def _work(self, transfer: Transfer, health: PeerHealth) -> None:
        """The life of one lane. If it breaks, `_staff` starts another."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                try:
                    lane = await stack.enter_async_context(self.borrow())
                finally:
                    self._starting -= 1
                lane.patience = health.stall_timeout + 1  # by then the peer is given up, or has other lanes
                self._workers.append(worker := transfer.worker(lane))
                stack.callback(self._workers.remove, worker)
                await worker.work()
                if worker.retiring and not transfer.is_finished:  # it was one too many, or on a worse path
                    lane.abort()
            if transfer.is_finished:
                self.wake()
        except Exception as fault:
            is_refused = isinstance(fault, NotAuthorizedError)
            if not (is_refused or _is_passing(fault)):
                raise
            is_down = isinstance(fault, SyncError) and fault.blame is Blame.PEER
            if not self.lanes and (is_refused or (is_down and health.is_dispensable())):
                raise
            self._note_fault(fault, health)
