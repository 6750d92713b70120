"""What a member says about itself. The group's whole state is the latest such word of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._errors import ProtocolError
from p2psync._text import printable

MAX_MEMBERS = 64
"""Of a generation."""
MAX_KNOWN = 256
"""With those that wait for a place, and those that have gone."""
ID_BYTES = 8
MAX_COUNT = 1 << 48

# A member goes back and forth between the first two stages. With `ENDED`, it says that the group's work is over too.
WAITING, WORKING, LEFT, ENDED = range(4)
FOUNDER, UNARRIVED = 0, -1


class Size(NamedTuple):
    """How many members a generation has."""

    least: int
    most: int

    def __str__(self) -> str:
        return str(self.most) if self.least == self.most else f"{self.least} to {self.most}"


@dataclass(frozen=True)
class Member:
    id: bytes
    """New for each process."""
    name: str
    public_key: bytes
    ticket: str = field(default="", repr=False)
    version: int = 0
    """Rises with each change."""
    links: tuple[bytes, ...] = ()
    """The members that it hears at first hand."""
    arrival: int = UNARRIVED
    """Higher than that of any member which it knew of when it came."""
    least: int = 0
    most: int = 0
    """0 until it has learnt the group's size."""
    asks: int | None = None
    """The place that it wants."""
    brings: str = ""
    """For people, as in "2 ranks"."""
    is_lasting: bool = False
    """Whether it would go on to another generation after this one."""
    stage: int = WAITING
    turn: int = 0
    """How often it has begun to wait. It enters one generation at most in each turn."""
    note: bytes = b""
    """For the group's user. It stays the same until every member of its generation has entered."""
    is_caught_up: bool = False
    """It waits, and has what it needs in order to enter without holding the others up."""
    has_state: bool = False
    """It has the group's state, as of some time. To have entered a generation is not enough: that may never begin."""
    standing: int = 0
    """The last generation in which it has begun work. 0 again once the group has gone on without it."""
    number: int = 0
    leader: bytes = b""
    members: tuple[bytes, ...] = ()
    turns: tuple[int, ...] = ()
    """These four are the last generation that it has entered: who formed it, and each member by place with its turn."""
    outcome: bytes = b""
    """For the group's user, with `ENDED`."""

    @property
    def size(self) -> Size:
        return Size(self.least, self.most)

    @property
    def label(self) -> str:
        return printable(self.name, 64)

    @property
    def is_working(self) -> bool:
        return self.stage == WORKING

    @property
    def has_begun(self) -> bool:
        return self.is_working and self.standing == self.number

    @property
    def has_left(self) -> bool:
        return self.stage >= LEFT

    @property
    def generation(self) -> bytes:
        return self.leader + self.number.to_bytes(8)

    def check(self) -> None:
        """For one that a peer has sent."""
        counts = self.version, self.arrival, self.turn, self.standing, self.number, self.asks or 0, *self.turns
        if not (
            all(len(each) == ID_BYTES for each in (self.id, *self.links, *self.members))
            and all(0 <= count < MAX_COUNT for count in counts)
            and 0 < self.least <= self.most <= MAX_MEMBERS
            and WAITING <= self.stage <= ENDED
            and len(self.links) <= MAX_KNOWN
            and len(set(self.members)) == len(self.members) == len(self.turns) <= self.most
            and len(self.leader) == (ID_BYTES if self.number else 0)
            and (self.id in self.members or not self.is_working)
        ):
            raise ProtocolError("the peer described a member that cannot be.")


@dataclass(frozen=True)
class Generation:
    """All of its members agree on it."""

    number: int
    id: bytes
    """The two sides of a partition may use the same number, but never the same id."""
    leader: bytes
    members: tuple[Member, ...]
    """By place."""
    place: int
    """This member's."""


def names(members: Iterable[Member]) -> str:
    return ", ".join(sorted(member.label for member in members))
