"""Choosing the path for each lane of a fetch: any that works at first, and a better one as soon as it is found."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import NamedTuple

import trio

from p2psync._backoff import Backoff
from p2psync._errors import NotAuthorizedError, SyncError, UnreachableError
from p2psync._net.connection import DETOURS, SSH, Connection, closed_on_error
from p2psync._net.context import NetContext
from p2psync._net.control.inbound_links import InboundLinks
from p2psync._net.dial.dialer import KeyRefusedError, Spares, race
from p2psync._net.dial.initiator import Call, OpenSocket
from p2psync._net.dial.introduced import Introduced
from p2psync._net.dial.routes import Route, Routes
from p2psync._net.lane import Lane
from p2psync._wire.ticket import Ticket

# A mistimed punch deserves another try at once. A hopeless one should cost next to nothing.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 60.0
# A shortcut gets twice the time that it took when it was found, and at least this, before others join the race.
_MIN_HEAD_START_S = 1.5
# Some paths pass a handshake and then no data. A lane that falls silent before this much suggests one.
_PROVEN_BYTES = 256 << 10
# The detours then go first for about this long, and for twice as long each time that it happens again.
_FIRST_DOUBT_S = 3.0
# A punch is arranged over a detour, and takes up to three times as long as a lane takes to open there.
_PATIENCE, _MIN_PATIENCE_S = 5, 0.25

_NOT_INTRODUCED = "reversed and punched: not tried, as they have to be arranged over another path."
_NO_RELAY = (
    "relayed: the ticket names no relay. Start the peer with relay= (--relay), or have it connect to this node "
    "(node.connect, or serve --to)."
)


class _Shortcut(NamedTuple):
    """A route that has just worked, and that avoids the detours."""

    route: Route
    head_start: float


class PathDialer:
    """The `Dialer` for a ticket."""

    def __init__(
        self,
        context: NetContext,
        inbound: InboundLinks,
        ticket: Ticket,
        tunnel: OpenSocket | None,
        *,
        patient: bool = False,
    ) -> None:
        self._context = context
        self.routes = Routes(context, ticket, tunnel)
        self.introduced = Introduced(context, inbound, self.routes)
        self.label, self.ticket = self.routes.initiator.label, ticket
        self._call = Call()
        self._shortcut: _Shortcut | None = None
        self._shortcut_lost = trio.Event()
        self._without_shortcut: set[trio.CancelScope] = set()
        """The dials that begin again once there is one. A login may wait seconds for its turn."""
        self._spare: Connection | None = None
        self._patient, self._settle_at = patient, math.inf
        self._settled = trio.Event()
        """A shortcut has been found, or none is worth waiting for."""
        self._untried: set[Route] = set()
        self._search: trio.CancelScope | None = None
        self._closings = 0
        self._was_linked = False
        self._doubt = Backoff(_FIRST_DOUBT_S, _LONGEST_PAUSE_S)
        self._doubted_until = float("-inf")

    async def dial(self, spares: Spares | None = None) -> Lane:
        if self._spare is not None:
            spare, self._spare = self._spare, None
            return spare.lane()
        try:
            began = trio.current_time()
            connection = await self._open(spares)
            if connection.path in DETOURS and await self._finds_shortcut(connection, trio.current_time() - began):
                connection.close()
                return await self.dial()
            return connection.lane()
        except KeyRefusedError as error:
            raise NotAuthorizedError(str(error)) from None
        except NotAuthorizedError as error:
            # Private addresses repeat from site to site, so another node at one says nothing about the peer.
            if self.routes.detours or self._was_linked:
                raise UnreachableError(str(error)) from None
            raise

    def has_better_than(self, lane: Lane) -> bool:
        return self._shortcut is not None and lane.path in DETOURS

    def most_lanes_like(self, lane: Lane) -> float:
        return self.routes.carrier.most_lanes if lane.path == SSH and self.routes.carrier else math.inf

    def note_silence(self, lane: Lane) -> None:
        # A path-MTU black hole looks just like this. Small segments cure it, and cost 1% if it was something else.
        self._call = Call(small_segments=True)
        if lane.path in DETOURS:
            return
        self._lose_shortcut()
        if lane.received < _PROVEN_BYTES and not self._in_doubt():
            self._doubted_until = trio.current_time() + self._doubt.next()

    def close(self) -> None:
        self._closings += 1
        if self._search is not None:
            self._search.cancel()
            self._search = None
        self._lose_shortcut()
        self.introduced.close()
        self.routes.close()

    async def _finds_shortcut(self, detour: Connection, took: float) -> bool:
        """Only the first detour waits for one. That is once it has opened, so that a failure is not delayed."""
        if not self._patient:
            return False
        patience = min(_PATIENCE * took + _MIN_PATIENCE_S, self._context.timeout / 2)
        self._settle_at = min(self._settle_at, trio.current_time() + patience)
        with closed_on_error(detour), trio.move_on_at(self._settle_at):
            await self._settled.wait()
        return self._shortcut is not None

    def _in_doubt(self) -> bool:
        return trio.current_time() < self._doubted_until

    async def _open(self, spares: Spares | None) -> Connection:
        while (shortcut := self._shortcut) is None:
            with trio.CancelScope() as scope:
                self._without_shortcut.add(scope)
                try:
                    return await self._open_any(spares)
                finally:
                    self._without_shortcut.remove(scope)

        async def fall_back() -> Connection:
            if self._shortcut is shortcut:
                self._lose_shortcut()
            return await self._open_any()

        return await race(
            [functools.partial(shortcut.route.open, self._call), fall_back],
            stagger=shortcut.head_start,
            heading=f"no path to peer {self.label} worked",
        )

    async def _open_any(self, spares: Spares | None = None) -> Connection:
        routes, detours = [self.routes.direct], list(self.routes.detours)
        if link := self.introduced.standing_link:
            self._was_linked = True
            routes.append(self.introduced.reversed)
            if link.is_detour:
                detours.append(self.introduced.relayed_back)
        detours = [Route(detour.path, functools.partial(self._take_detour, detour)) for detour in detours]
        try:
            if detours and self._in_doubt():
                return await self.routes.first_of([*detours, *routes], self._call, stagger=_FIRST_DOUBT_S)
            return await self.routes.first_of([*routes, *detours], self._call._replace(spares=spares))
        except UnreachableError as error:
            if self.routes.initiator.ticket.public_key is None or link:
                raise
            if detours:
                raise UnreachableError(f"{error}\n  - {_NOT_INTRODUCED}", transient=error.transient) from None
            reasons = "direct: " + str(error).replace("\n", "\n    "), _NO_RELAY, _NOT_INTRODUCED
            raise UnreachableError("\n  - ".join([f"no path to peer {self.label} worked:", *reasons])) from None

    async def _take_detour(self, detour: Route, call: Call) -> Connection:
        if self.introduced.standing_link:
            self._start_search()
        closings, connection = self._closings, await detour.open(call._replace(spares=None))
        if closings == self._closings:
            self._start_search()  # no sooner, since its link could take the last place at a relay
        return connection

    def _start_search(self) -> None:
        if self._search is None:
            self._search = trio.CancelScope()
            self._context.spawn(functools.partial(self._search_shortcuts, self._search))

    async def _search_shortcuts(self, scope: trio.CancelScope) -> None:
        introduced = self.introduced
        best_first = [self.routes.direct, introduced.moved, introduced.reversed, introduced.punched]
        self._untried = set(best_first)
        with scope, contextlib.closing(introduced):
            async with trio.open_nursery() as nursery:
                for rank, route in enumerate(best_first):
                    nursery.start_soon(self._keep_trying, route, best_first[rank + 1 :])
                with contextlib.suppress(SyncError):
                    if not await introduced.is_promising():
                        self._settled.set()

    async def _keep_trying(self, route: Route, worse: list[Route]) -> None:
        """Each route has a task, so that one that hangs delays no other."""
        backoff = Backoff(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)
        while True:
            while self._shortcut is not None:
                await self._shortcut_lost.wait()
                backoff.reset()
            await trio.sleep_until(self._doubted_until)
            began = trio.current_time()
            try:
                connection = await route.open(self._call)
            except SyncError:
                self._untried.discard(route)
                if not self._untried:
                    self._settled.set()
                await trio.sleep(backoff.next())
                continue
            if self._search is not None and (self._shortcut is None or self._shortcut.route in worse):
                self._drop_spare()
                self._shortcut = _Shortcut(route, max(2 * (trio.current_time() - began), _MIN_HEAD_START_S))
                self._spare = connection
                self._settled.set()
                for dial in self._without_shortcut if self.routes.carrier else ():
                    dial.cancel()
            else:
                connection.close()

    def _lose_shortcut(self) -> None:
        self._shortcut = None
        self._drop_spare()
        self._shortcut_lost.set()
        self._shortcut_lost = trio.Event()

    def _drop_spare(self) -> None:
        if self._spare is not None:
            self._spare.close()
            self._spare = None
