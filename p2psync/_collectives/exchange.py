"""Members send each other their shares of chunks, fold them, and pass the results on. No clock, and no waiting."""

from __future__ import annotations

import abc
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from p2psync._channel import Channel, Slot, new_buffer
from p2psync._codec import Element
from p2psync._errors import ProtocolError

# Part of the protocol: every member must cut alike.
CHUNK_BYTES = 1 << 20
# About what a link carries while a message is answered. So many bytes may go to a member before word comes that it has
# begun: those are *early*.
FLIGHT_BYTES = 8 << 20
# A sender stops counting an exchange's chunks when that fails, which the receiver may not have heard yet.
MAX_EARLY_BYTES = 4 * FLIGHT_BYTES

Member = TypeVar("Member")
Payload = bytes | memoryview


class Address(NamedTuple):
    """Of a chunk within its exchange."""

    flow: int
    chunk: int


@dataclass(eq=False)
class Link:
    """The way to one member, which all exchanges with it share."""

    channel: Channel
    allowance: int = FLIGHT_BYTES
    early_sent: int = 0
    early_received: int = 0


class Reduction(abc.ABC, Generic[Member]):
    """One chunk, as one member sees it. Its methods are called on any thread."""

    senders: Sequence[Member]
    """Their shares go to every reducer."""
    reducers: Sequence[Member]
    """Either all the receivers, or one of them, which passes the result on to the others."""
    receivers: Sequence[Member]
    element: Element | None
    """For the lossless codec."""
    awaits_delivery = True
    """Whether the exchange counts what it has sent of this chunk, until that is confirmed."""

    @abc.abstractmethod
    def share(self) -> Payload:
        """This member's."""

    @abc.abstractmethod
    def buffer_for(self, sender: Member, size: int) -> memoryview | None:
        """Where its share or result is to go, after a check of the size. None discards it. Must not block."""

    def read(self, sender: Member, data: memoryview) -> Any:
        """What `reduce` or `take` is given for that data."""
        return data

    @abc.abstractmethod
    def reduce(self, shares: dict[Member, Any]) -> Callable[[Member], Payload]:
        """Fold all that will come, and keep the result. Returns what to pass on to each receiver."""

    @abc.abstractmethod
    def take(self, result: Any) -> None:
        """Keep what the reducer has passed on."""


_Outgoing = tuple[Address, Reduction[Member], Payload]


class _Cell(NamedTuple, Generic[Member]):
    address: Address
    reduction: Reduction[Member]
    awaited: set[Member]
    arriving: set[Member]
    shares: dict[Member, Any]


