"""Learning the lane count of whichever link a transfer is on, and remembering it for the next transfer."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from p2psync._channel.lane_count import LOGINS_AT_START, START, LaneCount, Sample, start_for_cores
from p2psync._limits import cpu_count
from p2psync._net.connection import DETOURS, SSH
from p2psync._net.lane import Lane

_LINKS_KEPT, _KEPT_S = 1024, 600.0


class _Link(NamedTuple):
    peer: bytes
    is_detour: bool
    bbr: bool


# For the whole process, since a count is a fact about the way from this machine to that peer.
_counts: dict[_Link, tuple[int, float]] = {}
_lock = threading.Lock()


def _recall(link: _Link) -> int | None:
    count, learnt_at = _counts.get(link, (None, 0.0))
    return count if time.monotonic() - learnt_at < _KEPT_S else None


def _remember(link: _Link, count: int) -> None:
    with _lock:
        _counts.pop(link, None)
        _counts[link] = count, time.monotonic()
        if len(_counts) > _LINKS_KEPT:
            del _counts[next(iter(_counts))]


def forget() -> None:
    """Treat every peer as new."""
    with _lock:
        _counts.clear()


class Learner:
    def __init__(self) -> None:
        self._current: tuple[_Link, LaneCount] | None = None

    @property
    def has_overshot(self) -> bool:
        return self._current is not None and self._current[1].has_overshot

    def target(self, now: float, newest: Lane, sample: Sample | None, *, bbr: bool) -> int:
        """How many lanes would fill the link of the `newest`. Call it every tick, with a sample if it says anything."""
        link = _Link(newest.peer_key, newest.path in DETOURS, bbr)
        if self._current is None or self._current[0] != link:
            start = LOGINS_AT_START if newest.path == SSH else start_for_cores(newest.round_trip, cpu_count())
            self._current = link, LaneCount(now, newest.round_trip, bbr=bbr, start=_recall(link) or start)
        count = self._current[1]
        if sample is None:
            count.rest(now)
        else:
            count.observe(now, sample)
            if count.proven >= START:  # a lower one says nothing about the link
                _remember(link, count.proven)
        return count.target
