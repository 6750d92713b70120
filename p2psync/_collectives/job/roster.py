"""Who is in a job, and in which order."""

from __future__ import annotations

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence

from p2psync._collectives.job.matching import name_ranks
from p2psync._collectives.job.messages import MAX_MACHINES, MAX_RANKS, Gathering, Join, Roster
from p2psync._collectives.job.peer import Peer
from p2psync._errors import ProtocolError
from p2psync._text import printable
from p2psync._wire.ticket import Ticket, parse_ticket


@dataclasses.dataclass(frozen=True)
class Terms:
    """What this machine brings to a job."""

    first: Ticket | None
    """None on the first machine."""
    machines: int | None
    ranks: int
    place: int | None = None
    restarts: int = 0
    attempt: int = 0
    run: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))


class Lobby:
    """The first machine's list of those that have joined. Use it in the trio thread."""

    def __init__(
        self, terms: Terms, own: Join, say: Callable[[str], object], begin: Callable[[Roster, dict[int, Peer]], object]
    ) -> None:
        """`begin` is called once all are there, with the others by place."""
        self._terms, self._own, self._say, self._begin = terms, own, say, begin
        self._machines = terms.machines or 1
        self._joins: dict[Peer, Join] = {}
        self.store_port = 0
        self.unbriefed: set[Peer] = set()
        """Those that have yet to confirm the roster. A call must not overtake it."""

    def welcome(self, peer: Peer, join: Join) -> str | None:
        """Returns why it cannot join, if it cannot."""
        if peer in self._joins:
            raise ProtocolError("the peer asked to join twice.")
        parse_ticket(join.ticket)
        if problem := _objection(join, [self._own, *self._joins.values()], self._machines):
            return problem
        self._joins[peer], peer.label = join, printable(join.name, 64)
        ranks = f"{join.ranks} rank{'s' * (join.ranks > 1)}"
        self._say(f"{peer.label} has joined with {ranks}, by a {peer.channel.path} path.")
        self.review()
        return None

    def forget(self, peer: Peer) -> None:
        if peer.place < 0 and self._joins.pop(peer, None) is not None:
            self._say(f"{peer.label} has left again.")
            self.review()

    def review(self) -> None:
        peers, joins, terms = [None, *self._joins], [self._own, *self._joins.values()], self._terms
        if len(joins) < self._machines:
            gathering = Gathering(tuple(join.name for join in joins), self._machines)
            for peer in self._joins:
                peer.tell(gathering)
            self._say(waiting_for(gathering))
            return
        order = _order(joins)
        names, ranks, tickets = zip(*((joins[i].name, joins[i].ranks, joins[i].ticket) for i in order), strict=True)
        roster = Roster(0, names, ranks, tickets, max(join.restarts for join in joins), terms.attempt, terms.run)
        places = {place: member for place, index in enumerate(order) if (member := peers[index])}
        self.unbriefed.update(places.values())
        self._begin(roster, places)
        for place, peer in places.items():
            theirs = dataclasses.replace(roster, place=place, seen_at=peer.channel.seen_at, store_port=self.store_port)
            peer.tell(theirs, functools.partial(self.unbriefed.discard, peer))


def waiting_for(gathering: Gathering) -> str:
    here = ", ".join(printable(name, 64) for name in gathering.names[:MAX_MACHINES])
    return (
        f"Waiting for {gathering.machines - len(gathering.names)} more of {gathering.machines} machines. Here: {here}."
    )


def _objection(join: Join, others: Sequence[Join], machines: int) -> str | None:
    """Why a machine cannot join these, of which the first is the job's first."""
    if len(others) >= machines:
        return f"the job already has its {machines} machines."
    if join.machines not in (None, machines):
        return f"this machine was told that the job has {join.machines} machines, but the first says {machines}."
    if not 0 < join.ranks <= MAX_RANKS - sum(other.ranks for other in others):
        return f"a job has at most {MAX_RANKS} ranks, and at least one on each machine."
    if join.place is not None and not 0 < join.place < machines:
        return f"this machine asks for the number {join.place}, and those that join have 1 to {machines - 1}."
    if join.place is not None and any(other.place == join.place for other in others):
        return f"another machine has already asked for the number {join.place}."
    return None


def _order(joins: Sequence[Join]) -> list[int]:
    """The indices of the machines, by place. Those that ask for none go by name, so that a rerun has the same ranks."""
    asked = {0: 0} | {join.place: index for index, join in enumerate(joins) if join.place}
    rest = sorted(set(range(len(joins))) - set(asked.values()), key=lambda i: (joins[i].name, joins[i].ranks, i))
    return [asked[place] if place in asked else rest.pop(0) for place in range(len(joins))]


def check(roster: Roster, ranks: int) -> None:
    """For a machine that has joined with so many ranks."""
    if not (
        0 < roster.place < len(roster.names) == len(roster.ranks) == len(roster.tickets) <= MAX_MACHINES
        and min(roster.ranks) > 0
        and 0 <= roster.store_port < 1 << 16
        and sum(roster.ranks) <= MAX_RANKS
        and roster.ranks[roster.place] == ranks
    ):
        raise ProtocolError("the peer sent a list of machines that cannot be.")


def ranks_of(roster: Roster, place: int) -> range:
    first = sum(roster.ranks[:place])
    return range(first, first + roster.ranks[place])


def label(roster: Roster, place: int) -> str:
    return f"machine {place} ({printable(roster.names[place], 64)}, {name_ranks(ranks_of(roster, place))})"
