"""The end of a session that runs ssh."""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
from collections.abc import Callable

import trio

from p2psync._errors import NotAuthorizedError, ProtocolError, SyncError, UnreachableError
from p2psync._net.sockets import resolve
from p2psync._net.ssh.client import Client, Process
from p2psync._net.ssh.frames import Gate, Introduction, Note, Refuse, Want, Withdraw
from p2psync._net.ssh.further_logins import FurtherLogins
from p2psync._net.ssh.login import Login
from p2psync._net.ssh.remote_shell import MARK, NOT_FOUND
from p2psync._net.ssh.session import MOST_LANES, Session
from p2psync._wire.address import Address
from p2psync._wire.handshake import VERSION

_SSH_FAILED, _USAGE = 255, 2
# Without the far machine's address there is only no punching.
_RESOLVE_S = 1.0


class NearEnd(Session):
    def __init__(self, client: Client, process: Process, on_line: Callable[[str], object]) -> None:
        """`process` is from `client.start`. `on_line` is given each line of standard error, ssh's or the far end's."""
        self._client, self._first = client, Login(process, on_line)
        self._pipe = trio.lowlevel.FdStream(os.dup(process.sock.fileno()))
        super().__init__(client.host, self._pipe, is_near=True)
        self.has_answered = False
        self._further: FurtherLogins | None = None
        self._has_gate = trio.Event()
        self._wanted: dict[int, trio.CancelScope] = {}

    async def _run(self) -> None:
        self._nursery.start_soon(self._first.listen)
        try:
            await self._mux.run(self._take, self._greeting)
            await self._first.status()
        finally:
            if self._further is not None:
                self._further.is_possible = False
            self._has_gate.set()
            self._pipe.close()
            self._first.process.sock.close()
            self._client.end(self._first.process)

    async def _greeting(self) -> None:
        try:
            await self._first.read_past(MARK)
            version = await self._first.read_past(b"\n")
        except (EOFError, ConnectionError):
            raise self._explain(await self._first.status()) from None
        if version != b"%d" % VERSION:
            raise self._other_release()
        self.has_answered = True

    def _explain(self, status: int | None) -> SyncError:
        """What ssh itself had to say has been shown."""
        if status == NOT_FOUND and self._client.remote_command:
            return UnreachableError(f"{self.name} has no such program as --remote-command names. Check its path.")
        if status == NOT_FOUND:
            return UnreachableError(
                f"p2psync is not installed on {self.name}, or not on its login shell's PATH. If it is there, name it "
                f"with --remote-command. Otherwise run this in a clone of p2psync:\n  {self._install_line()}"
            )
        if status == _USAGE and "No such command" in self._first.said:
            return self._other_release()
        check = f"Check that this works: {self._over_ssh('true')}"
        if self._first.was_denied:
            return NotAuthorizedError(f"ssh could not log in to {self.name}. {check}")
        if status == _SSH_FAILED:
            return UnreachableError(f"ssh could not reach {self.name}. {check}", transient=True)
        return UnreachableError(f"p2psync did not start on {self.name} (exit status {status}). {check}", transient=True)

    def _other_release(self) -> ProtocolError:
        return ProtocolError(
            f"{self.name} has a release of p2psync with another protocol. To give it this one, run this in a clone of "
            f"p2psync:\n  {self._install_line()}"
        )

    def _install_line(self) -> str:
        install = 'cd "$(mktemp -d)" && tar x && python3 -m pip install .'
        return (
            f"git archive HEAD | {self._over_ssh(install)}\n"
            "For a venv or conda there, put the path of its python in place of python3. If pip refuses to change the "
            "system's Python, put `pipx install --force` in place of `python3 -m pip install`."
        )

    def _over_ssh(self, command: str) -> str:
        """A wrapper's arguments may hold a password."""
        words = self._client.command if os.path.basename(self._client.command[0]) == "ssh" else ["ssh"]
        return shlex.join([*words, self.name, command])

    async def introduction(self) -> Introduction:
        """Behind a jump host, the far end has seen that host's address."""
        theirs = await super().introduction()
        return theirs if self._client.hostname else Introduction(theirs.ticket)

    def _take_note(self, note: Note) -> None:
        if isinstance(note, Gate) and self._further is None:
            self._further = FurtherLogins(self._client, note, self._first, self._nursery)
            self._has_gate.set()
        elif isinstance(note, Want) and note.number not in self._wanted and len(self._wanted) < 2 * MOST_LANES:
            self._wanted[note.number] = scope = trio.CancelScope()
            self._nursery.start_soon(self._oblige, note.number, scope)
        elif isinstance(note, Want):
            self._note(Refuse(note.number, self.most_lanes))
        elif isinstance(note, Withdraw) and note.number in self._wanted:
            self._wanted[note.number].cancel()

    async def _oblige(self, number: int, scope: trio.CancelScope) -> None:
        with scope:
            if sock := await self._log_in(number):
                self.on_stream(sock, True)
            else:
                self._note(Refuse(number, self.most_lanes))
        del self._wanted[number]

    async def _log_in(self, number: int = 0) -> socket.socket | None:
        await self._has_gate.wait()
        if self._further is None:
            return None
        if sock := await self._further.open(number):
            return socket.socket(fileno=sock.detach())
        if not self._further.is_possible:
            self.most_lanes = 1 + self._further.count
        return None

    async def _outside_host_of_other(self) -> str:
        with trio.move_on_after(_RESOLVE_S), contextlib.suppress(OSError, UnicodeError, SyncError):
            found = await resolve(Address(self._client.hostname, 0)) if self._client.hostname else []
            return next((address.host for address in found if address.ip and address.ip.version == 4), "")
        return ""
