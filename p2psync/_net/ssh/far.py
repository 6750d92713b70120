"""The end of a session that ssh has started."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import secrets
import shlex
import socket
import sys
from pathlib import Path

import trio

from p2psync._net.connection import closed_on_error
from p2psync._net.listener import HANDSHAKE_TIMEOUT_S, bind
from p2psync._net.sockets import receive_exactly, send_all
from p2psync._net.ssh.frames import NUMBER_BYTES, Gate, Note, Refuse, Want, Withdraw
from p2psync._net.ssh.remote_shell import MARK
from p2psync._net.ssh.session import MOST_LANES, Session
from p2psync._wire.address import Address
from p2psync._wire.handshake import VERSION

_PIPE_BYTES = 1 << 20


def take_standard_streams() -> tuple[int, int]:
    """The descriptors for a `FarEnd`. What the process prints from now on goes to standard error."""
    source, sink = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    return source, sink


class FarEnd(Session):
    def __init__(self, source: int, sink: int) -> None:
        """Takes the descriptors over."""
        for descriptor in (source, sink):
            with contextlib.suppress(OSError):  # it may be a socket
                fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        os.write(sink, MARK + b"%d\n" % VERSION)
        self._pipe = trio.StapledStream(trio.lowlevel.FdStream(sink), trio.lowlevel.FdStream(source))
        super().__init__("the machine that logged in", self._pipe, is_near=False)
        self._token = secrets.token_bytes(16)
        self._numbers = itertools.count(1)
        self._wanted: dict[int, trio.MemorySendChannel[socket.socket | None]] = {}

    async def _run(self) -> None:
        with bind(Address("127.0.0.1", 0)) as gate:
            port = gate.getsockname()[1]
            pump = shlex.join([sys.executable, "-IS", str(Path(__file__).with_name("pump.py")), str(port)])
            self._note(Gate(port, self._token, f"exec {pump}"))
            async with self._pipe, trio.open_nursery() as nursery:
                nursery.start_soon(self._keep_gate, gate)
                try:
                    await self._mux.run(self._take)
                finally:
                    self.most_lanes = 1
                    while self._wanted:
                        self._wanted.popitem()[1].send_nowait(None)
                nursery.cancel_scope.cancel()

    async def _keep_gate(self, gate: socket.socket) -> None:
        """Any user of this machine can connect, so strangers get a few places and little time."""
        places = trio.Semaphore(MOST_LANES)
        while True:
            await places.acquire()
            await trio.lowlevel.wait_readable(gate)
            try:
                self._nursery.start_soon(self._let_in, gate.accept()[0], places)
            except OSError:
                places.release()
                await trio.sleep(0.1)

    async def _let_in(self, sock: socket.socket, places: trio.Semaphore) -> None:
        try:
            with closed_on_error(sock), trio.fail_after(HANDSHAKE_TIMEOUT_S):
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await send_all(sock, MARK)
                if not secrets.compare_digest(await receive_exactly(sock, len(self._token)), self._token):
                    raise EOFError
                number = int.from_bytes(await receive_exactly(sock, NUMBER_BYTES))
        except (OSError, EOFError, trio.TooSlowError):
            return
        finally:
            places.release()
        if not number:
            self.on_stream(sock, True)
        elif asker := self._wanted.pop(number, None):
            asker.send_nowait(sock)
        else:
            sock.close()

    def _take_note(self, note: Note) -> None:
        if isinstance(note, Refuse):
            self.most_lanes = max(1, min(note.most_lanes, MOST_LANES))
            if asker := self._wanted.pop(note.number, None):
                asker.send_nowait(None)

    async def _log_in(self) -> socket.socket | None:
        if self.most_lanes == 1:
            return None
        number = next(self._numbers)
        self._wanted[number], answer = trio.open_memory_channel[socket.socket | None](1)
        self._note(Want(number))
        try:
            return await answer.receive()
        finally:
            if self._wanted.pop(number, None):
                self._note(Withdraw(number))
            with contextlib.suppress(trio.WouldBlock):
                if late := answer.receive_nowait():
                    late.close()

    async def _outside_host_of_other(self) -> str:
        return os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
