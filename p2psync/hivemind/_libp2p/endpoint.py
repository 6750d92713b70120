"""A p2psync node joined to a hivemind DHT: peers find it by PeerID, and reach it wherever libp2p does."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import trio
from hivemind.dht import DHT
from hivemind.p2p import PeerID

from p2psync import Node
from p2psync._errors import StalledError, SyncError, UnreachableError
from p2psync._net.connection import RELAYED, TUNNEL, closed_on_error
from p2psync._net.dial.dialer import Dialer
from p2psync._net.sockets import naming_shortages, shut_down
from p2psync._node import api
from p2psync._options import NodeOptions
from p2psync._wire.ticket import Ticket
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.circuits import peer_in
from p2psync.hivemind._libp2p.daemon import Daemon, accept_stream
from p2psync.hivemind._libp2p.discovery import discover, keep_discovering
from p2psync.hivemind._log import logger

# The daemon is a local process, which answers at once unless it is frozen.
_DAEMON_TIMEOUT_S = 10.0
# All the streams of a circuit share one TCP connection, where each relayed lane has its own.
_RELAY_HEAD_START_S = 3.0


class Endpoint:
    """The averagers of one DHT that have the same options share one, and so one port."""

    def __init__(self, dht: DHT, options: NodeOptions) -> None:
        self.dht, self.options = dht, options
        self.daemon = Daemon(dht)
        try:
            visible = [str(multiaddr) for multiaddr in dht.get_visible_maddrs()]
        except ValueError:  # the daemon does not listen
            visible = []
        first_hops = [introduction.ip_in(multiaddr.partition("/p2p-circuit")[0]) for multiaddr in visible]
        is_local = visible and all(hop and hop.is_loopback for hop in first_hops)
        if is_local and not (options.get("announce") or options.get("port_mapping")):  # as little exposed as the DHT
            options = {"listen": "127.0.0.1:0", **options}
        # Whoever is trusted to start the DHT may name a relay, unless the user has a word on that.
        bootstrap = set() if "relay" in options else set(map(peer_in, dht.initial_peers or ()))
        self._on_circuits: set[str] = set()
        self._beside_relay: set[str] = set()
        self._warned_of: set[str] = set()
        self._grants: dict[str, Callable[[PeerID], bytes | None]] = {}
        self.users = 0
        with contextlib.ExitStack() as closing, naming_shortages():
            folder = tempfile.mkdtemp(prefix="p2psync-", dir=self.daemon.path.parent)
            closing.callback(shutil.rmtree, folder, ignore_errors=True)
            self._handler_path = Path(folder, "streams")
            self._listener = closing.enter_context(socket.socket(socket.AF_UNIX))
            closing.callback(shut_down, self._listener)
            self._listener.bind(str(self._handler_path))
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            self.core = api.of(closing.enter_context(Node(**options)))
            self.core.spawn(lambda: self.core.network.accept_tunnels(self._listener, self._greet))
            for address in map(introduction.ip_in, visible):
                if address and address.ip and address.ip.is_global:
                    self.core.note_outside_host(address.host)
            self.core.run(lambda: discover(self.core, self.daemon, bootstrap))
            self.core.spawn(lambda: keep_discovering(self.core, self.daemon, bootstrap))
            self.close = closing.pop_all().close
        self.settings, self.run = self.core.settings, self.core.run

    def answer(self, protocol: str, grant: Callable[[PeerID], bytes | None]) -> None:
        """Give each peer that asks under this protocol a ticket with the key that `grant` then returns."""
        self.run(lambda: self.daemon.add_handler(protocol, self._handler_path))
        self._grants[protocol] = grant

    def stop_answering(self, protocol: str) -> None:
        async def remove() -> None:
            with trio.move_on_after(_DAEMON_TIMEOUT_S):
                await self.daemon.remove_handler(protocol, self._handler_path)

        del self._grants[protocol]
        with contextlib.suppress(SyncError):  # the interpreter is exiting, and has closed the node
            self.run(remove)

    async def introduce(self, peer: PeerID, protocol: str) -> Ticket:
        """Raises `UnknownProtocol` if the peer runs stock hivemind, or another `SyncError`."""
        with trio.move_on_after(self.settings.stall_timeout):
            with contextlib.closing(await self.daemon.open_stream(peer, protocol)) as stream:
                try:
                    return await introduction.take_ticket(stream)
                except (OSError, EOFError):
                    raise UnreachableError("the peer hung up. Its daemon runs, but its program may be gone.") from None
        raise StalledError(f"the peer did not answer for {self.settings.stall_timeout:g} s. It may be frozen.")

    def dialer(self, peer: PeerID, protocol: str, ticket: Ticket) -> Dialer:
        async def open_tunnel() -> socket.socket:
            with closed_on_error(await self.daemon.open_stream(peer, protocol)) as stream:
                (self._on_circuits.add if stream.is_circuit else self._on_circuits.discard)(str(peer))
                if stream.is_circuit and ticket.relays:
                    await trio.sleep(_RELAY_HEAD_START_S)
                await introduction.ask(stream, introduction.TUNNEL)
            return stream.socket

        relays = {address.host for relay in ticket.relays for address in relay.addresses if not address.is_loopback}
        if any(address.host in relays for address in (*ticket.addresses, *self.core.network.addresses)):
            self._beside_relay.add(str(peer))
        return self.core.network.dialer(ticket, tunnel=open_tunnel, patient=True)

    def note_path(self, peer: str, path: str | None) -> None:
        """Most of a load or a round went this way."""
        if path == RELAYED and peer in self._beside_relay:
            return  # it runs on one of the two machines, and is no detour
        if (path == RELAYED or (path == TUNNEL and peer in self._on_circuits)) and peer not in self._warned_of:
            self._warned_of.add(peer)
            logger.warning(
                "Traffic with peer %s stays on a relay, whose bandwidth it uses and is limited by. A symmetric NAT or "
                "a firewall is in the way: forward a port to either peer, and name it in node_options as listen and "
                "announce",
                peer,
            )

    async def _greet(self, sock: socket.socket) -> str | None:
        """Answer a stream that the daemon hands over. If it is a tunnel, say whose."""
        stream = await accept_stream(sock)
        want = await introduction.read_want(stream)
        if want == introduction.TICKET:
            grant = self._grants.get(stream.protocol)
            key = grant(stream.peer) if grant else None
            await stream.send(introduction.ticket_answer(None if key is None else self.core.ticket(key)))
            with contextlib.suppress(EOFError):
                await stream.receive(1)  # until the opener closes, within the handshake's timeout
        return str(stream.peer) if want == introduction.TUNNEL else None


_endpoints: list[Endpoint] = []
_lock = threading.Lock()


def _forget_after_fork() -> None:
    global _endpoints, _lock
    _endpoints, _lock = [], threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)


def acquire_endpoint(dht: DHT, options: NodeOptions) -> Endpoint:
    with _lock:
        endpoint = next((e for e in _endpoints if e.dht is dht and e.options == options), None)
        if endpoint is None:
            _endpoints.append(endpoint := Endpoint(dht, options))
        endpoint.users += 1
        return endpoint


def release_endpoint(endpoint: Endpoint) -> None:
    with _lock:
        endpoint.users -= 1
        if endpoint.users:
            return
        _endpoints.remove(endpoint)
    endpoint.close()
