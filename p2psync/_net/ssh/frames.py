"""What the two ends of a session say to each other. No I/O."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._errors import ProtocolError
from p2psync._wire.vocabulary import Vocabulary

_HEADER = struct.Struct("!BII")
# A command line's patterns and paths fit many times over.
MAX_PAYLOAD = 1 << 20
NUMBER_BYTES = 4


class Kind(enum.IntEnum):
    NOTE = 0
    """Between the ends themselves. An empty one only shows that its sender lives."""
    MESSAGE = 1
    """Between their users."""
    OPEN = 2
    DATA = 3
    CREDIT = 4
    """One more `DATA` frame may be sent on that stream."""
    CLOSE = 5


class Frame(NamedTuple):
    kind: Kind
    stream: int = 0
    payload: bytes = b""

    def encode(self) -> bytes:
        return _HEADER.pack(self.kind, self.stream, len(self.payload)) + self.payload


def take_frames(buffer: bytearray) -> list[Frame]:
    """Remove the whole frames from the buffer. Raises `ProtocolError`."""
    frames = []
    while len(buffer) >= _HEADER.size:
        kind, stream, size = _HEADER.unpack_from(buffer)
        if kind > max(Kind) or size > MAX_PAYLOAD:
            raise ProtocolError("something else than p2psync has written to the SSH connection.")
        if len(buffer) < (end := _HEADER.size + size):
            break
        frames.append(Frame(Kind(kind), stream, bytes(buffer[_HEADER.size : end])))
        del buffer[:end]
    return frames


@dataclass(frozen=True)
class Gate:
    """From the far end: further logins lead to this port on its loopback, and begin with the token and a number."""

    port: int
    token: bytes = field(repr=False)
    pump: str
    """A command that leads there too."""


@dataclass(frozen=True)
class Introduction:
    ticket: str = field(repr=False)
    your_host: str = ""
    """The reader's IP address, as seen from outside."""


@dataclass(frozen=True)
class Want:
    """From the far end: log in once more, and begin with this number."""

    number: int


@dataclass(frozen=True)
class Withdraw:
    number: int


@dataclass(frozen=True)
class Refuse:
    """The answer to a `Want` that cannot be met."""

    number: int
    most_lanes: int


@dataclass(frozen=True)
class Unknown:
    pass


Note = Gate | Introduction | Want | Withdraw | Refuse | Unknown
NOTES = Vocabulary[Note](Note)
