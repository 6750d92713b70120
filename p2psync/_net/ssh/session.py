"""What both ends of the first SSH connection have in common: messages, introductions, and streams for lanes."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import socket
from collections.abc import Callable

import trio

from p2psync._errors import LimitExceededError, SyncError, UnreachableError, shortage, ungrouped
from p2psync._net.connection import SSH
from p2psync._net.network import Network
from p2psync._net.ssh.frames import MAX_PAYLOAD, NOTES, Frame, Introduction, Kind, Note
from p2psync._net.ssh.mux import Mux
from p2psync._wire.ticket import Ticket, format_ticket, parse_ticket

# Each costs three processes and a line in the server's log. At 0.1% loss and 100 ms, these carry 250 Mbit/s.
MOST_LANES = 64
_UNREAD_MESSAGES = 256


class Session(abc.ABC):
    """Use it in the trio thread, with `run` running. It is the `Carrier` to the node at its other end."""

    def __init__(self, name: str, pipe: trio.abc.Stream, *, is_near: bool) -> None:
        self.name = name
        """Of the other end, for errors."""
        self.most_lanes = MOST_LANES
        self.on_stream: Callable[[socket.socket, bool], object] = lambda sock, _: sock.close()
        """Is given each stream that the other end opens, and whether it is for bulk."""
        self.error: SyncError | None = None
        """Why the session has ended."""
        self._mux = Mux(pipe, is_near=is_near, on_stream=self._hand_over)
        self._inbox, self._messages = trio.open_memory_channel[bytes](_UNREAD_MESSAGES)
        self._introduction: Introduction | None = None
        self._settled = trio.Event()
        self._own_lanes = 0
        self._logging_in: list[trio.CancelScope] = []

    async def run(self) -> None:
        """Until it is cancelled or the connection is lost, which sets `error`."""
        try:
            with ungrouped():
                async with trio.open_nursery() as self._nursery:
                    await self._run()
                    self._nursery.cancel_scope.cancel()
        except TimeoutError:
            self.error = UnreachableError(f"{self.name} has stopped answering over SSH.", transient=True)
        except SyncError as error:
            self.error = error
        except OSError as error:
            self.error = shortage(error) or UnreachableError(f"the SSH connection to {self.name} failed: {error}.")
        finally:
            self.error = self.error or UnreachableError(f"the SSH connection to {self.name} was lost.", transient=True)
            self._inbox.close()
            self._settled.set()

    def send(self, message: bytes) -> None:
        """Never waits, so it is for a few messages a second. They arrive in order. Secrets may go this way."""
        if len(message) > MAX_PAYLOAD:
            raise LimitExceededError(f"a message for {self.name} is longer than {MAX_PAYLOAD:,} bytes.")
        self._mux.send(Frame(Kind.MESSAGE, 0, message))

    async def receive(self) -> bytes:
        """Raises `error` once the session has ended and all its messages are read."""
        try:
            return await self._messages.receive()
        except trio.EndOfChannel:
            raise self._failure() from None

    async def join(self, network: Network, key: bytes | None) -> Ticket:
        """Introduce this node, with a key that it honours or none, to the one that joins at the other end.

        Returns that one's ticket. Every dialer for it then starts over SSH, and moves to a better path if there is one.
        """
        self.on_stream = lambda sock, _: network.admit(sock, self.name, SSH)
        await self.introduce(format_ticket(network.ticket(key)))
        theirs = await self.introduction()
        network.note_outside_host(theirs.your_host)
        ticket = parse_ticket(theirs.ticket)
        network.carriers[ticket.public_key or b""] = self
        return dataclasses.replace(ticket, addresses=())  # no lane waits for them: the search for a path tries them

    async def introduce(self, ticket: str) -> None:
        self._note(Introduction(ticket, await self._outside_host_of_other()))

    async def introduction(self) -> Introduction:
        await self._settled.wait()
        if self._introduction is None:
            raise self._failure()
        return self._introduction

    async def open(self, *, bulk: bool) -> socket.socket:
        """A stream to the other end. For `bulk` it is a connection of its own, once the first has such a stream."""
        while self.error is None and bulk and self._own_lanes:
            self._logging_in.append(scope := trio.CancelScope())
            try:
                with scope:
                    if sock := await self._log_in():
                        return sock
                    break
            finally:
                self._logging_in.remove(scope)
        if self.error is not None:
            raise self._failure()

        def count(change: int) -> None:
            self._own_lanes += change * bulk
            if self._logging_in and not self._own_lanes:
                self._logging_in[-1].cancel()  # it has the longest to wait

        sock = self._mux.open(bulk, functools.partial(count, -1))
        count(1)
        return sock

    async def _take(self, frame: Frame) -> None:
        if frame.kind is Kind.MESSAGE:
            await self._inbox.send(frame.payload)
        elif not frame.payload:
            return
        elif isinstance(note := NOTES.decode(frame.payload), Introduction):
            self._introduction = note
            self._settled.set()
        else:
            self._take_note(note)

    def _hand_over(self, sock: socket.socket, bulk: bool) -> None:
        self.on_stream(sock, bulk)

    def _note(self, note: Note) -> None:
        self._mux.send(Frame(Kind.NOTE, 0, NOTES.encode(note)))

    def _failure(self) -> SyncError:
        assert self.error is not None
        return copy.copy(self.error)  # callers reword it

    @abc.abstractmethod
    async def _run(self) -> None: ...

    @abc.abstractmethod
    def _take_note(self, note: Note) -> None: ...

    @abc.abstractmethod
    async def _log_in(self) -> socket.socket | None:
        """None if no further login can be had."""

    @abc.abstractmethod
    async def _outside_host_of_other(self) -> str: ...
