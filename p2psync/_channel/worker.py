"""One lane of a channel. Both ends run the same code: a thread that sends, and a thread that receives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import trio

from p2psync._channel.coder import LARGEST_ENCODED
from p2psync._channel.dispatch import Dispatcher, Sender
from p2psync._channel.health import Busy
from p2psync._channel.inbox import Inbox, Slot
from p2psync._channel.outbox import FIRST_FLIGHT, MAX_PIECE, Loan, Part
from p2psync._channel.traffic import Traffic
from p2psync._errors import Gone, LimitExceededError, NoStateError, ProtocolError, ungrouped
from p2psync._net.connection import SSH
from p2psync._net.lane import LANE_FAULTS, SEND_BUFFER, Lane, scratch, sealed_size
from p2psync._text import printable
from p2psync._threads import in_thread
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Failure, Got, Message, Open, Piece

# A code of `Failure`: the peer wants no channel with this one, and dialling again will not change that.
FULL = "full"
# Home routers may forget a mapping that idles for a minute, and relays close a pipe that does.
KEEPALIVE_S = 20.0
# The kernel queues about this much of a lane's sending beyond what is on the wire. With more, a slow lane would take
# pieces that a fast one could send sooner.
_UNSENT_S = 0.02
# A long piece is stored so much at a time, while that is still in the CPU's cache.
_STRETCH = 4 << 20


class Worker(Sender):
    """Its fields are guarded by the dispatcher's lock."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        traffic: Traffic,
        lane: Lane,
        opening: Sequence[Message],
        inbox: Inbox | Callable[[Attach], Inbox],
    ) -> None:
        """If the peer's `Attach` is yet to come, `inbox` is a function of that."""
        super().__init__(dispatcher, is_buffered=lane.path == SSH)
        self.lane, self._dispatcher, self._opening, self._inbox = lane, dispatcher, opening, inbox
        self._traffic = traffic
        self.is_accepted = self.is_attached
        self.quiet = self.owed = 0.0
        """For how long it has brought nothing, and how much of that time it has owed an answer."""
        self.fed = 0
        """The bytes of payloads that it has brought since the last tick."""
        self._counted = lane.received
        self._slot: Slot | None = None
        self._got = self._told = self._unsent = 0
        self._is_stale = self._must_speak = self._must_ask = self._is_last = self._said_last = self._retiring = False
        self._has_asked = not self.is_accepted

    @property
    def is_attached(self) -> bool:
        return isinstance(self._inbox, Inbox)

    def retire(self) -> None:
        """Take on nothing more, and hang up once both ends' pieces are confirmed."""
        with self.woken:
            self._retiring = self.is_leaving = True
            self._dispatcher.rank(self)
            self.woken.notify()

    def ask(self) -> None:
        """Have the peer show that the lane is alive. Hold the lock."""
        if not (self._has_asked or self.load.sent):
            self._has_asked = self._must_ask = True
            self.woken.notify()

    def tick(self, passed: float) -> int:
        """Returns how many bytes have come. Hold the lock."""
        heard, self._counted = self.lane.received - self._counted, self.lane.received
        self.quiet = 0.0 if heard else self.quiet + passed
        self.owed = self.owed + passed if (self.load.sent or self._has_asked) and not heard else 0.0
        if heard and self._is_stale:  # a piece can take long to arrive, and its sender hears nothing
            self._must_speak, self.fed = True, self.fed + heard
            self.woken.notify()
            if slot := self._slot:
                slot.heard += heard
        self._is_stale = True
        return heard

    async def work(self) -> None:
        try:
            with ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write_until_broken)
                    await in_thread(self._read, interrupt=self.interrupt)
        except LANE_FAULTS:
            if not self.is_leaving:
                raise
        finally:
            self.lane.abort()

    def interrupt(self) -> None:
        self.lane.abort()
        with self.woken:
            self.woken.notify()

    async def _write_until_broken(self) -> None:
        """The reader reports the fault, once it has read any reason that the peer gave for hanging up."""
        try:
            await in_thread(self._write, interrupt=self.interrupt)
        except (TimeoutError, EOFError, ConnectionAbortedError):
            self.lane.abort()
        except OSError:
            pass

    def _write(self) -> None:
        buffer = scratch(SEND_BUFFER)
        self.lane.send(*self._opening)
        while True:
            self._write_next(buffer)

    def _write_next(self, buffer: memoryview) -> None:
        dispatcher = self._dispatcher
        with self.woken:
            part = self._wait_for_work()
            asks, floor, self._told = self._must_ask, dispatcher.outbox.floor, self._got
            self._must_speak = self._must_ask = False
            self._said_last = self._retiring and not self.load.sent
            hangs_up = self._is_last and not self.load.sent
        if part is not None:
            return self._send(part, floor, buffer)
        self.lane.send(Got(self._told, self._said_last, asks, dispatcher.queue_to_tell))
        if hangs_up:
            raise EOFError

    def _wait_for_work(self) -> Part | None:
        """None if there is only something to say."""
        while not self.lane.aborted.is_set():
            if part := self._dispatcher.take(self):
                return part
            has_last_word = self.is_leaving and not self.load.sent and (self._is_last or not self._said_last)
            if self._told != self._got or self._must_speak or self._must_ask or has_last_word:
                return None
            if not self._dispatcher.idle(self, KEEPALIVE_S):
                return None
        raise ConnectionAbortedError

    def _send(self, part: Part, floor: int, buffer: memoryview) -> None:
        dispatcher, lane, message = self._dispatcher, self.lane, part.message
        lend, whole, on_gone = message.payload
        span = whole[part.span.start : part.span.stop]
        unsent = MAX_PIECE if dispatcher.outbox.is_near else max(int(self.load.rate * _UNSENT_S), FIRST_FLIGHT)
        if not unsent / 2 < self._unsent < unsent * 2:
            lane.limit_unsent(unsent)
            self._unsent = unsent
        place = message.number, floor, message.head, len(whole), part.span.start, len(span)
        try:
            if message.element and dispatcher.coder.wants(len(span), message.element):
                with lend(span) as data:
                    encoded = dispatcher.coder.encode(data, message.element)
                lend, span, _ = Loan.of(encoded) if encoded else (lend, span, None)
            lane.send_with_payload(Piece(*place, len(span), self._told, dispatcher.queue_to_tell), lend, span, buffer)
        except Gone:
            on_gone()
            lane.send(Piece(-1, floor, b"", 0, 0, 0, 0, self._told, 0))  # the peer counts it, and discards it
        if span and not dispatcher.outbox.is_near:
            lane.wait_for_room()

    def _read(self) -> None:
        sealed, plain = scratch(sealed_size(_STRETCH)), scratch(LARGEST_ENCODED)
        while True:
            message = self.lane.receive()
            if not isinstance(self._inbox, Inbox):
                self._open(message, self._inbox)
            elif type(message) is Piece:
                self._dispatcher.confirm(self, message.got, message.queue)
                self._traffic.begin_piece(self.lane, message.message)
                self._receive(message, self._inbox, sealed, plain)
                self._traffic.end_piece(self.lane)
                self._got, self.fed = self._got + 1, self.fed + message.size
                # Waking the other thread costs as much as a piece does, so a fast lane confirms two at once.
                if message.length < LARGEST_ENCODED or not self.lane.has_more or self._got > self._told + 1:
                    with self.woken:
                        self.woken.notify()
            elif type(message) is Got:
                self._is_last |= message.last
                self.is_leaving |= message.last
                self._dispatcher.confirm(self, message.pieces, message.queue)
                if message.ask or self.is_leaving or self._got != self._told:
                    with self.woken:
                        self._must_speak |= message.ask
                        self.woken.notify()
            else:
                reject(message)
            self._is_stale = self._has_asked = False

    def _open(self, message: Message, greeted: Callable[[Attach], Inbox]) -> None:
        match message:
            case Open():
                pass
            case Attach():
                self._inbox = greeted(message)
            case Failure(messages.NO_SERVICE):
                raise NoStateError("the peer does not offer that service now.")
            case Failure(code, text) if code == FULL:
                raise LimitExceededError(printable(text, 400))
            case _:
                reject(message)

    def _receive(self, piece: Piece, inbox: Inbox, sealed: memoryview, plain: memoryview) -> None:
        lane, is_encoded = self.lane, piece.size < piece.length
        if not 0 <= piece.size <= piece.length <= (LARGEST_ENCODED if is_encoded else MAX_PIECE):
            raise ProtocolError(f"the peer sent a piece of {piece.size:,} bytes, which stand for {piece.length:,}.")
        if piece.size:
            self._dispatcher.on_bulk()
        message = inbox.expect(piece)
        self._slot = message.slot if message else None
        if is_encoded:
            lane.decrypt(lane.receive_payload(piece.size, sealed), encoded := plain[: piece.size])
            if message:
                decode = functools.partial(self._dispatcher.coder.decode, encoded)
                inbox.store(message, piece.start, piece.start + piece.length, decode)
        for start in () if is_encoded else range(0, piece.size or 1, _STRETCH):
            size, at = min(piece.size - start, _STRETCH), piece.start + start
            decrypt = functools.partial(lane.decrypt, lane.receive_payload(size, sealed))
            if not (message and inbox.store(message, at, at + size, decrypt)):
                lane.skip(size)
        self._slot = None


def reject(message: Message) -> NoReturn:
    """Raise what an answer means, when it is not the one that was hoped for."""
    if not isinstance(message, Failure):
        raise ProtocolError(f"the peer sent {type(message).__name__} out of turn.")
    text = printable(message.text, 400)
    if message.code == messages.GONE:
        raise Gone
    if message.code == messages.BUSY:
        raise Busy("it is serving all the peers that it can")
    if message.code == messages.NO_STATE:
        raise NoStateError(f"the peer cannot serve that state: {text}")
    raise ProtocolError(f"the peer refused a request ({printable(message.code, 40)}): {text}")
