"""Sharing a channel's messages out among its lanes, and keeping those lanes open."""

from __future__ import annotations

import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence

import trio

from p2psync._channel.coder import Coder
from p2psync._channel.health import TICK_S
from p2psync._channel.inbox import Accept, Inbox, Slot
from p2psync._channel.lane_count import MAX_WITHOUT_BBR
from p2psync._channel.outbox import MAX_PIECE, NEAR_S, Outbox, Outgoing, Part
from p2psync._channel.piece_worker import PieceWorker
from p2psync._channel.traffic import Traffic
from p2psync._channel.worker import Transfer
from p2psync._codec import Element
from p2psync._errors import NoStateError
from p2psync._net.connection import DETOURS, DIRECT
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._threads import Stop
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Failure, Message

# While the channel is in use, something is sent this often, so that each end can tell silence from idleness.
_HEARTBEAT_S = 0.25
# Late pieces are looked for this often.
_BUSY_TICK_S = 0.05
# The first flights of this many lanes hold 64 kB and a few short messages, which then take half a round trip.
_LEAST_FAR_LANES, _SMALL_CROWD = 8, 8
# The rate of sending is that of about the last so many seconds.
_RATE_S = 1.0
# A backlog of less than this is gone before another lane could open.
_FEW_BYTES = 128 << 10
# With both directions busy, acknowledgements wait in a queue too. A far lane without BBR then carries less, and the
# link looks full to the lane count before it is.
_TWO_WAY_LANES = 1.6
_ORIGIN_BYTES = 8

# The origins of this process's channels that have bulk waiting, and so share the link and the processors.
_sending: set[bytes] = set()


