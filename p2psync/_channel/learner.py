"""Learning the lane count of whichever link a transfer is on, and remembering it for the next transfer."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from p2psync._channel.lane_count import START, LaneCount, Sample, start_for_cores
from p2psync._channel.worker import Transfer
from p2psync._limits import cpu_count
from p2psync._net.connection import DETOURS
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

    def target(self, now: float, transfer: Transfer, newest: Lane | None, sample: Sample) -> int:
        """How many lanes would fill the link of the `newest` lane. Call it every tick."""
        if newest is None:
            return START
        is_detour = newest.path in DETOURS
        # A relay sends the second half of the way, and may lack BBR whatever the peers have.
        link = _Link(
            newest.peer_key, is_detour, not is_detour and (newest.bbr if transfer.bbr is None else transfer.bbr)
        )
        if self._current is None or self._current[0] != link:
            # A relay is shared, and is usually left within a second.
            start = _recall(link) or (START if is_detour else start_for_cores(newest.round_trip, cpu_count()))
            self._current = link, LaneCount(now, newest.round_trip, bbr=link.bbr, start=start)
        count = self._current[1]
        # In a crowd, more BBR lanes would gain only what they take from the others.
        may_learn = transfer.is_alone or not (link.bbr or transfer.bbr)
        if may_learn and transfer.useful_lanes() >= min(count.target, max(1, sample.lanes)):
            count.observe(now, sample)
            if count.proven >= START:  # a lower one says nothing about the link
                _remember(link, count.proven)
        else:
            count.rest(now)
        return count.target
