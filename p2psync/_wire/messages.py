"""What peers say to each other, as msgpack maps: on a lane, and in the heads of a channel's messages about states."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.vocabulary import Vocabulary

MAX_MESSAGE = 16 << 10
# So many offsets fit one message.
MAX_CUTS = 2048
# The chunks of one `Read`, whose bases fit one message.
MAX_READ = 192
# The chunks that a receiver may have on order.
MAX_ORDERED = 1024


@dataclass(frozen=True)
class Describe:
    """Asks for an `Offer` of a state: the current version, or the one at `step`."""

    name: str
    step: int | None = None
    peek: bool = False
    """Only the step is wanted, so the donor need not copy or hash anything."""
    serial: int = 0
    wait: int = 0
    """A peek may go unanswered for so many milliseconds, while its answer would have this `serial`."""
    base: bytes = b""
    """The version that the receiver holds. The manifest may come as its difference from that one's."""
    ticket: str = ""
    """As in `Gossip`."""
    done: bytes = b""
    """The receiver's last `Done` for this name, encoded. That has no answer, so it may be lost or late."""


@dataclass(frozen=True)
class Working:
    """The `Offer` is not ready yet. Sent several times a second."""

    phase: str
    done: int = 0
    """Changes while the work advances."""


@dataclass(frozen=True)
class Offer:
    """Its payload is the manifest."""

    step: int
    version: bytes = b""
    serial: int = 0
    """In the answer to a peek: it changes with every publication, even at the same step."""
    alone: bool = False
    """No other receiver is connected, so there is nobody to split the work with."""
    difference: bool = False
    """The payload is the manifest's difference from that of the `Describe`'s `base`."""
    ahead: str = ""
    """The tickets, separated by spaces, of receivers that have this version or soon will."""


@dataclass(frozen=True)
class Read:
    """Asks for `count` consecutive chunks, which come in any number of `Data`."""

    name: str
    version: bytes
    first: int
    count: int
    bases: tuple[bytes, ...] = ()
    """If given, for each chunk the names of bytes that the receiver has in its place: none, one, or two in a row."""
    polite: bool = False
    """The donor is to keep the link's queue short."""
    most: int = 1
    """How many chunks may come in one `Data`."""


@dataclass(frozen=True)
class Data:
    """Its payload is `count` consecutive chunks."""

    first: int = 0
    count: int = 0
    lanes: int = 0
    """The receiver's fair share of lanes, if the donor has to share them out."""
    deltas: tuple[tuple[int, ...], ...] = ()
    """If given, each chunk is a chain of encodings of these sizes, each against the result of the one before."""
    second: int = 0
    """A bit for each chunk, lowest first, whose chain begins with the second of its bases."""


@dataclass(frozen=True)
class Cancel:
    """The request with the same number needs no further answer."""


@dataclass(frozen=True)
class Digest:
    """Asks for `Data` that holds the hash of a chunk's bytes between each of these offsets and the next."""

    name: str
    version: bytes
    chunk: int
    cuts: tuple[int, ...]


@dataclass(frozen=True)
class Done:
    """The receiver is through with this version. It has no answer."""

    name: str
    version: bytes
    keep: bool = False
    """It will soon want a later one, as deltas against this."""
    whole: bool = True
    """It has all that it wanted of it."""
    seeding: bool = False
    """It goes on serving it, under the ticket that it has given."""
    serial: int = 0
    """The same when it is repeated in a `Describe`."""


@dataclass(frozen=True)
class Gossip:
    """Asks for `Holdings`."""

    name: str
    version: bytes
    ticket: str = ""
    """Lets other receivers of this version, under the same key, fetch it from the sender."""
    base: bytes = b""
    """As in `Describe`. Receivers with the same one can pass deltas to each other."""
    seeding: bool = False
    """As in `Done`."""
    serial: int = 0
    wait: int = 0
    """Another receiver may leave it unanswered for so many milliseconds, while its answer would have this `serial`."""


@dataclass(frozen=True)
class Holdings:
    """A donor names other receivers. From a receiver, its payload has a bit for each chunk."""

    tickets: str = ""
    """Separated by spaces."""
    rank: int = 0
    members: int = 1
    """The asker is number `rank` of this many receivers, which split the work of fetching from the donor."""
    final: bool = False
    """The receiver that answers will get no further chunks of this version."""
    serial: int = 0
    """It changes with what the receiver holds. 0 stands for a `Failure`."""


@dataclass(frozen=True)
class Open:
    """Asks that a service take over the lane. The same message comes back if it does."""

    service: str


@dataclass(frozen=True)
class Attach:
    """Makes the lane one of a channel's. Each end sends it first, and then only `Piece` and `Got`."""

    origin: bytes
    """Names the sender's end of the channel, which is new after a restart."""
    peer: bytes = b""
    """The other end's, if the sender knows it."""
    bbr: bool = False
    compression: str = "off"
    is_paced: bool = False
    """Whether the sender reads no faster than a limit."""


@dataclass(frozen=True)
class Piece:
    """Followed by `length` bytes of a message's payload, as a payload of `size`. If that is short, they are encoded."""

    message: int
    floor: int
    """No message with a lower number will come again."""
    head: bytes
    total: int
    start: int
    length: int
    size: int
    got: int
    queue: int = 0
    """Both as in `Got`."""


@dataclass(frozen=True)
class Got:
    """The sender has dealt with so many of this lane's pieces."""

    pieces: int
    last: bool = False
    """It will send no more on this lane, which the other end is to close once its own are confirmed."""
    ask: bool = False
    """The other end is to answer on this lane."""
    queue: int = 0
    """The microseconds by which the round trip has grown, as far as the sender's sockets show."""


@dataclass(frozen=True)
class Forward:
    """Asks a member of a group for a stream to the member that `token` names. With no hops, it answers a `Ring`."""

    hops: int = 0
    token: bytes = b""


@dataclass(frozen=True)
class Failure:
    """Answers a request that cannot be met."""

    code: str
    text: str = ""


@dataclass(frozen=True)
class Unknown:
    """A message of a type that the protocol lacks."""


NO_STATE = "no-state"
NO_SERVICE = "no-service"
GONE = "gone"
BUSY = "busy"
UNSUPPORTED = "unsupported"
INVALID = "invalid"

Message = (
    Describe
    | Working
    | Offer
    | Read
    | Data
    | Cancel
    | Digest
    | Done
    | Gossip
    | Holdings
    | Open
    | Attach
    | Piece
    | Got
    | Forward
    | Failure
    | Unknown
)

_VOCABULARY = Vocabulary[Message](Message)
encode = _VOCABULARY.encode
decode = _VOCABULARY.decode


def decode_head(head: bytes) -> tuple[Message, int]:
    """A request or an answer, and the request's number."""
    message, header = _VOCABULARY.decode_with_header(head, "id")
    return message, header.get("id", -1)