class Channel(Transfer):
    """`run` must be running. Its lanes come from a `LanePool`, to which it is a transfer, and from `serve`.

    `send`, `cancel` and `wait_for_room` are for any thread. `accept`, and the callbacks of messages, are called on the
    lanes' threads with no lock held, and must not wait for the peer.
    """

    def __init__(
        self,
        accept: Accept,
        settings: Settings,
        pace: Callable[[int, Stop], int] | None,
        *,
        opening: Sequence[Message] = (),
        outlives_peer: bool = False,
    ) -> None:
        """A lane that this end dials begins with `opening`.

        Unless the channel `outlives_peer`, it turns away lanes from a channel that the peer has made in place of the
        first.
        """
        self.lock = threading.Lock()
        self.outbox = Outbox()
        self.coder = Coder(settings.compression)
        self.traffic = Traffic()
        self.path: str | None = None
        """That of the newest lane that the peer has answered on. A detour counts only while no better lane works."""
        self.seen_at = ""
        """The IP address that the peer's last direct lane came from."""
        self.in_use = True
        """While it is, there are heartbeats, and lost lanes are replaced."""
        self.quiet = 0.0
        """For how long it has been in use, and heard nothing."""
        self.crowd = 1
        """How many channels share the link."""
        self.most = MAX_WITHOUT_BBR
        """The most lanes that each end dials."""
        self.gives_way = False
        """If both ends dial, the one that gives way does so only once the other has its most."""
        self._accept = accept
        self._pace = pace
        self._opening = opening
        self._outlives_peer = outlives_peer
        self._origin, self._peer = secrets.token_bytes(_ORIGIN_BYTES), b""
        self._inbox = Inbox(self._accept_unless_heartbeat)
        self._workers: list[PieceWorker] = []
        self._idle: set[PieceWorker] = set()
        self._room = threading.Condition(self.lock)
        self._room_below = -1.0
        self._rate = self._sent_at = 0.0
        self._was_drained, self._has_heard = True, False

    def send(
        self,
        head: bytes,
        payload: bytes | memoryview = b"",
        *,
        element: Element | None = None,
        urgent: bool = False,
        tag: object = None,
        on_delivered: Callable[[], object] | None = None,
    ) -> None:
        """Never waits. The payload must not change until the peer has dealt with it, which `on_delivered` tells."""
        message = Outgoing(head, memoryview(payload), element, tag, on_delivered)
        with self.lock:
            self.outbox.add(message, urgent=urgent or not len(payload))
            self._sent_at = time.monotonic()
            self._wake(self._best_idle())

    def cancel(self, tag: object) -> None:
        with self.lock:
            self.outbox.cancel(tag)

    def wait_for_room(self, seconds: float, stop: Stop) -> None:
        """Block until the lanes have less than about so many seconds of work waiting."""
        with self.lock:
            while self.outbox.backlog > (room := MAX_PIECE + seconds * self._rate):
                stop.check()
                self._room_below = room
                self._room.wait(TICK_S)

    async def flush(self) -> None:
        """Wait until the peer has dealt with all that has been sent."""
        while not self.outbox.is_empty:
            await trio.sleep(min(max(self.outbox.latency / 4, 0.002), TICK_S))

    @property
    def has_peer(self) -> bool:
        """Whether the peer has ever answered."""
        return bool(self._peer)

    @property
    def lanes(self) -> int:
        return len(self._workers)

    async def serve(self, lane: Lane, attach: Attach) -> None:
        """Use a lane that the peer has dialled, and has begun with this message, until it breaks."""
        try:
            inbox = self.attach(attach)
        except NoStateError as error:
            return await turn_away(lane, messages.NO_STATE, str(error))
        self.note_path(lane)
        if lane.path == DIRECT:
            self.seen_at = lane.peer_host
        await PieceWorker(self, lane, [self._greeting(lane)], inbox).work()

    async def run(self) -> None:
        """Until cancelled, which closes the lanes."""
        sent, beat_at, before = 0, 0.0, time.monotonic()
        try:
            while True:
                await trio.sleep(TICK_S if self.outbox.is_empty else _BUSY_TICK_S)
                now = time.monotonic()
                self._rate += (self.traffic.sent - sent - self._rate * (now - before)) / max(_RATE_S, now - before)
                saturated, crowd = not self._was_drained, len(_sending | {self._origin})
                self.coder.observe(self.traffic.sent - sent, now - before, crowd=crowd, saturated=saturated)
                (_sending.add if self.outbox.backlog > _FEW_BYTES else _sending.discard)(self._origin)
                self._was_drained, sent = not self.outbox.backlog, self.traffic.sent
                if beat := now >= beat_at:
                    beat_at = now + _HEARTBEAT_S
                self._tick(now, min(now - before, 5 * TICK_S), beat=beat)  # our own suspension is not its silence
                before = now
        finally:
            _sending.discard(self._origin)
            for worker in self._workers:
                worker.interrupt()

    def _tick(self, now: float, passed: float, *, beat: bool) -> None:
        with self.lock:
            heard = [worker for worker in self._workers if worker.tick(passed, beat=beat)]
            self.quiet = self.quiet + passed if self.in_use and not any(w.is_attached for w in heard) else 0.0
            self.coder.is_near = self.outbox.round_trip < NEAR_S
            if (idle := self._best_idle()) and self.outbox.overdue(idle.load, now):
                self._wake(idle)
            # In a blackout every lane is silent, and may come back. One that is silent beside others will not.
            dead = [worker for worker in self._workers if heard and worker.quiet > 2 * self.outbox.stuck_after]
        for worker in dead:
            worker.interrupt()
        if self.in_use and self.outbox.is_empty and now - self._sent_at >= _HEARTBEAT_S:
            self.send(b"")

    def _accept_unless_heartbeat(self, head: bytes, size: int) -> Slot | None:
        return self._accept(head, size) if head else None

    def _greeting(self, lane: Lane) -> Attach:
        return Attach(self._origin, self._peer, lane.bbr or lane.path in DETOURS, self.coder.mode != "off")

    # As a pool's transfer

    @property
    def is_finished(self) -> bool:
        return False

    @property
    def is_alone(self) -> bool:
        return self.crowd == 1

    @property
    def is_busy(self) -> bool:
        """Whether bulk is moving, in either direction."""
        return self.outbox.backlog > _FEW_BYTES or any(worker.is_fed for worker in self._workers)

    def most_lanes(self, target: int) -> int:
        if self._has_given_way:
            return 1
        if self.bbr is False and self._least > 1:
            target = int(target * _TWO_WAY_LANES)
        return min(max(min(target, 2 * target // self.crowd), self._least), self.most)

    def useful_lanes(self) -> int:
        if self._has_given_way or not (self.in_use or self._workers):
            return 0
        if not self._peer:
            return 1
        sound = sum(not worker.is_silent(0) and worker.lane.path not in DETOURS for worker in self._workers)
        return self.most if self.is_busy else self._least if sound < self._least else 0

    @property
    def _least(self) -> int:
        return _LEAST_FAR_LANES if NEAR_S <= self.outbox.round_trip < math.inf and self.crowd <= _SMALL_CROWD else 1

    @property
    def _has_given_way(self) -> bool:
        return self.gives_way and 0 < sum(w.is_accepted and not w.is_silent(0) for w in self._workers) < self.most

    def worker(self, lane: Lane) -> PieceWorker:
        lane.pace = self._pace
        return PieceWorker(self, lane, [*self._opening, self._greeting(lane)], None)

    # For the lanes' workers

    def attach(self, attach: Attach) -> Inbox:
        """Raises `NoStateError` for a lane that belongs to another channel."""
        with self.lock:
            if attach.origin != self._peer or attach.peer not in (b"", self._origin):
                # A lane that the peer's last channel dialled as it closed can come late, and says nothing more.
                is_taken = self._has_heard or any(worker.is_attached for worker in self._workers)
                if not self._outlives_peer and (is_taken or attach.peer not in (b"", self._origin)):
                    raise NoStateError("the peer has started afresh since this connection was first made.")
                if attach.origin != self._peer:
                    self.quiet = 0.0
                    self._peer, self._inbox = attach.origin, Inbox(self._accept_unless_heartbeat)
                    for worker in self._workers:
                        if worker.is_attached:
                            worker.lane.abort()
            self.coder.is_wanted = attach.decodes
            if not attach.bbr:
                self.bbr = False
            self._wake(self._best_idle() if self.outbox.has_unsent else None)
            return self._inbox

    def note_path(self, lane: Lane) -> None:
        with self.lock:
            sound = (worker for worker in self._workers if worker.is_attached and not worker.is_silent(0))
            if lane.path not in DETOURS or all(worker.lane.path in DETOURS for worker in sound):
                self.path = lane.path

    def enter(self, worker: PieceWorker) -> None:
        with self.lock:
            self._workers.append(worker)
            if not worker.lane.bbr and worker.lane.path not in DETOURS:
                self.bbr = False
            self.outbox.note_round_trip(worker.lane.round_trip)
            self.coder.is_near = self.outbox.round_trip < NEAR_S
        self.traffic.add(worker.lane)

    def leave(self, worker: PieceWorker) -> None:
        self.traffic.remove(worker.lane)
        with self.lock:
            self._workers.remove(worker)
            self.outbox.drop(worker.load)
            self._wake(self._best_idle() if self.outbox.has_unsent else None)

    def take(self, worker: PieceWorker) -> Part | None:
        """Hold the lock. Lanes with nothing under way go first, so that a short message is spread over several."""
        part, other = None, self._best_idle() if self.outbox.has_unsent else None
        defers = worker.is_loaded and self.outbox.has_unsent
        defers = defers and any(each.takes_pieces and not each.is_loaded for each in self._workers)
        if self._peer and worker.takes_pieces and not defers:
            part = self.outbox.take(worker.load, len(self._workers), now := time.monotonic())
            if part and part.copies > 1 and (other := self._best_idle()) and self.outbox.overdue(other.load, now):
                self._wake(other)
        if self.outbox.has_unsent and self._peer and not (defers and other and other.is_loaded):
            self._wake(other)
        if not self.outbox.backlog:
            self._was_drained = True
        if self.outbox.backlog <= self._room_below:
            self._room_below = -1
            self._room.notify_all()
        return part

    def idle(self, worker: PieceWorker, seconds: float) -> bool:
        """Hold the lock. Returns whether the worker was woken within that time."""
        self._idle.add(worker)
        try:
            return worker.woken.wait(seconds)
        finally:
            self._idle.discard(worker)

    def confirm(self, worker: PieceWorker, count: int) -> None:
        with self.lock:
            self._has_heard, worker.heard_at = True, time.monotonic()
            delivered = self.outbox.confirm(worker.load, count, worker.heard_at)
            if not worker.takes_pieces:
                worker.woken.notify()
        for message in delivered:
            if message.on_delivered is not None:
                message.on_delivered()

    def _best_idle(self) -> PieceWorker | None:
        """The lane that was heard last is the least likely to have died unnoticed."""
        willing = (worker for worker in self._idle if worker.takes_pieces)
        return max(willing, key=lambda worker: (not worker.is_loaded, worker.heard_at), default=None)

    def _wake(self, worker: PieceWorker | None) -> None:
        if worker is not None:
            self._idle.discard(worker)
            worker.woken.notify()


async def turn_away(lane: Lane, code: str, reason: str) -> None:
    """Say why, and wait for the peer to hang up: closing on what it has sent since would reset the connection."""

    def refuse() -> None:
        lane.send(Failure(code, reason))
        lane.aborted.wait(TICK_S + 2 * lane.round_trip)

    await lane.run(refuse)
