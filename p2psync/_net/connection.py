"""An authenticated connection, before it becomes a lane, a channel or a pipe."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from p2psync._net.lane import Lane
from p2psync._net.sockets import shut_down
from p2psync._wire.handshake import Session

DIRECT = "direct"
REVERSED = "reversed"
PUNCHED = "punched"
RELAYED = "relayed"
TUNNEL = "tunnel"
SSH = "ssh"
# These pass through somebody else's process. They always work, and any other path is better.
DETOURS = (RELAYED, TUNNEL, SSH)


class Closable(Protocol):
    def close(self) -> None: ...


class Carrier(Protocol):
    """SSH connections to one peer."""

    most_lanes: int

    async def open(self, *, bulk: bool) -> socket.socket:
        """A stream whose far end the peer admits. Raises a `SyncError` or an `OSError`."""


C = TypeVar("C", bound=Closable)


@contextlib.contextmanager
def closed_on_error(thing: C) -> Iterator[C]:
    try:
        yield thing
    except BaseException:
        thing.close()
        raise


@dataclass
class Connection:
    sock: socket.socket
    session: Session
    path: str
    round_trip: float

    def lane(self) -> Lane:
        return Lane(self.sock, self.session, path=self.path, round_trip=self.round_trip, punched=self.path == PUNCHED)

    def detach(self) -> socket.socket:
        """Take the socket away, for another handshake. Closing this connection then does nothing."""
        sock = socket.socket(fileno=self.sock.detach())
        sock.setblocking(False)
        return sock

    def close(self) -> None:
        shut_down(self.sock)
        self.sock.close()
