"""The job's `TCPStore`, which answers on every machine's loopback.

Machine 0 runs torch's server. Each other machine passes its clients' connections on to that, as streams of
messages in its channel, so they are encrypted and outlast a broken lane.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import torch
import trio
from torch._C._distributed_c10d import TCPStore

from p2psync._collectives.job.messages import MAX_RANKS, Sent, Taken
from p2psync._collectives.job.peer import Peer
from p2psync._errors import ProtocolError, SyncError, shortage
from p2psync._net.sockets import (
    connect,
    is_readable,
    naming_shortages,
    receive_exactly,
    receive_some,
    send_all,
    shut_down,
)
from p2psync._signals import start_thread
from p2psync._tasks import until
from p2psync._wire.address import Address

logger = logging.getLogger("p2psync")

HOST = "127.0.0.1"
# Torch's client asks DNS for the name of the address that it dials, and warns or stalls where there is no answer. This
# is the only address that libc does not ask about. It leads to ::1.
_NAMELESS = "::"
_POLL_S = 0.1
# Torch's dialling cannot be cancelled, so it gets little time. It needs only this machine.
_DIAL_TIMEOUT = datetime.timedelta(seconds=2)
# Torch's server takes about so many descriptors, with its first client.
_DESCRIPTORS = 12
# What a stream may have under way in each direction.
WINDOW_BYTES = 1 << 20
# A new client begins with a magic number and a ping, whose last four bytes must come back. Otherwise it redials.
_GREETING_BYTES, _ECHO_BYTES = 10, 4


class Inflow:
    """Puts a stream's bytes in order. No I/O."""

    def __init__(self) -> None:
        self.offset = self._held = 0
        self._parts: dict[int, bytes] = {}

    def add(self, offset: int, data: bytes) -> None:
        self._held += len(data) or 1
        if offset < self.offset or offset in self._parts or self._held > WINDOW_BYTES + 1:
            raise ProtocolError("the peer sent too much to the store at once, or the same bytes twice.")
        self._parts[offset] = data

    def take(self) -> bytes | None:
        """None if the next part has yet to come. An empty one is the last."""
        if (data := self._parts.pop(self.offset, None)) is not None:
            self.offset, self._held = self.offset + len(data), self._held - len(data)
        return data


