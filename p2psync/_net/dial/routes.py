"""The ways to a peer that need no introduction."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

from p2psync._errors import SyncError, UnreachableError
from p2psync._net.connection import DIRECT, RELAYED, TUNNEL, Connection
from p2psync._net.context import NetContext
from p2psync._net.dial.dialer import STAGGER_S, race
from p2psync._net.dial.direct import Direct
from p2psync._net.dial.initiator import Call, OpenSocket
from p2psync._net.relay.client import RelayClient
from p2psync._wire.ticket import Ticket


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    path: str
    open: Callable[[Call], Awaitable[Connection]]


class Routes:
    """To its addresses, through its relays, and through a tunnel if there is one."""

    def __init__(self, station: NetContext, ticket: Ticket, tunnel: OpenSocket | None = None) -> None:
        self.caller = station.caller(ticket)
        # The ticket's word on who may dial loopback holds for its relays too.
        self.relays = [station.relay_client(dataclasses.replace(r, host=ticket.host or r.host)) for r in ticket.relays]
        self.direct = Route(DIRECT, Direct(self.caller).open)
        self.detours = [Route(RELAYED, self._relayed)] if self.relays else []
        if tunnel is not None:
            self.detours.append(Route(TUNNEL, functools.partial(self._tunnelled, tunnel)))

    async def first_of(self, routes: Sequence[Route], call: Call, *, stagger: float = STAGGER_S) -> Connection:
        """Race them. If all fail, the error has a reason under the name of each."""

        async def attempt(route: Route) -> Connection:
            try:
                return await route.open(call)
            except SyncError as error:
                raise type(error)(f"{route.path}: {error}" if len(routes) > 1 else str(error)) from None

        attempts = [functools.partial(attempt, route) for route in routes]
        return await race(attempts, stagger=stagger, heading=f"no path to peer {self.caller.label} worked")

    async def _relayed(self, call: Call) -> Connection:
        attempts = [functools.partial(self._through, relay, call) for relay in self.relays]
        return await race(attempts, heading="no relay worked")

    async def _through(self, relay: RelayClient, call: Call) -> Connection:
        dial = functools.partial(relay.dial, small_segments=call.small_segments)
        connection = await self.caller.call(dial, f"peer {self.caller.label} behind {relay.name}", RELAYED, call)
        self.relays.sort(key=lambda other: other is not relay)
        return connection

    async def _tunnelled(self, tunnel: OpenSocket, call: Call) -> Connection:
        try:
            return await self.caller.call(tunnel, f"peer {self.caller.label}", TUNNEL, call)
        except OSError as error:
            raise UnreachableError(f"no stream to peer {self.caller.label}: {error.strerror or error}.") from None
