"""Accepting connections, and keeping strangers from crowding out peers."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import trio

from p2psync._errors import SyncError, shortage
from p2psync._identity import Identity, load_identity, save_identity
from p2psync._net.connection import DIRECT, TUNNEL, Connection
from p2psync._net.lane import LANE_FAULTS
from p2psync._net.sockets import Handshake, shut_down
from p2psync._wire.address import Address
from p2psync._wire.handshake import Foreign, Refused, Script, Session, WrongRole

logger = logging.getLogger("p2psync")

# With the lanes, this stays well inside the usual limit of 1,024 open files.
MAX_UNAUTHENTICATED = 256
# A few round trips on a link that also has to retransmit some of them.
HANDSHAKE_TIMEOUT_S = 10.0
# When out of descriptors, accepting again at once would only spin.
_ACCEPT_PAUSE_S = 0.1

Preface = Callable[[socket.socket], Awaitable[str | None]]
"""Reads what precedes the handshake on a tunnel. Returns whose it is, or None if no handshake follows."""


class OtherProtocol(NamedTuple):
    """One that shares the port. Its dialler speaks first."""

    first_byte: bytes
    serve: Callable[[socket.socket, str], Awaitable[None]]
    """Is given a connection of which nothing has been read, and the host that it comes from."""


def bind(address: Address) -> socket.socket:
    """A listening socket. An empty host means every interface, on IPv6 too where there is any."""
    try:
        if address.host in ("", "::") and socket.has_dualstack_ipv6():
            family, host = socket.AF_INET6, "::"
        else:
            found = socket.getaddrinfo(address.host or "0.0.0.0", address.port, type=socket.SOCK_STREAM)
            family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            host = str(target[0])
        sock = socket.create_server(
            (host, address.port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        if lacking := shortage(error):
            raise lacking from None
        reasons = {
            errno.EADDRINUSE: "the port is in use. Stop what holds it, or choose another; 0 picks a free one",
            errno.EACCES: "ports below 1024 need privileges. Choose a higher one",
            errno.EADDRNOTAVAIL: "this host has no such address. Listen on 0.0.0.0 and announce the public one",
        }
        reason = reasons.get(getattr(error, "errno", 0), f"{error}. Check the host")
        raise SyncError(f"cannot listen on {address}: {reason}.") from None
    sock.setblocking(False)
    return sock


def bind_with_identity(address: Address | None, identity_file: Path | None) -> tuple[socket.socket | None, Identity]:
    """A listening socket and keys, which are the same as last time if there is a file."""
    stored = load_identity(identity_file) if identity_file else None
    identity = stored or Identity()
    sock = None if address is None else _bind_preferring(address, identity.port)
    try:
        port = sock.getsockname()[1] if sock else 0
        if identity_file and stored is None:
            identity = save_identity(identity_file, dataclasses.replace(identity, port=port))
        elif identity_file and port and not identity.port:
            with contextlib.suppress(SyncError):  # it may be mounted read-only
                save_identity(identity_file, dataclasses.replace(identity, port=port), replace=True)
    except BaseException:
        if sock is not None:
            sock.close()
        raise
    return sock, identity


def _bind_preferring(address: Address, port: int) -> socket.socket:
    if port and not address.port:
        try:
            return bind(address._replace(port=port))
        except SyncError:
            sock = bind(address)
            logger.warning("port %d of the last run is taken, so earlier tickets will not reach this node.", port)
            return sock
    return bind(address)


@dataclasses.dataclass(eq=False)
class _Stranger:
    host: str
    handshake: Handshake
    scope: trio.CancelScope


class Listener:
    """Authenticates connections, which costs no thread, and hands each one to `serve`."""

    def __init__(
        self,
        respond: Callable[[], Script[Session]],
        serve: Callable[[Connection], Awaitable[None]],
        other: OtherProtocol | None = None,
    ) -> None:
        self._other = other
        self._respond = respond
        self._serve = serve
        self._strangers: list[_Stranger] = []

    async def accept_forever(self, listener: socket.socket, preface: Preface | None = None) -> None:
        """With a `preface`, the connections are tunnels that a local process hands over."""
        warned = False
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    await trio.lowlevel.wait_readable(listener)
                    sock, origin = listener.accept()
                except (BlockingIOError, ConnectionError):
                    continue
                except OSError as error:
                    level, warned = logging.DEBUG if warned else logging.WARNING, True
                    logger.log(level, "p2psync cannot accept connections for now: %s", shortage(error) or error)
                    self._evict()
                    await trio.sleep(_ACCEPT_PAUSE_S)
                    continue
                host, path = (TUNNEL, TUNNEL) if preface else (origin[0], DIRECT)
                nursery.start_soon(self.admit, sock, host, path, preface)

    async def admit(self, sock: socket.socket, host: str, path: str, preface: Preface | None = None) -> None:
        """Take over a connected socket, and serve it to its end if it proves to be a peer's."""
        try:
            sock.setblocking(False)
            handshake = Handshake(sock)
            outcome = await self._authenticate(handshake, host, preface)
            if isinstance(outcome, OtherProtocol):
                await outcome.serve(sock, host)
            elif outcome:
                await self._serve(Connection(sock, outcome, path, handshake.round_trip))
        except (*LANE_FAULTS, Foreign, Refused, WrongRole, SyncError) as error:
            logger.debug("dropped a connection from %s: %s", host, type(error).__name__)
        except Exception:  # one connection must not take down the node, nor the training run around it
            logger.exception("dropped a connection from %s after an unexpected error", host)
        finally:
            shut_down(sock)
            sock.close()

    async def _authenticate(
        self, handshake: Handshake, host: str, preface: Preface | None
    ) -> Session | OtherProtocol | None:
        if len(self._strangers) >= MAX_UNAUTHENTICATED:
            self._evict()
        stranger = _Stranger(host, handshake, trio.move_on_after(HANDSHAKE_TIMEOUT_S))
        self._strangers.append(stranger)
        try:
            with stranger.scope:
                if preface is not None:
                    if (owner := await preface(handshake.sock)) is None:
                        return None
                    stranger.host = owner
                if self._other is not None:
                    await trio.lowlevel.wait_readable(handshake.sock)
                    if handshake.sock.recv(1, socket.MSG_PEEK) == self._other.first_byte:
                        return self._other
                return await handshake.run(self._respond())
            return None
        finally:
            if stranger in self._strangers:
                self._strangers.remove(stranger)

    def _evict(self) -> None:
        """Make room at the cost of the most crowded host: its oldest connection, a silent one if it has any."""
        if self._strangers:
            crowd = collections.Counter(stranger.host for stranger in self._strangers)
            victim = max(self._strangers, key=lambda one: (crowd[one.host], not one.handshake.heard))
            self._strangers.remove(victim)
            victim.scope.cancel()
