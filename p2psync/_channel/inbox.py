"""Putting messages together from pieces that come in any order, and perhaps more than once. No I/O and no clock."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable

import numpy as np

from p2psync._errors import ProtocolError
from p2psync._wire.messages import Piece

# A sender cuts up one message after another, so only those with a piece still on some lane are unfinished.
_MAX_UNFINISHED = 1 << 14
# While one piece is stuck, later messages go on arriving, and each has to be remembered.
_MAX_AHEAD = 1 << 20


class Slot:
    """Where a message's payload goes."""

    def __init__(self, buffer: memoryview, on_filled: Callable[[], object]) -> None:
        self.buffer, self.on_filled = buffer, on_filled
        self.lock = threading.Lock()
        """Held while the buffer is written, and while `on_filled` runs. Never while the network is waited for."""
        self.filled = self.heard = 0
        """The bytes that lie in the buffer, and those that lanes were seen to bring of pieces that took long."""
        self.is_open = True

    def close(self) -> None:
        """Once this returns, the buffer is not written to and `on_filled` is not called."""
        with self.lock:
            self.let_go()

    def let_go(self) -> None:
        self.is_open, self.buffer, self.on_filled = False, memoryview(b""), tuple


def new_buffer(size: int) -> memoryview:
    """It is not cleared."""
    return np.empty(size, np.uint8).data


Accept = Callable[[bytes, int], Slot | None]
"""Given a message's head and the size of its payload, which it must check. None discards the message."""


class Incoming:
    def __init__(self, piece: Piece) -> None:
        self.number, self.head, self.total = piece.message, piece.head, piece.total
        self.accepting = threading.Lock()
        self.is_new = True
        self.slot: Slot | None = None
        self.spans: list[tuple[int, int]] = []


class Inbox:
    """Any thread may use it."""

    def __init__(self, accept: Accept) -> None:
        self._accept = accept
        self._lock = threading.Lock()
        self._floor = 0
        self._messages: dict[int, Incoming] = {}
        self._over: set[int] = set()

    def expect(self, piece: Piece) -> Incoming | None:
        """The piece's message, unless it is not wanted."""
        if not (0 <= piece.start <= piece.total - piece.length and (piece.length > 0 or piece.total == 0)):
            raise ProtocolError("the peer sent a piece that lies outside its message.")
        with self._lock:
            self._raise_floor(piece.floor)
            if piece.message < self._floor or piece.message in self._over:
                return None
            if (message := self._messages.get(piece.message)) is None:
                if len(self._messages) >= _MAX_UNFINISHED or len(self._over) >= _MAX_AHEAD:
                    raise ProtocolError("the peer has too many messages under way.")
                message = self._messages[piece.message] = Incoming(piece)
        if (message.head, message.total) != (piece.head, piece.total):
            raise ProtocolError("the peer sent pieces that disagree about their message.")
        with message.accepting:
            if message.is_new:
                message.slot, message.is_new = self._accept(piece.head, piece.total), False
        if message.slot is None:
            self._finish(piece.message)
        return message if message.slot else None

    def store(self, message: Incoming, start: int, end: int, fill: Callable[[memoryview], None]) -> bool:
        """Have `fill` write these bytes of a piece to their place, unless that is not needed. Returns whether it was.

        Once this returns, the piece may be confirmed: a copy of it waits until the first has been stored or has failed.
        """
        slot, spans = message.slot, message.spans
        assert slot is not None
        with slot.lock:
            at = bisect.bisect_left(spans, (start, end))
            # A piece whose lane broke comes again in parts, and may still turn up whole before or after them.
            if not slot.is_open or (at and spans[at - 1][1] > start) or (at < len(spans) and spans[at][0] < end):
                return False
            fill(slot.buffer[start:end])
            spans.insert(at, (start, end))
            slot.filled += end - start
            if slot.filled == message.total:
                try:
                    slot.on_filled()
                finally:
                    slot.let_go()
                    self._finish(message.number)
            return True

    def _raise_floor(self, floor: int) -> None:
        if floor > self._floor:
            passed = range(self._floor, floor)
            for number in passed if len(passed) < _MAX_UNFINISHED else [*self._over, *self._messages]:
                if number < floor:
                    self._over.discard(number)
                    self._messages.pop(number, None)
            self._floor = floor

    def _finish(self, number: int) -> None:
        with self._lock:
            if self._messages.pop(number, None):
                self._over.add(number)
