"""Asking a donor for things over a channel, which may outlast the fetch."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.channel import HEARTBEAT_S, Pace
from p2psync._channel.health import SILENT_S, TICK_S, PeerHealth
from p2psync._channel.lane_count import FAR_S, MAX_WITHOUT_BBR, MOST_AT_START
from p2psync._channel.pool import LanePool
from p2psync._errors import ProtocolError, SyncError
from p2psync._net.connection import DETOURS
from p2psync._net.dial.dialer import Dialer
from p2psync._options import Settings
from p2psync._wire import messages
from p2psync._wire.messages import Cancel, Gossip, Message, Working
from p2psync._wire.noise import Garbled

# Each lane that is kept warm costs a descriptor and two sleeping threads, at both ends.
_WARM_LANES, _WARM_S = 128, 15.0

Hear = Callable[[int, Message, int], Slot | None]
"""Given a request's number, an answer, and the size of its payload, which it must check. Lanes' threads call it."""


class Restarted(ConnectionError):
    """The peer has lost the requests that were open."""


class Lines:
    """A node's channels to donors. Use it in the trio thread."""

    def __init__(
        self, settings: Settings, pace: Pace | None, spawn: Callable[[Callable[[], Awaitable[object]]], None]
    ) -> None:
        """`pace` is `download_limit`, for all of them together."""
        self._settings, self._pace, self._spawn = settings, pace, spawn
        self._warm: dict[object, Line] = {}  # by ticket, the oldest first

    def take(self, dialer: Dialer) -> Line:
        if (line := self._warm.pop(dialer.ticket, None)) is None or not line.channel.lanes or line.life.cancel_called:
            if line is not None:
                line.close()
            line = Line(dialer, self._settings, self._pace)
            self._spawn(functools.partial(self._run, line))
        line.life.deadline, line.channel.most, line.channel.crowd = math.inf, MAX_WITHOUT_BBR, 1
        return line

    def keep(self, line: Line) -> None:
        """For the next fetch, if the peer is far. A lane on a detour would hold a place at somebody's relay."""
        lane, ticket = line.pool.newest, line.dialer.ticket
        if lane is None or lane.distance < FAR_S or lane.path in DETOURS or ticket is None or ticket in self._warm:
            return line.close(flush=True)
        self._warm[ticket], line.channel.most = line, MOST_AT_START
        line.life.deadline = trio.current_time() + _WARM_S
        while sum(min(other.channel.lanes, MOST_AT_START) for other in self._warm.values()) > _WARM_LANES:
            self._warm.pop(next(iter(self._warm))).close(flush=True)

    async def _run(self, line: Line) -> None:
        try:
            await line.run()
        finally:
            if self._warm.get(line.dialer.ticket) is line:
                del self._warm[line.dialer.ticket]


class Line:
    """A channel to a donor, and the requests that are open on it."""

    def __init__(self, dialer: Dialer, settings: Settings, pace: Pace | None) -> None:
        self.dialer = dialer
        self.channel = channel = Channel(self._accept, settings, None, outlives_peer=True)
        channel.in_use, channel.demand, channel.receive_pace = False, 0, pace
        self.pool = LanePool(dialer, channel)
        self.life = trio.CancelScope()
        self.errands: set[Errand] = set()
        self.requests: dict[int, tuple[Errand, Hear]] = {}
        self.numbers = itertools.count()
        self._flushes = True

    def close(self, *, flush: bool = False) -> None:
        self._flushes, self.channel.in_use = flush, False
        self.dialer.close()
        self.life.cancel()

    async def run(self) -> None:
        """Even when the node closes, the donor is given a moment to hear that we are done."""

        async def carry() -> None:
            with carrying:
                async with trio.open_nursery() as inner:
                    inner.start_soon(self.channel.run)
                    await self._dial()

        carrying = trio.CancelScope(shield=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry)
            try:
                with self.life:
                    await trio.sleep_forever()
            finally:
                with trio.move_on_after(SILENT_S if self._flushes else 0, shield=True):
                    while self.channel.lanes and not self.channel.outbox.is_empty:
                        await trio.sleep(min(max(self.channel.outbox.latency / 4, 0.001), TICK_S))
                carrying.cancel()
                if self.life.cancelled_caught and self.life.deadline < math.inf:
                    self.dialer.close()

    async def _dial(self) -> None:
        def is_dispensable() -> bool:
            return all(errand.is_dispensable for errand in self.errands)

        def note_fault(fault: Exception) -> None:
            for errand in self.errands:
                errand.note_fault(fault)

        while True:
            try:
                await self.pool.run(is_dispensable, note_fault)
            except Exception as error:
                self.channel.in_use = False
                for errand in self.errands:
                    errand.fail(error)
                await self.channel.tick()

    def _accept(self, head: bytes, size: int) -> Slot | None:
        answer, number = messages.decode_head(head)
        errand, hear = self.requests.get(number, (None, None))
        return errand.accept(hear, number, answer, size) if errand and hear else None


