"""A machine's collectives in progress: matching its ranks' calls with the others', and ending them."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence

from p2psync._collectives.channel import Channel, Slot
from p2psync._collectives.job import matching
from p2psync._collectives.job.matching import ANY_RANK, describe, name_ranks
from p2psync._collectives.job.messages import Blocked, Call, Control, Failed, Filled, Left
from p2psync._collectives.job.operation import Machine, Operation, Submission, Verdict, parse_head
from p2psync._errors import ProtocolError
from p2psync._text import printable

logger = logging.getLogger("p2psync")

_MAX_OPERATIONS = 1 << 16
# What comes late for one of these is dropped.
_ENDS_REMEMBERED = 1 << 14
_TELL_EVERY_S = 300.0


@dataclasses.dataclass(eq=False)
class _Wait:
    """How long a rank has waited for others to call."""

    submission: Submission
    waited: float = 0.0
    idle: float = 0.0
    """The part of that since tensors last moved."""
    told: float = 0.0

    def add(self, passed: float, awaited: str, *, is_moving: bool, tell_after: float | None) -> str | None:
        """Returns the error, if it has timed out. It is told of after `tell_after`, and whenever it has doubled."""
        self.waited += passed
        self.idle = 0.0 if is_moving else self.idle + passed
        call, timeout = self.submission.call, self.submission.timeout
        is_overdue = timeout is not None and self.idle >= timeout
        is_news = tell_after is not None and self.waited >= max(tell_after, self.told + min(self.told, _TELL_EVERY_S))
        if not (is_overdue or is_news):
            return None
        text = f"rank {call.rank} has waited {self.waited:.0f} s for {awaited} in {describe(call)}"
        if is_overdue:
            return f"{text}, and has timed out. Raise the script's timeout of {timeout:g} s, or set none."
        self.told = self.waited
        logger.warning("%s.", text)
        return None


class Operations:
    """Any thread may use it."""

    def __init__(
        self, me: int, machine_of: Sequence[int], channels: Mapping[int, Channel], tell: Callable[[int, Control], None]
    ) -> None:
        """`machine_of` goes by rank. `tell` sends a message to a machine."""
        self._machine, self._tell = Machine(me, machine_of, channels, tell, self._settle), tell
        self._lock = self._machine.lock
        self._operations: dict[bytes, Operation] = {}
        self._ended: OrderedDict[bytes, None] = OrderedDict()
        self._numbers: Counter[object] = Counter()
        self._waits: dict[tuple[Operation, int], _Wait] = {}
        self._any_source: list[_Wait] = []
        self._calls_sent: Counter[tuple[int, int]] = Counter()  # by rank and machine
        self._calls_received: Counter[int] = Counter()
        self._blocked: dict[int, Blocked] = {}
        self._leaving: dict[int, int] = {}
        self._gone: set[int] = set()
        self._failure = ""

    @property
    def is_idle(self) -> bool:
        """Whether no collective is under way that all its ranks have called."""
        with self._lock:
            return not any(operation.exchange and not operation.missing for operation in self._operations.values())

    @property
    def have_all_left(self) -> bool:
        return len(self._gone) == len(self._machine.machine_of)

    def is_done_with(self, machine: int) -> bool:
        """Whether all of its ranks have finished, and no collective that they are in is under way here."""
        with self._lock:
            ranks = {rank for rank, place in enumerate(self._machine.machine_of) if place == machine}
            calls = (each.matching.first for each in self._operations.values() if each.matching and not each.error)
            return ranks <= self._gone and all(ranks.isdisjoint(call.ranks) for call in calls)

    def submit(self, submission: Submission) -> None:
        """In the order of the rank's calls. If it is this machine's last call, it blocks while the shares are made."""
        with self._lock:
            submitted = []
            if self._failure:
                submission.on_done(Verdict(self._failure))
            elif submission.call.ranks[0] == ANY_RANK:
                self._any_source.append(_Wait(submission))
            else:
                submitted.append(self._submit(submission))
            ready = [operation for operation in submitted + self._pair_any_source() if operation.start()]
        for operation in ready:
            operation.run()

    def _submit(self, submission: Submission) -> Operation:
        self._blocked.pop(submission.call.rank, None)
        sequence = submission.call.rank, matching.sequence_of(submission.call)
        call = dataclasses.replace(submission.call, number=self._numbers[sequence])
        self._numbers[sequence] += 1
        operation = self._find(matching.id_of(call))
        assert operation is not None
        operation.submissions[call.rank] = submission = submission._replace(call=call)
        self._waits[operation, call.rank] = _Wait(submission)
        for machine in self._machine.others(call):
            self._calls_sent[call.rank, machine] += 1
            self._tell(machine, call)
        self._add(operation, call)
        return operation

    def receive_call(self, machine: int, call: Call) -> None:
        matching.check(call, len(self._machine.machine_of))
        if self._machine.machine_of[call.rank] != machine or not self._machine.own_ranks(call):
            raise ProtocolError("the peer announced a call that is not its own, or not for this machine.")
        with self._lock:
            if operation := self._find(matching.id_of(call)):
                self._add(operation, call)
            self._calls_received[call.rank] += 1
            self._notice_leaving(call.rank)
            ready = [operation for operation in self._pair_any_source() if operation.start()]
        for operation in ready:
            operation.run()

    def accept_chunk(self, machine: int, head: bytes, size: int) -> Slot | None:
        id_, address = parse_head(head, size)
        with self._lock:
            operation = self._find(id_)
            return operation.accept(machine, address, size) if operation else None

    def _find(self, id_: bytes) -> Operation | None:
        if id_ not in self._operations and id_ not in self._ended:
            if len(self._operations) >= _MAX_OPERATIONS:
                raise ProtocolError(f"more than {_MAX_OPERATIONS:,} collectives are waiting for a rank to call them.")
            self._operations[id_] = Operation(id_, self._machine)
        return self._operations.get(id_)

    def _add(self, operation: Operation, call: Call) -> None:
        if problem := operation.add(call):
            self._fail(operation, problem)
        self._miss_the_gone(operation)
        self._settle(operation)

    def _pair_any_source(self) -> list[Operation]:
        """A `recv` from any rank becomes one from the first rank whose next message to it has come."""
        paired = []
        for wait in list(self._any_source):
            for operation in self._operations.values():
                if operation.matching is None or (send := operation.matching.first).kind != "send":
                    continue
                recv = dataclasses.replace(wait.submission.call, ranks=(send.rank, wait.submission.call.rank))
                sequence = matching.sequence_of(recv)
                if sequence == matching.sequence_of(send) and send.number == self._numbers[recv.rank, sequence]:
                    self._any_source.remove(wait)
                    paired.append(self._submit(wait.submission._replace(call=recv)))
                    break
        return paired

    # Ending

    def _settle(self, operation: Operation) -> None:
        """Tell the ranks, if there is a verdict. A failure is kept for those that have yet to call."""
        if not (operation.error or operation.is_complete) or operation.matching is None:
            return
        submissions, operation.submissions, operation.exchange = operation.submissions, {}, None
        for rank, submission in submissions.items():
            del self._waits[operation, rank]
            submission.on_done(Verdict(operation.error, submission.call.ranks[0]))
        awaited = self._machine.own_ranks(operation.matching.first) & operation.missing
        if awaited <= self._gone and self._operations.pop(operation.id, None) is not None:
            self._ended[operation.id] = None
            if len(self._ended) > _ENDS_REMEMBERED:
                self._ended.popitem(last=False)

    def _fail(self, operation: Operation, reason: str, *, tell_others: bool = True) -> None:
        if not operation.error:
            operation.fail(reason)
            for machine in self._machine.others(operation.matching.first) if operation.matching and tell_others else ():
                self._tell(machine, Failed(operation.id, reason))
            self._settle(operation)

    def receive_failure(self, failed: Failed) -> None:
        with self._lock:
            if operation := self._find(failed.operation):
                self._fail(operation, printable(failed.reason, 2000), tell_others=False)

    def receive_filled(self, machine: int, filled: Filled) -> None:
        with self._lock:
            if operation := self._operations.get(filled.operation):
                operation.note_delivered(machine)

    def fail_all(self, reason: str, *, tell_others: bool = False) -> None:
        """Those that this machine's ranks are in, and every later call."""
        with self._lock:
            self._failure = self._failure or reason
            for operation, _ in list(self._waits):
                self._fail(operation, reason, tell_others=tell_others)
            while self._any_source:
                self._any_source.pop().submission.on_done(Verdict(reason))

    def leave(self, rank: int) -> None:
        """One of this machine's ranks will call nothing more."""
        with self._lock:
            if rank not in self._gone:
                for machine in self._machine.channels:
                    self._tell(machine, Left(rank, self._calls_sent[rank, machine]))
                self._leaving[rank] = 0
                self._notice_leaving(rank)

    def receive_left(self, machine: int, left: Left) -> None:
        self._machine.check_speaker(machine, left.rank)
        with self._lock:
            self._leaving[left.rank] = left.calls
            self._notice_leaving(left.rank)

    def receive_bye(self, machine: int) -> None:
        """It has all that it needed, though its last confirmations may never come."""
        with self._lock:
            for operation in list(self._operations.values()):
                operation.note_delivered(machine)

    def _notice_leaving(self, rank: int) -> None:
        if rank in self._leaving and self._calls_received[rank] >= self._leaving[rank]:
            del self._leaving[rank]
            self._gone.add(rank)
            for operation in list(self._operations.values()):
                self._miss_the_gone(operation)

    def _miss_the_gone(self, operation: Operation) -> None:
        if self._gone and operation.matching is not None and (gone := operation.missing & self._gone):
            call = operation.matching.first
            self._fail(
                operation,
                f"{name_ranks(gone)} finished without making the call that rank {call.rank} is waiting in, "
                f"{describe(call)}. Every rank must make the same calls before it ends.",
            )

    # Waiting

    def note_blocked(self, rank: int, number: int) -> None:
        """One of this machine's ranks does nothing but wait for its submission with this number."""
        with self._lock:
            for (operation, caller), wait in self._waits.items():
                if (caller, wait.submission.number) == (rank, number) and operation.missing:
                    self._blocked[rank] = Blocked(rank, operation.id, 0)
                    for machine in self._machine.others(wait.submission.call):
                        self._tell(machine, Blocked(rank, operation.id, self._calls_sent[rank, machine]))

    def receive_blocked(self, machine: int, blocked: Blocked) -> None:
        self._machine.check_speaker(machine, blocked.rank)
        with self._lock:
            self._blocked[blocked.rank] = blocked

    def _blocked_in(self, rank: int) -> Operation | None:
        """Not while one of its calls is still on the way, and not once it has made another."""
        blocked = self._blocked.get(rank)
        return (
            self._operations.get(blocked.operation) if blocked and blocked.calls == self._calls_received[rank] else None
        )

    def _break_deadlock(self, rank: int, operation: Operation) -> None:
        """Calls are matched within a group, so two ranks may each wait for the other in different groups."""
        for other in operation.missing if self._blocked_in(rank) is operation else ():
            theirs = self._blocked_in(other)
            if theirs and theirs.matching and operation.matching and rank in theirs.missing and not theirs.error:
                reason = matching.deadlock((rank, operation.matching.first), (other, theirs.matching.first))
                self._fail(operation, reason)
                self._fail(theirs, reason)

    def tick(self, passed: float, stall_timeout: float, *, is_moving: bool) -> None:
        """Say who keeps the oldest call waiting, and end the calls whose own timeout has run out."""
        with self._lock:
            tell_after: float | None = stall_timeout
            for (operation, rank), wait in list(self._waits.items()):
                self._break_deadlock(rank, operation)
                if not operation.error and (missing := operation.missing):
                    if problem := wait.add(passed, name_ranks(missing), is_moving=is_moving, tell_after=tell_after):
                        self._fail(operation, problem)
                    tell_after = None
            for wait in list(self._any_source):
                call = wait.submission.call
                problem = wait.add(passed, "any rank", is_moving=is_moving, tell_after=tell_after)
                if len(self._gone | {call.rank}) == len(self._machine.machine_of):
                    problem = f"rank {call.rank} is waiting in {describe(call)}, and all the others have finished."
                if problem:
                    self._any_source.remove(wait)
                    wait.submission.on_done(Verdict(problem))
