"""What members say to each other about rounds. Messages arrive in any order."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from blake3 import blake3

from p2psync._errors import ProtocolError
from p2psync._group import MAX_MEMBERS
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary

SERVICE = "rounds/1"
MAX_MESSAGE = 64 << 10
ID_BYTES = 16
UNNUMBERED = -1
_MAX_COUNT = 1 << 56

# A member is `ENDING` from its last step until it has `GIVEN` all that it has. At `FINISHED` it has the final model.
JOINING, TRAINING, ENDING, GIVEN, FINISHED = range(5)


class Mark(NamedTuple):
    """A point in the history of the shared state."""

    round: int
    id: bytes
    """It stands for all that has led there."""
    work: int
    """The steps of all members together."""
    run_step: int


@dataclass(frozen=True)
class Offer:
    """One member's change. It belongs to whichever round names it first."""

    author: bytes
    member: int
    serial: int
    base: bytes
    """The id of the author's shared state when it made this."""
    steps: int
    run_step: int
    is_last: bool = False
    payload: bytes = field(default=b"", repr=False)

    @property
    def head(self) -> bytes:
        return encode(dataclasses.replace(self, payload=b""))

    @functools.cached_property
    def id(self) -> bytes:
        return blake3(self.head).update(self.payload).digest(ID_BYTES)


@dataclass(frozen=True)
class Round:
    """The leader's word on which offers are merged next, and in which order."""

    number: int
    parent: bytes
    offers: tuple[bytes, ...]

    @property
    def id(self) -> bytes:
        return blake3(self.parent + b"".join(self.offers)).digest(ID_BYTES)


@dataclass(frozen=True)
class Status:
    """What a member says about itself. A higher version replaces it."""

    version: int = 0
    stage: int = JOINING
    member: int = UNNUMBERED
    issued: int = 0
    """The highest member number that it has heard of."""
    speed: float = 0.0
    """In steps a second. 0 before its first."""
    leader: bytes = b""
    round: int = 0
    head: bytes = b""
    work: int = 0
    """These three are of the last round that it holds. The id is empty while it lacks the shared state."""
    oldest: int = 0
    """It holds every round after this one."""
    applied: int = 0
    checks: tuple[bytes, ...] = ()
    """For the last rounds that it has applied: the id, and then the hash of its shared state."""
    admitted: tuple[bytes, ...] = ()
    numbers: tuple[int, ...] = ()
    """A leader's: the newcomers, and the number that it gives each."""
    run_step: int = 0
    flaws: int = 0
    """These two are from `ENDING` on: where it has stopped, and how many values of its buffers are not finite."""
    final: bytes = b""
    """With `FINISHED`: the member whose model it has."""
    key: bytes = field(default=b"", repr=False)
    """Opens its shared state."""

    @property
    def rank(self) -> tuple[bool, int, int]:
        """Of two histories, the higher goes on."""
        return bool(self.head), self.work, self.round


@dataclass(frozen=True)
class Want:
    """To the leader: send the rounds after this one, and their offers but for these."""

    after: bytes
    has: tuple[bytes, ...]


@dataclass(frozen=True)
class Answer:
    after: bytes
    last: int | None
    """The last round that is on its way. None: the leader's history does not have that id."""


@dataclass(frozen=True)
class Batches:
    """Hashes of a few of the batches that the sender has trained on."""

    hashes: tuple[bytes, ...]


Message = Offer | Round | Status | Want | Answer | Batches | Unknown

_VOCABULARY = Vocabulary[Message](Message)
encode = _VOCABULARY.encode


def decode(data: bytes | memoryview) -> Message:
    """An offer comes without its payload."""
    message = _VOCABULARY.decode(data)
    if not _can_be(message):
        raise ProtocolError(f"the peer sent a {type(message).__name__.lower()} that cannot be.")
    return message


def _can_be(message: Message) -> bool:
    def are_counts(*numbers: int) -> bool:
        return all(0 <= number < _MAX_COUNT for number in numbers)

    match message:
        case Offer():
            return are_counts(message.member, message.serial, message.steps, message.run_step)
        case Round():
            return are_counts(message.number) and 0 < len(set(message.offers)) == len(message.offers) <= MAX_MEMBERS
        case Status():
            return (
                are_counts(message.member + 1, message.issued, message.round, message.work, *message.numbers)
                and are_counts(message.run_step, message.flaws)
                and 0 <= message.speed < _MAX_COUNT
                and JOINING <= message.stage <= FINISHED
                and len(message.admitted) == len(message.numbers)
                and len(message.key) == KEY_BYTES
            )
    return True
