"""Connecting, socket options, and running a handshake script over a socket."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import sys
from collections.abc import Iterator

import trio

from p2psync._errors import out_of_threads, shortage
from p2psync._wire.address import Address
from p2psync._wire.handshake import Script, Session

# With its headers this fits the 1,280 bytes that every IPv6 link, and nearly every tunnel, must carry.
_SMALL_SEGMENT = 1200
# Linux's numbers. A Python that was built against old headers, as conda's is, does not name them.
_SO_MAX_PACING_RATE, _TCP_NOTSENT_LOWAT = 47, 25
# A few packets a second, so that a lane never looks silent.
_SLOWEST = 16 << 10
# `tcpi_rtt` and `tcpi_min_rtt` in Linux's `struct tcp_info`, in microseconds.
_TCP_INFO = struct.Struct("=68xI76xI")
# Home routers may forget a mapping that idles for a minute.
_TCP_KEEPALIVE_S = 20
# An answer that took longer says that a process was suspended, and waits that go by the round trip must stay short.
_LONGEST_ROUND_TRIP_S = 10.0


@contextlib.contextmanager
def naming_shortages() -> Iterator[None]:
    """Turn a lack of descriptors or memory into an error that blames this machine, before an address gets the blame."""
    try:
        yield
    except OSError as error:
        if lacking := shortage(error):
            raise lacking from None
        raise


async def resolve(address: Address) -> list[Address]:
    """Raises `OSError` or `UnicodeError` for a name that does not resolve."""
    with naming_shortages():
        try:
            found = await trio.socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        except RuntimeError:  # a name is looked up on a thread
            raise out_of_threads() from None
        except socket.gaierror:
            socket.socket().close()  # the resolver calls a name unknown when it cannot open its files
            raise
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in found))


async def connect(
    target: Address, *, small_segments: bool = False, source_port: int = 0, even_if_reset: bool = False
) -> socket.socket:
    """A non-blocking socket, connected to an IP address. `small_segments` applies to both directions."""
    sock = start_connecting(target, small_segments=small_segments, source_port=source_port)
    return await connected(sock, even_if_reset=even_if_reset)


def start_connecting(target: Address, *, small_segments: bool = False, source_port: int = 0) -> socket.socket:
    host = target.host.encode()  # a str would have Python import a codec, which takes a descriptor
    with naming_shortages():
        found = socket.getaddrinfo(host, target.port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
        family, _, _, _, where = found[0]
        sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        if small_segments and not target.is_loopback:
            with contextlib.suppress(OSError):  # some systems allow it only on a connected socket
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SMALL_SEGMENT)
        if source_port:
            share_port(sock)
            sock.bind(("", source_port))
        with contextlib.suppress(BlockingIOError):
            sock.connect(where)
    except BaseException:
        sock.close()
        raise
    return sock


async def connected(sock: socket.socket, *, even_if_reset: bool = False) -> socket.socket:
    """With `even_if_reset`, one that opened and was reset at once fails at its first use, as after any later reset."""
    try:
        await trio.lowlevel.wait_writable(sock)
        code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code and not (even_if_reset and code in (errno.ECONNRESET, errno.EPIPE)):
            raise OSError(code, os.strerror(code))
    except BaseException:
        sock.close()
        raise
    return sock


def share_port(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)


async def send_all(sock: socket.socket, data: bytes | memoryview) -> None:
    while data:
        try:
            data = data[sock.send(data) :]
        except BlockingIOError:
            await trio.lowlevel.wait_writable(sock)


async def receive_some(sock: socket.socket, most: int) -> bytes:
    """Raises `EOFError` at the end of the stream."""
    while True:
        try:
            if data := sock.recv(most):
                return data
            raise EOFError
        except BlockingIOError:
            await trio.lowlevel.wait_readable(sock)


async def receive_exactly(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += await receive_some(sock, count - len(data))
    return data


def tune(sock: socket.socket) -> bool:
    """Set up a connected socket for bulk data. Returns whether it runs BBR.

    BBR keeps its rate under random loss, where cubic collapses. It is asked for only now because a route's
    own algorithm replaces one chosen before the connection is made. Many hosts refuse it to ordinary users.
    """
    with contextlib.suppress(OSError):  # a tunnel need not be TCP
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _TCP_KEEPALIVE_S)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        return True
    return False


def round_trips(sock: socket.socket) -> tuple[float, float]:
    """The smoothed one and the shortest, in seconds. Both are 0 if the kernel tells none."""
    with contextlib.suppress(OSError, struct.error):
        smoothed, shortest = _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))
        return smoothed / 1e6, shortest / 1e6
    return 0.0, 0.0


def limit_rate(sock: socket.socket, bytes_per_second: int) -> None:
    """Have the kernel space the packets out to at most this rate, where it can. 0 lifts the limit."""
    if sys.platform == "linux":
        rate = max(_SLOWEST, bytes_per_second) if 0 < bytes_per_second < 2**31 else -1
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, rate)


def block_for_at_most(sock: socket.socket, seconds: float) -> None:
    """Make calls block in the kernel, and return after `seconds` with whatever they have moved.

    `settimeout` would instead return to Python, and wait for the GIL, for every few packets.
    """
    sock.setblocking(True)
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


def is_readable(sock: socket.socket) -> bool:
    (poll := select.poll()).register(sock, select.POLLIN)
    return bool(poll.poll(0))


def limit_unsent(sock: socket.socket, size: int) -> None:
    if sock.family != socket.AF_UNIX:  # a tunnel need not be TCP
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, size)


def wait_for_room(sock: socket.socket, seconds: float) -> None:
    """Raises `BlockingIOError` if the socket would still take no more."""
    (poll := select.poll()).register(sock, select.POLLOUT)
    if not poll.poll(1000 * seconds):
        raise BlockingIOError


def shut_down(sock: socket.socket) -> None:
    """End the connection, even if a forked child holds it too, and wake the threads blocked on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Handshake:
    """Runs a script on a non-blocking socket, and remembers how it went for the sake of errors."""

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.heard = b""
        self.round_trip = 0.0
        """How long the last answer took."""
        with contextlib.suppress(OSError):  # a tunnel need not be TCP
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def run(self, script: Script[Session]) -> Session:
        """Raises `EOFError` if the other side hangs up, `OSError`, or what the script raises."""
        reply = None
        sent_at = trio.current_time()
        while True:
            try:
                step = script.send(reply)  # type: ignore[arg-type]  # None starts a generator
            except StopIteration as end:
                session: Session = end.value
                return session
            if isinstance(step, int):
                reply = await self.receive(step)
                self.round_trip = min(trio.current_time() - sent_at, _LONGEST_ROUND_TRIP_S)
            else:
                reply, sent_at = b"", trio.current_time()
                await self.send(step)

    async def send(self, data: bytes) -> None:
        await send_all(self.sock, data)

    async def receive(self, count: int) -> bytes:
        start = len(self.heard)
        while (missing := start + count - len(self.heard)) > 0:
            self.heard += await receive_some(self.sock, missing)
        return self.heard[start:]