class Exchange(Generic[Member]):
    """It exists from the first word of it, which may be a chunk that comes before it begins here.

    Any thread may use it. Do not hold the lock for the methods that block, which do the arithmetic.
    """

    def __init__(
        self,
        id_: bytes,
        me: Member,
        links: Mapping[Member, Link],
        lock: AbstractContextManager[object],
    ) -> None:
        """The lock is reentrant, and guards the links' counts too."""
        self._id, self._me, self._links, self._lock = id_, me, links, lock
        self.has_begun = self._is_closed = False
        self._head_of: Callable[[Address], bytes]
        self._on_change: Callable[[], object] = _ignore
        self._reductions: Mapping[Address, Reduction[Member]] = {}
        self._cells: dict[Address, _Cell[Member]] = {}  # until each is final
        self._due: list[_Cell[Member]] = []
        self._early: list[tuple[Member, Address, memoryview]] = []
        self._opened: set[Member] = set()
        self._dropped: set[Member] = set()
        self._held: defaultdict[Member, list[_Outgoing[Member]]] = defaultdict(list)
        self._early_sent: defaultdict[Member, list[_Outgoing[Member]]] = defaultdict(list)
        self._early_received: defaultdict[Member, int] = defaultdict(int)
        self._unconfirmed: defaultdict[Member, int] = defaultdict(int)

    def begin(
        self,
        reductions: Mapping[Address, Reduction[Member]],
        head_of: Callable[[Address], bytes],
        on_change: Callable[[], object],
    ) -> list[tuple[Member, Address, memoryview]]:
        """Returns the chunks that have come early, for `deliver`.

        `on_change` is called with the lock held, when the exchange may have become filled or delivered.
        """
        with self._lock:
            self._reductions, self._head_of, self._on_change = reductions, head_of, on_change
            for address, each in reductions.items():
                if self._me in each.receivers:
                    awaited = set(each.senders if self._me in each.reducers else each.reducers)
                    self._cells[address] = _Cell(address, each, awaited, set(), {})
            self.has_begun, early = True, self._early
            self._forget_early(list(self._early_received))
            return early

    @property
    def is_filled(self) -> bool:
        """Whether this member has every result that it will get."""
        return self.has_begun and not (self._cells or self._is_closed)

    def is_delivered(self, receiver: Member | None = None) -> bool:
        """Whether it, or everybody, has confirmed what has been sent so far."""
        return not (self._unconfirmed if receiver is None else receiver in self._unconfirmed)

    def awaits(self, member: Member, address: Address) -> bool:
        return (cell := self._cells.get(address)) is not None and member in cell.awaited

    # Sending

    def contribute(self, address: Address) -> None:
        """Make this member's share, and give it to the reducers. Blocks."""
        if (reduction := self._reductions.get(address)) is not None:
            share = reduction.share()
            for reducer in reduction.reducers:
                if reducer != self._me:
                    self._send(reducer, address, reduction, share)
            if self._me in reduction.reducers:
                self._add(self._me, address, share)

    def open(self, member: Member, *, again: bool = False) -> None:
        """Word has come that it has begun, so nothing more is held back. Once, it may have the early chunks `again`."""
        with self._lock:
            held = self._stop_holding(member)
            for chunk in self._early_sent.pop(member, []) if again else ():
                self._send(member, *chunk)
            for chunk in held:
                self._transmit(member, *chunk)

    def _stop_holding(self, member: Member) -> list[_Outgoing[Member]]:
        if member not in self._opened and member in self._early_sent:
            self._links[member].early_sent -= sum(len(data) for *_, data in self._early_sent[member])
        self._opened.add(member)
        return self._held.pop(member, [])

    def _send(self, receiver: Member, address: Address, reduction: Reduction[Member], data: Payload) -> None:
        with self._lock:
            if self._is_closed or receiver in self._dropped:
                return
            if reduction.awaits_delivery:
                self._unconfirmed[receiver] += 1
            if receiver not in self._opened:
                if (link := self._links[receiver]).early_sent + len(data) > link.allowance:
                    return self._held[receiver].append((address, reduction, data))
                link.early_sent += len(data)
                self._early_sent[receiver].append((address, reduction, data))
            self._transmit(receiver, address, reduction, data)

    def _transmit(self, receiver: Member, address: Address, reduction: Reduction[Member], data: Payload) -> None:
        confirm = functools.partial(self._confirm, receiver) if reduction.awaits_delivery else None
        channel = self._links[receiver].channel
        channel.send(self._head_of(address), data, element=reduction.element, tag=self._id, on_delivered=confirm)

    def _confirm(self, receiver: Member) -> None:
        with self._lock:
            if (left := self._unconfirmed.pop(receiver, 0) - 1) > 0:
                self._unconfirmed[receiver] = left
            else:
                self._on_change()

    def recall(self, receiver: Member) -> None:
        """It needs nothing more of what has been sent, whatever its lanes have confirmed."""
        with self._lock:
            self._stop_holding(receiver)
            if receiver in self._links:
                self._links[receiver].channel.cancel(self._id)
            self._unconfirmed.pop(receiver, None)
            self._on_change()

    # Receiving

    def accept(self, sender: Member, address: Address, size: int) -> Slot | None:
        """None for a chunk that is not awaited."""
        with self._lock:
            if self._is_closed or sender in self._dropped:
                return None
            if self.has_begun:
                if (buffer := self._admit(sender, address, size)) is None:
                    return None
                return Slot(buffer, functools.partial(self._take, sender, address, buffer))
            if (link := self._links[sender]).early_received + size > MAX_EARLY_BYTES:
                raise ProtocolError("the peer sent too much for collectives that have not begun here.")
            link.early_received += size or 1
            self._early_received[sender] += size or 1
        return Slot(early := new_buffer(size), functools.partial(self.deliver, sender, address, early))

    def deliver(self, sender: Member, address: Address, data: memoryview) -> None:
        """A chunk that began to come early. Blocks."""
        with self._lock:
            if not self.has_begun and sender in self._early_received:
                self._early.append((sender, address, data))
            if self._admit(sender, address, len(data)) is None:
                return
        self._take(sender, address, data)

    def _admit(self, sender: Member, address: Address, size: int) -> memoryview | None:
        if not self.awaits(sender, address) or sender in (cell := self._cells[address]).arriving:
            return None
        cell.arriving.add(sender)
        return cell.reduction.buffer_for(sender, size)

    def _take(self, sender: Member, address: Address, data: memoryview) -> None:
        if cell := self._cells.get(address):
            self._add(sender, address, cell.reduction.read(sender, data))

    def _add(self, sender: Member, address: Address, share: object) -> None:
        with self._lock:
            if not self.awaits(sender, address):
                return
            (cell := self._cells[address]).awaited.remove(sender)
            cell.shares[sender] = share
            if cell.awaited:
                return
        self._finish(cell)

    def _finish(self, cell: _Cell[Member]) -> None:
        reduction = cell.reduction
        if self._me in reduction.reducers:
            result_for = reduction.reduce(cell.shares)
            for receiver in reduction.receivers if len(reduction.reducers) == 1 else ():
                if receiver != self._me and receiver not in self._dropped:
                    self._send(receiver, cell.address, reduction, result_for(receiver))
        elif cell.shares:
            reduction.take(*cell.shares.values())
        with self._lock:
            if self._cells.pop(cell.address, None) and not self._cells:
                self._on_change()

    # Ending

    def drop(self, member: Member) -> list[Address]:
        """Send it nothing more, and await nothing more. Returns the chunks that lack it. Call `go_on` next."""
        with self._lock:
            self._dropped.add(member)
            self._forget_early([member])
            self.recall(member)
            lacking = [cell for cell in self._cells.values() if member in cell.awaited]
            for cell in lacking:
                cell.awaited.remove(member)
            self._due += [cell for cell in lacking if not cell.awaited]
            return [cell.address for cell in lacking]

    def go_on(self) -> None:
        """Finish the chunks that waited only for dropped members. Blocks."""
        with self._lock:
            due, self._due = self._due, []
        for cell in due:
            self._finish(cell)

    def close(self) -> None:
        """Let go of the buffers. What has been sent still travels, and a fold that is under way still ends."""
        with self._lock:
            self._is_closed, self._on_change = True, _ignore
            self._forget_early(list(self._early_received))
            for member in [*self._early_sent, *self._held]:
                self._stop_holding(member)
            self._reductions, self._cells, self._due = {}, {}, []
            self._early_sent.clear()

    def _forget_early(self, senders: Iterable[Member]) -> None:
        for sender in senders:
            if received := self._early_received.pop(sender, 0):
                self._links[sender].early_received -= received
        self._early = [chunk for chunk in self._early if chunk[0] in self._early_received]


def _ignore() -> None:
    pass
