"""The links that other nodes have opened to this one."""

from __future__ import annotations

import trio

from p2psync._net.connection import Connection
from p2psync._net.context import NetContext
from p2psync._net.control.control_connection import ControlConnection
from p2psync._wire.ticket import format_ticket

# Each holds a descriptor, as the lanes and the strangers do. The second half is not for holders of grants.
MAX_LINKS = 256


class InboundLinks:
    def __init__(self, context: NetContext) -> None:
        self._context = context
        self._standing: dict[bytes, ControlConnection] = {}
        self._count = 0
        self._changed = trio.Event()

    async def serve(self, connection: Connection) -> None:
        in_swarm = connection.session.key == self._context.keyring.swarm_key
        if self._count >= (MAX_LINKS if in_swarm else MAX_LINKS // 2):
            return
        self._count += 1
        try:
            link = await ControlConnection.accept(self._context, connection)
            await (self._keep(link) if link.hello.standing else link.run())
        finally:
            self._count -= 1

    async def _keep(self, link: ControlConnection) -> None:
        if stale := self._standing.get(link.peer_key):
            stale.close()
        self._standing[link.peer_key] = link
        self._changed.set()
        self._changed = trio.Event()
        try:
            await link.run()
        finally:
            if self._standing.get(link.peer_key) is link:
                del self._standing[link.peer_key]

    def standing(self, peer_key: bytes | None) -> ControlConnection | None:
        """The link that this peer keeps open with `connect`."""
        link = self._standing.get(peer_key or b"")
        return link if link and not link.closed else None

    async def wait_for(self, peer_key: bytes | None) -> ControlConnection:
        while (link := self.standing(peer_key)) is None:
            await self._changed.wait()
        return link

    async def first_ticket(self) -> str:
        """Wait until a peer connects. Returns the ticket that it hands over, or else one without a key."""
        while not self._standing:
            await self._changed.wait()
        link = next(iter(self._standing.values()))
        return link.hello.ticket or format_ticket(link.ticket)
