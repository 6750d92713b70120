"""The hivemind half of `p2psync relay --hivemind`: a DHT's first peer, which tells the others of the relay."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hivemind.dht import DHTNode
from hivemind.p2p import P2P, P2PDaemonError
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.proto import crypto_pb2

from p2psync._errors import SyncError
from p2psync._net.interfaces import reachable_at
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, bind
from p2psync._net.nat.providers import forwarded_addresses
from p2psync._net.relay.limits import Limits
from p2psync._net.relay.server import Relay
from p2psync._wire.address import Address
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.circuits import reserve

# The daemon's defaults end a circuit after 30 minutes or 4 GiB, and give each direction 16 MiB. It has no "unlimited".
_CIRCUITS = {"relayTimeLimit": f"{10 * 365 * 24}h", "relayDataLimit": 1 << 62, "relayBufferSize": 128 << 10}
# A daemon that is slow to start is still better than none.
_STARTUP_S = 60.0
_STARTS = 8


class Bootstrap(NamedTuple):
    initial_peers: list[str]
    ended: threading.Event
    """Set once the daemon is gone, for whatever reason."""


@contextlib.contextmanager
def bootstrapping(relay: Relay, listen: Address, announce: Sequence[Address], limits: Limits) -> Iterator[Bootstrap]:
    """Run on the port after the relay's."""
    with _next_port(listen, relay.port) as sock:
        bound, own = Address(*sock.getsockname()[:2]), reachable_at(sock)
    outside = [a._replace(port=(a.port or relay.port) + 1) for a in announce] + forwarded_addresses(
        os.environ, bound.port
    )
    shown = [address for address in own if not address.is_loopback]
    shown = outside or [address for address in shown if address.ip and address.ip.is_global] or shown or own
    hosts = [bound._replace(host="0.0.0.0"), bound] if bound.host == "::" else [bound]
    options = {"host_maddrs": list(map(_multiaddr, hosts)), "announce_maddrs": list(map(_multiaddr, shown))}
    started: Future[str] = Future()
    stop: Future[None] = Future()
    ended = threading.Event()

    async def serve() -> None:
        try:
            node = await _start(relay, limits, options, _multiaddr(own[0]))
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
        yield Bootstrap([f"{multiaddr}/p2p/{started.result()}" for multiaddr in options["announce_maddrs"]], ended)
    finally:
        stop.set_result(None)
        thread.join()


def _next_port(listen: Address, port: int) -> socket.socket:
    """The daemon would share a port that another daemon holds, so it is tried here first."""
    try:
        return bind(listen._replace(port=port % 65535 + 1))
    except SyncError as error:
        if listen.port:
            raise SyncError(f"--hivemind also needs the port after that of --listen, and {error}") from None
        return bind(listen)


def _multiaddr(address: Address) -> str:
    return f"/{f'ip{address.ip.version}' if address.ip else 'dns'}/{address.host}/tcp/{address.port}"


async def _start(relay: Relay, limits: Limits, options: dict[str, Any], local: str) -> DHTNode:
    class Unlimited(P2P):
        @staticmethod
        def _make_process_args(*args: Any, **flags: Any) -> Any:
            counts = {"relayMaxReservations": limits.peers, "relayMaxCircuits": limits.connections}
            return P2P._make_process_args(*args, **flags, **_CIRCUITS, **counts)

    async def offer_relay(_: object, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            writer.write(introduction.ticket_answer(relay.ticket))
            until_the_opener_closes = reader.readexactly(introduction.MAX_MESSAGE)
            await asyncio.wait_for(until_the_opener_closes, HANDSHAKE_TIMEOUT_S)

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
                if await _circuit_limit(p2p, local) == _CIRCUITS["relayDataLimit"]:
                    break
                await p2p.shutdown()
            else:
                raise SyncError(
                    f"hivemind's daemon ignored its limits {_STARTS} times in a row. Start the relay again."
                )
        except (P2PDaemonError, ControlFailure, OSError) as error:
            raise SyncError(f"hivemind's daemon did not start: {error}") from None
    await p2p.add_binary_stream_handler(introduction.RELAY_PROTOCOL, offer_relay)
    return await DHTNode.create(p2p=p2p)


async def _circuit_limit(p2p: P2P, multiaddr: str) -> float:
    """As another daemon is told it."""
    peers = [f"{multiaddr}/p2p/{p2p.peer_id}"]
    probe = await P2P.create(peers, dht_mode="client", nat_port_map=False, startup_timeout=_STARTUP_S)
    try:
        return await reserve(probe, p2p.peer_id)
    finally:
        await probe.shutdown()
