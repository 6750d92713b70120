"""What one machine knows of a shared folder: its own copy, and what the other machines say of theirs."""

from __future__ import annotations

import dataclasses
import os
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import trio

from p2psync._checkpoints.source import naming
from p2psync._errors import Blame, SyncError
from p2psync._group import Generation, Group, Member
from p2psync._mirror.source import flaw_of
from p2psync._text import printable
from p2psync._threads import Stop, stoppable
from p2psync.distributed._share.index import Index, Version
from p2psync.distributed._share.ledger import Checkpoint, Ledger
from p2psync.distributed._share.messages import Status
from p2psync.distributed._share.replica import Replica
from p2psync.distributed._share.talk import Watcher

T = TypeVar("T")

# A version that has been replaced can still be fetched for this long.
_ASKING_S = 15.0


@dataclasses.dataclass
class Other:
    """Another machine's folder."""

    status: Status | None = None
    index: Index = dataclasses.field(default_factory=Index)
    watcher: Watcher | None = None
    """That of the latest lane to it."""
    taken: Status = dataclasses.field(default_factory=Status)
    """The last whose index is part of this machine's."""
    mismatch: str = ""
    problem: str = ""
    """Why this machine cannot get what that one has."""
    failures: int = 0
    failing_since: float = 0.0
    coming: Collection[Version] = ()
    going: Collection[Version] = ()
    """The vault keeps both. Otherwise a link that is slower than the saves would never finish one."""
    fetching: set[bytes] = dataclasses.field(default_factory=set)
    """The digests that are on their way from it."""


