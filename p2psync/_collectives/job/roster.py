"""What each machine brings to a job, and the ranks that a generation of the group makes of that."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Sequence

from p2psync._collectives.job.matching import name_ranks
from p2psync._collectives.job.messages import MAX_RANKS
from p2psync._errors import LimitExceededError, ProtocolError
from p2psync._group import Generation, Member, Size, Way
from p2psync._wire.messages import Unknown
from p2psync._wire.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Note:
    """What a machine tells the group's other members. All but `ranks` is the job's, as far as it knows."""

    ranks: int
    restarts: int = 0
    shared: tuple[str, ...] = ()
    """The folders that keep the job's state. With any, it outlasts its machines."""
    attempt: int = 0
    """How often the ranks have been started before."""
    failures: int = 0
    """How many of the restarts are used up."""
    run: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))
    needs_pulse: bool = False
    """A rank has no launcher, so that it silences its machine while it holds the GIL."""

    @property
    def may_restart(self) -> bool:
        return bool(self.shared) or self.failures < self.restarts

    def encode(self) -> bytes:
        return _VOCABULARY.encode(self)

    @staticmethod
    def of(member: Member) -> Note:
        note = _VOCABULARY.decode(member.note)
        if not (isinstance(note, Note) and note.ranks > 0 and min(note.restarts, note.attempt, note.failures) >= 0):
            raise ProtocolError("the peer is in the group, but not for a job.")
        return note


_VOCABULARY = Vocabulary[Note | Unknown](Note | Unknown)


@dataclasses.dataclass(frozen=True)
class Terms:
    """How this machine enters a job."""

    ways: Sequence[Way] | None
    """To machines of the job. None on the first machine."""
    size: Size | None
    note: Note
    place: int | None = None
    key: bytes | None = dataclasses.field(default=None, repr=False)
    """The one in this machine's tickets, if not a random one."""
    has_door: bool = False
    """Whether a job that can restart may give its machines the tickets of its relays."""


@dataclasses.dataclass(frozen=True)
class Roster:
    """Ranks are numbered machine by machine."""

    generation: Generation
    ranks: tuple[int, ...]
    note: Note
    """This machine's, with what all agree on."""

    @staticmethod
    def of(generation: Generation) -> Roster:
        members = generation.members
        notes = [Note.of(member) for member in members]
        if sum(ranks := tuple(note.ranks for note in notes)) > MAX_RANKS:
            raise LimitExceededError(f"a job has at most {MAX_RANKS} ranks, and these machines have {sum(ranks)}.")
        # A later machine may name its own place for the job's folders.
        eldest_first = sorted(zip(notes, members, strict=True), key=lambda it: (-it[0].attempt, it[1].arrival))
        note = Note(
            ranks[generation.place],
            max(note.restarts for note in notes),
            next((note.shared for note, _ in eldest_first if note.shared), ()),
            max(note.attempt for note in notes),
            max(note.failures for note in notes),
            max(notes, key=lambda note: (note.attempt, note.run)).run,
            any(note.needs_pulse for note in notes),
        )
        return Roster(generation, ranks, note)

    @property
    def place(self) -> int:
        return self.generation.place

    @property
    def machine_of(self) -> tuple[int, ...]:
        """By rank."""
        return tuple(place for place, count in enumerate(self.ranks) for _ in range(count))

    def ranks_of(self, place: int) -> range:
        first = sum(self.ranks[:place])
        return range(first, first + self.ranks[place])

    def name(self, place: int) -> str:
        return self.generation.members[place].label

    def label(self, place: int) -> str:
        return f"machine {place} ({self.name(place)}, {name_ranks(self.ranks_of(place))})"
