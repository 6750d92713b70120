"""What both ends of a measurement have: a channel that they fill with random bytes, and one to talk over."""

from __future__ import annotations

import functools
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable

import blake3
import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.outbox import MAX_FLYING
from p2psync._cli.bench import machine
from p2psync._cli.bench.words import BULK, MAX_WORD, TALK, WORDS, Reading, Word
from p2psync._errors import ProtocolError, SyncError
from p2psync._limits import cpu_count
from p2psync._net.connection import SSH
from p2psync._net.interfaces import host_id
from p2psync._net.sockets import tune
from p2psync._options import Settings
from p2psync._wire.messages import Open

_LEAST_MESSAGE, _LARGEST_MESSAGE = 16 << 10, 4 << 20
# An end has no more under way than the link carries in about this time, so a leg ends on time on a slow line too.
_AHEAD_S, _LEAST_AHEAD, _MOST_AHEAD = 1.0, 128 << 10, 2 * MAX_FLYING
_FEED_S = 0.01
# More messages than this are unfinished only if the peer means them to be. The rest are discarded.
_BUFFERS = 256

SPOILT = "what arrived differs from what was sent. Please report this as a bug."


@functools.cache
def _message(size: int) -> tuple[bytes, bytes]:
    """Its head is the hash of its payload."""
    payload = os.urandom(size)
    return blake3.blake3(payload).digest(), payload


class End:
    """Use it in the trio thread, with `run` running."""

    def __init__(self, settings: Settings, hear: Callable[[Word], object]) -> None:
        self.bulk = Channel(self._accept_bulk, settings, None, opening=[Open(BULK)])
        self.talk = Channel(self._accept_word, settings, None, opening=[Open(TALK)])
        self.talk.most = 1
        self.fault: SyncError | None = None
        self._hear, self._token, self._cores = hear, trio.lowlevel.current_trio_token(), cpu_count()
        self._buffers, self._unmade = deque[memoryview](), threading.Semaphore(0)
        self._sends = False
        self._offered = 0
        self._lead: int | None = None  # what had been offered less what had come, when the ends fell in step

    async def run(self) -> None:
        """Until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.bulk.run)
            nursery.start_soon(self.talk.run)
            await self._feed()

    def admit(self) -> None:
        """Until then the peer's bulk is discarded, and costs no memory."""
        self._unmade.release(_BUFFERS)

    def tell(self, word: Word) -> None:
        self.talk.send(b"", WORDS.encode(word), urgent=True)

    def play(self, *, sends: bool, in_step: bool) -> None:
        """Alone it sends as a donor does. `in_step`, it sends only as much as it gets, as in an all-reduce."""
        if self._sends and not sends:
            self.bulk.cancel(BULK)
        self._sends, self.bulk.steering.is_polite = sends, sends and not in_step
        if not in_step:
            self._lead = None
        elif self._lead is None:
            self._lead = self._offered - self.bulk.traffic.received

    def reading(self, number: int = 0) -> Reading:
        clock, cpu, traffic = time.monotonic_ns() // 1000, time.process_time_ns() // 1000, self.bulk.traffic
        counts = traffic.received, traffic.sent, cpu, self._cores, *machine.cpu_ticks(), *machine.tcp_segments()
        return Reading(number, clock, *counts, self._has_bbr(), host_id())

    def _has_bbr(self) -> bool | None:
        """A route can refuse what the kernel allows, and only a connection on that route shows it."""
        if lanes := [worker.lane for worker in self.bulk.workers if worker.lane.path != SSH]:
            return lanes[-1].bbr
        with socket.socket() as sock:
            return None if tune(sock) else False

    async def _feed(self) -> None:
        outbox, past = self.bulk.outbox, deque[tuple[float, int, int]]()
        most_out = most_in = 0
        while True:
            now, received = trio.current_time(), self.bulk.traffic.received
            past.append((now, outbox.carried, received))
            while now - past[0][0] > _AHEAD_S + 4 * min(outbox.round_trip, _AHEAD_S):
                past.popleft()
            lately_out = outbox.carried - past[0][1]
            most_out, most_in = max(most_out, lately_out), max(most_in, received - past[0][2])
            # In step, the legs before have shown what the slower direction carries.
            ahead = min(_LEAST_AHEAD + (lately_out if self._lead is None else min(most_out, most_in)), _MOST_AHEAD)
            room = ahead - outbox.owed
            if self._lead is not None:
                room = min(room, ahead + received + self._lead - self._offered)
            size = min(max(1 << (ahead // 16).bit_length(), _LEAST_MESSAGE), _LARGEST_MESSAGE)
            for _ in range(room // size if self._sends else 0):
                self.bulk.send(*_message(size), tag=BULK)
                self._offered += size
            await trio.sleep(_FEED_S)

    # On the lanes' threads

    def _accept_bulk(self, head: bytes, size: int) -> Slot | None:
        """It is decrypted into memory and hashed, which is what a fetch spends its processor time on."""
        if not self._fits(size, _LARGEST_MESSAGE):
            return None
        try:
            buffer = self._buffers.pop()
        except IndexError:
            if not self._unmade.acquire(blocking=False):
                return None
            buffer = new_buffer(_LARGEST_MESSAGE)

        def check() -> None:
            if blake3.blake3(buffer[:size]).digest() != head:
                self.fault = ProtocolError(SPOILT)
            self._buffers.append(buffer)

        return Slot(buffer[:size], check)

    def _accept_word(self, _: bytes, size: int) -> Slot | None:
        def deliver() -> None:
            try:
                trio.from_thread.run_sync(self._hear, WORDS.decode(buffer), trio_token=self._token)
            except ProtocolError as error:
                self.fault = error

        return Slot(buffer := new_buffer(size), deliver) if self._fits(size, MAX_WORD) else None

    def _fits(self, size: int, most: int) -> bool:
        if size > most:
            self.fault = ProtocolError("the peer sent a message that is too long.")
        return size <= most
