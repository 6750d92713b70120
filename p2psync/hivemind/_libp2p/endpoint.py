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
from p2psync._net.connection import closed_on_error
from p2psync._net.dial.dialer import Dialer
from p2psync._net.sockets import naming_shortages, shut_down
from p2psync._node import api
from p2psync._options import NodeOptions
from p2psync._wire.ticket import Ticket
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.daemon import Daemon, accept_stream

# The daemon is a local process, which answers at once unless it is frozen.
_DAEMON_TIMEOUT_S = 10.0


class Endpoint:
    """The averagers of one DHT that have the same options share one, and so one port."""

    def __init__(self, dht: DHT, options: NodeOptions) -> None:
        self.dht, self.options = dht, options
        self.daemon = Daemon(dht)
        try:
            visible = [introduction.ip_in(str(multiaddr)) for multiaddr in dht.get_visible_maddrs()]
        except ValueError:  # the daemon does not listen
            visible = []
        own_ips = [address and address.ip for address in visible]
        if own_ips and all(ip and ip.is_loopback for ip in own_ips):  # be no more exposed than the DHT is
            options = {"listen": "127.0.0.1:0", **options}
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
            for ip in own_ips:
                if ip and ip.is_global:
                    self.core.note_outside_host(str(ip))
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
                await introduction.ask(stream, introduction.TUNNEL)
            return stream.socket

        return self.core.dialer(ticket, tunnel=open_tunnel)

    async def _greet(self, sock: socket.socket) -> str | None:
        """Answer a stream that the daemon hands over. If it is a tunnel, say whose."""
        stream = await accept_stream(sock)
        want = await introduction.read_want(stream)
        if want == introduction.TICKET:
            grant = self._grants.get(stream.protocol)
            key = grant(stream.peer) if grant else None
            await introduction.give_ticket(stream, None if key is None else self.core.ticket(key))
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
