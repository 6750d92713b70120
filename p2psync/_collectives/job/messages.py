"""What the machines of a job say to each other over their channels, beside the chunks of collectives."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary

# The head of a channel's message is one of these bytes. A chunk's goes on with its address.
CONTROL, CHUNK = b"m", b"c"
MAX_CONTROL = 32 << 20
MAX_RANKS = 4096
# What a rank may have unfinished: collectives of one group, and sends and receives in all.
MAX_COLLECTIVES, MAX_MESSAGES = 1 << 13, 1 << 17
# Why a generation has failed: something went wrong, and might not next time; a restart would do harm; a machine has
# gone; the job forms again to take one in.
FAULT, FINAL, LOSS, CHANGE = "fault", "final", "loss", "change"


@dataclass(frozen=True)
class Ready:
    """The sender has reached the receiver."""

    store_port: int = 0
    """From machine 0."""


@dataclass(frozen=True)
class Call:
    """One rank's call of a collective. A segment is what the call sends or receives as one tensor."""

    kind: str
    group: bytes
    ranks: tuple[int, ...]
    """Those of the group. For `send` and `recv`, the source and the destination."""
    inputs: tuple[str, ...] = ()
    """The dtype and shape of each segment, as in `float32[2, 3]`."""
    outputs: tuple[str, ...] = ()
    input_sizes: tuple[int, ...] = ()
    output_sizes: tuple[int, ...] = ()
    dtype: str = "uint8"
    op: str = ""
    root: int = 0
    """A position in `ranks`."""
    tag: int = 0
    rank: int = 0
    number: int = 0
    """How many calls this rank has made on the group before."""


@dataclass(frozen=True)
class Failed:
    """The collective with this id has failed for every rank."""

    operation: bytes
    reason: str


@dataclass(frozen=True)
class Filled:
    """The sender has every chunk of the collective with this id. A lane may be slower to say so."""

    operation: bytes


@dataclass(frozen=True)
class Blocked:
    """After sending so many calls to this machine, a rank does nothing but wait for the collective with this id."""

    rank: int
    operation: bytes
    calls: int


@dataclass(frozen=True)
class Left:
    """A rank has finished, after sending so many calls to this machine."""

    rank: int
    calls: int
    group: bytes = b""
    """If it has finished with this group alone."""


@dataclass(frozen=True)
class Bye:
    """The machine has finished, and all that it sent before has been delivered."""


@dataclass(frozen=True)
class Abort:
    """The job has failed."""

    reason: str
    status: int = 1
    """The exit status of the rank that failed."""
    cause: str = FAULT
    traceback: str = ""
    """That rank's, if it ended with an exception."""


@dataclass(frozen=True)
class Notice:
    """The machines are about to change, so a failure from now on is no rank's fault."""

    reason: str
    at_once: bool = False
    """Every launcher is to end its ranks."""


@dataclass(frozen=True)
class Busy:
    """From machine 0: the one at this place is alive, but its Python is held up."""

    place: int


@dataclass(frozen=True)
class Sent:
    """Bytes of a connection to the store. None at all end this direction."""

    stream: int
    offset: int
    data: bytes


@dataclass(frozen=True)
class Taken:
    """The bytes before this offset have been passed on."""

    stream: int
    offset: int


@dataclass(frozen=True)
class Compare:
    """To machine 0: a sample of the drift check."""

    id: int
    name: str
    data: bytes


@dataclass(frozen=True)
class Earlier:
    """The answer: the first sample of that name, if another came before."""

    id: int
    data: bytes


@dataclass(frozen=True)
class Compared:
    """The sender has judged its last sample, and has found no drift."""


_Membership = Ready | Busy | Notice | Bye | Abort
Control = _Membership | Call | Failed | Filled | Blocked | Left | Sent | Taken | Compare | Earlier | Compared | Unknown

_VOCABULARY = Vocabulary[Control](Control)
encode = _VOCABULARY.encode
decode = _VOCABULARY.decode
