"""Lanes that outlive a fetch, so that the next from the same peer needs no dial and no handshake."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from p2psync._net.connection import DETOURS
from p2psync._net.lane import Lane
from p2psync._wire.ticket import Ticket

# Each costs a descriptor here, and a descriptor and a sleeping thread at its peer.
_MOST, _MOST_TO_ONE_PEER, _KEPT_S = 128, 32, 15.0


class _Kept(NamedTuple):
    ticket: Ticket
    lane: Lane
    since: float


class WarmLanes:
    """Use it in the trio thread. It is given the time."""

    def __init__(self) -> None:
        self._kept: deque[_Kept] = deque()  # oldest first
        self._is_closed = False

    def keep(self, ticket: Ticket, lane: Lane, now: float) -> None:
        """Take over a lane that owes nothing. One on a detour would hold a place at somebody's relay, and is closed."""
        has_room = sum(kept.ticket == ticket for kept in self._kept) < _MOST_TO_ONE_PEER
        if self._is_closed or not has_room or not lane.is_far or lane.path in DETOURS:
            return lane.close()
        lane.received = lane.sent = 0
        lane.receive_pace, lane.was_kept = None, True
        self._kept.append(_Kept(ticket, lane, now))
        if len(self._kept) > _MOST:
            self._kept.popleft().lane.close()

    def take(self, ticket: Ticket) -> Lane | None:
        for kept in [kept for kept in self._kept if kept.ticket == ticket]:
            self._kept.remove(kept)
            if kept.lane.is_sound:
                return kept.lane
            kept.lane.close()
        return None

    def drop(self, ticket: Ticket) -> None:
        while lane := self.take(ticket):
            lane.close()

    def sweep(self, now: float) -> None:
        while self._kept and now - self._kept[0].since > _KEPT_S:
            self._kept.popleft().lane.close()

    def close(self) -> None:
        self._is_closed = True
        while self._kept:
            self._kept.pop().lane.close()
