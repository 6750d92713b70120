"""The dialling side of the handshake, over a socket from anywhere."""

from __future__ import annotations

import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync._errors import NotAuthorizedError, ProtocolError, SyncError, UnreachableError, naming
from p2psync._net.connection import Connection, closed_on_error
from p2psync._net.dial import diagnosis
from p2psync._net.dial.dialer import KeyRefusedError, Spares
from p2psync._net.interfaces import host_id
from p2psync._net.lane import LANE_FAULTS, explain_fault
from p2psync._net.sockets import Handshake
from p2psync._wire import handshake
from p2psync._wire.address import Address
from p2psync._wire.keys import peer_name
from p2psync._wire.ticket import Ticket

OpenSocket = Callable[[], Awaitable[socket.socket]]

# Little that is said before the handshake ends is authenticated, and one damaged byte can look like another peer.
_ATTEMPTS = 3
_RETRY_PAUSE_S = 0.05
_FAULTS = (*LANE_FAULTS, handshake.Foreign, handshake.Refused, handshake.WrongPeer, handshake.WrongRole, ProtocolError)


class Call(NamedTuple):
    """What sets one connection to a peer apart from the others."""

    role: str = handshake.LANE
    key: bytes | None = None
    """In place of the ticket's."""
    small_segments: bool = False
    source_port: int = 0
    spares: Spares | None = None


class Mute(Exception):
    """An address hung up every time, without a word."""


class Initiator:
    """Proves who we are to the node or relay that a ticket names, and checks that it is that one."""

    def __init__(self, ticket: Ticket, static: X25519PrivateKey, own_key: bytes, timeout: float) -> None:
        self.ticket = ticket
        self.timeout = timeout
        self.label = peer_name(ticket.public_key) if ticket.public_key else str(ticket.addresses[0])
        self._static = static
        self._key = ticket.key or own_key

    @property
    def may_dial_loopback(self) -> bool:
        return self.ticket.host in (None, host_id())

    async def call(self, open_socket: OpenSocket, where: Address | str, path: str, call: Call) -> Connection:
        """`where` names the far end in errors. Raises a `SyncError`, `Mute`, or what `open_socket` raises."""
        attempts_left = _ATTEMPTS
        while True:
            attempts_left -= 1
            sock = await open_socket()
            attempt = Handshake(sock)
            script = handshake.initiate(self._static, call.key or self._key, self.ticket.public_key, call.role)
            try:
                with closed_on_error(sock), trio.fail_after(self.timeout):
                    sock.setblocking(False)
                    return Connection(sock, await attempt.run(script), path, attempt.round_trip)
            except trio.TooSlowError:
                raise diagnosis.silent(where, self.timeout, connected=True) from None
            except _FAULTS as fault:
                if not attempts_left or isinstance(fault, handshake.Refused):
                    raise self._explain(where, fault, attempt.heard, call.role) from None
            await trio.sleep(_RETRY_PAUSE_S)

    def _explain(self, where: Address | str, fault: Exception, heard: bytes, role: str) -> SyncError | Mute:
        if isinstance(fault, handshake.Refused):
            remedy = (
                "The ticket's key has been replaced: ask for a new ticket."
                if self.ticket.key
                else "Give both nodes the same key (key= or P2PSYNC_KEY), or use the peer's ticket."
            )
            kind = KeyRefusedError if self.ticket.public_key else NotAuthorizedError
            return kind(f"{where} refused the key. {remedy}")
        if isinstance(fault, handshake.WrongPeer) and role == handshake.RELAY:
            return NotAuthorizedError(
                f"{where} is a p2psync relay, but not relay {self.label} that the ticket names. A relay that "
                "restarts without --identity gets new keys: give its nodes its new ticket."
            )
        if isinstance(fault, handshake.WrongPeer):
            return NotAuthorizedError(
                f"{where} is a p2psync node, but not peer {self.label} that the ticket names. If the peer "
                "was restarted, ask for its new ticket; with identity= a ticket survives restarts."
            )
        if isinstance(fault, handshake.WrongRole):
            return diagnosis.wrong_role(where, wanted_relay=role == handshake.RELAY)
        if isinstance(fault, ProtocolError):
            return naming(str(where), fault)
        if isinstance(where, Address) and not heard.startswith(handshake.MAGIC):
            return diagnosis.foreign(where, heard) if heard else Mute()
        return UnreachableError(
            f"{where} is a p2psync peer, but the handshake failed: {explain_fault(fault)}. Try again."
        )
