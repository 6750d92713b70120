"""A node's place in the network: its keys, where it listens, and how it reaches others."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Awaitable, Callable

from p2psync._errors import SyncError
from p2psync._identity import Identity, load_identity, save_identity
from p2psync._net.dialer import Dialer, TcpDialer
from p2psync._net.interfaces import host_id, reachable_at
from p2psync._net.keyring import Keyring
from p2psync._net.lane import Lane
from p2psync._net.listener import Listener, bind
from p2psync._net.sockets import shut_down
from p2psync._options import Settings
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import Ticket


def _bind_preferring(address: Address, port: int) -> socket.socket:
    if port and not address.port:
        try:
            return bind(address._replace(port=port))
        except SyncError:
            pass  # taken meanwhile, and any free port was asked for
    return bind(address)


class Network:
    def __init__(self, settings: Settings) -> None:
        """Binds the port. Blocks, briefly."""
        listen, announce, identity_file = settings.listen, settings.announce, settings.identity
        stored = load_identity(identity_file) if identity_file else None
        identity = stored or Identity()
        self._socket = None if listen is None else _bind_preferring(listen, identity.port)
        try:
            if identity_file and stored is None:
                port = self._socket.getsockname()[1] if self._socket else 0
                identity = save_identity(identity_file, dataclasses.replace(identity, port=port))
        except BaseException:
            self.close()
            raise
        self.static = identity.static
        self.keyring = Keyring(settings.key or identity.swarm_key)
        self._timeout = settings.stall_timeout
        own = reachable_at(self._socket) if self._socket else []
        # Loopback is only for readers on this host, unless the user chose it, as for a tunnel.
        chose_loopback = len(own) == 1 or any(a.ip and a.ip.is_loopback for a in announce)
        self._host = None if chose_loopback or not own else host_id()
        self.addresses = tuple(dict.fromkeys([*own[:1], *announce, *own[1:]] if self._host else [*announce, *own]))

    def ticket(self, key: bytes | None) -> Ticket:
        return Ticket(self.addresses, public_key(self.static), key, self._host)

    def dialer(self, ticket: Ticket) -> Dialer:
        return TcpDialer(ticket, self.static, self.keyring.swarm_key, self._timeout)

    def listener(self, serve: Callable[[Lane], Awaitable[None]]) -> Listener:
        return Listener(lambda: handshake.respond(self.static, self.keyring.find), serve)

    async def run(self, listener: Listener) -> None:
        """Accept connections until cancelled."""
        if self._socket is not None:
            await listener.accept_forever(self._socket)

    def close(self) -> None:
        if self._socket is not None:
            shut_down(self._socket)
            self._socket.close()
