"""Which piece of which message a lane sends next. No I/O, no clock and no locks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._codec import Element
from p2psync._errors import ProtocolError

MAX_PIECE = 1 << 20
# What a connection that has been idle may send without waiting for a round trip: ten segments, less our headers.
_FIRST_FLIGHT = 13 << 10
# Nearer than this, a round trip costs less than handling several pieces does.
NEAR_S, _NEAR_PIECE = 0.002, 256 << 10
# A piece takes a slow lane this long, so that no lane holds up the end of a message.
_SLOW_PIECE_S, _USUAL_PIECE = 0.08, 64 << 10
# On a fast lane it takes this long, so that the cost of each piece does not count.
_FAST_PIECE_S = 0.03
# Towards the end pieces shrink, so that each lane has this many left and all finish together.
_LAST_PIECES = 4
# No element is cut in two, which would spoil it for the codec.
_ALIGNMENT = 64
# A piece that is this much later than usual is stuck, and is sent again even while others wait.
_STUCK_S, _STUCK_FACTOR = 1.0, 4
# A lane with nothing else to do sends it again much sooner.
_LATE_S, _LATE_FACTOR = 0.05, 1.5
# How much of the measured past counts after each piece.
_RATE_MEMORY, _LATENCY_MEMORY = 0.7, 0.9


@dataclass(eq=False)
class Outgoing:
    head: bytes
    payload: memoryview
    element: Element | None = None
    """Lets the codec be used."""
    tag: object = None
    on_delivered: Callable[[], object] | None = None
    number: int = -1
    """Given when its first piece is cut."""
    cut: int = 0
    pieces: int = 0
    """Those that the peer has yet to confirm."""


@dataclass(eq=False)
class Part:
    """The bytes of a message that travel as one piece, on every lane that is given them."""

    message: Outgoing
    span: range
    copies: int = 0
    sent_at: float = 0.0
    loads: list[Load] = field(default_factory=list)
    is_settled: bool = False


class _Sent(NamedTuple):
    part: Part
    at: float
    carried_before: int


@dataclass(eq=False)
class Load:
    """What one lane has under way. The peer confirms pieces in the order that they were sent."""

    sent: deque[_Sent] = field(default_factory=deque)
    confirmed: int = 0
    carried: int = 0
    rate: float = 0.0


class Outbox:
    def __init__(self) -> None:
        self.backlog = 0
        """The bytes that no lane has taken yet."""
        self.round_trip = float("inf")
        """The shortest that has been seen."""
        self.latency = 0.0
        """How long a piece usually takes to be confirmed."""
        self._urgent: deque[Outgoing] = deque()
        self._bulk: deque[Outgoing] = deque()
        self._begun: dict[int, Outgoing] = {}
        self._count = 0
        self._lost: deque[Part] = deque()
        self._flying: dict[Part, None] = {}  # the one that was sent longest ago comes first

    @property
    def is_empty(self) -> bool:
        """Whether the peer has confirmed everything."""
        return not (self._urgent or self._bulk or self._begun)

    @property
    def floor(self) -> int:
        """No message with a lower number will be sent again."""
        return next(iter(self._begun), self._count)

    @property
    def has_unsent(self) -> bool:
        return bool(self._lost or self._urgent or self._bulk)

    @property
    def stuck_after(self) -> float:
        return _STUCK_S + _STUCK_FACTOR * self.latency

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip, seconds)
        self.latency = self.latency or seconds

    def add(self, message: Outgoing, *, urgent: bool) -> None:
        (self._urgent if urgent else self._bulk).append(message)
        self.backlog += len(message.payload)

    def cancel(self, tag: object) -> None:
        """Drop the messages with this tag. The peer may or may not get those that are under way."""
        for queue in (self._urgent, self._bulk):
            for message in [message for message in queue if message.tag == tag]:
                queue.remove(message)
                self.backlog -= len(message.payload) - message.cut
        self._begun = {number: message for number, message in self._begun.items() if message.tag != tag}
        for part in (*self._flying, *self._lost):
            if part.message.tag == tag:
                part.is_settled = True
                self._flying.pop(part, None)

    def take(self, load: Load, lanes: int, now: float) -> Part | None:
        """What this lane should send now, if anything."""
        while self._lost and self._lost[0].is_settled:
            self._lost.popleft()
        part = self._lost.popleft() if self._lost else self.overdue(load, now) or self._cut(load, lanes)
        if part is not None:
            part.copies, part.sent_at = part.copies + 1, now
            part.loads.append(load)
            self._flying.pop(part, None)
            self._flying[part] = None
            load.sent.append(_Sent(part, now, load.carried))
        return part

    def overdue(self, load: Load, now: float) -> Part | None:
        """A piece that other lanes are late with. Each further copy waits twice as long."""
        is_idle = not (load.sent or self.has_unsent)
        patience = _LATE_S + _LATE_FACTOR * self.latency if is_idle else self.stuck_after
        for part in self._flying:
            if now - part.sent_at < patience:
                break
            if load not in part.loads and now - part.sent_at >= patience * min(2 ** (len(part.loads) - 1), 8):
                return part
        return None

    def _cut(self, load: Load, lanes: int) -> Part | None:
        if not (queue := self._urgent or self._bulk):
            return None
        message = queue[0]
        if message.number < 0:
            message.number, self._count = self._count, self._count + 1
            self._begun[message.number] = message
        suits = max(min(load.rate * _SLOW_PIECE_S, _USUAL_PIECE), load.rate * _FAST_PIECE_S)
        least = _NEAR_PIECE if self.round_trip < NEAR_S else _FIRST_FLIGHT
        size = (
            int(min(max(min(suits, self.backlog / lanes / _LAST_PIECES), least), MAX_PIECE)) // _ALIGNMENT * _ALIGNMENT
        )
        span = range(message.cut, min(message.cut + size, len(message.payload)))
        message.cut, message.pieces = span.stop, message.pieces + 1
        self.backlog -= len(span)
        if message.cut == len(message.payload):
            queue.popleft()
        return Part(message, span)

    def confirm(self, load: Load, count: int, now: float) -> list[Outgoing]:
        """The peer has dealt with this many of the lane's pieces. Returns the messages that this completes."""
        if not 0 <= count - load.confirmed <= len(load.sent):
            raise ProtocolError("the peer confirmed pieces that were never sent.")
        delivered = []
        while load.confirmed < count:
            part, at, carried_before = load.sent.popleft()
            load.confirmed, load.carried, took = load.confirmed + 1, load.carried + len(part.span), max(now - at, 1e-6)
            if len(part.span) >= _FIRST_FLIGHT:
                load.rate = max((load.carried - carried_before) / took, load.rate * _RATE_MEMORY)
            self.round_trip = min(self.round_trip, took)
            if part.is_settled:
                continue
            self.latency += (took - self.latency) * (1 - _LATENCY_MEMORY)
            part.is_settled, message = True, part.message
            self._flying.pop(part, None)
            message.pieces -= 1
            if not message.pieces and message.cut == len(message.payload):
                delivered.append(self._begun.pop(message.number))
        return delivered

    def drop(self, load: Load) -> None:
        """The lane has closed, so what only it had under way must go again."""
        for part, _, _ in load.sent:
            part.loads.remove(load)
            if not (part.is_settled or part.loads):
                del self._flying[part]
                self._lost.append(part)
        load.sent.clear()
