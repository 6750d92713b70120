"""What all of a node's connections share."""

from __future__ import annotations

import logging
import socket
from collections.abc import Awaitable, Callable

import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._net.connection import Carrier
from p2psync._net.control.rendezvous import Rendezvous
from p2psync._net.control.rpc_channel import KEEPALIVE_S
from p2psync._net.dial.initiator import Initiator
from p2psync._net.keyring import Keyring
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, Listener
from p2psync._net.local_addresses import LocalAddresses
from p2psync._net.relay.client import RelayClient
from p2psync._options import Settings
from p2psync._wire.ticket import Ticket

logger = logging.getLogger("p2psync")

# Noticing a dead connection takes two keepalives, which leaves most of the stall timeout for replacing it.
_KEEPALIVES_PER_STALL = 6
_MIN_KEEPALIVE_S = 0.5
# Connections being made at the request of other peers. Each takes a few descriptors.
_MAX_REQUESTS = 32
# Holders of grants have their own allowance, so that they cannot keep the swarm waiting.
_MAX_GRANTEE_REQUESTS = 12


class NetContext:
    def __init__(self, settings: Settings, static: X25519PrivateKey, keyring: Keyring, local: LocalAddresses) -> None:
        self.static = static
        self.keyring = keyring
        self.local = local
        self.timeout = min(settings.stall_timeout, HANDSHAKE_TIMEOUT_S)
        self.keepalive = min(max(settings.stall_timeout / _KEEPALIVES_PER_STALL, _MIN_KEEPALIVE_S), KEEPALIVE_S)
        self.carriers: dict[bytes, Carrier] = {}
        """By the peer's public key."""
        self.callbacks = Rendezvous()
        self.requests = trio.CapacityLimiter(_MAX_REQUESTS)
        self.grantee_requests = trio.CapacityLimiter(_MAX_GRANTEE_REQUESTS)
        self.relays = [self.relay_client(ticket) for ticket in settings.relays]
        self._running: tuple[trio.Nursery, Listener] | None = None

    def initiator(self, ticket: Ticket) -> Initiator:
        return Initiator(ticket, self.static, self.keyring.swarm_key, self.timeout)

    def relay_client(self, ticket: Ticket) -> RelayClient:
        return RelayClient(self.initiator(ticket), self.local.note_observed)

    def start(self, nursery: trio.Nursery, listener: Listener) -> None:
        self._running = nursery, listener

    @property
    def listener(self) -> Listener:
        assert self._running is not None
        return self._running[1]

    def spawn(self, work: Callable[[], Awaitable[object]]) -> None:
        """Run something in the background, until the node closes at the latest."""

        async def guarded() -> None:
            try:
                await work()
            except Exception:  # one connection must not take down the node, nor the training run around it
                logger.exception("a background task of the network failed")

        assert self._running is not None
        try:
            self._running[0].start_soon(guarded)
        except RuntimeError:
            logger.debug("the node closed before a background task could start")

    def admit(self, sock: socket.socket, host: str, path: str) -> None:
        """Serve a connection that we made, as if it had come in."""
        self.spawn(lambda: self.listener.admit(sock, host, path))
