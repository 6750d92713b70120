"""A round at one member: an exchange that goes on without the members that fail."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import trio

from p2psync._channel import Slot
from p2psync._channel.health import TICK_S
from p2psync._collectives.averaging import messages
from p2psync._collectives.averaging.chunks import Round
from p2psync._collectives.averaging.means import ME, Tensors, means_of
from p2psync._collectives.averaging.messages import Begun, Left, Values
from p2psync._collectives.averaging.partner import Partner
from p2psync._collectives.exchange import MAX_EARLY_BYTES, Address, Exchange, Link
from p2psync._errors import ProtocolError, naming
from p2psync._text import printable
from p2psync._threads import Stop, run_sync, stoppable

# So many bytes of shares, to all reducers together, may be unanswered. The means queue behind them, and so keep the
# link busy while the last shares arrive. It also bounds what a reducer keeps while another member is late.
_WINDOW_BYTES = 64 << 20
# A member whose lanes have all closed gets this long to dial again.
_REDIAL_S = 5.0
_HAS_LEFT = "it has left the round, or has gone on without this one."


@dataclass
class MemberOutcome:
    path: str | None = None
    sent_bytes: int = 0
    """On the wire, since the last round with this member."""
    received_bytes: int = 0
    waited: float = 0.0
    """The seconds for which it owed something and sent nothing, or was the last of several to owe anything."""
    error: str | None = None
    """The rest of a sentence that says what the member has cost the round."""


@dataclass
class Outcome:
    members: dict[bytes, MemberOutcome] = field(default_factory=dict)
    """All but this one."""
    averaged_share: float = 0.0
    """Of this member's values, those that were averaged with another's."""


def verdict(
    *, waited: float, heard_for: float | None, quiet: float, lanes: int, timeout: float | None, stall: float | None
) -> str | None:
    """Why a member is no longer waited for, if so.

    `heard_for` is the time since it was known to have begun. `stall` is None if nobody can connect to it to check.
    """
    if heard_for is None:  # it may be waiting for its trigger, which only the user can put a limit on
        if waited >= (timeout or math.inf):
            return f"it sent nothing for {timeout:g} s."
    elif (quiet := min(quiet, heard_for)) >= _REDIAL_S and not lanes:
        return "it has hung up."
    limit = timeout or stall or math.inf
    return f"it fell silent for {limit:g} s." if quiet >= limit else None


class Room:
    """The memory of early shares. Until a round begins anybody may be a member, so all together get as much as one.

    A share counts for as long as its memory lives, which a message that is never finished does beyond its round.
    """

    def __init__(self) -> None:
        self._left, self._freed = MAX_EARLY_BYTES, list[int]()

    def fits(self, size: int) -> bool:
        while self._freed:
            self._left += self._freed.pop()
        return size <= self._left

    def count(self, buffer: memoryview) -> None:
        self._left -= (cost := max(len(buffer), mmap.PAGESIZE))
        weakref.finalize(buffer, self._freed.append, cost)


class Progress:
    """It exists from the first word of the round, and until every member has its answers or is given up.

    Hold the lock for the methods that are not async.
    """

    def __init__(self, round_id: bytes, lock: AbstractContextManager[object], room: Room, first: bytes) -> None:
        """`first` is the member that has spoken of it first."""
        self._id, self._lock, self._room, self.first = round_id, lock, room, first
        self._links: dict[bytes, Link] = {}
        self.exchange = Exchange(round_id, ME, self._links, lock)
        self.over = trio.Event()
        self._filled = trio.Event()
        self._ticks = 0  # they stand still while this process does, as a channel's measure of silence does
        self._partners: dict[bytes, Partner] = {}  # those that this one has yet to part from
        self._unsent: dict[bytes, Iterator[Address]] = {}
        self._heads: dict[bytes, Values] = {}
        self._begun_at: dict[bytes, int] = {}
        self._restarts: dict[bytes, int] = {}  # of its channel, when it began
        self._turned_away: set[bytes] = set()  # for want of room
        self._reasons: dict[bytes, str] = {}  # for those that are out
        self._refusals: dict[bytes, str] = {}
        self._errors: list[Exception] = []  # this member's own

    def admits(self, member: bytes) -> bool:
        return member in self._partners or not (self.exchange.has_begun or member in self._reasons)

    def needs(self, member: bytes) -> bool:
        """Its channel, before the round begins. Of a message that is partly confirmed, a new one would get the rest."""
        return not self.exchange.has_begun and member in self._links and member not in self._reasons

    def _dismiss(self, member: bytes, reason: str) -> None:
        self._reasons.setdefault(member, reason or _HAS_LEFT)
        if not self.exchange.has_begun:
            self.exchange.drop(member)

    def accept(self, member: bytes, partner: Partner, head: Begun | Values | Left, size: int) -> Slot | None:
        self._links[member] = partner.link
        if isinstance(head, Left):
            self._dismiss(member, head.reason and f"it refused what this peer sent: {printable(head.reason, 400)}")
            return None
        self._begun_at.setdefault(member, self._ticks)
        self._restarts.setdefault(member, partner.channel.restarts)
        self.exchange.open(member, again=isinstance(head, Begun) and head.again)
        if isinstance(head, Begun):
            return None
        with self._blaming(member):
            self._heads.setdefault(member, head)
            if self.exchange.has_begun:
                self._check(member)
            elif not self._room.fits(size):
                self._turned_away.add(member)
                return None
            if slot := self.exchange.accept(member, Address(head.span, head.chunk), size):
                if not self.exchange.has_begun:
                    self._room.count(slot.buffer)
                return Slot(slot.buffer, functools.partial(self._take, member, head.span, slot.on_filled))
        return None

    def _check(self, member: bytes) -> None:
        if not 0 <= (head := self._heads[member]).weight < math.inf:
            raise ProtocolError("the peer's weight is invalid.")
        if head.layout != self._round.layout:
            raise ProtocolError("the peer cuts the tensors into other parts. Give all peers the same compression.")

    def _take(self, member: bytes, span: int, deliver: Callable[[], object]) -> None:
        """On a lane's thread. Each answer makes room for another share."""
        with self._blaming(member):
            deliver()
            if self.exchange.has_begun and span != self._own_span:
                self._send_next(member)

    def _send_next(self, member: bytes) -> None:
        if member not in self._reasons and (address := next(self._unsent.get(member, iter(())), None)):
            self.exchange.contribute(address)

    @contextlib.contextmanager
    def _blaming(self, member: bytes) -> Iterator[None]:
        """To break the lane would only have the message sent again."""
        try:
            yield
        except ProtocolError as error:
            with self._lock:
                self._refusals.setdefault(member, str(error)[:1000])
                self._dismiss(member, str(naming("it", error)))
        except Exception as error:
            self._errors.append(error)

    def begin(self, round_: Round, partners: dict[bytes, Partner], memory: memoryview, outcome: Outcome) -> None:
        """`memory` has the size of this member's span. Call `run` and `watch` next."""
        self._round, self._everybody, self._outcome = round_, partners, outcome
        self._tensors = Tensors(round_, self._heads)
        self._own_span = list(round_.spans).index(round_.me)
        outcome.members = {member: MemberOutcome() for member in partners}
        for span, (member, own) in enumerate(round_.spans.items()):
            if member != round_.me and (own or round_.spans[round_.me]):
                self._partners[member], self._links[member] = partners[member], partners[member].link
                self._unsent[member] = iter([Address(span, index) for index in range(len(own))])
                partners[member].use()
                partners[member].tell(Begun(self._id, member in self._turned_away), (self._id, Begun))
        for stranger in self._links.keys() - self._partners.keys():
            self.exchange.drop(stranger)
        for member in self._heads:
            with self._blaming(member):
                self._check(member)
        review = functools.partial(trio.lowlevel.current_trio_token().run_sync_soon, self._review)
        self._early = self.exchange.begin(means_of(self._tensors, memory), functools.partial(_head_of, round_), review)

    def _review(self) -> None:
        if self.exchange.is_filled:
            self._filled.set()

    async def run(self) -> None:
        """Until this member has every mean that it will get. Once this ends, the tensors are not written again."""
        try:
            await stoppable(self._set_off)
            self._review()
            await self._filled.wait()
            if self._errors:
                del self._errors[1:]
                raise self._errors.pop()
        except BaseException:
            self.over.set()
            raise
        finally:
            with self._tensors.lock:
                self._tensors.is_writable = False
            for member, figures in self._outcome.members.items():
                figures.path = self._everybody[member].busiest_path()
                figures.sent_bytes, figures.received_bytes = self._everybody[member].count_bytes()
            values = sum(chunk.numel for span in self._round.spans.values() for chunk in span)
            self._outcome.averaged_share = self._tensors.averaged / max(values, 1)

    def _set_off(self, stop: Stop) -> None:
        """Fill each reducer's window, in turns, and take in the shares that came early."""
        reducers = [member for member in self._everybody if self._round.spans[member]]
        sizes = [chunk.nbytes for member in reducers for chunk in self._round.spans[member]]
        window = min(_WINDOW_BYTES // (len(reducers) * max(sizes)) + 1, len(sizes)) if sizes else 0
        for _, member in itertools.product(range(window), reducers):
            stop.check()
            self._send_next(member)
        while self._early:
            member, address, data = self._early.pop()
            self._take(member, self._own_span, functools.partial(self.exchange.deliver, member, address, data))

    async def watch(self, stall_timeout: float) -> None:
        """Part from each member, when it has all its answers or has failed."""
        try:
            while (self._partners or not self._filled.is_set()) and not (self.over.is_set() or self._errors):
                late = [member for member in self._partners if self._is_late(member)]
                for member, partner in list(self._partners.items()):
                    if self._filled.is_set() and self.exchange.is_delivered(member):
                        self._part_from(member)
                    elif reason := self._judge(member, partner, stall_timeout):
                        self._go_without(member, reason)
                        with self._blaming(member):
                            await run_sync(self.exchange.go_on)
                    else:
                        self._attend(member, partner)
                before = trio.current_time()
                with trio.move_on_after(TICK_S):
                    await self.over.wait()
                self._ticks += 1
                for member in late:
                    is_idle = member not in self._begun_at or self._everybody[member].channel.quiet >= TICK_S
                    if (is_idle or len(late) == 1 < len(self._everybody)) and not self._filled.is_set():
                        self._outcome.members[member].waited += trio.current_time() - before
        finally:
            for member in list(self._partners):
                self._part_from(member)

    def _owes_shares(self, member: bytes) -> bool:
        count = len(self._round.spans[self._round.me])
        return any(self.exchange.awaits(member, Address(self._own_span, index)) for index in reversed(range(count)))

    def _is_late(self, member: bytes) -> bool:
        """A reducer whose answers wait for a third member's shares is not blamed for that."""
        return member not in self._begun_at or self._owes_shares(member)

    def _judge(self, member: bytes, partner: Partner, stall_timeout: float) -> str | None:
        round_, begun_at = self._round, self._begun_at.get(member)
        if member in self._reasons:
            return self._reasons[member]
        if partner.channel.restarts > self._restarts.get(member, math.inf):  # its `Left` was lost with its channel
            return _HAS_LEFT
        if partner.fault is not None:
            return str(naming("it", partner.fault))
        return verdict(
            waited=self._ticks * TICK_S,
            heard_for=None if begun_at is None else (self._ticks - begun_at) * TICK_S,
            quiet=partner.channel.quiet,
            lanes=partner.channel.lanes,
            timeout=round_.sender_timeout if self._owes_shares(member) else round_.reducer_timeout,
            stall=stall_timeout if round_.spans[member] or begun_at is not None else None,
        )

    def _attend(self, member: bytes, partner: Partner) -> None:
        if self._round.spans[member]:
            partner.dial()
        if self._ticks and member not in self._begun_at:  # it answers if it has given the round up
            partner.tell(Begun(self._id), (self._id, Begun))

    def _go_without(self, member: bytes, reason: str) -> None:
        lacking = self.exchange.drop(member)
        self._part_from(member)
        shares = sum(address.flow == self._own_span for address in lacking)
        costs = []
        if answers := len(lacking) - shares:
            costs.append(f"left {answers / len(self._round.spans[member]):.0%} of its part unaveraged")
        if shares:
            costs.append(f"is left out of {shares / len(self._round.spans[self._round.me]):.0%} of this peer's part")
        if costs:
            self._outcome.members[member].error = f"{', and '.join(costs)}: {reason}"

    def _part_from(self, member: bytes) -> None:
        with self._lock:
            partner = self._partners.pop(member)
            self._unsent.pop(member)
            self.exchange.drop(member)
        partner.tell(Left(self._id, self._refusals.get(member, "")), (self._id, Begun))
        partner.release()

    def close(self) -> None:
        self.exchange.close()
        if self.exchange.has_begun:
            self._filled.set()
            return self.over.set()
        for link in self._links.values():  # their early shares are lost
            link.channel.send(messages.encode(Left(self._id)))


def _head_of(round_: Round, address: Address) -> bytes:
    return messages.encode(Values(round_.id, round_.layout, round_.weight, *address))
