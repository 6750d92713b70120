"""What one member knows of the group. No I/O and no clock."""

from __future__ import annotations

import dataclasses
from typing import Any

from p2psync._group.member import FOUNDER, MAX_KNOWN, UNARRIVED, WAITING, WORKING, Generation, Member

# So many lost members are remembered and dialled, in case they are only on the far side of a partition.
_REMEMBERED = 16


class View:
    def __init__(self, me: Member, patience: float, noun: str = "group") -> None:
        """A member is lost once it has been absent for `patience` seconds. Reasons call the group by the `noun`."""
        self.me, self.patience, self.noun = me, patience, noun
        self.others: dict[bytes, Member] = {}
        self.routes: dict[bytes, bytes] = {}
        """The other members that are present, each with the neighbour through which it is reached."""
        self.last_arrival = FOUNDER
        """The highest that a neighbour has offered this member, or that this one has offered."""
        self.met: dict[bytes, float] = {}
        self.absent_since: dict[bytes, float] = {}

    @property
    def everyone(self) -> list[Member]:
        return [self.me, *self.others.values()]

    @property
    def present(self) -> list[Member]:
        """This member first. None that has left."""
        return [self.me, *(member for id_ in self.routes if not (member := self.others[id_]).has_left)]

    @property
    def absent(self) -> list[Member]:
        return [self.others[id_] for id_ in self.absent_since]

    @property
    def standing(self) -> int:
        """The last generation in which anybody is known to have begun work."""
        return max(member.standing for member in self.everyone)

    @property
    def is_lasting(self) -> bool:
        standing = self.standing
        return any(member.is_lasting for member in self.everyone if member.standing == standing)

    def get(self, id_: bytes) -> Member | None:
        return self.me if id_ == self.me.id else self.others.get(id_)

    def is_lost(self, id_: bytes, now: float) -> bool:
        return now - self.absent_since.get(id_, now) >= self.patience

    def news(self, now: float) -> list[Member]:
        """What each neighbour is to be told, unless it knows already."""
        members = [member for member in self.everyone if not self.is_lost(member.id, now)]
        return members if self.me.arrival != UNARRIVED else []

    def learn(self, member: Member, now: float) -> None:
        """Call `note_links` before the next decision."""
        known = self.get(member.id)
        if known is not self.me and (member.version > known.version if known else len(self.others) < MAX_KNOWN):
            self.others[member.id] = member
            self.met.setdefault(member.id, now)

    def offer_arrival(self) -> int:
        self.last_arrival = max(self.last_arrival + 1, self._next_arrival())
        return self.last_arrival

    def _next_arrival(self) -> int:
        return 1 + max(member.arrival for member in self.everyone)

    def change(self, **fields: Any) -> None:
        if (me := dataclasses.replace(self.me, **fields)) != self.me:
            self.me = dataclasses.replace(me, version=me.version + 1)

    def note_links(self, links: set[bytes], now: float) -> None:
        """A member is present while a chain of links leads to it."""
        self.change(links=tuple(sorted(links)))
        self.routes = routes = {id_: id_ for id_ in self.me.links if id_ in self.others}
        for id_ in (queue := list(routes)):
            for further in self.others[id_].links:
                if further in self.others and further not in routes:
                    routes[further] = routes[id_]
                    queue.append(further)
        self.absent_since = {id_: self.absent_since.get(id_, now) for id_ in self.others if id_ not in routes}
        if self.me.arrival == UNARRIVED and (others := self.present[1:]):
            size = self.me.size if self.me.most else min(others, key=seniority).size
            self.change(arrival=max(self.last_arrival, self._next_arrival()), **size._asdict())
        lost = [each for each in self.absent if self.is_lost(each.id, now) and each.id not in self.me.members]
        lost.sort(key=lambda each: (each.arrival == FOUNDER, self.absent_since[each.id]))
        for member in lost[:-_REMEMBERED]:
            del self.others[member.id], self.met[member.id], self.absent_since[member.id]

    # This member's own steps

    def wait(self, note: bytes) -> None:
        self.change(stage=WAITING, turn=self.me.turn + 1, note=note)

    def enter(self, number: int, leader: bytes, members: tuple[Member, ...]) -> Generation:
        ids, turns = tuple(member.id for member in members), tuple(member.turn for member in members)
        self.change(stage=WORKING, number=number, leader=leader, members=ids, turns=turns, is_caught_up=False)
        return Generation(number, self.me.generation, leader, members, ids.index(self.me.id))

    def begin(self, *, is_lasting: bool) -> None:
        self.change(standing=self.me.number, is_lasting=is_lasting)

    def fall_behind(self) -> None:
        """What this member has is no longer the group's state."""
        self.change(standing=0, **({} if self.me.is_working else {"members": (), "turns": ()}))


def seniority(member: Member) -> tuple[int, bool, bool, int, bytes]:
    """The least leads."""
    return -member.standing, not member.is_caught_up, not member.has_state, member.arrival, member.id