class Client:
    """One fetch's way to one peer. It takes a line when it needs one. Use it in the trio thread."""

    def __init__(self, lines: Lines, dialer: Dialer) -> None:
        self._lines, self._dialer = lines, dialer
        self._line: Line | None = None
        self._received: Counter[str] = Counter()
        self._label = dialer.label
        self._path: str | None = None
        self.name = dialer.label
        """Unlike the label, it stays the same."""
        self._dialled = 0

    @property
    def line(self) -> Line:
        if self._line is None:
            self._line = line = self._lines.take(self._dialer)
            self._received.subtract(line.channel.traffic.received_by_path())
            self._dialled = line.pool.dialled
        return self._line

    @property
    def lanes(self) -> int:
        return self._line.channel.lanes if self._line else 0

    @property
    def round_trip(self) -> float:
        return self._line.pool.newest.round_trip if self._line and self._line.pool.newest else 0.0

    @property
    def label(self) -> str:
        return self._line.pool.label if self._line and self._line.pool.newest else self._label

    @property
    def path(self) -> str | None:
        """That of the newest lane. None until the peer has been reached."""
        line = self._line
        if line and line.pool.newest and (self._path or line.pool.dialled > self._dialled or self.received_by_path()):
            self._path, self._label = line.pool.newest.path, line.pool.label
        return self._path

    def received_by_path(self) -> Counter[str]:
        """All the bytes that have ever come."""
        return self._received + (self._line.channel.traffic.received_by_path() if self._line else Counter())

    def tell(self, message: Message) -> None:
        """It has no answer. If the line is down, it is not dialled for this."""
        if self._line is not None:
            self._line.channel.send(messages.encode(message, id=next(self._line.numbers)))

    async def gossip(self, request: Gossip, size: int) -> tuple[Message, memoryview]:
        """Its answer has no payload, or one of this size. It waits for as long as the peer can be reached."""

        def check(_: Message, told: int) -> None:
            if told not in (0, size):
                raise ProtocolError("the peer sent a list of chunks that does not fit the manifest.")

        async with self.errand(PeerHealth(math.inf, lambda: True), str) as errand:
            return await errand.ask(request, check)

    def close(self, *, warm: bool = False) -> None:
        """Hang up, or leave the line `warm` for another fetch. A later request takes a line again."""
        if (line := self._line) is not None:
            self._path, self._received, self._line = self.path, self.received_by_path(), None
            self._lines.keep(line) if warm else line.close()

    @contextlib.asynccontextmanager
    async def errand(self, health: PeerHealth, where: Callable[[], str]) -> AsyncIterator[Errand]:
        """When the block ends, its requests are cancelled, and nothing more is written for them.

        `where` is for errors, as in "while waiting for the manifest".
        """
        line = self.line
        line.errands.add(errand := Errand(self, line, health, where))
        line.channel.in_use = True
        line.channel.stop_dozing() if line.channel.lanes else line.channel.wake()
        try:
            yield errand
        finally:
            line.errands.remove(errand)
            line.channel.in_use &= bool(line.errands)
            await errand.withdraw()
            errand.errors.clear()  # their tracebacks lead back to it, and to the store


class Errand:
    """The requests that one task waits for. Any thread may use `send`, `end`, `fail` and `wake`."""

    def __init__(self, client: Client, line: Line, health: PeerHealth, where: Callable[[], str]) -> None:
        self.channel, self._client, self._line = line.channel, client, line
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
        return self._client.path is None or self._health.is_dispensable()

    @property
    def arrived(self) -> int:
        """The bytes of answers that are not whole yet."""
        with self._lock:
            return sum(min(slot.filled or slot.heard, len(slot.buffer)) for slot in self._slots)

    def send(self, request: Message, hear: Hear) -> int:
        """Returns the request's number."""
        with self._lock:
            number = next(self._line.numbers)
            if not self._is_over:
                self._open.add(number)
                self._line.requests[number] = self, hear
                self.channel.send(messages.encode(request, id=number), tag=number)
        return number

    def end(self, number: int, *, cancel: bool = False) -> None:
        """No further answer is taken. With `cancel`, the peer may still owe some."""
        with self._lock:
            self._open.discard(number)
            slots = [slot for slot, its in self._slots.items() if its == number and slot.is_open] if cancel else []
            for slot in slots:
                slot.is_open = False
            if (self._line.requests.pop(number, None) or slots) and cancel:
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
        if self._client.path is None and isinstance(fault, SyncError):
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
        has_dialled = self._has_faulted or self._line.pool.newest is not None
        is_owed = has_dialled and (bool(self._open or self._slots) or not self.channel.lanes)
        if stall := self._health.check(self.channel.clock, heard, owed=is_owed):
            raise self._health.error(stall, f"Peer {self._client.label} ({self._client.path})", self._where())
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
