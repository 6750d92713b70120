"""The ways to a peer that need no introduction."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Sequence

from p2psync._errors import UnreachableError
from p2psync._net.connection import DIRECT, RELAYED, SSH, TUNNEL, Carrier, Connection
from p2psync._net.context import NetContext
from p2psync._net.dial.dialer import STAGGER_S, labelled, race
from p2psync._net.dial.direct import Direct
from p2psync._net.dial.initiator import Call, OpenSocket
from p2psync._net.relay.client import RelayClient
from p2psync._wire.handshake import LANE
from p2psync._wire.ticket import Ticket


@dataclasses.dataclass(frozen=True, eq=False)
class Route:
    path: str
    open: Callable[[Call], Awaitable[Connection]]


class Routes:
    """To its addresses, through its relays, and through a tunnel or SSH if there is one."""

    def __init__(self, context: NetContext, ticket: Ticket, tunnel: OpenSocket | None = None) -> None:
        self.initiator = context.initiator(ticket)
        # The ticket's word on who may dial loopback holds for its relays too.
        self.relays = [context.relay_client(dataclasses.replace(r, host=ticket.host or r.host)) for r in ticket.relays]
        direct = Direct(self.initiator)
        self.direct, self.close = Route(DIRECT, direct.open), direct.close
        self.detours = [Route(RELAYED, self._relayed)] if self.relays else []
        if tunnel is not None:
            self.detours.append(Route(TUNNEL, functools.partial(self._tunnelled, tunnel, TUNNEL)))
        self._carriers = context.carriers
        if self.carrier is not None:
            self.detours.append(Route(SSH, self._carried))

    @property
    def carrier(self) -> Carrier | None:
        """A new session replaces the last."""
        return self._carriers.get(self.initiator.ticket.public_key or b"")

    async def first_of(self, routes: Sequence[Route], call: Call, *, stagger: float = STAGGER_S) -> Connection:
        """Race them. If all fail, the error has a reason under the name of each."""

        async def attempt(route: Route) -> Connection:
            with labelled(route.path) if len(routes) > 1 else contextlib.nullcontext():
                return await route.open(call)

        attempts = [functools.partial(attempt, route) for route in routes]
        return await race(attempts, stagger=stagger, heading=f"no path to peer {self.initiator.label} worked")

    async def _relayed(self, call: Call) -> Connection:
        attempts = [functools.partial(self._through, relay, call) for relay in self.relays]
        return await race(attempts, heading="no relay worked")

    async def _through(self, relay: RelayClient, call: Call) -> Connection:
        dial = functools.partial(relay.dial, small_segments=call.small_segments)
        connection = await self.initiator.call(dial, f"peer {self.initiator.label} behind {relay.name}", RELAYED, call)
        self.relays.sort(key=lambda other: other is not relay)
        return connection

    async def _carried(self, call: Call) -> Connection:
        assert self.carrier is not None
        return await self._tunnelled(functools.partial(self.carrier.open, bulk=call.role == LANE), SSH, call)

    async def _tunnelled(self, tunnel: OpenSocket, path: str, call: Call) -> Connection:
        try:
            return await self.initiator.call(tunnel, f"peer {self.initiator.label}", path, call)
        except OSError as error:
            raise UnreachableError(f"no stream to peer {self.initiator.label}: {error.strerror or error}.") from None
