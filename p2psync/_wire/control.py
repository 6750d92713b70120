"""What nodes and relays say in order to set up connections. docs/internals/relay-protocol.md specifies it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._errors import ProtocolError
from p2psync._wire.address import Address
from p2psync._wire.vocabulary import Vocabulary

MAX_CONTROL = 16 << 10
# Refusals and receipts quote errors, which can list a reason for each address.
MAX_TEXT = 2000

Addresses = tuple[Address, ...]


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Ok:
    pass


@dataclass(frozen=True)
class Refusal:
    text: str = ""


@dataclass(frozen=True)
class Register:
    """To a relay: take calls for this connection's static key."""


@dataclass(frozen=True)
class Observe:
    """To a relay: where does this connection come from?"""


@dataclass(frozen=True)
class Observed:
    """A relay's answer to all but `Probe`: where the connection comes from."""

    address: Address


@dataclass(frozen=True)
class Dial:
    """To a relay: join this connection to the node that its token names."""

    small_segments: bool = False


@dataclass(frozen=True)
class Incoming:
    """From a relay: somebody has dialled."""

    call: bytes = field(repr=False)
    small_segments: bool = False


@dataclass(frozen=True)
class Accept:
    """To a relay: join this connection to that call."""

    call: bytes = field(repr=False)


@dataclass(frozen=True)
class Probe:
    """To a relay: dial this port of the host that this connection comes from, and see if that node answers."""

    port: int
    peer: bytes


@dataclass(frozen=True)
class Probed:
    problem: str = ""
    """What happened instead, if it did not answer."""


@dataclass(frozen=True)
class Hello:
    """Opens a link between two nodes, and answers that."""

    addresses: Addresses = ()
    host: bytes = b""
    standing: bool = False
    """The sender keeps this link open, so that it can be fetched from."""
    ticket: str = field(default="", repr=False)
    """The sender's own, if it wants the other node to have it."""
    changes_ports: bool = False
    """The sender's NAT gives its connections other ports than their own, so a punch will probably fail."""
    seen: Address | None = None
    """In the answer on a direct connection: where that comes from."""


@dataclass(frozen=True)
class Callback:
    """Over a link: dial me with this one-time key, then serve that connection as a lane."""

    key: bytes = field(repr=False)
    relayed: bool = False
    small_segments: bool = False


@dataclass(frozen=True)
class Punch:
    """Over a link, and answered in kind: dial these addresses, from which I am about to dial yours."""

    addresses: Addresses = ()
    small_segments: bool = False


@dataclass(frozen=True)
class Receipt:
    """Over a link whose `Hello` brought a ticket: what I have made of your checkpoint."""

    versions: tuple[bytes, ...] = ()
    """Of the states that my output holds."""
    follows: bool = False
    """I want each newer checkpoint too."""
    problem: str = ""
    """Why I have stopped, if I have failed."""
    last: bool = False
    """I will ask for nothing more."""


@dataclass(frozen=True)
class Unknown:
    """A message of a type that the protocol lacks."""


Control = (
    (Ping | Ok | Refusal | Unknown)
    | (Register | Observe | Observed | Dial | Incoming | Accept | Probe | Probed)
    | (Hello | Callback | Punch | Receipt)
)

_VOCABULARY = Vocabulary[Control](Control)


class Envelope(NamedTuple):
    message: Control
    number: int
    """Chosen by the side that asks, and repeated in the answer."""
    is_answer: bool


def encode(envelope: Envelope) -> bytes:
    return _VOCABULARY.encode(envelope.message, **{"re" if envelope.is_answer else "id": envelope.number})


def decode(data: bytes | memoryview) -> Envelope:
    message, header = _VOCABULARY.decode_with_header(data, "id", "re")
    if not header:
        raise ProtocolError("the peer sent an invalid message: it has no number")
    is_answer = "re" in header
    return Envelope(message, header["re" if is_answer else "id"], is_answer)
