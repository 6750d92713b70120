"""This machine as a member of a group."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence

import trio

from p2psync._errors import (
    LimitExceededError,
    NoStateError,
    NotAuthorizedError,
    ProtocolError,
    SyncError,
    UnreachableError,
    combine,
)
from p2psync._group.decision import Decision, Verdict, leader, step
from p2psync._group.door import Door
from p2psync._group.forwarding import Forwarder
from p2psync._group.link import Link
from p2psync._group.links import Links, Way
from p2psync._group.member import ENDED, FOUNDER, ID_BYTES, LEFT, UNARRIVED, Generation, Member, Size
from p2psync._group.messages import FORWARDING, LINKS, SERVICES, Hello, Message, Ring
from p2psync._group.tidings import Tidings
from p2psync._group.view import View
from p2psync._net.dial.dialer import Dialer
from p2psync._net.network import Network
from p2psync._options import Settings
from p2psync._serve.server import Server
from p2psync._serve.services import Handler
from p2psync._tasks import Nap, race, until
from p2psync._wire.address import Address
from p2psync._wire.keys import KEY_BYTES
from p2psync._wire.noise import public_key
from p2psync._wire.ticket import format_ticket, join_tickets, parse_ticket

_TICK_S = 0.25
# That this member has left is waited for so long to reach its neighbours.
_LAST_WORD_S = 2.0
# Each makes a ticket longer by a few hundred characters.
_NAMED_IN_A_TICKET = 4


class WorkEnded(SyncError):
    """The group's work ended while this member waited for a place."""

    outcome = b""
    """What the member that ended it gave to `leave`."""


