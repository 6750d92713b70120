"""Sharing a channel's messages out among its lanes, and knowing which of those are alive."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence

import trio

from p2psync._channel.coder import LARGEST_ENCODED
from p2psync._channel.dispatch import Dispatcher
from p2psync._channel.health import SILENT_S, TICK_S
from p2psync._channel.inbox import Accept, Inbox
from p2psync._channel.lane_count import FAR_S, MAX_WITHOUT_BBR, NEAR_S
from p2psync._channel.outbox import FIRST_FLIGHT, Loan, Outgoing
from p2psync._channel.steering import Steering
from p2psync._channel.traffic import Traffic
from p2psync._channel.worker import Worker
from p2psync._codec import Element
from p2psync._errors import NoStateError
from p2psync._net.connection import DETOURS, DIRECT
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._tasks import Nap
from p2psync._threads import Stop
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Failure, Message

# While the channel is in use, a peer that has said nothing for this long is asked whether it is there.
HEARTBEAT_S = 0.25

Pace = Callable[[int, Stop], int]


class Channel:
    """`run` must be running. Its lanes come from a `LanePool`, and from `serve`.

    `send`, `cancel`, `wake` and `wait_for_room` are for any thread. `accept`, and the callbacks of messages, are called
    on the lanes' threads with no lock of the channel's held, and must not wait for the peer.
    """

    def __init__(
        self,
        accept: Accept,
        settings: Settings,
        pace: Pace | None,
        *,
        opening: Sequence[Message] = (),
        outlives_peer: bool = False,
    ) -> None:
        """A lane that this end dials begins with `opening`.

        Unless the channel `outlives_peer`, it turns away lanes from a channel that the peer has made in place of the
        first.
        """
        self._dispatcher = dispatcher = Dispatcher(settings.compression, self.stop_dozing)
        dispatcher.is_open = outlives_peer  # or else only the right peer may confirm anything
        self.lock, self.outbox, self.coder = dispatcher.lock, dispatcher.outbox, dispatcher.coder
        self.steering, self.traffic = Steering(dispatcher), Traffic()
        self.workers: list[Worker] = []
        self.path: str | None = None
        """That of the newest lane that the peer has answered on. A detour counts only while no better lane works."""
        self.seen_at = ""
        """The IP address that the peer's last direct lane came from."""
        self.in_use = True
        """While it is, a quiet peer is asked whether it is there, and lost lanes are replaced."""
        self.heartbeat = HEARTBEAT_S
        self.clock = self.quiet = 0.0
        """Seconds that leave out our own suspension: with anything to do, and in use with nothing heard."""
        self.peer_has_bbr: bool | None = None
        self.restarts = 0
        """How often the peer has made a new channel, which knows nothing of what it was sent before."""
        # What the pool goes by:
        self.crowd = 1
        """How many channels share the link."""
        self.most = MAX_WITHOUT_BBR
        """The most lanes that each end dials."""
        self.gives_way = False
        """If both ends dial, the one that gives way does so only once the other has its most."""
        self.demand: int | None = None
        """If only the peer sends bulk, about how many bytes it is yet to send."""
        self.is_eager = False
        """Whether bulk is likely to be asked for, so that lanes to a far peer are worth opening ahead."""
        self.receive_pace: Pace | None = None
        self._accept, self._pace, self._opening, self._outlives_peer = accept, pace, opening, outlives_peer
        self._origin, self._peer = secrets.token_bytes(8), b""
        self._inbox = Inbox(accept)
        self._is_dozing = False
        self._nap = Nap()
        self._end_nap: Callable[[], None] = lambda: None  # until `run` has begun
        self._ticked = trio.lowlevel.ParkingLot()

    def send(
        self,
        head: bytes,
        payload: bytes | memoryview | Loan = b"",
        *,
        element: Element | None = None,
        urgent: bool = False,
        tag: object = None,
        on_delivered: Callable[[], object] | None = None,
    ) -> None:
        """Never waits. The payload must not change until the peer has dealt with it, which `on_delivered` tells."""
        loan = payload if isinstance(payload, Loan) else Loan.of(payload)
        with self.lock:
            self.outbox.add(Outgoing(head, loan, element, tag, on_delivered), urgent=urgent or not loan.span)
            self._dispatcher.wake(1 + (len(loan.span) > self.outbox.least))
        if len(loan.span) > FIRST_FLIGHT:  # TCP sees to a shorter one until the next tick
            self.stop_dozing()

    def cancel(self, tag: object) -> None:
        with self.lock:
            self.outbox.cancel(tag)
            self._dispatcher.wake()

    def wait_for_room(self, stop: Stop) -> None:
        """Block until the lanes have little work waiting."""
        with self.lock:
            while not self._dispatcher.wait_for_backlog(LARGEST_ENCODED + TICK_S * self.steering.rate, TICK_S):
                stop.check()

    async def flush(self) -> None:
        """Wait until the peer has dealt with all that has been sent."""
        while not self.outbox.is_empty:
            await trio.sleep(min(max(self.outbox.latency / 4, NEAR_S), TICK_S))

    def wake(self) -> None:
        """Have the next tick come now."""
        self._is_dozing = False
        self._end_nap()

    def stop_dozing(self) -> None:
        if self._is_dozing:
            self.wake()

    async def tick(self) -> None:
        """Wait for the next."""
        await self._ticked.park()

    @property
    def has_peer(self) -> bool:
        """Whether the peer has ever answered."""
        return bool(self._peer)

    @property
    def lanes(self) -> int:
        return len(self.workers)

    @property
    def is_busy(self) -> bool:
        """Whether bulk is moving, in either direction."""
        return self.steering.is_busy

    @property
    def silent_after(self) -> float:
        return SILENT_S + 4 * self.outbox.latency

    async def serve(self, lane: Lane, attach: Attach) -> None:
        """Use a lane that the peer has dialled, and has begun with this message, until it breaks."""
        try:
            inbox = self.attach(attach)
        except NoStateError as error:
            return await turn_away(lane, messages.NO_STATE, str(error))
        self._note_path(lane)
        if lane.path == DIRECT:
            self.seen_at = lane.peer_host
        await self.work(Worker(self._dispatcher, self.traffic, lane, [self._greeting(lane)], inbox))

    def worker(self, lane: Lane) -> Worker:
        """For a lane that this end has dialled. Pass it to `work`."""

        def greeted(attach: Attach) -> Inbox:
            inbox = self.attach(attach)
            self._note_path(lane)
            return inbox

        lane.pace, lane.receive_pace = self._pace, self.receive_pace
        return Worker(self._dispatcher, self.traffic, lane, [*self._opening, self._greeting(lane)], greeted)

    def _greeting(self, lane: Lane) -> Attach:
        return Attach(self._origin, self._peer, lane.bbr, self.coder.mode, self.receive_pace is not None)

    # Time

    async def run(self) -> None:
        """Until cancelled, which closes the lanes."""
        self._end_nap, before = self._nap.ender(), time.monotonic()
        try:
            while True:
                self._is_dozing = True  # first, so that what is sent from here on wakes it
                self._is_dozing = dozes = self.outbox.is_empty and not (self.in_use or self.is_busy)
                await self._nap.take(SILENT_S if dozes else self._tick_length())
                now = time.monotonic()
                slept, before = now - before, now
                passed = 0.0 if dozes else min(slept, 5 * TICK_S)  # our own suspension is not the peer's silence
                self.clock += passed
                with self.lock:
                    dead = self._check_lanes(passed)
                    self.steering.tick(
                        now, max(min(slept, SILENT_S), NEAR_S), self.workers, self.traffic.sent, self.path
                    )
                    self._dispatcher.wake()
                for worker in dead:
                    worker.interrupt()
                self._ticked.unpark_all()
        finally:
            self.steering.close()
            for worker in self.workers:
                worker.interrupt()

    def _tick_length(self) -> float:
        """Short while a lost packet may hold up a piece, and long while there is only a peer to wait for."""
        if self.outbox.flying and not self.outbox.is_near:
            return TICK_S / 4
        return TICK_S if self.outbox.backlog or self.is_busy or self.heartbeat <= HEARTBEAT_S else HEARTBEAT_S

    def _check_lanes(self, passed: float) -> list[Worker]:
        """Returns those to close. In a blackout every lane is silent, and may come back. One beside others will not."""
        is_heard = sum(worker.tick(passed) * worker.is_attached for worker in self.workers) > 0
        self.quiet = self.quiet + passed if self.in_use and not is_heard else 0.0
        patience = self.silent_after
        asks_all = self.in_use and (self.is_busy or self.quiet > self.heartbeat + patience / 2)
        for worker in self.workers:
            if worker.is_silent != (is_silent := worker.owed > patience):
                worker.is_silent = is_silent
                self._dispatcher.rank(worker)
                if is_silent:
                    self.outbox.doubt(worker.load)
            if asks_all and worker.quiet > patience / 2:
                worker.ask()
        if self.quiet >= self.heartbeat and isinstance(last := next(reversed(self._dispatcher.free), None), Worker):
            last.ask()
        return [worker for worker in self.workers if is_heard and worker.owed > 3 * patience]

    # Lanes

    def attach(self, attach: Attach) -> Inbox:
        """Raises `NoStateError` for a lane that belongs to another channel."""
        with self.lock:
            if attach.origin != self._peer or attach.peer not in (b"", self._origin):
                # A lane that the peer's last channel dialled as it closed can come late, and says nothing more.
                is_taken = self._dispatcher.has_heard or any(worker.is_attached for worker in self.workers)
                if not self._outlives_peer and (is_taken or attach.peer not in (b"", self._origin)):
                    raise NoStateError("the peer has started afresh since this connection was first made.")
                if attach.origin != self._peer:
                    self.quiet, self.restarts = 0.0, self.restarts + bool(self._peer)
                    self._peer, self._inbox = attach.origin, Inbox(self._accept)
                    self.traffic.note_restart()
                    for worker in self.workers:
                        if worker.is_attached:
                            worker.lane.abort()
            self._dispatcher.is_open = True
            self.coder.peers_mode, self.peer_has_bbr = attach.compression, attach.bbr
            self.outbox.is_paced = attach.is_paced
            self._dispatcher.wake()
            inbox = self._inbox
        self.wake()
        return inbox

    def _note_path(self, lane: Lane) -> None:
        with self.lock:
            sound = (worker for worker in self.workers if worker.is_attached and not worker.is_silent)
            if lane.path not in DETOURS or all(worker.lane.path in DETOURS for worker in sound):
                self.path = lane.path

    async def work(self, worker: Worker) -> None:
        """Until its lane is retired by either end. Raises what breaks it."""
        self._enter(worker)
        try:
            await worker.work()
        finally:
            self._leave(worker)

    def _enter(self, worker: Worker) -> None:
        lane = worker.lane
        with self.lock:
            self.workers.append(worker)
            self._dispatcher.lanes += 1
            self._dispatcher.rank(worker)
            self.outbox.note_round_trip(lane.round_trip)
            # The kernel sees only as far as a proxy or a tunnel, and a handshake also counts a busy peer's delay.
            is_near = self.outbox.round_trip < (FAR_S if lane.distance < NEAR_S else NEAR_S)
            self.coder.is_near = self.outbox.is_near = is_near and lane.pace is None
        self.traffic.add(lane)

    def _leave(self, worker: Worker) -> None:
        self.traffic.remove(worker.lane)
        with self.lock:
            self.workers.remove(worker)
            self._dispatcher.lanes -= 1
            self._dispatcher.free.pop(worker, None)
            self.outbox.drop(worker.load)
            self._dispatcher.wake()
        self.wake()


async def turn_away(lane: Lane, code: str, reason: str) -> None:
    """Say why, and wait for the peer to hang up: closing on what it has sent since would reset the connection."""

    def refuse() -> None:
        lane.send(Failure(code, reason))
        lane.aborted.wait(TICK_S + 2 * lane.round_trip)

    await lane.run(refuse)
