"""One running ssh: what it says of its login, and waiting for the far end's first word."""

from __future__ import annotations

import os
import re
import socket
from collections import deque
from collections.abc import Callable

import trio

from p2psync._errors import ProtocolError
from p2psync._net.sockets import receive_some
from p2psync._net.ssh.client import Process
from p2psync._text import printable

_MAX_NOISE = 1 << 20
_MAX_LINE = 1 << 14
# What -v adds.
_CHATTER = re.compile(r"debug\d: |OpenSSH_|Authenticated (to|using) |Transferred: |Bytes per second: ")
# A security key, or a smart card that ssh reads itself.
_HARDWARE = re.compile(r"debug1: Server accepts key: .*( \S+-SK(-CERT)? | token\b)")
_DENIED = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication failures")
# Its last words take a moment, and a proxy of its own may hold the pipe open for longer.
_LAST_WORDS_S = 1.0


class Login:
    def __init__(self, process: Process, on_line: Callable[[str], object] = lambda _: None) -> None:
        """`on_line` is given what ssh and the far end write to standard error, made printable."""
        self.process, self._on_line = process, on_line
        self.authenticated = trio.Event()
        """At the host or at a jump host."""
        self.used_hardware = False
        self._lines: deque[str] = deque(maxlen=20)
        self._said_all = trio.Event()

    @property
    def said(self) -> str:
        """Its last few lines."""
        return "\n".join(self._lines)

    @property
    def was_denied(self) -> bool:
        """Trying again would not help, and would count against the account."""
        return bool(_DENIED.search(self.said)) or not self.process.asker.is_answered

    async def listen(self) -> None:
        """Read its standard error to the end."""
        assert self.process.popen.stderr is not None
        rest = b""
        async with trio.lowlevel.FdStream(os.dup(self.process.popen.stderr.fileno())) as pipe:
            async for data in pipe:
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    self._hear(line)
                rest = rest[-_MAX_LINE:]
        self._hear(rest)
        self._said_all.set()

    def _hear(self, data: bytes) -> None:
        line = data.decode(errors="replace").rstrip()
        self.used_hardware |= bool(_HARDWARE.match(line))
        if line.startswith("Authenticated to "):
            self.authenticated.set()
        if line and not _CHATTER.match(line):
            self._lines.append(line := printable(line, _MAX_LINE))
            self._on_line(line)

    async def read_past(self, mark: bytes) -> bytes:
        """Return what comes before the mark, and leave what follows it. Raises `EOFError` or `OSError`."""
        sock, heard = self.process.sock, b""
        while not heard.endswith(mark):
            if len(heard) > _MAX_NOISE:
                raise ProtocolError("the far machine's shell prints without end. Check its start-up files.")
            await trio.lowlevel.wait_readable(sock)
            ahead = heard + sock.recv(1 << 16, socket.MSG_PEEK)
            end = ahead.find(mark) + len(mark) if mark in ahead else len(ahead)
            heard += await receive_some(sock, max(1, end - len(heard)))
        return heard.removesuffix(mark)

    async def status(self) -> int | None:
        """Once its output has ended."""
        with trio.move_on_after(_LAST_WORDS_S):
            await self._said_all.wait()
            while self.process.popen.poll() is None:
                await trio.sleep(0.005)
        return self.process.popen.poll()
