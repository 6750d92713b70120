"""One collective on one machine, from the first word of it to its end."""

from __future__ import annotations

import functools
import struct
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._channel import Slot
from p2psync._collectives.exchange import CHUNK_BYTES, FLIGHT_BYTES, Address, Exchange, Link
from p2psync._collectives.job import messages
from p2psync._collectives.job.exchange import Buffers, plan
from p2psync._collectives.job.matching import ID_BYTES, Matching
from p2psync._collectives.job.messages import Call, Control, Filled
from p2psync._errors import ProtocolError
from p2psync._threads import Stop, for_each

_HEAD = struct.Struct(f">c{ID_BYTES}sII")


class Verdict(NamedTuple):
    error: str = ""
    """Empty after success. Otherwise the call's buffers may still be written to, and must not be used again."""
    source: int = 0
    """For a `recv`, the rank that sent."""


class Submission(NamedTuple):
    """A call by one of this machine's ranks."""

    number: int
    """The rank's own."""
    call: Call
    buffers: Buffers
    timeout: float | None
    on_done: Callable[[Verdict], object]
    """Must not block."""


@dataclass
class Machine:
    """What all of a machine's collectives share."""

    me: int
    machine_of: Sequence[int]
    """By rank."""
    links: Mapping[int, Link]
    tell: Callable[[int, Control], None]
    settle: Callable[[Operation], object]
    """Called with the lock held, when an operation may have become complete."""
    lock: threading.RLock = field(default_factory=threading.RLock)

    def check_speaker(self, machine: int, rank: int) -> None:
        if not 0 <= rank < len(self.machine_of) or self.machine_of[rank] != machine:
            raise ProtocolError("the peer spoke for a rank that is not its own.")

    @functools.cached_property
    def own_ranks(self) -> frozenset[int]:
        return frozenset(rank for rank, machine in enumerate(self.machine_of) if machine == self.me)


def parse_head(head: bytes, size: int) -> tuple[bytes, Address]:
    """A chunk's collective, and its address there."""
    if len(head) != _HEAD.size or not 0 < size <= CHUNK_BYTES:
        raise ProtocolError("the peer sent a chunk with an invalid address or size.")
    _, id_, *numbers = _HEAD.unpack(head)
    return id_, Address(*numbers)


def _head_of(id_: bytes, address: Address) -> bytes:
    return _HEAD.pack(messages.CHUNK, id_, *address)


class Operation:
    """Hold the machine's lock to use it, but not for `run`."""

    def __init__(self, id_: bytes, machine: Machine) -> None:
        self.id, self._machine = id_, machine
        self.matching: Matching | None = None
        """None while only chunks have come."""
        self.submissions: dict[int, Submission] = {}
        """By rank, until they are told the verdict."""
        self.others: set[int] = set()
        """The other machines that it has ranks on."""
        self.error = ""
        self.exchange = Exchange(id_, machine.me, machine.links, machine.lock)
        """It begins when the last of this machine's ranks calls."""
        self._shares: list[Address] = []
        self._early: list[tuple[int, Address, memoryview]] = []
        self._has_contributed = False
        # These go by machine.
        self._uncalled: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    @property
    def missing(self) -> set[int]:
        """The ranks that are known to have yet to call."""
        return self.matching.missing if self.matching else set()

    @property
    def is_complete(self) -> bool:
        return self._has_contributed and self.exchange.is_filled and self.exchange.is_delivered() and not self.missing

    def add(self, call: Call) -> str | None:
        """Returns what is wrong, if the call does not fit an earlier one."""
        machine_of = self._machine.machine_of
        if self.matching is None:
            self.matching, self._uncalled = Matching(call), Counter(machine_of[rank] for rank in call.ranks)
            self.others = self._uncalled.keys() - {self._machine.me}
        other = machine_of[call.rank]
        self._uncalled[other] -= call.rank in self.matching.missing
        problem = self.matching.add(call)
        if not (problem or self._uncalled[other]):
            self.exchange.open(other)
        return problem

    def start(self) -> bool:
        """Whether it begins now, because all of this machine's ranks have called. The caller must then `run` it."""
        machine, matching = self._machine, self.matching
        if self.error or self.exchange.has_begun or not self.submissions or not matching or self._uncalled[machine.me]:
            return False
        call = next(iter(self.submissions.values())).call
        local = {matching.positions[rank]: submission.buffers for rank, submission in self.submissions.items()}
        chunks = plan(call, [machine.machine_of[rank] for rank in call.ranks], machine.me, local)
        self._shares = [address for address, chunk in chunks.items() if machine.me in chunk.senders]
        self._early = self.exchange.begin(chunks, functools.partial(_head_of, self.id), self._review)
        return True

    def run(self) -> None:
        """Blocks while this machine's shares are made, on several threads if each is a fold of its ranks' values."""
        if len(self.submissions) > 1:
            for_each(self._shares, self.exchange.contribute, Stop())
        else:
            for address in self._shares:
                self.exchange.contribute(address)
        while self._early:
            self.exchange.deliver(*self._early.pop())
        with self._machine.lock:
            self._has_contributed = True
            self._review()

    def fail(self, reason: str) -> None:
        self.error = reason
        self.exchange.close()
        for other in self.others:
            self.exchange.recall(other)

    def accept(self, sender: int, address: Address, size: int) -> Slot | None:
        self._received[sender] += size
        return self.exchange.accept(sender, address, size)

    def _review(self) -> None:
        while self.exchange.is_filled and self._received:
            sender, size = self._received.popitem()
            if size > FLIGHT_BYTES:  # less is sent as copies, whose confirmation nobody waits for
                self._machine.tell(sender, Filled(self.id))
        self._machine.settle(self)
