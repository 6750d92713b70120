"""The door: an identity that belongs to the group, and that whoever leads registers at the relays.

So a ticket that names it goes on working when every machine that it names has gone.
"""

from __future__ import annotations

import functools
import socket
from collections.abc import Awaitable, Callable, Sequence

import trio
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._net.connection import RELAYED, Connection
from p2psync._net.control.rpc_channel import KEEPALIVE_S, RpcChannel
from p2psync._net.dial.initiator import Initiator
from p2psync._net.lane import Lane
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, Listener
from p2psync._net.relay.client import RelayClient
from p2psync._net.relay.registration import Registration
from p2psync._wire import handshake
from p2psync._wire.keys import KEY_BYTES, selector
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import Ticket

# The leaders of two sides of a partition take the registration from each other, and do so no more often than this.
_TURN_S = 2.0


class _Relay(RelayClient):
    _next_turn = float("-inf")

    async def register(self, connection: Connection) -> RpcChannel:
        await trio.sleep_until(self._next_turn)
        self._next_turn = trio.current_time() + _TURN_S
        return await super().register(connection)


class Door:
    def __init__(self, secret: bytes, relays: Sequence[Ticket]) -> None:
        def derive(purpose: str) -> bytes:
            return blake3(secret, derive_key_context=f"p2psync 1 door {purpose}").digest(KEY_BYTES)

        self.secret, self.relays, self.key = secret, tuple(relays), derive("key")
        self._static = static = X25519PrivateKey.from_private_bytes(derive("identity"))
        self._clients = [_Relay(Initiator(r, static, self.key, HANDSHAKE_TIMEOUT_S), lambda *_: None) for r in relays]
        own = public_key(static)
        self.ticket = Ticket((), own, self.key, None, tuple(client.ticket_for(own) for client in self._clients))

    async def keep(
        self, serve: Callable[[Lane], Awaitable[None]], spawn: Callable[[Callable[[], Awaitable[object]]], object]
    ) -> None:
        """Until cancelled. The lanes that have come through it go on."""

        async def dispatch(connection: Connection) -> None:
            if connection.session.role == handshake.LANE:
                await serve(connection.lane())

        def admit(sock: socket.socket) -> None:
            spawn(functools.partial(listener.admit, sock, "the door", RELAYED))

        listener = Listener(lambda: handshake.respond(self._static, {selector(self.key): self.key}.get), dispatch)
        async with trio.open_nursery() as nursery:
            for client in self._clients:
                nursery.start_soon(Registration(client, admit, KEEPALIVE_S).run)
