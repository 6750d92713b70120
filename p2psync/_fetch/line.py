"""A fetch's channel to a donor, which may outlast the fetch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

import trio

from p2psync._channel.channel import Pace
from p2psync._channel.health import SILENT_S, TICK_S, PeerHealth
from p2psync._channel.lane_count import FAR_S, MAX_WITHOUT_BBR, MOST_AT_START
from p2psync._channel.pool import LanePool
from p2psync._errors import ProtocolError
from p2psync._fetch.errand import Desk, Errand
from p2psync._net.connection import DETOURS, RELAYED, SSH
from p2psync._net.dial.dialer import Dialer
from p2psync._net.lane import Lane
from p2psync._options import Settings
from p2psync._wire import messages
from p2psync._wire.messages import Gossip, Message

# Each lane that is kept warm costs a descriptor and two sleeping threads, at both ends.
_WARM_LANES, _WARM_S = 128, 15.0
# A lane through a relay holds a place there. So it waits only for a fetch that follows at once, as a checkpoint's do.
_RELAYED_WARM_S = 1.0


def _worth_keeping(lane: Lane | None) -> float:
    """For how many seconds."""
    if lane is None or (lane.path != SSH and lane.distance < FAR_S):
        return 0
    if lane.path == RELAYED:
        return _RELAYED_WARM_S
    return _WARM_S if lane.path == SSH or lane.path not in DETOURS else 0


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
        """For the next fetch, if its lanes were dear."""
        seconds, ticket = _worth_keeping(line.pool.newest), line.dialer.ticket
        if not seconds or ticket is None or ticket in self._warm:
            return line.close(flush=True)
        self._warm[ticket], line.channel.most = line, MOST_AT_START
        line.life.deadline = trio.current_time() + seconds
        while sum(min(other.channel.lanes, MOST_AT_START) for other in self._warm.values()) > _WARM_LANES:
            self._warm.pop(next(iter(self._warm))).close(flush=True)

    async def _run(self, line: Line) -> None:
        try:
            await line.run()
        finally:
            if self._warm.get(line.dialer.ticket) is line:
                del self._warm[line.dialer.ticket]


class Line(Desk):
    """A channel to a donor that dials its own lanes, until its `life` ends."""

    def __init__(self, dialer: Dialer, settings: Settings, pace: Pace | None) -> None:
        super().__init__(settings)
        self.dialer, channel = dialer, self.channel
        channel.in_use, channel.demand, channel.receive_pace = False, 0, pace
        self.pool = LanePool(dialer, channel)
        self.life = trio.CancelScope()
        self.errands: set[Errand] = set()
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
            line.channel.traffic.begin_transfer()
            self._received.subtract(line.channel.traffic.received_by_path())
            self._dialled = line.pool.dialled
        return self._line

    @property
    def lanes(self) -> int:
        return self._line.channel.lanes if self._line else 0

    @property
    def was_dialled(self) -> bool:
        return bool(self._line and self._line.pool.newest)

    @property
    def round_trip(self) -> float:
        return self._line.pool.newest.round_trip if self._line and self._line.pool.newest else 0.0

    @property
    def key(self) -> bytes:
        """The public key that the peer has proved to be its own, once it has been reached."""
        return self._line.pool.newest.peer_key if self._line and self._line.pool.newest else b""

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
        if line.channel.lanes:
            line.channel.stop_dozing()
        else:
            line.channel.wake()
        try:
            yield errand
        finally:
            line.errands.remove(errand)
            line.channel.in_use &= bool(line.errands)
            await errand.withdraw()
            errand.errors.clear()  # their tracebacks lead back to it, and to the store
