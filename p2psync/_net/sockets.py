"""Socket options, and running a handshake script over a socket."""

from __future__ import annotations

import contextlib
import socket
import struct

import trio

from p2psync._wire.handshake import Script, Session


def tune(sock: socket.socket) -> bool:
    """Set up a connected socket for bulk data. Returns whether it runs BBR.

    BBR keeps its rate under random loss, where cubic collapses. It is asked for only now because a route's
    own algorithm replaces one chosen before the connection is made. Many hosts refuse it to ordinary users.
    """
    with contextlib.suppress(OSError):  # a tunnel need not be TCP
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_CONGESTION"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
            return True
    return False


def block_for_at_most(sock: socket.socket, seconds: float) -> None:
    """Make calls block in the kernel, and return after `seconds` with whatever they have moved.

    `settimeout` would instead return to Python, and wait for the GIL, for every few packets.
    """
    sock.setblocking(True)
    timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)


def shut_down(sock: socket.socket) -> None:
    """End the connection, even if a forked child holds it too, and wake the threads blocked on it."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Handshake:
    """Runs a script on a non-blocking socket, and remembers how it went for the sake of errors."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self.heard = b""
        self.round_trip = 0.0
        """How long the last answer took."""

    async def run(self, script: Script[Session]) -> Session:
        """Raises `EOFError` if the other side hangs up, `OSError`, or what the script raises."""
        reply = None
        sent_at = trio.current_time()
        while True:
            try:
                step = script.send(reply)  # type: ignore[arg-type]  # None starts a generator
            except StopIteration as end:
                self.round_trip = trio.current_time() - sent_at
                session: Session = end.value
                return session
            if isinstance(step, int):
                reply = await self.receive(step)
            else:
                await self.send(step)
                reply, sent_at = b"", trio.current_time()

    async def send(self, data: bytes) -> None:
        while data:
            try:
                data = data[self._sock.send(data) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._sock)

    async def receive(self, count: int) -> bytes:
        start = len(self.heard)
        while (missing := start + count - len(self.heard)) > 0:
            try:
                data = self._sock.recv(missing)
            except BlockingIOError:
                await trio.lowlevel.wait_readable(self._sock)
                continue
            if not data:
                raise EOFError
            self.heard += data
        return self.heard[start:]
