"""A donor's record of who is fetching or holding what, so that it can introduce them. No I/O and no clock."""

from __future__ import annotations

import heapq
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from blake3 import blake3

from p2psync._wire.messages import Holdings

# With random neighbours this many, a chunk reaches a thousand peers in four hops.
NEIGHBOURS = 8
# Any one of those who are ahead has all that is needed, so a few are enough to outlast a failure.
_AHEAD = 3
# Room for every address and relay of a real ticket, with `NEIGHBOURS` of them in one message.
MAX_TICKET = 1900
_MAX_MEMBERS = 4096
# Members ask again twice a second, but on a full uplink TCP's retries can hold an answer up for many. Each lapse deals
# the shares anew, and chunks that were under way are then fetched twice.
LAPSE_S = 15.0
# Others wait this long for an update to reach those who are ahead of them.
PROMPT_S = 2.0
# So long a follower's pace is remembered between two versions.
_MEMORY_S = 600.0


@dataclass
class _Member:
    peer: bytes
    ticket: str
    version: bytes
    base: bytes
    """The version that it held before. Only those with the same base can use each other's deltas."""
    began: float
    heard: float
    pace: float = 0.0
    """The seconds that its last update took."""
    finished: bool = False
    seeding: bool = False


class Tracker:
    """A swarm is the receivers of one version under one key. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: dict[tuple[bytes, bytes, str], _Member] = {}  # by key, peer and name

    def ahead(
        self, key: bytes, version: bytes, peer: bytes, ticket: str, now: float, *, name: str = "", base: bytes = b""
    ) -> str:
        """A peer has been offered the version. Returns the tickets of those from whom it can get all of it soon."""
        with self._lock:
            self._enrol(key, name, version, peer, ticket, base, now)
            swarm, own = self._swarm(key, version, base, now), self._members.get((key, peer, name))
        slowest = max(PROMPT_S, 2 * own.pace if own else 0)  # nobody waits for one much slower than itself
        ahead = (other for other in swarm if other.finished or (base and other.pace <= slowest))
        return _introduce(peer, ahead, _AHEAD)

    def gossip(
        self, key: bytes, version: bytes, peer: bytes, ticket: str, now: float, *, name: str = "", base: bytes = b""
    ) -> Holdings:
        with self._lock:
            self._enrol(key, name, version, peer, ticket, base, now)
            swarm = self._swarm(key, version, base, now)
        tickets = _introduce(peer, swarm, NEIGHBOURS)
        fetching = sorted(member.peer for member in swarm if not member.finished)
        if peer not in fetching:
            return Holdings(tickets=tickets)
        return Holdings(tickets=tickets, rank=fetching.index(peer), members=len(fetching))

    def finish(
        self, key: bytes, version: bytes, peer: bytes, now: float, *, name: str = "", seeding: bool = False
    ) -> None:
        """The peer has the version, and goes on serving its deltas. If it is `seeding`, all of it."""
        with self._lock:
            if (member := self._members.get((key, peer, name))) and member.version == version:
                if member.base and not member.finished:
                    member.pace = now - member.began
                member.finished, member.seeding, member.heard = True, seeding, now

    def leave(self, key: bytes, peer: bytes, name: str) -> None:
        with self._lock:
            self._members.pop((key, peer, name), None)

    def _enrol(self, key: bytes, name: str, version: bytes, peer: bytes, ticket: str, base: bytes, now: float) -> None:
        if not (ticket.isascii() and ticket.isalnum() and len(ticket) <= MAX_TICKET):
            return
        old = self._members.get((key, peer, name))
        if old and (old.version, old.ticket) == (version, ticket):
            old.heard = now
            return
        if old is None:
            memory = _MEMORY_S if len(self._members) < _MAX_MEMBERS else LAPSE_S
            self._members = {who: member for who, member in self._members.items() if now - member.heard < memory}
        if old or len(self._members) < _MAX_MEMBERS:
            pace = 0.0 if old is None else old.pace if old.finished or not old.base else now - old.began
            self._members[key, peer, name] = _Member(peer, ticket, version, base[:32], now, now, pace)

    def _swarm(self, key: bytes, version: bytes, base: bytes, now: float) -> list[_Member]:
        """Those who can serve a peer with this base. One with none needs whole chunks."""
        return [
            member
            for (their_key, _, _), member in self._members.items()
            if member.version == version and their_key == key and now - member.heard < LAPSE_S
            if (member.base == base if base else member.seeding or not (member.finished or member.base))
        ]


def _introduce(peer: bytes, members: Iterable[_Member], count: int) -> str:
    """Ranking by a hash of the pair gives each peer random neighbours that stay as others come and go."""
    others = (member for member in members if member.peer != peer)
    chosen = heapq.nsmallest(count, others, key=lambda other: (not other.finished, blake3(peer + other.peer).digest()))
    return " ".join(other.ticket for other in chosen)
