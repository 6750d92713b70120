"""The hivemind half of `p2psync relay --hivemind`: a DHT's first peer, which tells the others of the relay.

Its daemon listens on loopback. The relay passes it the connections that speak libp2p, so one open port serves both.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import random
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hivemind.dht import DHTNode
from hivemind.p2p import P2P, P2PDaemonError
from hivemind.p2p.p2p_daemon import Multiaddr
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.proto import crypto_pb2

from p2psync._errors import SyncError
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, OtherProtocol, bind
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.pipe import forward
from p2psync._net.relay.server import Relay
from p2psync._net.sockets import connected
from p2psync._wire.address import Address
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.circuits import reserve
from p2psync.hivemind._libp2p.discovery import SEEN_PROTOCOL, seen_answer

# The daemon's defaults end a circuit after 30 minutes or 4 GiB, and give each direction 16 MiB. It has no "unlimited".
_CIRCUITS = {"relayTimeLimit": f"{10 * 365 * 24}h", "relayDataLimit": 1 << 62, "relayBufferSize": 128 << 10}
# A daemon that is slow to start is still better than none.
_STARTUP_S = 60.0
_STARTS = 8
# The length of "/multistream/1.0.0\n", with which libp2p opens every connection.
_LIBP2P = b"\x13"
_LOOPBACK = ipaddress.IPv4Network("127.0.0.0/8")


class Bootstrap(NamedTuple):
    initial_peers: list[str]
    ended: threading.Event
    """Set once the daemon is gone, for whatever reason."""
    libp2p: OtherProtocol


class _Entrance:
    """Passes connections on to the daemon."""

    def __init__(self) -> None:
        with bind(Address("127.0.0.1", 0)) as sock:
            self.daemon = Address(*sock.getsockname())
        self.origins: dict[str, Address] = {}
        """Where each connection comes from, by the host that the daemon sees."""

    async def serve(self, sock: socket.socket, host: str) -> None:
        # The daemon allows an IP address eight reservations in half an hour, so each connection gets its own.
        source = str(_LOOPBACK[random.randrange(2, _LOOPBACK.num_addresses - 1)])
        self.origins[source] = Address(host, 0).unmapped()
        try:
            with socket.socket() as inward:
                inward.setblocking(False)
                inward.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                inward.bind((source, 0))
                inward.connect_ex(self.daemon)
                await forward(sock, await connected(inward), None)
        finally:
            self.origins.pop(source, None)


@contextlib.contextmanager
def bootstrapping(relay: Relay, limits: Limits) -> Iterator[Bootstrap]:
    entrance = _Entrance()
    options = {"host_maddrs": [_multiaddr(entrance.daemon)], "announce_maddrs": list(map(_multiaddr, _shown(relay)))}
    started: Future[str] = Future()
    stop: Future[None] = Future()
    ended = threading.Event()

    async def serve() -> None:
        try:
            node = await _start(relay, limits, options, entrance)
        except BaseException as error:
            return started.set_exception(error)
        started.set_result(str(node.peer_id))
        death = asyncio.create_task(node.p2p._child.wait())
        death.add_done_callback(lambda _: ended.set())
        await asyncio.wrap_future(stop)
        await node.p2p.shutdown()

    # A thread, and not hivemind's child process, which would outlive a relay that is killed and hold its port.
    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="p2psync bootstrap", daemon=True)
    thread.start()
    try:
        initial_peers = [f"{multiaddr}/p2p/{started.result()}" for multiaddr in options["announce_maddrs"]]
        yield Bootstrap(initial_peers, ended, OtherProtocol(_LIBP2P, entrance.serve))
    finally:
        stop.set_result(None)
        thread.join()


def _shown(relay: Relay) -> list[Address]:
    """The outside addresses, and then this machine's own: many routers let nobody inside use the outside one."""
    outside = relay.local.outside
    own = [address for address in relay.local.addresses if address not in outside]
    return [*outside, *([address for address in own if not address.is_loopback] or own)]


def _multiaddr(address: Address) -> str:
    return f"/{f'ip{address.ip.version}' if address.ip else 'dns'}/{address.host}/tcp/{address.port}"


async def _start(relay: Relay, limits: Limits, options: dict[str, Any], entrance: _Entrance) -> DHTNode:
    class Unlimited(P2P):
        @staticmethod
        def _make_process_args(*args: Any, **flags: Any) -> Any:
            counts = {"relayMaxReservations": limits.peers, "relayMaxCircuits": limits.connections}
            return P2P._make_process_args(*args, **flags, **_CIRCUITS, **counts)

    async def offer_relay(_: object, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await _answer(introduction.ticket_answer(relay.ticket), reader, writer)

    async def tell_origin(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        seen = introduction.ip_in(str(info.addr))
        origin = entrance.origins.get(seen.host) if seen else None
        await _answer(seen_answer(Multiaddr(_multiaddr(origin)).to_bytes() if origin else b""), reader, writer)

    # The PeerID is in initial_peers, so it comes from the relay's own key, and lasts as long.
    key = Ed25519PrivateKey.from_private_bytes(relay.derive_key("p2psync 1 libp2p identity"))
    pair = key.private_bytes_raw() + key.public_key().public_bytes_raw()
    with tempfile.TemporaryFile() as file:  # it has no name, so a relay that is killed leaves no key behind
        file.write(crypto_pb2.PrivateKey(key_type=crypto_pb2.KeyType.Ed25519, data=pair).SerializeToString())
        file.flush()
        fixed = {"force_reachability": "public", "nat_port_map": False, "startup_timeout": _STARTUP_S}
        # Two relay services race at the daemon's start. If the wrong one wins, circuits end after 128 KiB whatever
        # the flags say. On one thread it seldom does, and then the daemon is started again.
        os.environ.setdefault("GOMAXPROCS", "1")
        try:
            for _ in range(_STARTS):
                p2p = await Unlimited.create(
                    identity_path=f"/proc/{os.getpid()}/fd/{file.fileno()}", **fixed, **options
                )
                if await _circuit_limit(p2p, _multiaddr(entrance.daemon)) == _CIRCUITS["relayDataLimit"]:
                    break
                await p2p.shutdown()
            else:
                raise SyncError(
                    f"hivemind's daemon ignored its limits {_STARTS} times in a row. Start the relay again."
                )
        except (P2PDaemonError, ControlFailure, OSError) as error:
            raise SyncError(f"hivemind's daemon did not start: {error}") from None
    await p2p.add_binary_stream_handler(introduction.RELAY_PROTOCOL, offer_relay)
    await p2p.add_binary_stream_handler(SEEN_PROTOCOL, tell_origin)
    return await DHTNode.create(p2p=p2p)


async def _answer(answer: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
        writer.write(answer)
        until_the_opener_closes = reader.readexactly(introduction.MAX_MESSAGE)
        await asyncio.wait_for(until_the_opener_closes, HANDSHAKE_TIMEOUT_S)


async def _circuit_limit(p2p: P2P, multiaddr: str) -> float:
    """As another daemon is told it."""
    peers = [f"{multiaddr}/p2p/{p2p.peer_id}"]
    probe = await P2P.create(peers, dht_mode="client", nat_port_map=False, startup_timeout=_STARTUP_S)
    try:
        return await reserve(probe, p2p.peer_id)
    finally:
        await probe.shutdown()
