"""Whose turn it is among the threads that send on a channel's lanes."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable

from p2psync._channel.coder import LARGEST_ENCODED, Coder
from p2psync._channel.outbox import FIRST_FLIGHT, MAX_PIECE, InFlight, Outbox, Part

# What a buffered lane may have under way: enough for slow start to double, and to go on while a loss is repaired. With
# more, a slow lane would sit on pieces that others could send sooner.
_BUFFERED_TRIPS, _BUFFERED_S, _LEAST_BUFFERED = 2.5, 0.06, 8 * FIRST_FLIGHT
# A lane to a near peer has deep buffers too. If it falls behind, the peer needs memory for each message of which it
# holds up a part.
_NEAR_FRAGMENTS = 3


class Sender:
    """A lane, as far as it sends pieces."""

    def __init__(self, dispatcher: Dispatcher, *, is_buffered: bool = False) -> None:
        """A lane that `is_buffered` has room for megabytes in another process, however slow it is."""
        self._is_buffered = is_buffered
        self.load = InFlight()
        self.woken = threading.Condition(dispatcher.lock)
        self.is_silent = self.is_leaving = False

    @property
    def takes_pieces(self) -> bool:
        return not (self.is_leaving or self.is_silent)

    def has_room(self, outbox: Outbox) -> bool:
        if not self.takes_pieces:
            return False
        if not self._is_buffered:
            return not outbox.is_near or sum(part.is_fragment for part, _, _ in self.load.sent) < _NEAR_FRAGMENTS
        most = max(_LEAST_BUFFERED, self.load.rate * (_BUFFERED_TRIPS * outbox.round_trip + _BUFFERED_S))
        return sum(len(part.span) for part, _, _ in self.load.sent) < most


class Dispatcher:
    """Hold its lock for all but `confirm`."""

    def __init__(self, compression: str, on_bulk: Callable[[], object]) -> None:
        self.lock = threading.Lock()
        self.outbox, self.coder = Outbox(), Coder(compression)
        self.lanes = 0
        self.is_open = self.has_heard = False
        self.was_drained = True
        self.queue_to_tell = self.queue_told = 0
        self.free: dict[Sender, None] = {}
        """Those with nothing under way. The one that was heard last comes last, and is the least likely to be dead."""
        self._idle: dict[Sender, None] = {}
        self._room, self._room_below = threading.Condition(self.lock), -1.0
        self.on_bulk = on_bulk
        """To be called when some begins to arrive."""

    def rank(self, sender: Sender) -> None:
        self.free.pop(sender, None)
        if sender.takes_pieces and not sender.load.sent:
            self.free[sender] = None

    def take(self, sender: Sender) -> Part | None:
        if not (self.is_open and self._has_room(sender)) or (sender not in self.free and self._is_for_the_free):
            return None
        self.outbox.largest = LARGEST_ENCODED if self.coder.pays else MAX_PIECE
        if part := self.outbox.take(sender.load, self.lanes, time.monotonic()):
            self.free.pop(sender, None)
            self.wake()
            self.was_drained |= not self.outbox.backlog
            if self.outbox.backlog <= self._room_below:
                self._room_below = -1
                self._room.notify_all()
        return part

    def idle(self, sender: Sender, seconds: float) -> bool:
        """Returns whether the sender was woken within that time."""
        self._idle[sender] = None
        try:
            return sender.woken.wait(seconds)
        finally:
            self._idle.pop(sender, None)

    def wait_for_backlog(self, size: float, seconds: float) -> bool:
        """Returns whether it is down to that size."""
        if self.outbox.backlog > size:
            self._room_below = size
            self._room.wait(seconds)
        return self.outbox.backlog <= size

    def confirm(self, sender: Sender, count: int, queue: int) -> None:
        with self.lock:
            self.has_heard, self.queue_told, sender.is_silent = True, queue, False
            delivered = self.outbox.confirm(sender.load, count, time.monotonic())
            self.rank(sender)
            self.wake()
        for message in delivered:
            if message.on_delivered is not None:
                message.on_delivered()

    def _has_room(self, sender: Sender) -> bool:
        return sender.has_room(self.outbox)

    @property
    def _is_for_the_free(self) -> bool:
        """Whether the lanes with nothing under way can take all that waits, which then need queue nowhere."""
        return bool(self.free) and self.outbox.backlog <= len(self.free) * self.outbox.least

    def wake(self, count: int = 1) -> None:
        """Up to so many, if there is work. Each that takes a piece wakes the next."""
        if self.outbox.has_work:
            others = () if self._is_for_the_free else filter(self._has_room, self._idle)
            willing = itertools.chain(filter(self._idle.__contains__, reversed(self.free)), others)
        elif self.outbox.flying and self.free and not self.outbox.backlog:
            fastest = max(self.free, key=lambda sender: sender.load.rate)
            willing = itertools.chain([fastest] if self.outbox.late(fastest.load, time.monotonic()) else [])
        else:
            return
        for sender in list(itertools.islice(willing, count)):
            self._idle.pop(sender, None)
            sender.woken.notify()
