"""The end of a measurement that dials, and leads the other through its legs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import trio

from p2psync._channel import Channel
from p2psync._channel.pool import LanePool
from p2psync._cli.bench import plain_tcp
from p2psync._cli.bench.end import SPOILT, End
from p2psync._cli.bench.findings import Leg, Record, enough_bytes, has_enough, is_over
from p2psync._cli.bench.load import of_size
from p2psync._cli.bench.words import BOTH, DOWN, OVER, REST, UP, Ask, Busy, Load, PlainPort, Reading, Spoilt, Word
from p2psync._errors import LimitExceededError, NoStateError, ProtocolError, StalledError, UnreachableError, ungrouped
from p2psync._net.connection import DIRECT
from p2psync._node.api import Core
from p2psync._threads import run_sync
from p2psync._wire.ticket import Ticket

DEFAULT_SIZE = 10**9
# The first leg also has to find its number of lanes. With the plain stream, they come to under 20 s.
LEGS = {DOWN: 7.0, UP: 5.0, BOTH: 5.0}
_PLAIN_S = 2.5
_IDLE_ASKS = 4
# Asking more often would take a noticeable share of a slow line.
_LEAST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.2
_SILENT_S = 10.0


class Probe:
    """Use it in the trio thread."""

    def __init__(self, core: Core, ticket: Ticket, load: Load | None, on_leg: Callable[[str], object]) -> None:
        """With no `load` it takes the responder's."""
        self._core, self._ticket, self._load, self._on_leg = core, ticket, load, on_leg
        self._end = End(core.settings, self._hear)
        self._end.admit()
        self._plain: PlainPort | None = None
        self._asked: list[tuple[float, Leg]] = []
        self._heard_at = 0.0

    async def run(self, began: float) -> Record:
        """`began` is when the command did, by `time.monotonic`."""
        end = self._end
        with contextlib.closing(self._core.dialer(self._ticket)) as dialer, ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(end.run)
                # Bulk goes first, so that over SSH it has the first connection, as a copy would.
                nursery.start_soon(self._dial, LanePool(dialer, end.bulk))
                await self._answer_on(end.bulk)
                start = time.monotonic() - began
                nursery.start_soon(self._dial, LanePool(dialer, end.talk))
                await self._answer_on(end.talk)
                record = await self._measure(start)
                self._ask(OVER, Leg())
                with trio.move_on_after(2 * record.round_trip + _LONGEST_PAUSE_S):
                    await end.talk.flush()
                nursery.cancel_scope.cancel()
        return record

    async def _dial(self, pool: LanePool) -> None:
        try:
            await pool.run(lambda: True)
        except (NoStateError, UnreachableError) as error:
            if self._end.fault is not None:
                raise self._end.fault from None
            if self._end.bulk.has_peer:
                raise StalledError("the other machine's bench has stopped, or the link to it is down.") from None
            if isinstance(error, UnreachableError):
                raise
            raise NoStateError(
                "that peer is not running a benchmark. Start it with: p2psync bench --listen :7000"
            ) from None

    async def _answer_on(self, channel: Channel) -> None:
        with trio.move_on_after(2 * self._core.settings.stall_timeout):  # a dial that fails says why, and sooner
            while not channel.has_peer:
                await trio.sleep(_LEAST_PAUSE_S)
            return
        raise StalledError("the other machine takes connections, but does not answer on them.")

    async def _measure(self, start: float) -> Record:
        self._heard_at, rest = time.monotonic(), Leg()
        while len(rest.there) < _IDLE_ASKS:
            self._ask(REST, rest)
            await trio.sleep(min(max(self._end.talk.outbox.round_trip / 2, _LEAST_PAUSE_S), _LONGEST_PAUSE_S))
        load, round_trip = self._load or of_size(DEFAULT_SIZE), min(rest.delays)
        plain_rate = await self._plain_rate(load.file_bytes)
        down, up, both = [await self._leg(name, load.file_bytes, round_trip) for name in LEGS]
        while min(len(leg.there) for leg in (down, up, both)) < 2:
            if self._heard_at > self._asked[-1][0]:
                raise StalledError("the other machine was silent for a part of the measurement. Run it again.")
            self._ask(REST, rest)
            await trio.sleep(_LONGEST_PAUSE_S)
        round_trip = min(delay for leg in (rest, down, up, both) for delay in leg.delays)
        path, is_local = self._end.bulk.path or DIRECT, rest.here[0].host == rest.there[0].host
        return Record(load, path, is_local, start, round_trip, plain_rate, down, up, both)

    async def _plain_rate(self, size: int) -> float | None:
        lanes = [worker.lane for worker in self._end.bulk.workers if worker.lane.path == DIRECT]
        if self._plain is None or not lanes:
            return None
        try:
            where = lanes[0].peer_host, self._plain.port, self._plain.token
            return await run_sync(plain_tcp.steady_rate, *where, enough_bytes(size), _PLAIN_S, abandon_on_cancel=True)
        except (OSError, OverflowError):
            return None

    async def _leg(self, name: str, size: int, round_trip: float) -> Leg:
        self._on_leg(name)
        end, leg, began = self._end, Leg(), time.monotonic()
        end.bulk.demand = 1 << 40 if name == DOWN else None  # so it has the lanes that a long fetch would
        end.play(sends=name != DOWN, in_step=name == BOTH)
        while True:
            self._ask(name, leg)
            passed = time.monotonic() - began
            is_early = len(leg.there) > _IDLE_ASKS and has_enough(leg.moved, passed, size, round_trip)
            if is_early or is_over(leg, passed, LEGS[name]):
                return leg
            await trio.sleep(min(max(passed / 8, _LEAST_PAUSE_S), _LONGEST_PAUSE_S))

    def _ask(self, name: str, leg: Leg) -> None:
        if self._end.fault is not None:
            raise self._end.fault
        if (now := time.monotonic()) - self._heard_at > _SILENT_S:
            raise StalledError(f"the other machine has not answered for {_SILENT_S:g} s. Is the link still up?")
        leg.here.append(self._end.reading())
        self._end.tell(Ask(len(self._asked), name))
        self._asked.append((now, leg))

    def _hear(self, word: Word) -> None:
        if isinstance(word, Reading) and word.number < len(self._asked):
            asked_at, leg = self._asked[word.number]
            if not leg.there or word.number > leg.there[-1].number:
                self._heard_at = time.monotonic()
                leg.there.append(word)
                leg.delays.append(self._heard_at - asked_at)
        elif isinstance(word, Load):
            self._load = self._load or word
        elif isinstance(word, PlainPort):
            self._plain = word
        elif isinstance(word, Busy):
            self._end.fault = LimitExceededError("somebody else is measuring the link to that machine. Wait for 20 s.")
        elif isinstance(word, Spoilt):
            self._end.fault = ProtocolError(f"on the other machine, {SPOILT}")
