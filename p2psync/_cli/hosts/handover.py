"""A far launcher outlives its SSH connection. The process of each later login passes it that login's streams."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import struct

import trio

from p2psync._errors import SyncError

_CREDENTIALS = struct.Struct("3i")  # process, user, group


def claim(name: str, streams: tuple[int, int]) -> socket.socket | None:
    """The socket for `next_login`. If a launcher has that name already, None, once it is through with the streams."""
    sock, address = socket.socket(socket.AF_UNIX), f"\0p2psync-run-{name}"
    try:
        sock.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        with sock, contextlib.suppress(ConnectionError):  # it has just ended, and home will log in again
            sock.connect(address)
            if other_end(sock) is None:
                raise SyncError("another user of this machine has taken this launcher's name.") from None
            socket.send_fds(sock, [b"."], streams)
            for descriptor in streams:
                os.close(descriptor)
            sock.recv(1)
        return None
    sock.listen()
    sock.setblocking(False)
    return sock


async def next_login(listener: socket.socket) -> tuple[socket.socket, list[int]]:
    """Its two streams, and a socket whose closing ends its process."""
    while True:
        await trio.lowlevel.wait_readable(listener)
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_taken:
            sock = unless_taken.enter_context(listener.accept()[0])
            if other_end(sock) is not None:
                await trio.lowlevel.wait_readable(sock)
                streams = socket.recv_fds(sock, 1, 2)[1]
                for descriptor in streams:
                    os.set_inheritable(descriptor, False)
                if len(streams) == 2:
                    unless_taken.pop_all()
                    return sock, streams


def other_end(sock: socket.socket) -> int | None:
    """Its process, unless that is another user's."""
    process, user, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return int(process) if user == os.geteuid() else None
