"""When the leader closes a round, and how large an offer is. No I/O and no clock."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

IN_STEP = 3
"""A member that lacks more rounds than this is catching up. It is sent nothing unasked, and gives nothing."""

# A round waits for a member's offer this many times as long as the two quickest members take, and at least so long.
_PATIENCE, _LEAST_WAIT_S = 4.0, 1.0
# A member that is catching up slows the rounds only while it has gained one within this time.
_GAINING_S = 10.0
# While the only others are still fetching the state, each pause is this share of their time so far. So a long download
# leaves few rounds to catch up on.
_LONE_PAUSE = 0.05

# A new connection carries this much without waiting for a round trip, and less would be mostly headers.
_FIRST_BUDGET, _LEAST_BUDGET = 10 << 10, 2 << 10
# Shorter times say more about a busy processor than about the link.
_LEAST_SENDING_S = 0.05
_MOST_CHANGE = 1.5


class Delivery(NamedTuple):
    size: int
    seconds: float
    round_trip: float


def budget(deliveries: Iterable[Delivery], step_time: float, work_time: float) -> int:
    """The bytes for the next offer, from how the last one reached each member.

    A merge that comes soon is worth more than a large one. So an offer takes no longer to send than the delays that
    a smaller one would have too: a few steps, the round trips, and the `work_time` of making and merging it.
    """

    def fitting(last: Delivery) -> float:
        allowed = max(_LEAST_SENDING_S, 3 * step_time, 2 * last.round_trip, 2 * work_time)
        change = allowed / max(last.seconds - last.round_trip, allowed / _MOST_CHANGE)
        return last.size * max(change, 1 / _MOST_CHANGE)

    return int(max(_LEAST_BUDGET, min(map(fitting, deliveries), default=_FIRST_BUDGET)))


class Pace:
    def __init__(self) -> None:
        self._opened = self._followed_at = 0.0
        self._usual: dict[bytes, float] = {}  # from a round that had a member's offer, to its next
        self._merged_at: dict[bytes, float] = {}
        self._late: set[bytes] = set()
        self._gains: dict[bytes, tuple[int, float]] = {}
        self._behind_then: dict[bytes, int] = {}

    def restart(self, now: float) -> None:
        self._opened = self._followed_at = now
        self._merged_at, self._late = {}, set()

    def note_round(self, now: float, authors: Set[bytes]) -> None:
        self._opened = now
        self._merged_at |= dict.fromkeys(authors, now)
        self._behind_then = {member: round_ for member, (round_, _) in self._gains.items()}

    def is_due(
        self, now: float, offered: Set[bytes], awaited: Set[bytes], behind: Mapping[bytes, int], *, has_followers: bool
    ) -> bool:
        """A member that misses a round is not awaited again until it has offered. `behind` has each one's round."""
        for member in offered & self._merged_at.keys():
            took = now - self._merged_at.pop(member)
            self._usual[member] = (self._usual.get(member, took) + took) / 2
        self._late -= offered
        if has_followers:
            self._followed_at = now
        if self._waits_for_laggards(now, behind) or not offered:
            return False
        waited = now - self._opened
        if missing := awaited - offered - self._late:
            quickest = sorted(self._usual[member] for member in awaited - self._late if member in self._usual)[:2]
            if waited < max(_LEAST_WAIT_S, _PATIENCE * max(quickest, default=0.0)):
                return False
            self._late |= missing
        return waited >= _LONE_PAUSE * (now - self._followed_at)

    def _waits_for_laggards(self, now: float, behind: Mapping[bytes, int]) -> bool:
        """One new round for each two that they gain, or else a slow link would never catch up."""
        before = self._gains
        self._gains = {m: before[m] if before.get(m, (-1,))[0] == at else (at, now) for m, at in behind.items()}
        return any(
            now - since < _GAINING_S and at < self._behind_then.setdefault(member, at) + 2
            for member, (at, since) in self._gains.items()
        )