class State:
    """Use it in the trio thread. The replica and the ledger are for whoever holds `disk`."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.ledger, self.disk = replica, Ledger(1, self._flaw_in_files), trio.Lock()
        self.status, self.index = Status(), Index()
        self.whole: list[Checkpoint] = []
        self.unsettled: list[Checkpoint] = []
        """These two are the ledger's, as of its last review."""
        self.others: dict[bytes, Other] = {}
        self.group: Group
        self.generation: Generation | None = None
        self.has_ranks = False
        self.is_awaited = False
        """Whether a newcomer waits for the next checkpoint. Any thread may look."""
        self.problem = ""
        """Why it cannot take in what its own ranks have written."""
        self._news = trio.lowlevel.ParkingLot()
        self._pinned: list[Version] = []
        self._replaced: dict[Version, float] = {}
        self._reviewed: Index | None = None

    async def changed(self) -> None:
        """Wait until something may have, which is several times a second."""
        await self._news.park()

    def note_change(self) -> None:
        self.is_awaited = any(status.is_awaiting for status in (self.status, *self.in_line))
        self._news.unpark_all()

    def tell(self, **fields: Any) -> None:
        """Change what the other machines are told."""
        if any(getattr(self.status, name) != value for name, value in fields.items()):
            self.status = dataclasses.replace(self.status, **fields)
            self.note_change()

    def note_problems(self) -> None:
        """What goes wrong with a machine that only waits for a place is no problem of the job's."""
        fellows = {member.id for member in self.fellows} if self.generation else self.others.keys()
        problems = [self.problem, *(it.problem for id_, it in self.others.items() if id_ in fellows)]
        problem = next(filter(None, problems), "")
        if problem and not self.status.problem:
            self.replica.say(f"warning: cannot keep {printable(self.replica.root)} in step: {problem}")
        if problem != self.status.problem:
            self.tell(problem=problem)

    # The others

    @property
    def fellows(self) -> list[Member]:
        """The generation's other members."""
        return [it for it in (self.generation.members if self.generation else ()) if it.id != self.group.me.id]

    def heard(self, member: Member) -> Status:
        return (self.others[member.id].status if member.id in self.others else None) or Status()

    @property
    def in_line(self) -> list[Status]:
        """What those say whose folder has the same history."""
        return [it.status for it in self.others.values() if it.status and it.status.line == self.status.line != b""]

    @property
    def is_moving(self) -> bool:
        """Whether one of the generation's machines lacks something."""
        return any(self.heard(member).seen != self.index.seen for member in self.fellows)

    def check(self, members: Collection[Member]) -> None:
        """Raises what would make a wait for these last for ever."""
        where = printable(self.replica.root)
        if self.status.problem:
            raise SyncError(f"cannot keep {where} in step: {self.status.problem}", blame=Blame.LOCAL)
        for member in members:
            if problem := self.heard(member).problem:
                raise SyncError(f"{member.label} cannot keep its shared folder in step: {printable(problem, 500)}")
            if member.id in self.others and (mismatch := self.others[member.id].mismatch):
                raise SyncError(
                    f"cannot share {where} with {member.label}: {printable(mismatch, 200)}. Give every machine the "
                    "same --share options, or give them only to the first."
                )

    async def wait(self, is_so: Callable[[], bool]) -> None:
        """For something that takes the generation's members."""
        while not is_so():
            self.check(self.fellows)
            await self.changed()

    # The disk

    async def on_disk(self, work: Callable[[Stop], T]) -> T:
        """Hold `disk`. Whatever becomes of the work, the others are told what the index then is."""
        try:
            return await stoppable(work)
        except OSError as error:
            name = f" ({printable(error.filename)})" if error.filename else ""
            raise SyncError(f"{error.strerror or error}{name}.", blame=Blame.LOCAL) from None
        finally:
            if (index := self.replica.index) is not self.index:
                self.index = index
                self.tell(writers=tuple(index.seen), counts=tuple(index.seen.values()))

    def enter(self, line: bytes, number: int, ranks: int, remains: tuple[bytes, ...]) -> None:
        """Hold `disk`. The index has just become that generation's, with no wait since."""
        self.ledger, self._reviewed = Ledger(ranks, self._flaw_in_files), None
        if self.generation is not None and self.generation.id == line:
            self.ledger.begin(self.index.view)
        step, self.whole, self.unsettled = self.ledger.first_step, list(self.ledger.whole.values()), []
        self.tell(line=line, number=number, ranks=ranks, remains=remains, step=step, passed=step, has_resumed=False)

    async def review(self) -> None:
        """Hold `disk`. Find out which checkpoints are whole, and free the vault of what is needed no more."""
        status, ledger = self.status, self.ledger
        taken = {id_: it.taken for id_, it in self.others.items() if it.taken.line == status.line}
        passed = max([status.passed, *(it.passed for it in taken.values())])
        if self.generation is not None and self.generation.id == status.line:
            passed = max(passed, min([status.step, *(taken.get(it.id, Status()).step for it in self.fellows)]))
        is_saving = any(it.is_saving for it in (status, *self.in_line))
        earlier, self._pinned = self._pinned, self._in_demand()

        def review(_: Stop) -> None:
            has_changed = ledger.review(self.index.view, passed, time.monotonic(), is_writing=is_saving)
            if has_changed or earlier != self._pinned or self._reviewed is not self.index:
                wholes = (version for whole in ledger.whole.values() for version in whole.files.values())
                self.replica.keep_only([*wholes, *self._pinned])

        if earlier != self._pinned or self.unsettled or self._reviewed is not self.index:
            await self.on_disk(review)
            self._reviewed = self.index
            known = {it.moment for it in self.whole}
            self.whole, self.unsettled = list(ledger.whole.values()), ledger.unsettled
            for whole in self.whole if self.has_ranks else ():
                if whole.moment not in known and not ledger.is_replaced(whole):
                    self.replica.say(f"The checkpoint {self.show(whole)} is whole on this machine.")
            self.note_change()
        self.tell(passed=passed)

    def _in_demand(self) -> list[Version]:
        """A machine asks for files some round trips after it has heard of them, and a log has changed again by then."""
        now, others = trio.current_time(), [it for it in self.others.values() if it.status]
        if self._reviewed is not None and self._reviewed is not self.index:
            left = (it for id_, it in self._reviewed.versions.items() if id_ not in self.index.versions)
            self._replaced |= dict.fromkeys(left, now + _ASKING_S)
        self._replaced = {
            version: until
            for version, until in self._replaced.items()
            if until > now and not all(other.index.has_seen(version) for other in others)
        }
        return [*self._replaced, *(version for other in others for version in (*other.coming, *other.going))]

    def _flaw_in_files(self, checkpoint: Checkpoint) -> str:
        return flaw_of(self.replica.root / checkpoint.save.base, checkpoint.save.files)

    def show(self, checkpoint: Checkpoint) -> str:
        """One that has no name of its own goes by its model."""
        model = max(checkpoint.core, key=lambda path: (not naming.is_state(path), checkpoint.core[path].order))
        return printable(os.path.join(self.replica.root.name, checkpoint.name or model))
