"""A machine's collectives in progress: matching its ranks' calls with the others', and ending them."""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence

from p2psync._channel import Channel, Slot
from p2psync._collectives.exchange import Link
from p2psync._collectives.job import matching
from p2psync._collectives.job.account import Activity
from p2psync._collectives.job.matching import ANY_RANK, describe, name_ranks
from p2psync._collectives.job.messages import MAX_MESSAGES, Blocked, Call, Control, Failed, Filled, Left
from p2psync._collectives.job.operation import Machine, Operation, Submission, Verdict, parse_head
from p2psync._collectives.job.waits import Waits
from p2psync._errors import ProtocolError
from p2psync._text import printable

# For each rank of the job: its messages, and the collectives of many groups.
_MAX_OPERATIONS = 2 * MAX_MESSAGES
# What comes late for one of these is dropped.
_ENDS_REMEMBERED = 1 << 14
# The oldest calls tell what holds a machine up.
_LOOKED_AT = 64

# Where a `recv` from any rank meets the sends that it may take: the group, the receiver and the tag.
_Mailbox = tuple[bytes, int, int]


class Operations:
    """Any thread may use it."""

    def __init__(
        self, me: int, machine_of: Sequence[int], channels: Mapping[int, Channel], tell: Callable[[int, Control], None]
    ) -> None:
        """`machine_of` goes by rank. `tell` sends a message to a machine."""
        links = {machine: Link(channel) for machine, channel in channels.items()}
        self._machine, self._tell = Machine(me, machine_of, links, tell, self._settle), tell
        self._lock = self._machine.lock
        self._operations: dict[bytes, Operation] = {}
        self._ended: OrderedDict[bytes, None] = OrderedDict()
        self._numbers: Counter[object] = Counter()
        self._waits = Waits()
        self._submitted: dict[tuple[int, int], Operation] = {}  # by rank and the number of its submission
        self._any_source: dict[_Mailbox, OrderedDict[int, Submission]] = {}
        self._unreceived: dict[_Mailbox, OrderedDict[tuple[int, int], None]] = {}  # each sender, and its number
        self._calls_sent: Counter[tuple[int, int]] = Counter()  # by rank and machine
        self._calls_received: Counter[int] = Counter()
        self._blocked: dict[int, Blocked] = {}
        self._leaving: dict[int, list[Left]] = {}  # by rank, while some of its calls are still on the way
        self._gone: set[int] = set()
        self._gone_from: dict[int, bytes] = {}  # the group that a rank left last
        self._lost: dict[int, str] = {}  # by machine
        self._failure = ""

    @property
    def is_idle(self) -> bool:
        """Whether no collective is under way that all its ranks have called."""
        with self._lock:
            return not any(each.exchange.has_begun and not each.missing for each in self._submitted.values())

    @property
    def have_all_left(self) -> bool:
        return len(self._gone) == len(self._machine.machine_of)

    def activity(self) -> Activity:
        """A `send` or `recv` counts as waiting only while its rank is blocked in it, since it may be posted early."""
        is_moving, awaited, machine_of = False, set[int](), self._machine.machine_of
        with self._lock:
            blocked = {each.operation for rank, each in self._blocked.items() if rank in self._machine.own_ranks}
            for operation in itertools.islice(self._submitted.values(), _LOOKED_AT):
                if operation.others and operation.matching and operation.exchange.has_begun:
                    is_moving |= not operation.missing
                    if operation.id in blocked or not matching.is_message(operation.matching.first):
                        awaited.update(machine_of[rank] for rank in operation.missing)
        return Activity(is_moving, awaited)

    def has_finished(self, machine: int) -> bool:
        """Whether all of its ranks have."""
        return all(rank in self._gone for rank, place in enumerate(self._machine.machine_of) if place == machine)

    def submit(self, submission: Submission) -> None:
        """In the order of each sequence's calls. This machine's last call blocks while the shares are made."""
        with self._lock:
            call, submitted = submission.call, []
            if self._failure:
                submission.on_done(Verdict(self._failure))
            elif call.ranks[0] == ANY_RANK:
                self._any_source.setdefault(_mailbox(call), OrderedDict())[submission.number] = submission
                self._waits.add(submission, None)
            else:
                submitted.append(self._submit(submission))
            ready = [operation for operation in submitted + self._pair_any_source(call) if operation.start()]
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
        self._submitted[call.rank, submission.number] = operation
        self._waits.add(submission, operation)
        problem = operation.add(call)
        for machine in operation.others:
            self._calls_sent[call.rank, machine] += 1
            self._tell(machine, call)
        self._review(operation, call, problem)
        return operation

    def receive_call(self, machine: int, call: Call) -> None:
        matching.check(call, len(self._machine.machine_of))
        if self._machine.machine_of[call.rank] != machine or self._machine.own_ranks.isdisjoint(call.ranks):
            raise ProtocolError("the peer announced a call that is not its own, or not for this machine.")
        with self._lock:
            if operation := self._find(matching.id_of(call)):
                self._review(operation, call, operation.add(call))
            self._calls_received[call.rank] += 1
            self._notice_leaving(call.rank)
            ready = [operation for operation in self._pair_any_source(call) if operation.start()]
        for operation in ready:
            operation.run()

    def accept_chunk(self, machine: int, head: bytes, size: int) -> Slot | None:
        id_, address = parse_head(head, size)
        with self._lock:
            operation = self._find(id_)
            return operation.accept(machine, address, size) if operation else None

    def _find(self, id_: bytes) -> Operation | None:
        if id_ not in self._operations and id_ not in self._ended:
            if len(self._operations) >= (most := _MAX_OPERATIONS * len(self._machine.machine_of)):
                raise ProtocolError(f"more than {most:,} collectives are waiting for a rank to call them.")
            self._operations[id_] = Operation(id_, self._machine)
        return self._operations.get(id_)

    def _review(self, operation: Operation, call: Call, problem: str | None) -> None:
        """The call has been added to it."""
        if matching.is_message(call) and call.ranks[1] in self._machine.own_ranks:
            unreceived = self._unreceived.setdefault(_mailbox(call), OrderedDict())
            if call.ranks[1] in operation.missing:
                unreceived[call.ranks[0], call.number] = None
            else:
                unreceived.pop((call.ranks[0], call.number), None)
            if not unreceived:
                del self._unreceived[_mailbox(call)]
        if problem:
            self._fail(operation, problem)
        self._miss_the_gone(operation)
        self._settle(operation)

    def _pair_any_source(self, call: Call) -> list[Operation]:
        """After this call, a `recv` from any rank may become one from the first rank whose next message has come."""
        paired: list[Operation] = []
        while matching.is_message(call) and (waiting := self._any_source.get(mailbox := _mailbox(call))):
            submission = next(iter(waiting.values()))
            for sender, number in self._unreceived.get(mailbox, ()):
                recv = dataclasses.replace(submission.call, ranks=(sender, submission.call.rank))
                if number == self._numbers[recv.rank, matching.sequence_of(recv)]:
                    break
            else:
                break
            self._drop_any_source(submission)
            paired.append(self._submit(submission._replace(call=recv)))
        return paired

    def _drop_any_source(self, submission: Submission) -> None:
        self._waits.discard(submission)
        del (waiting := self._any_source[_mailbox(submission.call)])[submission.number]
        if not waiting:
            del self._any_source[_mailbox(submission.call)]

    def _fail_any_source(self, explain: Callable[[Call], str]) -> None:
        for submission in [each for waiting in self._any_source.values() for each in waiting.values()]:
            self._drop_any_source(submission)
            submission.on_done(Verdict(explain(submission.call)))

    # Ending

    def _settle(self, operation: Operation) -> None:
        """Tell the ranks, if there is a verdict. A failure is kept for those that have yet to call."""
        if not (operation.error or operation.is_complete) or operation.matching is None:
            return
        submissions, operation.submissions = operation.submissions, {}
        operation.exchange.close()
        for rank, submission in submissions.items():
            del self._submitted[rank, submission.number]
            self._waits.discard(submission)
            submission.on_done(Verdict(operation.error, submission.call.ranks[0]))
        awaited = self._machine.own_ranks & operation.missing
        if awaited <= self._absentees(operation) and self._operations.pop(operation.id, None) is not None:
            self._ended[operation.id] = None
            if len(self._ended) > _ENDS_REMEMBERED:
                self._ended.popitem(last=False)

    def _fail(self, operation: Operation, reason: str, *, tell_others: bool = True) -> None:
        if not operation.error:
            operation.fail(reason)
            for machine in operation.others if tell_others else ():
                self._tell(machine, Failed(operation.id, reason))
            self._settle(operation)

    def receive_failure(self, failed: Failed) -> None:
        with self._lock:
            if operation := self._find(failed.operation):
                self._fail(operation, printable(failed.reason, 2000), tell_others=False)

    def receive_filled(self, machine: int, filled: Filled) -> None:
        with self._lock:
            if operation := self._operations.get(filled.operation):
                operation.exchange.recall(machine)

    def fail_all(self, reason: str, *, tell_others: bool = False) -> None:
        """Those that this machine's ranks are in, and every later call."""
        with self._lock:
            self._failure = self._failure or reason
            for operation in list(self._submitted.values()):
                self._fail(operation, reason, tell_others=tell_others)
            self._fail_any_source(lambda _: reason)

    def lose(self, machine: int, reason: str) -> None:
        """Nothing more will come from it. The calls that need it fail, now and later, and the others go on."""
        with self._lock:
            if self.has_finished(machine):
                self.receive_bye(machine)
            self._lost[machine] = reason
            for operation in list(self._operations.values()):
                self._miss_the_gone(operation)

    def leave(self, rank: int, group: bytes = b"") -> None:
        """One of this machine's ranks will call nothing more, or nothing more on this group."""
        with self._lock:
            if rank not in self._gone:
                for machine in self._machine.links:
                    self._tell(machine, Left(rank, self._calls_sent[rank, machine], group))
                self.receive_left(self._machine.me, Left(rank, 0, group))

    def receive_left(self, machine: int, left: Left) -> None:
        self._machine.check_speaker(machine, left.rank)
        with self._lock:
            self._leaving.setdefault(left.rank, []).append(left)
            self._notice_leaving(left.rank)

    def receive_bye(self, machine: int) -> None:
        """It has all that it needed, though its last confirmations may never come."""
        with self._lock:
            for operation in list(self._operations.values()):
                operation.exchange.recall(machine)

    def _notice_leaving(self, rank: int) -> None:
        for left in self._leaving.pop(rank, ()):
            if self._calls_received[rank] < left.calls:
                self._leaving.setdefault(rank, []).append(left)
                continue
            if left.group:
                self._gone_from[rank] = left.group
            else:
                self._gone.add(rank)
            for operation in list(self._operations.values()):
                self._miss_the_gone(operation)

    def _absentees(self, operation: Operation) -> set[int]:
        """The ranks that will never make their call."""
        group = operation.matching and operation.matching.first.group
        return operation.missing & (self._gone | {rank for rank, left in self._gone_from.items() if left == group})

    def _miss_the_gone(self, operation: Operation) -> None:
        if operation.matching is not None and (gone := self._absentees(operation)):
            call = operation.matching.first
            reason = (
                f"{name_ranks(gone)} finished without making the call that rank {call.rank} is waiting in, "
                f"{describe(call)}. Every rank must make the same calls before it ends."
                if gone <= self._gone
                else f"the background process of async_save has ended on {name_ranks(gone - self._gone)}."
            )
            self._fail(operation, reason)
        for machine in self._lost.keys() & operation.others:
            self._fail(operation, self._lost[machine])

    # Waiting

    def note_blocked(self, rank: int, number: int) -> None:
        """One of this machine's ranks does nothing but wait for its submission with this number."""
        with self._lock:
            if (operation := self._submitted.get((rank, number))) and operation.missing:
                self._blocked[rank] = Blocked(rank, operation.id, 0)
                for machine in operation.others:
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

    def _break_deadlock(self, rank: int) -> None:
        """Calls are matched within a group, so two ranks may each wait for the other in different groups."""
        if (operation := self._blocked_in(rank)) is None or operation.error:
            return
        for other in operation.missing:
            theirs = self._blocked_in(other)
            if theirs and theirs.matching and operation.matching and rank in theirs.missing and not theirs.error:
                reason = matching.deadlock((rank, operation.matching.first), (other, theirs.matching.first))
                self._fail(operation, reason)
                self._fail(theirs, reason)

    def tick(self, passed: float, stall_timeout: float, *, is_moving: bool) -> None:
        """Say who keeps the oldest call waiting, and end the calls whose own timeout has run out."""
        with self._lock:
            for rank in self._machine.own_ranks & self._blocked.keys():
                self._break_deadlock(rank)
            for wait, problem in self._waits.tick(passed, stall_timeout, is_moving=is_moving):
                if wait.operation is not None:
                    self._fail(wait.operation, problem)
                else:
                    self._drop_any_source(wait.submission)
                    wait.submission.on_done(Verdict(problem))
            if self._any_source and self._running() <= 1:
                text = "rank {} is waiting in {}, and all the others have finished."
                self._fail_any_source(lambda call: text.format(call.rank, describe(call)))

    def _running(self) -> int:
        machines = enumerate(self._machine.machine_of)
        return sum(rank not in self._gone and machine not in self._lost for rank, machine in machines)


def _mailbox(call: Call) -> _Mailbox:
    return call.group, call.ranks[1], call.tag
