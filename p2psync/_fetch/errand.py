"""Requests to a donor, and waiting for their answers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Protocol

import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.channel import HEARTBEAT_S
from p2psync._channel.health import TICK_S, PeerHealth
from p2psync._errors import SyncError
from p2psync._options import Settings
from p2psync._wire import messages
from p2psync._wire.messages import Cancel, Message, Working
from p2psync._wire.noise import Garbled

Hear = Callable[[int, Message, int], Slot | None]
"""Given a request's number, an answer, and the size of its payload, which it must check. Lanes' threads call it."""


class Restarted(ConnectionError):
    """The peer has lost the requests that were open."""


class Peer(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def path(self) -> str | None: ...

    @property
    def was_dialled(self) -> bool: ...


class Desk:
    """A channel to a donor, and the requests that are open on it."""

    def __init__(self, settings: Settings) -> None:
        self.channel = Channel(self._accept, settings, None, outlives_peer=True)
        self.requests: dict[int, tuple[Errand, Hear]] = {}
        self.numbers = itertools.count()

    def _accept(self, head: bytes, size: int) -> Slot | None:
        answer, number = messages.decode_head(head)
        errand, hear = self.requests.get(number, (None, None))
        return errand.accept(hear, number, answer, size) if errand and hear else None


class Errand:
    """The requests that one task waits for. Any thread may use `send`, `end`, `fail` and `wake`."""

    def __init__(self, peer: Peer, desk: Desk, health: PeerHealth, where: Callable[[], str]) -> None:
        self.channel, self._peer, self._desk = desk.channel, peer, desk
        self._health, self._where = health, where
        self._lock = threading.RLock()
        self._open: set[int] = set()
        self._slots: dict[Slot, int] = {}
        self._heard, self._restarts = 0, self.channel.restarts
        self.errors: list[Exception] = []
        self._is_over = self._has_faulted = False
        self._woken, self._token = trio.Event(), trio.lowlevel.current_trio_token()
        health.begin(self.channel.clock, 0)

    @property
    def is_dispensable(self) -> bool:
        """A peer that has never answered gets one try."""
        return self._peer.path is None or self._health.is_dispensable()

    @property
    def arrived(self) -> int:
        """The bytes of answers that are not whole yet."""
        with self._lock:
            return sum(min(slot.filled or slot.heard, len(slot.buffer)) for slot in self._slots)

    def send(self, request: Message, hear: Hear) -> int:
        """Returns the request's number."""
        with self._lock:
            number = next(self._desk.numbers)
            if not self._is_over:
                self._open.add(number)
                self._desk.requests[number] = self, hear
                self.channel.send(messages.encode(request, id=number), tag=number)
        return number

    def end(self, number: int, *, cancel: bool = False) -> None:
        """No further answer is taken. With `cancel`, the peer may still owe some."""
        with self._lock:
            self._open.discard(number)
            slots = [slot for slot, its in self._slots.items() if its == number and slot.is_open] if cancel else []
            for slot in slots:
                slot.is_open = False
            if (self._desk.requests.pop(number, None) or slots) and cancel:
                self.channel.cancel(number)
                self.channel.send(messages.encode(Cancel(), id=number))

    def fail(self, error: Exception) -> None:
        self.errors.append(error)
        self.wake()

    def restart(self) -> None:
        """Have `wait` cancel all requests, as if the peer had lost them."""
        self._restarts = -1
        self.wake()

    def note_fault(self, fault: Exception) -> None:
        if self._peer.path is None and isinstance(fault, SyncError):
            self.fail(fault)
        with self._lock:
            self._has_faulted = True
            self._heard += isinstance(fault, Garbled)  # a peer whose bytes are damaged has not stopped answering
        self._health.note_fault(fault)

    def wake(self) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(lambda: self._woken.set())

    def accept(self, hear: Hear, number: int, answer: Message, size: int) -> Slot | None:
        """To break the lane over an error would only have the answer sent again."""

        def finish() -> None:
            try:
                on_filled()
            except Exception as error:
                self.fail(error)

        with self._lock:
            self._heard += 1
            try:
                slot = None if self._is_over else hear(number, answer, size)
            except Exception as error:
                slot = None
                self.fail(error)
            if slot is not None:
                on_filled, slot.on_filled = slot.on_filled, finish
                self._slots[slot] = number
            return slot

    async def wait(self) -> None:
        """Until `wake`, or for a tick. Raises what has failed, `Restarted`, or why the peer is given up."""
        with trio.move_on_after(TICK_S if self.channel.heartbeat <= HEARTBEAT_S or self._slots else HEARTBEAT_S):
            await self._woken.wait()
            self._woken = trio.Event()
        if self.errors:
            del self.errors[1:]
            raise self.errors.pop()
        with self._lock:
            over = {slot for slot in self._slots if not (slot.is_open or slot.lock.locked())}
            for slot in over:
                del self._slots[slot]
                slot.let_go()
            self._heard += len(over) + sum(slot.filled + slot.heard for slot in over)
            heard = self._heard + sum(slot.filled + slot.heard for slot in self._slots)
        # The first dial has a timeout of its own, and its error says what was tried.
        has_dialled = self._has_faulted or self._peer.was_dialled
        is_owed = has_dialled and (bool(self._open or self._slots) or not self.channel.lanes)
        if stall := self._health.check(self.channel.clock, heard, owed=is_owed):
            raise self._health.error(stall, f"Peer {self._peer.label} ({self._peer.path})", self._where())
        if self._restarts != self.channel.restarts:
            await self.withdraw()
            self._restarts, self._is_over = self.channel.restarts, False
            raise Restarted

    async def ask(self, request: Message, limit: Callable[[Message, int], object]) -> tuple[Message, memoryview]:
        """The one answer, and its payload. `limit` must raise for a size that it does not take."""
        answers: list[tuple[Message, memoryview]] = []

        def hear(number: int, answer: Message, size: int) -> Slot | None:
            if isinstance(answer, Working):
                self._health.note_working(answer.phase, answer.done)
                return None
            self._health.note_answering()
            self.end(number)
            limit(answer, size)
            return Slot(buffer := new_buffer(size), functools.partial(take, answer, buffer))

        def take(answer: Message, payload: memoryview) -> None:
            answers.append((answer, payload))
            self.wake()

        self.channel.heartbeat = HEARTBEAT_S + getattr(request, "wait", 0) / 1000
        while not answers:
            self.send(request, hear)
            with contextlib.suppress(Restarted):
                while not answers:
                    await self.wait()
        return answers.pop()

    async def withdraw(self) -> None:
        with self._lock:
            self._is_over = True
            for number in {*self._open, *self._slots.values()}:
                self.end(number, cancel=True)
            slots, self._slots = self._slots, {}
        with trio.CancelScope(shield=True):
            while any(slot.lock.locked() for slot in slots):
                await trio.sleep(0.0005)
        for slot in slots:
            slot.let_go()
