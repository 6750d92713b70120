"""The ways to a peer that have to be arranged with it first, over a link."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections.abc import Awaitable, Callable

import trio

from p2psync._errors import UnreachableError
from p2psync._net.connection import DIRECT, PUNCHED, RELAYED, REVERSED, Connection
from p2psync._net.context import NetContext
from p2psync._net.control.control_connection import LINK_CALL, ControlConnection
from p2psync._net.control.inbound_links import InboundLinks
from p2psync._net.control.rpc_channel import ChannelLost
from p2psync._net.dial.direct import Direct
from p2psync._net.dial.initiator import Call
from p2psync._net.dial.redial import COMEBACK_S
from p2psync._net.dial.routes import Route, Routes


class Introduced:
    """Uses the link that the peer keeps open, or else opens one by a detour."""

    def __init__(self, context: NetContext, inbound: InboundLinks, routes: Routes) -> None:
        self._context = context
        self._inbound = inbound
        self._routes = routes
        self._ticket = routes.initiator.ticket
        self._own_link: ControlConnection | None = None
        self._opening = trio.Lock()
        self.reversed = Route(REVERSED, self._reversed)
        self.punched = Route(PUNCHED, self._punched)
        self.relayed_back = Route(RELAYED, self._relayed_back)
        """For a peer that has reached us through one of our own relays."""
        self.moved = Route(DIRECT, self._moved)
        """To the addresses that the peer has, or may have, beyond those in its ticket."""

    @property
    def standing_link(self) -> ControlConnection | None:
        return self._inbound.standing(self._ticket.public_key)

    def close(self) -> None:
        if self._own_link is not None:
            self._own_link.close()

    async def is_promising(self) -> bool:
        """Whether a reversed or a punched lane is likely enough to wait for. Both are tried in any case."""
        local = self._context.local
        return local.may_be_reachable or not (local.changes_ports or (await self._link()).hello.changes_ports)

    async def _reversed(self, call: Call) -> Connection:
        if not self._context.local.port:
            raise UnreachableError("this node accepts no connections. Start it with listen=.")
        return await self._call(
            REVERSED, call, lambda to: to.callback(relayed=False, small_segments=call.small_segments)
        )

    async def _relayed_back(self, call: Call) -> Connection:
        return await self._call(RELAYED, call, lambda to: to.callback(relayed=True, small_segments=call.small_segments))

    async def _punched(self, call: Call) -> Connection:
        return await self._call(PUNCHED, call, lambda to: to.punch(small_segments=call.small_segments))

    async def _moved(self, call: Call) -> Connection:
        told = (await self._link()).ticket
        addresses = tuple(address for address in told.addresses if address not in self._ticket.addresses)
        ticket = dataclasses.replace(told, addresses=addresses, key=self._ticket.key)
        return await Direct(self._context.initiator(ticket)).open(call)

    async def _call(
        self, path: str, call: Call, arrange: Callable[[ControlConnection], Awaitable[socket.socket]]
    ) -> Connection:
        initiator = self._routes.initiator
        return await initiator.call(functools.partial(self._arranged, arrange), f"peer {initiator.label}", path, call)

    async def _arranged(self, arrange: Callable[[ControlConnection], Awaitable[socket.socket]]) -> socket.socket:
        try:
            return await arrange(await self._link())
        except ChannelLost:  # a link can lie dead for a while before anybody notices
            return await arrange(await self._link())

    async def _link(self) -> ControlConnection:
        if link := self.standing_link:
            return link
        if not self._routes.detours:
            with trio.move_on_after(COMEBACK_S):
                return await self._inbound.wait_for(self._ticket.public_key)
            raise UnreachableError(f"peer {self._routes.initiator.label} is no longer connected to this node.")
        async with self._opening:
            if self._own_link is None or self._own_link.closed:
                connection = await self._routes.first_of(self._routes.detours, LINK_CALL)
                self._own_link = await ControlConnection.open(self._context, connection, self._routes)
                self._context.spawn(self._own_link.run)
            return self._own_link
