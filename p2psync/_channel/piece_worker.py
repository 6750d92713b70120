"""One lane of a channel. Both ends run the same code: a thread that sends, and a thread that receives."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import trio

from p2psync._channel.inbox import Inbox
from p2psync._channel.outbox import MAX_PIECE, NEAR_S, Load, Part
from p2psync._channel.worker import LaneWorker, reject
from p2psync._errors import LimitExceededError, NoStateError, ProtocolError, ungrouped
from p2psync._net.lane import LANE_FAULTS, Lane, receive_buffer_size, scratch, send_buffer_size
from p2psync._text import printable
from p2psync._threads import in_thread
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Failure, Got, Message, Open, Piece

if TYPE_CHECKING:
    from p2psync._channel.channel import Channel

# A code of `Failure`: the peer wants no channel with this one, and dialling again will not change that.
FULL = "full"
# Home routers may forget a mapping that idles for a minute, and relays close a pipe that does.
_KEEPALIVE_S = 20.0
# The kernel queues about this much of a lane's sending beyond what is on the wire. With more, a slow lane would take
# pieces that a fast one could send sooner.
_UNSENT_S, _LEAST_UNSENT = 0.02, 16 << 10
# For this long after a piece of a message this large, more are likely to follow.
_FED_S, _BULK_BYTES = 0.1, 128 << 10


class PieceWorker(LaneWorker):
    """Its fields are guarded by the channel's lock."""

    def __init__(self, channel: Channel, lane: Lane, opening: Sequence[Message], inbox: Inbox | None) -> None:
        """`inbox` is None until the peer's `Attach` has come."""
        super().__init__(lane)
        lane.patience = max(lane.patience, 3 * _KEEPALIVE_S)
        self._channel = channel
        self._opening = opening
        self._inbox = inbox
        self.is_accepted = inbox is not None
        self.load = Load()
        self.woken = threading.Condition(channel.lock)
        self.heard_at = time.monotonic()
        self.quiet = 0.0
        """For how long it has been owed something, and brought nothing."""
        self._counted = lane.received
        self._got = self._told = 0
        self._is_receiving = self._must_speak = self._is_last = self._said_last = False
        self._unsent, self._fed_at = 0, 0.0

    @property
    def is_loaded(self) -> bool:
        """Whether the peer has yet to confirm some of its pieces."""
        return bool(self.load.sent)

    @property
    def is_fed(self) -> bool:
        """Whether the peer is sending bulk on it."""
        return self._is_receiving or time.monotonic() - self._fed_at < _FED_S + self.lane.round_trip

    @property
    def is_owed(self) -> bool:
        return self.is_loaded or self.is_fed

    @property
    def is_attached(self) -> bool:
        return self._inbox is not None

    @property
    def takes_pieces(self) -> bool:
        return not (self.retiring or self._is_last)

    def is_silent(self, now: float) -> bool:
        return self.quiet > self._channel.outbox.stuck_after

    def retire(self) -> None:
        with self.woken:
            self.retiring = True
            self.woken.notify()

    def tick(self, passed: float, *, beat: bool) -> bool:
        """Returns whether bytes have come. Hold the lock."""
        heard, self._counted = self.lane.received != self._counted, self.lane.received
        self.quiet = self.quiet + passed if self.is_loaded and not heard else 0.0
        if beat and heard and self._is_receiving:  # a piece can take long to arrive, and its sender hears nothing
            self._must_speak = True
            self.woken.notify()
        return heard

    async def work(self) -> None:
        self._channel.enter(self)
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write_until_broken)
                    await in_thread(self._read, interrupt=self.interrupt)
        except LANE_FAULTS:
            if self.takes_pieces:
                raise
        finally:
            self.lane.abort()
            self._channel.leave(self)

    def interrupt(self) -> None:
        self.lane.abort()
        with self.woken:
            self.woken.notify()

    async def _write_until_broken(self) -> None:
        """The reader reports the fault, once it has read any reason that the peer gave for hanging up."""
        try:
            await in_thread(self._write, interrupt=self.interrupt)
        except (TimeoutError, EOFError):
            self.lane.abort()
        except OSError:
            pass

    def _write(self) -> None:
        buffer = scratch(send_buffer_size(MAX_PIECE))
        self.lane.send(*self._opening)
        while True:
            with self.woken:
                part = self._wait_for_work()
                self._told, self._must_speak, floor = self._got, False, self._channel.outbox.floor
                self._said_last = self.retiring and not self.is_loaded
                hangs_up = self._is_last and not self.is_loaded
            if part is not None:
                self._send(part, floor, buffer)
                continue
            self.lane.send(Got(self._told, self._said_last))
            if hangs_up:
                raise EOFError

    def _wait_for_work(self) -> Part | None:
        """None if there is only something to say."""
        while not self.lane.aborted.is_set():
            if part := self._channel.take(self):
                return part
            is_drained = not (self.takes_pieces or self.is_loaded)
            if self._told != self._got or self._must_speak or (is_drained and (self._is_last or not self._said_last)):
                return None
            if not self._channel.idle(self, _KEEPALIVE_S):
                return None
        raise ConnectionAbortedError

    def _send(self, part: Part, floor: int, buffer: memoryview) -> None:
        message, span = part.message, part.span
        data = self._channel.coder.encode(message.payload[span.start : span.stop], message.element)
        unsent = max(int(self.load.rate * _UNSENT_S), _LEAST_UNSENT)
        if self._channel.outbox.round_trip < NEAR_S:
            unsent = max(unsent, MAX_PIECE)
        if not unsent / 2 < self._unsent < unsent * 2:
            self.lane.limit_unsent(unsent)
            self._unsent = unsent
        total = len(message.payload)
        piece = Piece(message.number, floor, message.head, total, span.start, len(span), len(data), self._told)
        self.lane.send_with_bytes(piece, data, buffer)

    def _read(self) -> None:
        sealed, plain = scratch(receive_buffer_size(MAX_PIECE)), scratch(MAX_PIECE)
        while True:
            match self.lane.receive():
                case Open() if self._inbox is None:
                    pass
                case Attach() as attach if self._inbox is None:
                    self._inbox = self._channel.attach(attach)
                    self._channel.note_path(self.lane)
                case Piece() as piece if self._inbox is not None:
                    self._channel.confirm(self, piece.got)
                    self._receive(piece, self._inbox, sealed, plain)
                    with self.woken:
                        self._got += 1
                        self.woken.notify()
                case Got(count, last) if self._inbox is not None:
                    self._is_last |= last
                    self._channel.confirm(self, count)
                case Failure(messages.NO_SERVICE):
                    raise NoStateError("the peer does not offer that service now.")
                case Failure(code, text) if code == FULL:
                    raise LimitExceededError(printable(text, 400))
                case other:
                    reject(other)

    def _receive(self, piece: Piece, inbox: Inbox, sealed: memoryview, plain: memoryview) -> None:
        if not 0 <= piece.size <= piece.length <= MAX_PIECE:
            raise ProtocolError(f"the peer sent a piece of {piece.size:,} bytes, which stand for {piece.length:,}.")
        self._is_receiving = True
        records = self.lane.receive_payload(piece.size, sealed)
        self._is_receiving = False
        if piece.total > _BULK_BYTES:
            self._fed_at = time.monotonic()
        if piece.size < piece.length:
            self.lane.decrypt(records, encoded := plain[: piece.size])
            inbox.store(piece, functools.partial(self._channel.coder.decode, encoded))
        elif not inbox.store(piece, functools.partial(self.lane.decrypt, records)):
            self.lane.decrypt(records, plain)  # the cipher counts every record
