"""What a rank and its launcher say to each other, over a Unix socket. Tensors lie in memory that they share."""

from __future__ import annotations

import socket
import threading
from dataclasses import dataclass

from p2psync._collectives.job.messages import Compare
from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary

ADDRESS_VARIABLE = "P2PSYNC_LAUNCHER"
_LENGTH_BYTES = 4


@dataclass(frozen=True)
class Welcome:
    """The launcher's first word. All its others are `Done`, each for the request with that id."""

    rank: int
    machine_of: tuple[int, ...]
    store_host: str
    store_port: int
    shares: bool = False


@dataclass(frozen=True)
class Share:
    """Attach this segment of shared memory."""

    id: int
    segment: int
    size: int


@dataclass(frozen=True)
class Unshare:
    segment: int


@dataclass(frozen=True)
class Submit:
    id: int
    number: int
    call: bytes
    segment: int
    offset: int
    """Where its inputs and then its outputs lie."""
    timeout: float | None = None


@dataclass(frozen=True)
class Await:
    """The rank is blocked until the call with this number is done."""

    number: int


@dataclass(frozen=True)
class Flush:
    """Spread what has been closed in the shared folders."""

    id: int


@dataclass(frozen=True)
class Done:
    id: int
    error: str = ""
    source: int = 0
    data: bytes = b""


@dataclass(frozen=True)
class Leave:
    """The rank will make no more calls on this group."""

    group: bytes


@dataclass(frozen=True)
class Fail:
    """The rank cannot keep in step with the others."""

    reason: str


@dataclass(frozen=True)
class Raised:
    """The script has ended with an exception."""

    traceback: str


Message = Welcome | Share | Unshare | Submit | Await | Compare | Flush | Done | Leave | Fail | Raised | Unknown

_VOCABULARY = Vocabulary[Message](Message)


class Pipe:
    """Any thread may send, and one receives. Both raise `OSError` or `EOFError` once the other end is gone."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._incoming = sock.makefile("rb")
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        data = _VOCABULARY.encode(message)
        with self._sending:
            self._sock.sendall(len(data).to_bytes(_LENGTH_BYTES, "big") + data, socket.MSG_NOSIGNAL)

    def receive(self) -> Message:
        return _VOCABULARY.decode(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "big")))

    def _read(self, size: int) -> bytes:
        if len(data := self._incoming.read(size)) < size:
            raise EOFError
        return data

    def close(self) -> None:
        self._incoming.close()
        self._sock.close()
