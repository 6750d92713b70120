"""How long to leave the donor alone while other receivers bring its version. No I/O and no clock."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from p2psync._serve.tracker import PROMPT_S

# A neighbour that we have never reached may be out of reach. It gets this long to answer, and a dial's round trips.
_GREETING_S, _GREETING_ROUND_TRIPS = 0.3, 6
# A transfer that will take longer than this has time to measure who is faster, the donor or the neighbours.
_LONGEST_S = 12.0
EVERYTHING = -1


@dataclass(eq=False)
class Neighbour:
    untried: bool
    """No earlier version has waited for it in vain."""
    was_reached: bool
    chunks: int = 0
    final: bool = False
    """It will get no further chunks."""


class HeadStart:
    """A short transfer is over before receivers could share out the work. So the first fetches, and passes it on.

    The donor is asked for nothing while those ahead of us are getting the version, then for what no neighbour holds,
    and for everything once the neighbours prove slow.
    """

    def __init__(self, now: float, missing: int, round_trip: float) -> None:
        self._began = self._checked_at = self._moved_at = now
        self._missing, self._total = missing, max(missing.bit_count(), 1)  # all may have come by now
        self._greeting = _GREETING_S + _GREETING_ROUND_TRIPS * round_trip
        self._starved = 0.0
        self.waiting = True

    def donors_chunks(self, now: float, missing: int, neighbours: Sequence[Neighbour]) -> int:
        """What the donor may be asked for, as a bit set. Once that is `EVERYTHING`, the head start is over."""
        elapsed, done = now - self._began, 1 - missing.bit_count() / self._total
        held = functools.reduce(operator.or_, (other.chunks for other in neighbours), 0)
        self._starved += 0 if held & missing else now - self._checked_at
        if missing != self._missing or not held & missing:
            self._moved_at = now
        self._checked_at, self._missing = now, missing
        if now - self._moved_at >= PROMPT_S or elapsed >= max(PROMPT_S, done * _LONGEST_S):
            self.waiting = False
            return EVERYTHING
        self.waiting &= self._starved < PROMPT_S and any(
            not other.final if other.was_reached else other.untried and elapsed < self._greeting for other in neighbours
        )
        return 0 if self.waiting else missing & ~held