class Group:
    """Use it in the trio thread. `run` must be running, and `leave` ends it."""

    def __init__(
        self,
        network: Network,
        server: Server,
        settings: Settings,
        admit: Callable[[socket.socket, str], Awaitable[None]],
        say: Callable[[str], object],
        *,
        ways: Sequence[Way] | None,
        size: Size | None,
        asks: int | None = None,
        brings: str = "",
        is_lasting: bool = False,
        key: bytes | None = None,
        has_door: bool = False,
        noun: str = "group",
    ) -> None:
        """The founder has None for the `ways` to other members, and a `size`. `admit` serves a tunnel's far end.

        This member's `key` opens only the group, and ends with it. Members that have a door share their relays.
        Raises `ValueError` if the node is in a group already.
        """
        self._network, self._server, self._settings, self._nap = network, server, settings, Nap()
        self._links = Links(network, settings, self._receive, self._nap.end, self._accepts)
        self._tidings = Tidings(say, self._links, self.is_lost)
        server.services.register(LINKS, self._links.serve)
        server.services.register(FORWARDING, lambda _, lane: self._forwarder.serve(lane))
        self._opens = set(SERVICES)
        self._key = server.services.invite(self._opens, key or secrets.token_bytes(KEY_BYTES))
        me = Member(secrets.token_bytes(ID_BYTES), socket.gethostname(), public_key(network.static), asks=asks)
        self._view = view = View(me, settings.stall_timeout, noun)
        view.change(brings=brings, is_lasting=is_lasting, **size._asdict() if size else {})
        view.change(arrival=FOUNDER if ways is None else UNARRIVED, ticket=self._own_ticket())
        self._forwarder = Forwarder(me.id, lambda id_: self._links.to(view.routes.get(id_, b"")), admit)
        self._first_ways, self._ways = list(ways or ()), dict[bytes, Way]()  # the second by public key
        self._has_door = has_door
        self._door: Door | None = None
        if has_door and ways is None and settings.relays:
            self._take_door(Door(self._key, settings.relays))
        self._now = self._answered_at = 0.0  # without our own suspension, which is nobody's absence
        self._reviewed, self._closed = trio.lowlevel.ParkingLot(), trio.Event()
        self.decision = Decision(Verdict.WAIT)
        """The latest. The group only reports what befalls a generation at work: its user ends that."""

    # What is known

    @property
    def me(self) -> Member:
        return self._view.me

    @property
    def present(self) -> tuple[Member, ...]:
        """All that can be reached now, with those that wait. This member comes first."""
        return tuple(self._view.present)

    @property
    def leader(self) -> Member:
        return leader(self._view)

    @property
    def is_lasting(self) -> bool:
        return self._view.is_lasting

    def is_lost(self, member: bytes) -> bool:
        """Whether it has left, or has been out of reach for the stall timeout."""
        known = self._view.get(member)
        return known is None or known.has_left or self._view.is_lost(member, self._now)

    async def changed(self) -> None:
        """Wait until something may have."""
        await self._reviewed.park()

    def ticket(self) -> str:
        """It names this member, the best connected of the others, and the door."""
        me, *others = self._view.present
        others.sort(key=lambda member: (-len(member.links), member.arrival, member.id))
        door = [format_ticket(self._door.ticket)] if self._door else []
        return join_tickets([member.ticket for member in [me, *others][:_NAMED_IN_A_TICKET]] + door)

    # Reaching members

    @contextlib.contextmanager
    def serving(self, name: str, handler: Handler) -> Iterator[None]:
        """A service that the members' keys open."""
        self._server.services.register(name, handler)
        self._opens.add(name)
        try:
            yield
        finally:
            self._opens.discard(name)
            self._server.services.unregister(name)

    def dialer(self, member: bytes, key: bytes | None = None) -> Dialer:
        """It works while the member is present, whichever of the two can dial. `key` replaces the member's own."""
        if (known := self._view.others.get(member)) is None:
            raise UnreachableError("that machine has gone.")
        ticket, tunnel = self._way_to(known)
        if not ((link := self._links.to(member)) and link.dialer):
            tunnel = functools.partial(self._forwarder.open, member)
        return self._network.dialer(dataclasses.replace(ticket, key=key or ticket.key), tunnel=tunnel)

    def _way_to(self, member: Member) -> Way:
        """The user may know a better one than the member does, such as a forwarded port."""
        own = parse_ticket(member.ticket)
        if way := self._ways.get(member.public_key):
            return Way(dataclasses.replace(way.ticket, key=own.key), way.tunnel)
        return Way(own)

    def _own_ticket(self) -> str:
        ticket = self._network.ticket(self._key)
        return format_ticket(dataclasses.replace(ticket, addresses=self._network.local.guesses))

    async def attend(self) -> None:
        """For a user that needs no generations: returns once this member is present."""
        self._view.wait(b"")
        self._review()
        while self.me.arrival == UNARRIVED:
            self._check_first_ways()
            await self.changed()

    # Generations

    async def enter(self, note: bytes, catch_up: Callable[[], Awaitable[object]]) -> Generation:
        """End this member's part in its generation, and wait for a place in the next. The members see its `note`.

        While a generation works without it, it awaits `catch_up` before it asks that one to make room.
        """

        async def stand_by() -> None:
            await catch_up()
            self._view.change(is_caught_up=True)

        async def others_stop() -> None:
            while self.decision.verdict is Verdict.STAND_BY:
                await self.changed()

        self._view.wait(note)
        self._tidings.allow_repeat()
        self._review()
        while (decision := self.decision).verdict is not Verdict.ENTER:
            if decision.verdict is Verdict.REFUSED:
                raise LimitExceededError(decision.reason)
            if decision.verdict is Verdict.ENDED:
                ended = WorkEnded(decision.reason)
                ended.outcome = b"".join(member.outcome for member in decision.members)
                raise ended
            if self.me.arrival == UNARRIVED:
                self._check_first_ways()
            if decision.verdict is Verdict.STAND_BY and not self.me.is_caught_up:
                await race(stand_by, others_stop)
                self._review()
            else:
                await self.changed()
        generation = self._view.enter(decision.number, decision.leader, decision.members)
        self._review()
        return generation

    def begin(self, *, is_lasting: bool, note: bytes | None = None) -> None:
        """Every member of the generation has its state now, and this one works on it.

        A new `note` is for newcomers. Give one only if every member is known to have entered.
        """
        self._view.begin(is_lasting=is_lasting)
        self._view.change(note=note or self.me.note)
        self._review()

    async def leave(self, outcome: bytes | None = None, *, is_needed: bool = False) -> None:
        """With an `outcome`, the group's work is over for all.

        While it `is_needed`, a member that forwards for others stays until they leave, or for a stall timeout.
        """
        if self._closed.is_set():
            return
        try:
            self._view.change(stage=LEFT if outcome is None else ENDED, outcome=outcome or b"")
            self._review()
            with trio.move_on_after(self._settings.stall_timeout):
                while is_needed and any(member.is_working for member in self._view.present):
                    await self.changed()
            with trio.move_on_after(_LAST_WORD_S):
                while any(link.is_live and not link.channel.outbox.is_empty for link in self._links.all):
                    await trio.sleep(_TICK_S / 50)
        finally:
            self._release()

    @property
    def is_forwarding(self) -> bool:
        return bool(self._forwarder.pipes)

    @property
    def has_forwarded(self) -> bool:
        return self._forwarder.has_forwarded

    def _check_first_ways(self) -> None:
        faults = [fault for index in range(len(self._first_ways)) if (fault := self._links.faults.get(index))]
        if any(isinstance(fault, NoStateError) for fault in faults):
            self._answered_at = self._now
            return self._tidings.tell(f"The first machine answers. Waiting for it to begin the {self._view.noun}.")
        has_all, waited = 0 < len(faults) == len(self._first_ways), self._now - self._answered_at
        if has_all and all(isinstance(fault, NotAuthorizedError | ProtocolError) for fault in faults):
            raise combine(faults, "no machine that the ticket names takes it")
        # The first dial may only now be timing out, and will say why.
        if waited >= self._settings.stall_timeout * (1 if has_all else 2):
            whom = "the first machine" if len(self._first_ways) == 1 else "any machine that the ticket names"
            why = combine(faults, "each has failed") if faults else "no connection could be made."
            raise UnreachableError(
                f"cannot reach {whom}. If the {self._view.noun} has gone on elsewhere, use a newer ticket, from a "
                f"machine that is still in it. It may also have ended, or else: {why}"
            )

    # Keeping up

    async def run(self) -> None:
        """Until `leave`, or until the node closes."""
        try:
            await until(self._closed, self._keep_reviewing, self._keep_door)
        finally:
            self._release()

    def _release(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._links.close()
            self._forwarder.close()
            for service in SERVICES:
                self._server.services.unregister(service)
            for key in [self._key, *([self._door.key] if self._door else [])]:
                self._server.services.revoke(key)

    async def _keep_reviewing(self) -> None:
        before = time.monotonic()
        while True:
            await self._nap.take(_TICK_S)
            now = time.monotonic()
            self._now, before = self._now + min(now - before, 2 * _TICK_S), now
            self._review()

    def _review(self) -> None:
        view, links = self._view, self._links
        if self._closed.is_set() or not view.me.turn:
            return
        view.change(ticket=self._own_ticket())
        view.note_links({link.member for link in links.all if link.is_live}, self._now)
        self._tidings.tell_of_comings(view.present)
        self.decision = decision = step(view, self._now)
        if decision.verdict in (Verdict.WAIT, Verdict.STAND_BY, Verdict.ENTER, Verdict.WORK):
            self._tidings.tell(decision.reason)
        links.review(self._wanted())
        news = view.news(self._now)
        for link in links.all:
            if not link.is_greeted and (link.dialer or link.member):
                link.is_greeted = True
                door = (self._door.secret, tuple(map(format_ticket, self._door.relays))) if self._door else (b"", ())
                link.tell(Hello(view.me.id, 0 if link.dialer else view.offer_arrival(), link.channel.seen_at, *door))
            if link.member:
                link.share(news)
        self._reviewed.unpark_all()

    def _accepts(self, caller: bytes) -> bool:
        """A stranger that calls a group which is ending means the next one on this node."""
        view = self._view
        is_ending = view.me.has_left or (not view.is_lasting and any(map(self.is_lost, view.me.members)))
        is_member = any(member.public_key == caller and not member.has_left for member in view.others.values())
        return (is_member or not is_ending) and not self._closed.is_set()

    def _wanted(self) -> dict[object, Way]:
        """A founder that has left may come back with the same keys, and would know of nobody."""
        view = self._view
        if view.me.has_left:
            return {}
        if view.me.arrival == UNARRIVED:
            return dict(enumerate(self._first_ways))
        keys = {member.public_key for member in view.present}
        return {
            member.public_key: self._way_to(member)
            for member in view.absent
            if member.public_key not in keys
            and (not member.has_left or (member.arrival == FOUNDER and view.is_lasting))
        }

    def _receive(self, link: Link, message: Message) -> None:
        match message:
            case Hello() if not link.member and message.member != self.me.id:
                link.member = message.member
                self._view.last_arrival = max(self._view.last_arrival, message.arrival)
                self._note_way(link)
                if (seen_at := Address(message.seen_at, 0).ip) and seen_at.is_global:
                    self._network.note_outside_host(message.seen_at)
                if self._has_door and message.door and not (self._door or self._closed.is_set()):
                    self._take_door(Door(message.door, [parse_ticket(relay) for relay in message.relays]))
            case Member():
                self._view.learn(message, self._now)
                if self._view.get(message.id):
                    link.versions[message.id] = max(message.version, link.versions.get(message.id, -1))
                self._note_way(link)
            case Ring() if link.dialer is not None:
                self._network.spawn(functools.partial(self._forwarder.pick_up, link.dialer, message))
        self._nap.end()

    def _note_way(self, link: Link) -> None:
        if link.dialer and (member := self._view.others.get(link.member)):
            for way in self._first_ways:
                if way.ticket is link.dialer.ticket and way.ticket.public_key in (None, member.public_key):
                    self._ways[member.public_key] = way

    # The door

    def _take_door(self, door: Door) -> None:
        self._door = door
        self._server.services.invite(SERVICES, door.key)
        for relay in door.relays:
            self._network.spawn(functools.partial(self._network.add_relay, relay))

    async def _keep_door(self) -> None:
        async def wait(*, to_lead: bool) -> None:
            while to_lead != bool(self._door and self.me.arrival != UNARRIVED and self.leader is self.me):
                await self.changed()

        while True:
            await wait(to_lead=True)
            assert self._door is not None
            keep = functools.partial(self._door.keep, self._server.serve, self._network.spawn)
            await race(keep, functools.partial(wait, to_lead=False))
