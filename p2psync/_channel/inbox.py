"""Putting messages together from pieces that come in any order, and perhaps more than once. No I/O and no clock."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from p2psync._errors import ProtocolError
from p2psync._wire.messages import Piece

# A sender cuts up one message after another, so only those with a piece still on some lane are unfinished.
_MAX_UNFINISHED = 4096
# While one piece is stuck, later messages go on arriving, and each has to be remembered.
_MAX_AHEAD = 1 << 20


class Slot(NamedTuple):
    """Where a message's payload goes."""

    buffer: memoryview
    on_filled: Callable[[], object]


def new_buffer(size: int) -> memoryview:
    """It is not cleared."""
    return np.empty(size, np.uint8).data


Accept = Callable[[bytes, int], Slot | None]
"""Given a message's head and the size of its payload, which it must check. None discards the message."""


class _Incoming:
    def __init__(self, head: bytes, total: int) -> None:
        self.head, self.total = head, total
        self.lock = threading.Lock()
        self.slot: Slot | None = None
        self.is_over = False
        self.spans: list[tuple[int, int]] = []
        self.filled = 0


class Inbox:
    """Any thread may use it."""

    def __init__(self, accept: Accept) -> None:
        self._accept = accept
        self._lock = threading.Lock()
        self._floor = 0
        self._messages: dict[int, _Incoming] = {}
        self._over: set[int] = set()

    def store(self, piece: Piece, fill: Callable[[memoryview], None]) -> bool:
        """Have `fill` write the piece to its place, unless it is not wanted. Returns whether it was.

        Once this returns, the piece may be confirmed: a copy of it waits until the first has been stored or has failed.
        """
        if (message := self._find(piece)) is None:
            return False
        with message.lock:
            if message.slot is None and not message.is_over:
                message.slot = self._accept(piece.head, piece.total)
            if message.slot is None:
                self._finish(piece.message, message)
                return False
            span = piece.start, piece.start + piece.length
            at = bisect.bisect_left(message.spans, span)
            before, after = message.spans[max(at - 1, 0) : at], message.spans[at : at + 1]
            if after == [span]:
                return False
            if (before and before[0][1] > span[0]) or (after and after[0][0] < span[1]):
                raise ProtocolError("the peer sent pieces that overlap.")
            fill(message.slot.buffer[span[0] : span[1]])
            message.spans.insert(at, span)
            message.filled += piece.length
            if message.filled == message.total:
                on_filled = message.slot.on_filled
                try:
                    on_filled()
                finally:
                    self._finish(piece.message, message)
            return True

    def _find(self, piece: Piece) -> _Incoming | None:
        if not (0 <= piece.start <= piece.total - piece.length and (piece.length > 0 or piece.total == 0)):
            raise ProtocolError("the peer sent a piece that lies outside its message.")
        with self._lock:
            self._raise_floor(piece.floor)
            if piece.message < self._floor or piece.message in self._over:
                return None
            if (message := self._messages.get(piece.message)) is None:
                if len(self._messages) >= _MAX_UNFINISHED or len(self._over) >= _MAX_AHEAD:
                    raise ProtocolError("the peer has too many messages under way.")
                message = self._messages[piece.message] = _Incoming(piece.head, piece.total)
        if (message.head, message.total) != (piece.head, piece.total):
            raise ProtocolError("the peer sent pieces that disagree about their message.")
        return message

    def _raise_floor(self, floor: int) -> None:
        if floor > self._floor:
            passed = range(self._floor, floor)
            for number in passed if len(passed) < _MAX_UNFINISHED else [*self._over, *self._messages]:
                if number < floor:
                    self._over.discard(number)
                    self._messages.pop(number, None)
            self._floor = floor

    def _finish(self, number: int, message: _Incoming) -> None:
        message.slot, message.is_over = None, True
        with self._lock:
            if self._messages.pop(number, None):
                self._over.add(number)
