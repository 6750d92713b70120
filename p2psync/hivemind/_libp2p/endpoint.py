"""A p2psync node joined to a hivemind DHT: peers find it by PeerID, and reach it wherever libp2p does."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import trio
from hivemind.dht import DHT
from hivemind.p2p import PeerID

from p2psync._errors import StalledError, SyncError, UnreachableError, ungrouped
from p2psync._net.dial.dialer import Dialer
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, MAX_UNAUTHENTICATED
from p2psync._net.sockets import shut_down
from p2psync._node.blocking import Node
from p2psync._node.portal import InCaller
from p2psync._options import NodeOptions, Settings
from p2psync._wire.ticket import Ticket
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.daemon import Daemon, Stream, accept_stream
from p2psync.hivemind._log import logger

T = TypeVar("T")

TICK_S = 0.1


class Endpoint(Node):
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
        self.settings = Settings(**options)
        self._grants: dict[str, Callable[[PeerID], bytes | None]] = {}
        self._handler_path = Path(tempfile.mkdtemp(prefix="p2psync-", dir=self.daemon.path.parent), "streams")
        self.users = 0
        try:
            super().__init__(**options)
        except BaseException:
            shutil.rmtree(self._handler_path.parent)
            raise
        self.engine = self._engine
        for ip in own_ips:
            if ip and ip.is_global:
                self.engine.network.note_outside_host(str(ip))
        self.run(self._start_accepting)

    def close(self) -> None:
        super().close()
        if not self.engine.in_forked_child:
            shutil.rmtree(self._handler_path.parent, ignore_errors=True)

    def run(self, work: Callable[[], Awaitable[T]], tick: Callable[[], object] = lambda: None) -> T:
        """Wait for trio code. Meanwhile `tick` is called in this thread, and what it raises ends the wait."""

        async def keep_ticking(in_caller: InCaller) -> None:
            while True:
                await trio.sleep(TICK_S)
                await in_caller(tick)

        async def main(in_caller: InCaller) -> T:
            with self.engine.operation(), ungrouped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(keep_ticking, in_caller)
                    result = await work()
                    nursery.cancel_scope.cancel()
            return result

        return self._portal.call(main)

    def answer(self, protocol: str, grant: Callable[[PeerID], bytes | None]) -> None:
        """Give each peer that asks under this protocol a ticket with the key that `grant` then returns."""
        self.run(lambda: self.daemon.add_handler(protocol, self._handler_path))
        self._grants[protocol] = grant

    def stop_answering(self, protocol: str) -> None:
        async def remove() -> None:
            with trio.move_on_after(HANDSHAKE_TIMEOUT_S):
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
            stream = await self.daemon.open_stream(peer, protocol)
            try:
                await introduction.ask(stream, introduction.TUNNEL)
            except BaseException:
                stream.close()
                raise
            return stream.socket

        return self.engine.network.dialer(ticket, tunnel=open_tunnel)

    async def _start_accepting(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._handler_path))
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        trio.lowlevel.spawn_system_task(self._accept, listener)

    async def _accept(self, listener: socket.socket) -> None:
        newcomers = trio.Semaphore(MAX_UNAUTHENTICATED)
        try:
            with contextlib.suppress(SyncError), self.engine.operation():
                async with trio.open_nursery() as nursery:
                    while True:
                        await newcomers.acquire()
                        await trio.lowlevel.wait_readable(listener)
                        try:
                            nursery.start_soon(self._serve, listener.accept()[0], newcomers)
                        except OSError:  # out of descriptors, for now
                            newcomers.release()
                            await trio.sleep(TICK_S)
        finally:
            shut_down(listener)
            listener.close()

    async def _serve(self, sock: socket.socket, newcomers: trio.Semaphore) -> None:
        try:
            try:
                with trio.fail_after(HANDSHAKE_TIMEOUT_S):
                    stream = await accept_stream(sock)
                    want = await introduction.read_want(stream)
                    if want == introduction.TICKET:
                        await introduction.give_ticket(stream, self._ticket_for(stream))
            finally:
                newcomers.release()
            if want == introduction.TUNNEL:
                await self.engine.listener.admit(sock, str(stream.peer), "tunnel")
        except (OSError, EOFError, SyncError, trio.TooSlowError) as error:
            logger.debug("Dropped a stream: %s", type(error).__name__)
        except Exception:  # one stream must not take down the node
            logger.exception("Dropped a stream after an unexpected error")
        finally:
            shut_down(sock)
            sock.close()

    def _ticket_for(self, stream: Stream) -> Ticket | None:
        grant = self._grants.get(stream.protocol)
        key = grant(stream.peer) if grant else None
        return None if key is None else self.engine.network.ticket(key)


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
