"""Which piece of which message a lane sends next. No I/O, no clock and no locks."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._codec import Element
from p2psync._errors import ProtocolError
from p2psync._net.lane import Lend

MAX_PIECE = 16 << 20
# A connection that has been idle may send ten segments without waiting for a round trip. This fits eight, since a
# heartbeat or a confirmation that is on its way counts as a whole one.
FIRST_FLIGHT = 11 << 10
# To a near peer, a round trip costs less than handling smaller pieces does.
_NEAR_PIECE = 256 << 10
# A piece takes a fast lane this long, and a slow one a round trip, so that none holds up the end of a message.
_PIECE_S = 0.04
# Towards the end pieces shrink, so that each lane has this many left and all finish together.
_LAST_PIECES = 3
# No element is cut in two, which would spoil it for the codec.
_ALIGNMENT = 64
# A lane with nothing else to do sends a piece again that has taken this many times as long as it should.
_LATE_FACTOR = 1.5
# A near peer loses few packets. A piece that is late by less than this is waiting for a processor, as its copy would.
_NEAR_PATIENCE_S = 0.2
# How much of the measured past counts after each piece.
_MEMORY = 0.8
# This much on its way fills 10 Gbit/s over 100 ms.
MAX_FLYING = 128 << 20


class Loan(NamedTuple):
    """A payload that is borrowed piece by piece, and whose owner may take it back at any time."""

    lend: Lend
    span: range
    on_gone: Callable[[], object] = lambda: None
    """Called once `lend` has raised `Gone`. It must cancel the message."""

    @classmethod
    def of(cls, data: bytes | memoryview) -> Loan:
        view = memoryview(data)
        return cls(lambda span: view[span.start : span.stop], range(len(view)))


@dataclass(eq=False, slots=True)
class Outgoing:
    head: bytes
    payload: Loan
    element: Element | None = None
    """Lets the codec be used."""
    tag: object = None
    on_delivered: Callable[[], object] | None = None
    number: int = -1
    """Given when its first piece is cut."""
    cut: int = 0
    pieces: int = 0
    """Those that the peer has yet to confirm."""


@dataclass(eq=False, slots=True)
class Part:
    """The bytes of a message that travel as one piece, on every lane that is given them."""

    message: Outgoing
    span: range
    into: int = 0
    """How far into a larger piece it begins, if that was lost and is sent again in parts."""
    sent_at: float = 0.0
    loads: list[InFlight] = field(default_factory=list)
    is_settled: bool = False

    @property
    def is_fragment(self) -> bool:
        return len(self.span) < len(self.message.payload.span)


@dataclass(eq=False, slots=True)
class InFlight:
    """What one lane has under way. The peer confirms pieces in the order that they were sent."""

    sent: deque[tuple[Part, float, int]] = field(default_factory=deque)
    """Each with the time, and with what the lane had carried by then."""
    confirmed: int = 0
    carried: int = 0
    rate: float = 0.0


class Outbox:
    def __init__(self) -> None:
        self.backlog = self.flying = self.carried = 0
        """The bytes that no lane has taken yet, those that are on their way, and all that have been confirmed."""
        self.round_trip = math.inf
        """The shortest that has been seen."""
        self.latency = 0.0
        """How long a piece usually takes to be confirmed."""
        self.queue, self.few = 0.0, 0
        """With no more than `few` pieces on their way, one should take a round trip and the link's `queue`."""
        self.is_near = False
        self.is_paced = False
        """The peer reads no faster than a limit, which a late piece is waiting for, and its copy would use up."""
        self.limit: float = MAX_FLYING
        """No bulk is cut while this much is on its way."""
        self.largest = self._unbroken = MAX_PIECE
        self._urgent: deque[Outgoing] = deque()
        self._bulk: deque[Outgoing] = deque()
        self._begun: dict[int, Outgoing] = {}
        self._count = 0
        self._lost: dict[Part, None] = {}
        self._flying: dict[Part, None] = {}  # the one that was sent longest ago comes first

    @property
    def messages(self) -> int:
        """About how many the peer has yet to confirm."""
        return len(self._urgent) + len(self._bulk) + len(self._begun)

    @property
    def owed(self) -> int:
        """The bytes that it has yet to confirm."""
        return self.backlog + self.flying + sum(len(part.span) for part in list(self._lost))

    @property
    def is_empty(self) -> bool:
        return not (self._urgent or self._bulk or self._begun)

    @property
    def floor(self) -> int:
        """No message with a lower number will be sent again."""
        return next(iter(self._begun), self._count)

    @property
    def least(self) -> int:
        """Only the end of a message is a smaller piece."""
        return min(_NEAR_PIECE if self.is_near else FIRST_FLIGHT, self._unbroken)

    @property
    def has_work(self) -> bool:
        """For any lane."""
        return bool(self._lost or self._urgent or (self._bulk and self.flying < self.limit))

    def note_round_trip(self, seconds: float) -> None:
        self.round_trip = min(self.round_trip, seconds)
        self.latency = self.latency or seconds

    def add(self, message: Outgoing, *, urgent: bool) -> None:
        (self._urgent if urgent else self._bulk).append(message)
        self.backlog += len(message.payload.span)

    def cancel(self, tag: object) -> None:
        """Drop the messages with this tag. The peer may or may not get those that are under way."""
        for queue in (self._urgent, self._bulk):
            for message in [message for message in queue if message.tag == tag]:
                queue.remove(message)
                self.backlog -= len(message.payload.span) - message.cut
        self._begun = {number: message for number, message in self._begun.items() if message.tag != tag}
        for part in [part for part in (*self._flying, *self._lost) if part.message.tag == tag]:
            self._settle(part)

    def clear(self) -> None:
        """Once no lane is left."""
        for held in (self._urgent, self._bulk, self._begun, self._lost, self._flying):
            held.clear()
        self.backlog = self.flying = 0

    def take(self, load: InFlight, lanes: int, now: float) -> Part | None:
        """What this lane should send now, if anything."""
        if part := (self._recover(load) if self._lost else None) or self._cut(load, lanes) or self.late(load, now):
            part.sent_at = now
            part.loads.append(load)
            self._ground(part)
            self._flying[part] = None
            self.flying += len(part.span)
            load.sent.append((part, now, load.carried))
        return part

    def _recover(self, load: InFlight) -> Part | None:
        part = next((part for part in self._lost if load not in part.loads), None)
        if part is None or part.loads or (not part.into and len(part.span) <= self._unbroken):
            return part
        # The peer may have stored stretches of the piece. Sizes that are powers of two, and aligned, straddle none.
        size = 1 << self._unbroken.bit_length() - 1
        if len(part.span) <= (size := min(size, part.into & -part.into or size)):
            return part
        first = Part(part.message, part.span[:size], part.into)
        part.span, part.into, part.message.pieces = part.span[size:], part.into + size, part.message.pieces + 1
        return first

    def late(self, load: InFlight, now: float) -> Part | None:
        """A piece that this lane, which has nothing else to do, would bring sooner. Each copy waits longer."""
        if load.sent or self.backlog or self.is_paced:
            return None
        patience = self.latency if len(self._flying) > self.few else min(self.latency, self.round_trip + self.queue)
        patience += _NEAR_PATIENCE_S if self.is_near else _PIECE_S / 4
        for part in self._flying:
            if (age := (now - part.sent_at) / _LATE_FACTOR / len(part.loads)) < patience:
                break
            if len(part.span) <= max(FIRST_FLIGHT, age * load.rate):
                return part
        return None

    def _cut(self, load: InFlight, lanes: int) -> Part | None:
        if not (queue := self._urgent or (self._bulk if self.flying < self.limit and not self._lost else None)):
            return None
        message = queue[0]
        if message.number < 0:
            message.number, self._count = self._count, self._count + 1
            self._begun[message.number] = message
        suits = max(load.rate * _PIECE_S, min(load.rate * self.round_trip, _NEAR_PIECE / 2))
        share = min(self.backlog / lanes / _LAST_PIECES, self.limit / max(2 * lanes, 8))
        size = int(max(min(suits, max(share, suits / 16), self.largest, self._unbroken), self.least))
        total = len(message.payload.span)
        span = range(message.cut, min(message.cut + size - size % _ALIGNMENT, total))
        message.cut, message.pieces = span.stop, message.pieces + 1
        self.backlog -= len(span)
        if span.stop == total:
            queue.popleft()
        return Part(message, span)

    def confirm(self, load: InFlight, count: int, now: float) -> list[Outgoing]:
        """The peer has dealt with this many of the lane's pieces. Returns the messages that this completes."""
        if not 0 <= count - load.confirmed <= len(load.sent):
            raise ProtocolError("the peer confirmed pieces that were never sent.")
        delivered = []
        while load.confirmed < count:
            part, at, carried_before = load.sent.popleft()
            size, took = len(part.span), max(now - at, 1e-6)
            load.confirmed, load.carried = load.confirmed + 1, load.carried + size
            if size >= FIRST_FLIGHT:
                load.rate = max((load.carried - carried_before) / took, load.rate * _MEMORY)
            self.round_trip = min(self.round_trip, took)
            if not part.is_settled:
                self._settle(part)
                self.latency += (took - self.latency) * (1 - _MEMORY) / 2
                self.carried, self._unbroken = self.carried + size, min(self._unbroken + size // 2, MAX_PIECE)
                message = part.message
                message.pieces -= 1
                if not message.pieces and message.cut == len(message.payload.span):
                    delivered.append(self._begun.pop(message.number))
        return delivered

    def doubt(self, load: InFlight) -> None:
        """The lane has fallen silent, so others are to send what it was the last to be given."""
        for part, _, _ in load.sent:
            if not part.is_settled and part.loads[-1] is load:
                self._ground(part)
                self._lost[part] = None

    def drop(self, load: InFlight) -> None:
        """The lane has closed. Pieces shrink, so that some get through a link that damages every large one."""
        self.doubt(load)
        if load.sent and (size := len(load.sent[0][0].span)) > FIRST_FLIGHT:
            self._unbroken = max(size // 2, FIRST_FLIGHT)
        while load.sent:
            load.sent.popleft()[0].loads.remove(load)

    def _ground(self, part: Part) -> None:
        self._lost.pop(part, None)
        if part in self._flying:
            del self._flying[part]
            self.flying -= len(part.span)

    def _settle(self, part: Part) -> None:
        part.is_settled = True
        self._ground(part)