class _Stream:
    """One end of a client's connection."""

    def __init__(self, peer: Peer, number: int) -> None:
        self._peer, self._number = peer, number
        self._inflow, self._changed = Inflow(), trio.lowlevel.ParkingLot()
        self.sent = self._taken = 0
        self.source: socket.socket | None = None
        """Until it has been read to its end."""
        self.is_unanswered = False

    def receive(self, message: Sent | Taken) -> None:
        if isinstance(message, Sent):
            self._inflow.add(message.offset, message.data)
        else:
            self._taken = max(self._taken, message.offset)
        self._changed.unpark_all()

    async def carry(self, sock: socket.socket, greeting: bytes = b"") -> None:
        """Until both directions have ended, so that no part can come after it. A `greeting` has had its echo."""
        self.source = sock
        if greeting:
            self._peer.tell(Sent(self._number, 0, greeting))
            self.sent = len(greeting)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send, sock)
            await self._deliver(sock, _ECHO_BYTES if greeting else 0)

    async def _send(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                while self.sent - self._taken >= WINDOW_BYTES:
                    await self._changed.park()
                data = await receive_some(sock, min(WINDOW_BYTES // 4, self._taken + WINDOW_BYTES - self.sent))
                self._peer.tell(Sent(self._number, self.sent, data))
                self.sent, self.is_unanswered = self.sent + len(data), True
        self._peer.tell(Sent(self._number, self.sent, b""))
        self.source, self.is_unanswered = None, False

    async def _deliver(self, sock: socket.socket, skipped: int) -> None:
        told = 0
        while (data := self._inflow.take()) != b"":
            if data is None:
                await self._changed.park()
                continue
            data, skipped = data[skipped:], max(0, skipped - len(data))
            self.is_unanswered &= not data
            with contextlib.suppress(OSError):  # `_send` sees that too, and tells the other end
                await send_all(sock, data)
            if self._inflow.offset - told >= WINDOW_BYTES // 4:
                self._peer.tell(Taken(self._number, told := self._inflow.offset))
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError, EOFError):
        while True:
            await send_all(sink, await receive_some(source, WINDOW_BYTES))
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _check_descriptors(count: int) -> None:
    """Torch would redial, and print a stack trace each time."""
    with naming_shortages(), contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.socket())


def _server_options(listener: socket.socket) -> dict[str, Any]:
    """Only torch can close the descriptor in these, so pass them on at once."""
    return {
        "is_master": True,
        "wait_for_workers": False,
        "master_listen_fd": listener.dup().detach(),
        "use_libuv": torch.__version__ >= "2.8",  # before that, only the older server takes a socket
    }


class Store:
    """Use it in the trio thread."""

    def __init__(
        self, spawn: Callable[[Callable[[], Awaitable[object]]], object], fail: Callable[[SyncError], object]
    ) -> None:
        self._spawn, self._fail = spawn, fail
        self._lack: SyncError | None = None
        self.host, self.port = HOST, 0
        """For our own clients. Anybody's can dial `HOST`."""
        self._numbers = itertools.count()
        self._server: TCPStore | None = None
        self._streams: dict[tuple[Peer, int], _Stream] = {}
        self._ended, self._closed = trio.Event(), trio.Event()
        self._reason = ""
        self.is_open = False

    async def keep(self) -> None:
        """On machine 0. Left to itself, torch's server would listen on every interface."""
        _check_descriptors(_DESCRIPTORS)
        listener, *for_us = self._bind(0)
        self._spawn(functools.partial(self._listen, listener, None, self._ended))  # once torch's server has ended

        async def start() -> None:
            server = await self.open(_DIAL_TIMEOUT, listener)
            self._server = None if self._ended.is_set() else server

        try:
            with trio.CancelScope(shield=True):
                await until(trio.Event(), start, *(functools.partial(self._accept, each, None) for each in for_us))
        finally:
            for each in for_us:
                self._spawn(functools.partial(self._listen, each, None))
        self.is_open = True

    async def open(self, limit: datetime.timedelta, listener: socket.socket | None = None) -> TCPStore:
        """It dials on a new thread, which has the node's network namespace. `limit` is for its later calls.

        With a `listener`, it is the server too.
        """
        _check_descriptors(2)
        made, token, done = Future[TCPStore](), trio.lowlevel.current_trio_token(), trio.Event()

        def make() -> None:
            try:
                options = _server_options(listener) if listener else {}
                made.set_result(TCPStore(self.host, self.port, timeout=_DIAL_TIMEOUT, **options))
            except Exception as error:
                made.set_exception(error)
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        start_thread(threading.Thread(target=make, name="p2psync store", daemon=True))
        while not (done.is_set() or self._lack):
            with trio.move_on_after(_POLL_S, shield=True):
                await done.wait()
        if self._lack or made.exception():
            _check_descriptors(_DESCRIPTORS)
            raise self._lack or SyncError(f"the job's store cannot be opened: {made.exception()}")
        made.result().set_timeout(limit)
        return made.result()

    def pass_on(self, first: Peer, port: int) -> None:
        """On the others. Scripts hand rank 0's port around, so each machine takes the same one if that is free."""
        try:
            listeners = self._bind(port)
        except OSError:
            listeners = self._bind(0)
        for listener in listeners:
            self._spawn(functools.partial(self._listen, listener, first))
        self.is_open = True

    def _bind(self, port: int) -> list[socket.socket]:
        _check_descriptors(2)
        listeners = [socket.create_server((HOST, port), backlog=socket.SOMAXCONN)]
        self.port = listeners[0].getsockname()[1]
        with contextlib.suppress(OSError):  # IPv6 is switched off, or the port is taken there
            listeners.append(socket.create_server(("::1", self.port), family=socket.AF_INET6, backlog=socket.SOMAXCONN))
            self.host = _NAMELESS
        return listeners

    def receive(self, peer: Peer, message: Sent | Taken) -> None:
        key = peer, message.stream
        if key not in self._streams and isinstance(message, Sent) and self._server is not None:
            if len(self._streams) >= 4 * MAX_RANKS:
                raise ProtocolError("the peer opened too many connections to the store.")
            self._streams[key] = _Stream(peer, message.stream)
            self._spawn(functools.partial(until, self._ended, functools.partial(self._serve, key)))
        if stream := self._streams.get(key):
            stream.receive(message)

    @property
    def has_unsent(self) -> bool:
        """A client's `set` returns before the server has the value."""
        return not self._reason and any(each.source and is_readable(each.source) for each in self._streams.values())

    def end(self, reason: str) -> None:
        """Its clients raise, now or at their next request. Torch's error cannot give the reason, so that is logged."""
        self._reason, self._server = self._reason or reason, None
        self._ended.set()

    def close(self) -> None:
        self._server = None
        self._closed.set()

    async def _connect(self) -> socket.socket:
        (sock := await connect(Address(HOST, self.port))).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    async def _serve(self, key: tuple[Peer, int]) -> None:
        try:
            sock = await self._connect()
        except Exception as error:
            logger.warning("A client on %s cannot be connected to the job's store: %s", key[0].label, error)
            return key[0].tell(Sent(key[1], 0, b""))
        with sock:
            await self._streams[key].carry(sock)
        del self._streams[key]

    async def _listen(self, listener: socket.socket, first: Peer | None, after: trio.Event | None = None) -> None:
        async def accept() -> None:
            if after is not None:
                await after.wait()
            await self._accept(listener, first)

        with listener:
            await until(self._closed, accept)

    async def _accept(self, listener: socket.socket, first: Peer | None) -> None:
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    nursery.start_soon(self._attend, listener.accept()[0], first)
                except OSError as error:
                    if lack := shortage(error):  # the client would wait without limit
                        self._lack = lack
                        self._fail(lack)
                    await trio.sleep(_POLL_S)

    async def _attend(self, sock: socket.socket, first: Peer | None) -> None:
        """Once the store has ended, a client is cut off at its next request."""
        is_unanswered = False
        with sock, contextlib.ExitStack() as stack, contextlib.suppress(OSError, EOFError, SyncError):
            stack.callback(shut_down, sock)
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            greeting = await receive_exactly(sock, _GREETING_BYTES)
            await send_all(sock, greeting[-_ECHO_BYTES:])  # in the server's place, so dialling needs no other machine
            if first is None and not self._ended.is_set():
                server = stack.enter_context(await self._connect())
                await send_all(server, greeting)
                await receive_exactly(server, _ECHO_BYTES)
                there, back = functools.partial(_copy, sock, server), functools.partial(_copy, server, sock)
                return await until(self._ended, back, there)
            if first is not None and not self._ended.is_set():
                number = next(self._numbers)
                stream = self._streams[first, number] = _Stream(first, number)
                stack.callback(self._streams.pop, (first, number))
                await until(self._ended, functools.partial(stream.carry, sock, greeting))
                is_unanswered = stream.is_unanswered
            if self._reason and (is_unanswered or await receive_some(sock, 1)):
                logger.warning("The job's store is gone: %s", self._reason)
