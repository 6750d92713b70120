"""Which lanes a server has room for."""

from __future__ import annotations

import threading
from collections.abc import Callable

from p2psync import _limits
from p2psync._net.lane import Lane

# Each lane has two threads and a descriptor. The second half is kept for peers that have fewer than two.
MAX_LANES = 256
# A grant may hold this many lanes for each that is free, so it always leaves some to the next grant.
_HELD_PER_FREE = 3
# All grants together leave this share to those who have the swarm key.
_SWARM_SHARE = 1 / 8


class Admission:
    """A peer can make up any number of static keys, so lanes are also counted by the key that let them in.

    Any thread may use it.
    """

    def __init__(self, swarm_key: bytes) -> None:
        self._swarm_key = swarm_key
        self._threads = max(2, _limits.threads_available() // 4)
        self._lock = threading.Lock()
        self._lanes: set[Lane] = set()

    def admit(self, lane: Lane, is_spare: Callable[[Lane], bool]) -> bool:
        """Lanes that are only kept warm are closed to make room."""
        with self._lock:
            while not self._has_room(lane.key, lane.peer_key) and (spare := next(filter(is_spare, self._lanes), None)):
                self._lanes.remove(spare)
                spare.abort()
            if admitted := self._has_room(lane.key, lane.peer_key):
                self._lanes.add(lane)
        return admitted

    def leave(self, lane: Lane) -> int:
        """Returns how many lanes its peer still has."""
        with self._lock:
            self._lanes.discard(lane)
            return sum(other.peer_key == lane.peer_key for other in self._lanes)

    def lanes_under(self, key: bytes) -> list[Lane]:
        with self._lock:
            return [lane for lane in self._lanes if lane.key == key]

    def _has_room(self, key: bytes, peer: bytes) -> bool:
        capacity = min(MAX_LANES, self._threads)
        free = capacity - len(self._lanes)
        if free <= (capacity // 2 if sum(lane.peer_key == peer for lane in self._lanes) >= 2 else 0):
            return False
        granted = [lane.key for lane in self._lanes if lane.key != self._swarm_key]
        return key == self._swarm_key or (
            granted.count(key) < _HELD_PER_FREE * free and len(granted) + 1 <= capacity * (1 - _SWARM_SHARE)
        )
