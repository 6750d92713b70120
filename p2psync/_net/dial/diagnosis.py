"""Saying what answered, or did not, where a peer was expected."""

from __future__ import annotations

import contextlib
import errno
import socket
import ssl

import trio

from p2psync._errors import UnreachableError
from p2psync._net.sockets import Handshake
from p2psync._text import printable
from p2psync._wire.address import Address

OPEN_PORT_REMEDY = (
    "Forward a TCP port to this machine by hand, and pass --listen PORT --announce PUBLIC_ADDRESS. Or turn on UPnP in "
    "the router, and pass --port-mapping. If this site can open no port, as behind carrier-grade NAT, run the relay at "
    "the other one. If neither can, run it on a third machine that can, such as the smallest rented server."
)
HIVEMIND_REMEDY = (
    "Peers behind NAT need one open port, in any home or on a server: run `p2psync relay --hivemind` there, give every "
    "peer the initial_peers that it prints, and call p2psync.hivemind.install(behind_nat=True) before the DHT is made."
)
_RIGHT_PORT = "Use the port that the peer listens on, or the public port that maps to it."
# An alert or a handshake record, then the major version.
_TLS_OPENINGS = (b"\x15\x03", b"\x16\x03")
# The server has just accepted a connection, so it will answer promptly or never.
_PROBE_TIMEOUT_S = 2.0


def not_connected(address: Address, error: OSError) -> UnreachableError:
    if error.errno == errno.ECONNREFUSED:
        return UnreachableError(
            f"{address} refused the connection: the port is closed. Check that the peer is running. {_RIGHT_PORT}"
        )
    return UnreachableError(f"{address} cannot be reached: {error.strerror or error}. Check the address.")


def silent(address: Address | str, seconds: float, *, connected: bool) -> UnreachableError:
    if connected:
        return UnreachableError(
            f"{address} accepted the connection but stayed silent for {seconds:g} s. "
            f"It is a frozen peer, another service, or a port forward that leads nowhere. {_RIGHT_PORT}"
        )
    return UnreachableError(
        f"{address} did not answer within {seconds:g} s. "
        "The host is down, or a firewall or NAT drops the connection: open or forward the port."
    )


def wrong_role(address: Address | str, *, wanted_relay: bool) -> UnreachableError:
    if wanted_relay:
        return UnreachableError(f"{address} is a p2psync node, not a relay. Check that the relay is running there.")
    return UnreachableError(
        f"{address} is a p2psync relay, not a peer. Use the ticket of a node that has registered there."
    )


def foreign(address: Address, opening: bytes) -> UnreachableError:
    """For a service that began with these bytes, or hung up without any."""
    if opening.startswith(b"SSH-"):
        return UnreachableError(
            f"{address} is an SSH server, not a p2psync peer. On a rented container, use the public port that "
            f"maps to the peer's --listen port, or tunnel: ssh -p {address.port} -L 7000:localhost:7000 "
            f"USER@{address.host}"
        )
    if opening.upper().startswith((b"HTTP/", b"<!DOC", b"<HTML")):
        what = "is an HTTP server, not a p2psync peer. p2psync needs plain TCP, which a web proxy does not pass"
    elif opening.startswith(_TLS_OPENINGS):
        what = "is a TLS (HTTPS) server, not a p2psync peer. p2psync needs plain TCP and encrypts by itself"
    elif opening:
        what = f"is not a p2psync peer: it began with '{printable(opening.decode('latin-1'), 16)}'"
    else:
        what = "closed the connection without a word, as a port forward does when nothing listens behind it"
    return UnreachableError(f"{address} {what}. {_RIGHT_PORT}")


async def answer_to_tls(sock: socket.socket) -> bytes:
    """Open TLS on a new connection. Many TLS servers hang up on anything else, and only answer this."""
    hello = ssl.MemoryBIO()
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), hello, server_hostname="p2psync")
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    probe = Handshake(sock)
    with trio.move_on_after(_PROBE_TIMEOUT_S), contextlib.suppress(OSError, EOFError):
        await probe.send(hello.read())
        await probe.receive(2)
    return probe.heard if probe.heard in _TLS_OPENINGS else b""
