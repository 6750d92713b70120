"""Who needs a version, and so which version is evicted first. No I/O and no clock."""

from __future__ import annotations

import enum
import threading
from collections.abc import Sequence

# A receiver that has gone quiet may be redialling, or checking a large cache.
_LEASE_S = 120.0
# One that has asked for data this recently is certainly still there.
_ACTIVE_S = 10.0
_NEVER = float("-inf")


class Demand(enum.IntEnum):
    NONE = 0
    BASE = 1
    """A follower holds it, and will want deltas against it."""
    EXPECTED = 2
    """A peer has begun to fetch it, and may come back."""
    IN_FLIGHT = 3


def choose_victim(demands: Sequence[int]) -> int:
    """Which of the retained versions, oldest first, makes room for a new one.

    The oldest that nobody is fetching goes first, since followers that hold it can be led on by deltas. Among versions
    in flight the newest goes, because its receivers have the least to lose; so one transfer always finishes, however
    often the donor publishes.
    """
    return min(range(len(demands)), key=lambda i: (demands[i], -i if demands[i] > Demand.BASE else i))


class Leases:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.last_used = 0.0
        """When a peer last asked for any of it."""
        self._lock = threading.Lock()
        self._fetching: dict[bytes, float] = {}
        self._holding: dict[bytes, float] = {}
        self._away: set[bytes] = set()  # those who were fetching, and have no lane now

    def renew(self, peer: bytes, now: float) -> None:
        """Note that a peer is fetching this version, which makes it the last to be evicted."""
        with self._lock:
            _renew(self._fetching, peer, now)
            self._away.discard(peer)
            self.last_used = now

    def release(self, peer: bytes, now: float, *, keep: bool = False) -> None:
        """`keep` means that the peer holds this version, and will want deltas against it."""
        with self._lock:
            self._fetching.pop(peer, None)
            if keep:
                _renew(self._holding, peer, now)
            else:
                self._holding.pop(peer, None)

    def inherit(self, other: Leases) -> None:
        """The other's version is evicted. The deltas that its followers will get lead through this one."""
        with other._lock:
            holding = other._holding.copy()
        with self._lock:
            self._holding = holding | self._holding

    def is_base(self, now: float) -> bool:
        with self._lock:
            return now - max(self._holding.values(), default=_NEVER) < _LEASE_S

    def note_away(self, peer: bytes) -> None:
        """Its lease stands, since it may come back."""
        with self._lock:
            self._away = (self._away | {peer}) & self._fetching.keys()

    def has_company(self, now: float) -> bool:
        """Whether a peer that is still connected is fetching it."""
        with self._lock:
            return any(now - at < _ACTIVE_S and peer not in self._away for peer, at in self._fetching.items())

    def is_held_by(self, peer: bytes, now: float) -> bool:
        return now - self._fetching.get(peer, _NEVER) < _LEASE_S

    def is_in_flight(self, now: float) -> bool:
        return self.demand(now) is Demand.IN_FLIGHT

    def demand(self, now: float) -> Demand:
        with self._lock:
            idle = now - max(self._fetching.values(), default=_NEVER)
            as_base = now - max(self._holding.values(), default=_NEVER)
        if idle < _LEASE_S:
            return Demand.IN_FLIGHT if idle < _ACTIVE_S else Demand.EXPECTED
        return Demand.BASE if as_base < _LEASE_S else Demand.NONE


def _renew(times: dict[bytes, float], peer: bytes, now: float) -> None:
    if peer not in times:
        for lapsed in [other for other, at in times.items() if now - at >= _LEASE_S]:
            del times[lapsed]
    times[peer] = now
