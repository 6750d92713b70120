"""Where training is, and where it was when a file was written.

A rank's reductions of floats are counted. Those are gradients, so a rank that calls one has finished any save.
"""

from __future__ import annotations

import bisect
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# More than a rank calls between two scans.
_REMEMBERED = 4096
# A file's time is by a clock that lags, by no more than this. Some file systems also drop the fraction of a second.
_LAG_NS, _SECOND_NS = 10**8, 10**9

Calls = Sequence[tuple[int, int]]
"""The times of a rank's last reductions, each with its count."""


class Steps(NamedTuple):
    """This machine's count, which is that of its slowest rank. It is -1 while there is no rank."""

    first: int = -1
    ranks: Sequence[Calls] = ()

    @property
    def now(self) -> int:
        return self._at(math.inf)

    def around(self, modified: int) -> tuple[int, int]:
        """The lowest and the highest that it can have been when a file got that time."""
        return self._at(modified), self._at(modified + _LAG_NS + (0 if modified % _SECOND_NS else _SECOND_NS))

    def _at(self, moment: float) -> int:
        counts = (calls[max(0, bisect.bisect(calls, (moment, math.inf)) - 1)][1] for calls in self.ranks)
        return self.first + min(counts, default=0)


class Reductions:
    """Each rank's are noted in one thread at a time. Any thread may look."""

    def __init__(self, ranks: Iterable[int]) -> None:
        self._calls = {rank: deque([(0, 0)], _REMEMBERED) for rank in ranks}

    def note(self, rank: int) -> None:
        self._calls[rank].append((time.time_ns(), self._calls[rank][-1][1] + 1))

    @property
    def count(self) -> int:
        return min((calls[-1][1] for calls in self._calls.values()), default=0)

    def after(self, first: int) -> Steps:
        return Steps(first, [calls.copy() for calls in self._calls.values()])
