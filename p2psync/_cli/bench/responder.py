"""The end of a measurement that waits, and does what the probe asks."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import trio

from p2psync._channel import turn_away
from p2psync._cli.bench import plain_tcp
from p2psync._cli.bench.end import End
from p2psync._cli.bench.words import BOTH, BULK, DOWN, OVER, TALK, Ask, Busy, Load, PlainPort, Spoilt, Word
from p2psync._net.connection import DIRECT
from p2psync._net.lane import Lane
from p2psync._node.api import TICK_S, Core
from p2psync._wire.messages import NO_STATE, Attach

# A probe that has asked nothing for this long is sent no more, and keeps no other waiting.
_ABSENT_S = 5.0


class Responder:
    """It serves those who have the node's ticket, one at a time, until the node closes."""

    def __init__(self, core: Core, load: Load | None = None) -> None:
        self._core, self._load = core, load
        self._visits: dict[bytes, _Visit] = {}
        for service in (BULK, TALK):
            core.server.services.register(service, functools.partial(self._serve, service))

    async def _serve(self, service: str, peer: bytes, lane: Lane) -> None:
        if not isinstance(attach := await lane.run(lane.receive), Attach):
            return await turn_away(lane, NO_STATE, "a lane must begin by naming its channel.")
        if (visit := self._visits.get(peer)) is None:
            self._visits[peer] = visit = _Visit(self._core, self._load, self._clear_for)
            self._core.network.spawn(visit.run)
        visit.lanes += 1
        try:
            await (visit.end.bulk if service == BULK else visit.end.talk).serve(lane, attach)
        finally:
            visit.lanes -= 1
            if not visit.lanes:
                self._visits.pop(peer).life.cancel()

    def _clear_for(self, visit: _Visit) -> bool:
        """False if another is measuring. Those that have had their turn end, so only one holds memory and a port."""
        others = [other for other in self._visits.values() if other is not visit and other.is_welcome]
        if any(other.is_measuring for other in others):
            return False
        for other in others:
            other.life.cancel()
        return True


class _Visit:
    def __init__(self, core: Core, load: Load | None, clear_for: Callable[[_Visit], bool]) -> None:
        self.end, self.life, self.lanes = End(core.settings, self._hear), trio.CancelScope(), 0
        self._listen, self._load, self._clear_for = core.settings.listen, load, clear_for
        self._closing = contextlib.ExitStack()
        self._newest, self._asked_at = -1, -math.inf
        self.is_welcome = False

    @property
    def is_measuring(self) -> bool:
        return trio.current_time() - self._asked_at < _ABSENT_S

    async def run(self) -> None:
        with self.life, self._closing:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.end.run)
                while self.end.fault is None:
                    if not self.is_measuring:
                        self.end.play(sends=False, in_step=False)
                    await trio.sleep(TICK_S)
                self._tell(Spoilt())
                with trio.move_on_after(_ABSENT_S):
                    await self.end.talk.flush()
                self.life.cancel()

    def _hear(self, ask: Word) -> None:
        if not isinstance(ask, Ask) or ask.number <= self._newest or self.life.cancel_called:
            return
        if not self.is_welcome:
            if not self._clear_for(self):
                return self._tell(Busy())
            self._welcome()
        self._newest, self._asked_at = ask.number, -math.inf if ask.leg == OVER else trio.current_time()
        self.end.play(sends=ask.leg in (DOWN, BOTH), in_step=ask.leg == BOTH)
        self._tell(self.end.reading(ask.number))

    def _tell(self, word: Word) -> None:
        if self.end.talk.outbox.messages < _ABSENT_S / TICK_S:  # or else the probe reads none
            self.end.tell(word)

    def _welcome(self) -> None:
        self.is_welcome = True
        self.end.admit()
        if self._load is not None:
            self.end.tell(self._load)
        if self._listen is not None and self.end.talk.path == DIRECT:
            with contextlib.suppress(OSError):  # that costs only the comparison
                plain = plain_tcp.Sender(self._listen.host)
                self._closing.callback(plain.close)
                self.end.tell(PlainPort(plain.port, plain.token))
