"""A donor's record of who is fetching what, so that it can introduce them. No I/O and no clock."""

from __future__ import annotations

import threading

from blake3 import blake3

from p2psync._wire.messages import Holdings

# With random neighbours this many, a chunk reaches a thousand peers in four hops.
NEIGHBOURS = 8
# Room for every address and relay of a real ticket, with `NEIGHBOURS` of them in one message.
MAX_TICKET = 1900
_MAX_MEMBERS = 4096
# Members ask again twice a second, but on a full uplink TCP's retries can hold an answer up for many. Each lapse deals
# the shares anew, and chunks that were under way are then fetched twice.
_LAPSE_S = 15.0


class Tracker:
    """A swarm is the receivers of one version under one key. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: dict[tuple[bytes, bytes, bytes], tuple[str, float]] = {}

    def gossip(self, key: bytes, version: bytes, peer: bytes, ticket: str, now: float) -> Holdings:
        with self._lock:
            self._members = {who: entry for who, entry in self._members.items() if now - entry[1] < _LAPSE_S}
            has_room = (key, version, peer) in self._members or len(self._members) < _MAX_MEMBERS
            if has_room and ticket.isascii() and ticket.isalnum() and len(ticket) <= MAX_TICKET:
                self._members[key, version, peer] = (ticket, now)
            swarm = {who[2]: entry[0] for who, entry in self._members.items() if who[:2] == (key, version)}
        # Ranking by a hash of the pair gives each peer random neighbours that stay as others come and go.
        others = sorted((other for other in swarm if other != peer), key=lambda other: blake3(peer + other).digest())
        tickets = " ".join(swarm[other] for other in others[:NEIGHBOURS])
        if peer not in swarm:
            return Holdings(tickets=tickets)
        return Holdings(tickets=tickets, rank=sorted(swarm).index(peer), members=len(swarm))

    def leave(self, key: bytes, version: bytes, peer: bytes) -> None:
        with self._lock:
            self._members.pop((key, version, peer), None)
