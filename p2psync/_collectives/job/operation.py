"""One collective on one machine, from the first word of it to its end."""

from __future__ import annotations

import functools
import struct
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._codec import Element
from p2psync._collectives.job import messages
from p2psync._collectives.job.exchange import Address, Buffers, Exchange
from p2psync._collectives.job.matching import ID_BYTES, Matching
from p2psync._collectives.job.messages import Call, Control, Filled
from p2psync._collectives.reduction import CHUNK_BYTES
from p2psync._errors import ProtocolError
from p2psync._format.dtypes import DTYPES

_HEAD = struct.Struct(f">c{ID_BYTES}sII")
# A chunk is early if the ranks that it is for have not all called. So many bytes of those may go to a machine, which
# keeps the link busy until word of the calls comes.
EARLY_BYTES = 8 << 20
# So many bytes of a collective are sent as copies. Its ranks then need not wait for the receivers' confirmation.
_COPIED_BYTES = 1 << 20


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
    channels: Mapping[int, Channel]
    tell: Callable[[int, Control], None]
    settle: Callable[[Operation], object]
    """Called with the lock held, when an operation may have become complete."""
    lock: threading.RLock = field(default_factory=threading.RLock)
    early_sent: Counter[int] = field(default_factory=Counter)
    early_received: Counter[int] = field(default_factory=Counter)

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
        self.exchange: Exchange | None = None
        """Made when the last of this machine's ranks calls."""
        self._has_contributed = self._is_filled = False
        self._copied = 0
        # The rest goes by machine.
        self._uncalled: Counter[int] = Counter()
        self._early: list[tuple[int, Address, memoryview]] = []
        self._received: Counter[int] = Counter()
        self._early_received: Counter[int] = Counter()
        self._early_sent: Counter[int] = Counter()
        self._held: dict[int, list[tuple[Address, memoryview]]] = {}  # for each that is not ready, what waits for it
        self._unconfirmed: Counter[int] = Counter()  # the chunks that still lie in the ranks' own buffers

    @property
    def missing(self) -> set[int]:
        """The ranks that are known to have yet to call."""
        return self.matching.missing if self.matching else set()

    @property
    def is_complete(self) -> bool:
        return self._has_contributed and self._is_filled and not (self._unconfirmed.total() or self.missing)

    def add(self, call: Call) -> str | None:
        """Returns what is wrong, if the call does not fit an earlier one."""
        machine_of = self._machine.machine_of
        if self.matching is None:
            self.matching, self._uncalled = Matching(call), Counter(machine_of[rank] for rank in call.ranks)
            self.others = self._uncalled.keys() - {self._machine.me}
            self._held = {other: [] for other in self.others}
        other = machine_of[call.rank]
        self._uncalled[other] -= call.rank in self.matching.missing
        problem = self.matching.add(call)
        if not (problem or self.error or self._uncalled[other]) and other in self._held:
            self._machine.early_sent[other] -= self._early_sent.pop(other, 0)
            for address, data in self._held.pop(other):
                self._transmit(other, address, data)
        return problem

    def start(self) -> bool:
        """Whether it begins now, because all of this machine's ranks have called. The caller must then `run` it."""
        machine = self._machine
        if self.error or self.exchange or not self.submissions or self.matching is None or self._uncalled[machine.me]:
            return False
        call, positions = next(iter(self.submissions.values())).call, self.matching.positions
        local = {positions[rank]: submission.buffers for rank, submission in self.submissions.items()}
        places = [machine.machine_of[rank] for rank in call.ranks]
        self.exchange = Exchange(call, places, machine.me, local, self._send, self._note_filled)
        self._forget_early()
        return True

    def run(self) -> None:
        """Blocks while this machine's shares are made."""
        with self._machine.lock:
            exchange, early, self._early = self.exchange, self._early, []
        if exchange is not None:
            exchange.contribute()
            for sender, address, data in early:
                _hand_over(exchange, sender, address, data)
        with self._machine.lock:
            self._has_contributed = True
            self._machine.settle(self)

    def fail(self, reason: str) -> None:
        self.error, self._early, self._held = reason, [], {}
        self._forget_early()
        self._machine.early_sent -= self._early_sent
        for other in self.others:
            self._machine.channels[other].cancel(self.id)

    def _note_filled(self) -> None:
        with self._machine.lock:
            self._is_filled = True
            for sender, size in self._received.items():
                if size > _COPIED_BYTES:
                    self._machine.tell(sender, Filled(self.id))
            self._machine.settle(self)

    def _send(self, receiver: int, address: Address, data: memoryview) -> None:
        with self._machine.lock:
            if self.error:
                return
            if receiver in self._held:
                if self._machine.early_sent[receiver] + len(data) > EARLY_BYTES:
                    return self._held[receiver].append((address, data))
                self._machine.early_sent[receiver] += len(data)
                self._early_sent[receiver] += len(data)
            self._transmit(receiver, address, data)

    def _transmit(self, receiver: int, address: Address, data: memoryview) -> None:
        on_delivered = None
        if self._copied + len(data) <= _COPIED_BYTES:
            self._copied += len(data)
            data = memoryview(bytes(data))
        else:
            self._unconfirmed[receiver] += 1
            on_delivered = functools.partial(self.note_delivered, receiver, 1)
        element = Element.of(DTYPES[next(iter(self.submissions.values())).call.dtype])
        head = _HEAD.pack(messages.CHUNK, self.id, *address)
        self._machine.channels[receiver].send(head, data, element=element, tag=self.id, on_delivered=on_delivered)

    def note_delivered(self, receiver: int, chunks: int | None = None) -> None:
        """So many chunks, or all."""
        with self._machine.lock:
            if chunks is None:
                self._machine.channels[receiver].cancel(self.id)
            self._unconfirmed[receiver] = 0 if chunks is None else max(self._unconfirmed[receiver] - chunks, 0)
            self._machine.settle(self)

    def accept(self, sender: int, address: Address, size: int) -> Slot | None:
        if self.error:
            return None
        self._received[sender] += size
        if self.exchange is not None:
            return self.exchange.accept(sender, address, size)
        self._early_received[sender] += size
        self._machine.early_received[sender] += size
        # The sender stops counting a collective's chunks when that fails, which we may not have heard yet.
        if self._machine.early_received[sender] > 4 * EARLY_BYTES:
            raise ProtocolError("the peer sent too much for collectives that have not begun here.")
        buffer = new_buffer(size)
        return Slot(buffer, functools.partial(self._keep_early, sender, address, buffer))

    def _keep_early(self, sender: int, address: Address, data: memoryview) -> None:
        with self._machine.lock:
            if (exchange := self.exchange) is None and not self.error:
                self._early.append((sender, address, data))
        if exchange is not None:
            _hand_over(exchange, sender, address, data)

    def _forget_early(self) -> None:
        self._machine.early_received -= self._early_received
        self._early_received.clear()


def _hand_over(exchange: Exchange, sender: int, address: Address, data: memoryview) -> None:
    if slot := exchange.accept(sender, address, len(data)):
        slot.buffer[:] = data
        slot.on_filled()
