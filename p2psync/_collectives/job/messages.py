"""What the machines of a job say to each other over their channels, beside the chunks of collectives."""

from __future__ import annotations

from dataclasses import dataclass

from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary

SERVICE, FORWARDING, PULSE = "job/1", "job-forwarding/1", "job-pulse/1"
# The head of a channel's message is one of these bytes. A chunk's goes on with its address.
CONTROL, CHUNK = b"m", b"c"
MAX_CONTROL = 32 << 20
MAX_MACHINES, MAX_RANKS = 64, 4096
# What a rank may have unfinished: collectives of one group, and sends and receives in all.
MAX_COLLECTIVES, MAX_MESSAGES = 1 << 13, 1 << 17


@dataclass(frozen=True)
class Join:
    """To the first machine."""

    name: str
    ranks: int
    ticket: str
    """For the others to dial it with. Its key opens only the job, and ends with it."""
    place: int | None = None
    """The number that the machine asks for."""
    machines: int | None = None
    """How many machines it takes the job to have."""
    restarts: int = 0


@dataclass(frozen=True)
class Gathering:
    """From the first machine, whenever another joins or gives up."""

    names: tuple[str, ...]
    machines: int


@dataclass(frozen=True)
class Roster:
    """From the first machine, once all have joined. Ranks are numbered machine by machine."""

    place: int
    """The receiver's."""
    names: tuple[str, ...]
    ranks: tuple[int, ...]
    tickets: tuple[str, ...]
    restarts: int = 0
    attempt: int = 0
    run: str = ""
    seen_at: str = ""
    """The IP address that the receiver's connections came from, which it needs in order to punch."""
    store_port: int = 0


@dataclass(frozen=True)
class PickUp:
    """From the first machine: another wants a lane to you, so dial me with this token."""

    token: bytes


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


@dataclass(frozen=True)
class Busy:
    """From the first machine: the one at this place is alive, but its Python is held up."""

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
    """To the first machine: a sample of the drift check."""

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


_Membership = Join | Gathering | Roster | PickUp | Busy | Bye | Abort
Control = _Membership | Call | Failed | Filled | Blocked | Left | Sent | Taken | Compare | Earlier | Compared | Unknown

_VOCABULARY = Vocabulary[Control](Control)
encode = _VOCABULARY.encode
decode = _VOCABULARY.decode
